"""The sizes that decide speed, with the reasoning for an H100. None of them changes what is computed."""

# Rows in a tile. A line of 32 float32 numbers is one cache line, and 4,096 rows already give 128 of 132 SMs a tile.
ROWS = 32

# Many warps on few tiles keep the scratch of all running blocks small enough for the L2 cache.
WARPS = 8
BLOCKS_PER_SM = 2

# The most registers that a thread may have for that many blocks to fit. float64 runs half as many blocks.
REGISTERS = 65536 // (32 * WARPS * BLOCKS_PER_SM)

# Columns in one transposition between rows and lines: 8 loads in flight per thread.
COLUMNS = 64

# The shortest inner axis that `tl.dot` takes.
DEPTH = 16

# The sides that a warp's tile of a mix or of a weight gradient may have.
SIDES = (8, 16, 32)

# One round of dependent loads costs about as much as this many multiply-adds per row in a warp.
LATENCY = 256

# A matrix goes to cuBLAS when it does this many multiply-adds per number read or written (128 × 128 does 64).
# An H100 does 40 in the time that one float32 takes to cross its memory bus, so the round trip is then hidden.
LIBRARY_INTENSITY = 64

# Limits of one fused formula, which keep it in registers.
FORMULA_OPERATIONS = 16
FORMULA_INPUTS = 12
FORMULA_TERMS = 4

# Limits on unrolled products: operands held in registers by one, and terms in a whole program (for build time).
PRODUCT_INPUTS = 40
UNROLLED_TERMS = 1600

# Looped sums: lines per round, terms per round, and the length beyond which a sum becomes a tree.
SUM_LINES = 32
SUM_TERMS = 4
SUM_LENGTH = 16

# The most numbers in the scratch or the partial sums of one call, unless a single tile needs more.
WORKSPACE = 2**28

# Elements per block when packing weights and when reducing their gradients.
BLOCK = 256

# Blocks' partial sums that the reduction has in flight per thread.
PARTS = 16
