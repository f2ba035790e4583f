"""The Triton code that all programs share. Tables say which lines each routine reads and writes.

Line ``n`` of a tile starts at ``lines + n * pitch * ROWS``. Line 0 holds zeros: it pads operands, and as a target
it is skipped. Routines are not inlined, so each is compiled once however often a kernel calls it, and each has the
registers to itself. They add ``at`` and ``numbers_at`` to the tables themselves: the caller would compute all those
pointers ahead of its loop, and spill them. Loops use ``while``, since under NumPy 2.4 Triton's interpreter cannot
run ``range`` to a run-time bound. All routines get the same shared memory, so those that move tiles through it end
with a barrier, rather than rely on Triton's analysis across calls.
"""

# Triton reads annotations as its own types, and infers those that are left out.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from equifuse.backends.triton import tuning

ROWS = tl.constexpr(tuning.ROWS)
WARPS = tl.constexpr(tuning.WARPS)
COLUMNS = tl.constexpr(tuning.COLUMNS)
DEPTH = tl.constexpr(tuning.DEPTH)
SUM_LINES = tl.constexpr(tuning.SUM_LINES)
SUM_TERMS = tl.constexpr(tuning.SUM_TERMS)
BLOCK = tl.constexpr(tuning.BLOCK)
PARTS = tl.constexpr(tuning.PARTS)


@triton.jit
def pack(packed, integers, numbers, table, scales, count, tensors):
    """``packed[i] = scale[i] tensors[which[i]][element[i]]``, or the scale alone. Table: ``which``, ``element``."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    which = tl.load(integers + table + i, i < count, -1)
    element = tl.load(integers + table + count + i, i < count, 0)
    y = tl.load(numbers + scales + i, i < count, 0.0)
    for position in tl.static_range(len(tensors)):
        y *= tl.load(tensors[position] + element, which == position, 1.0).to(y.dtype)
    tl.store(packed + i, y, i < count)


@triton.jit(do_not_specialize=["table", "single", "spacing", "blocks"])
def reduce(sums, integers, table, single, spacing, blocks, outputs):
    """Add up partial sums in a fixed order. Those from ``single`` on exist once for each block, ``spacing`` apart.

    Table, per program: the output, its first element here, its size, the rounds, and where their sources are listed.
    """
    head = integers + table + 5 * tl.program_id(0)
    i = tl.arange(0, BLOCK)
    sources = integers + tl.load(head + 4)
    total = tl.full((BLOCK,), 0, sums.dtype.element_ty)
    rounds = tl.load(head + 3)
    while rounds > 0:
        source = tl.load(sources + i)
        copies = tl.where(source < single, (source >= 0).to(tl.int32), blocks)
        block = 0
        while block < blocks:
            part = tl.full((BLOCK,), 0, total.dtype)
            for ahead in tl.static_range(PARTS):
                part += tl.load(sums + source + (block + ahead) * spacing, block + ahead < copies, 0.0)
            total += part
            block += PARTS
        sources += BLOCK
        rounds -= 1
    element = tl.load(head + 1) + i
    for position in tl.static_range(len(outputs)):
        mine = (element < tl.load(head + 2)) & (tl.load(head) == position)
        tl.store(outputs[position] + element, total, mine)


@triton.jit(noinline=True)
def fill(lines, pitch, packed, count):
    """The first lines hold the first packed numbers, in every row."""
    start = 0
    while start < count:
        n = start + tl.arange(0, COLUMNS)[:, None]
        x = tl.load(packed + n, n < count, 0.0)
        tl.store(lines + n * pitch * ROWS + tl.arange(0, ROWS)[None, :], x, n < count)
        start += COLUMNS


@triton.jit(noinline=True)
def load(lines, pitch, table, at, count, tensor, stride, first, rows):
    """Transpose a tile of rows into lines, reading along the rows. Table: the line of each column."""
    r = tl.arange(0, ROWS)
    row = tensor + (first + r[:, None]) * stride
    start = 0
    while start < count:
        c = start + tl.arange(0, COLUMNS)
        line = tl.load(table + at + c)[:, None]
        # Rows are read once, so they should not push the scratch out of the cache.
        x = tl.load(row + c[None, :], (r[:, None] < rows) & (c[None, :] < count), 0.0, eviction_policy="evict_first")
        tl.store(lines + line * pitch * ROWS + r[None, :], tl.trans(x), line > 0)
        start += COLUMNS
    tl.debug_barrier()


@triton.jit(noinline=True)
def store(lines, pitch, table, at, count, tensor, first, rows):
    """Transpose lines into a tile of contiguous rows. Table: the line of each column."""
    r = tl.arange(0, ROWS)
    row = tensor + (first + r[:, None]) * count
    start = 0
    while start < count:
        c = start + tl.arange(0, COLUMNS)
        y = tl.trans(tl.load(lines + tl.load(table + at + c)[:, None] * pitch * ROWS + r[None, :]))
        tl.store(row + c[None, :], y, (r[:, None] < rows) & (c[None, :] < count), eviction_policy="evict_first")
        start += COLUMNS
    tl.debug_barrier()


@triton.jit(noinline=True)
def sums(lines, pitch, table, at, count, numbers, numbers_at):
    """``y[e] = Σ_t c[t, e] a[t, e] b[t, e]``. Table, per batch: the terms, ``y``, then ``a`` and ``b`` of each term."""
    table += at
    numbers += numbers_at
    e = tl.arange(0, SUM_LINES)[:, None]
    row = lines + tl.arange(0, ROWS)[None, :]
    while count > 0:
        terms = tl.load(table)
        target = tl.load(table + 1 + e)
        table += 1 + SUM_LINES
        y = tl.full((SUM_LINES, ROWS), 0, lines.dtype.element_ty)
        while terms > 0:
            for _ in tl.static_range(SUM_TERMS):
                a = tl.load(row + tl.load(table + e) * pitch * ROWS)
                b = tl.load(row + tl.load(table + SUM_LINES + e) * pitch * ROWS)
                y += tl.load(numbers + e) * a * b
                table += 2 * SUM_LINES
                numbers += SUM_LINES
            terms -= SUM_TERMS
        tl.store(row + target * pitch * ROWS, y, target > 0)
        count -= 1


@triton.jit
def rounded(x, PRECISION: tl.constexpr):
    """Tensor cores drop the last 13 bits of a TF32 operand, which would shrink every product. This rounds instead."""
    if PRECISION == "tf32":
        nearest = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, nearest, x)  # The carry could turn a NaN into a zero.
    return x


@triton.jit(noinline=True)
def mix(lines, pitch, table, at, count, packed, SIDE: tl.constexpr, PRECISION: tl.constexpr):
    """``y[v] = addend[v] + Σ_u weights[u, v] x[u]``: each warp takes ``SIDE`` copies of one strip.

    Table, per batch: the most rounds; by warp its rounds, weights, ``y`` and addend; then by round and warp, ``x``.
    Tiles move with two axes, which gives each warp whole cache lines.
    """
    table += at
    warp = tl.arange(0, WARPS)[:, None]
    v = tl.arange(0, WARPS * SIDE)[:, None]
    u = tl.arange(0, WARPS * DEPTH)[:, None]
    row = lines + tl.arange(0, ROWS)[None, :]
    while count > 0:
        longest = tl.load(table)
        rounds = tl.load(table + 1 + warp)
        weights = tl.load(table + 1 + WARPS + warp) * DEPTH + tl.arange(0, DEPTH * SIDE)[None, :]
        targets = table + 1 + 2 * WARPS
        y = tl.load(row + tl.load(targets + WARPS * SIDE + v) * pitch * ROWS).reshape(WARPS, SIDE, ROWS)
        table = targets + 2 * WARPS * SIDE
        done = 0
        while done < longest:
            w = tl.load(packed + weights + done * DEPTH * SIDE, done < rounds, 0.0).reshape(WARPS, DEPTH, SIDE)
            x = tl.load(row + tl.load(table + u) * pitch * ROWS).reshape(WARPS, DEPTH, ROWS)
            w, x = rounded(w, PRECISION), rounded(x, PRECISION)
            y = tl.dot(w.permute(0, 2, 1), x, y, input_precision=PRECISION, out_dtype=y.dtype)
            table += WARPS * DEPTH
            done += 1
        target = tl.load(targets + v)
        tl.store(row + target * pitch * ROWS, y.reshape(WARPS * SIDE, ROWS), target > 0)
        count -= 1
    tl.debug_barrier()


@triton.jit(noinline=True)
def outer(
    lines, pitch, table, at, count, numbers, numbers_at, partial, partial_at, rows, adds,
    SIDE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """``partial[job, u, v] += Σ_t c[t] Σ_rows a[t, u] b[t, v]``, one job for each warp, in this block's own sums.

    Table, per batch: the terms, then ``a`` and ``b`` of each by warp.
    """
    table += at
    numbers += numbers_at
    partial += partial_at
    warp = tl.arange(0, WARPS)[:, None, None]
    u = warp * SIDE + tl.arange(0, SIDE)[None, :, None]
    element = u * SIDE + tl.arange(0, SIDE)[None, None, :]
    while count > 0:
        terms = tl.load(table)
        table += 1
        y = tl.full((WARPS, SIDE, SIDE), 0, lines.dtype.element_ty)
        while terms > 0:
            start = 0
            while start < rows:
                r = start + tl.arange(0, DEPTH)[None, None, :]
                a = tl.load(lines + tl.load(table + u) * pitch * ROWS + r) * tl.load(numbers + warp)
                b = tl.load(lines + tl.load(table + WARPS * SIDE + u) * pitch * ROWS + r)
                # Past the last row, lines hold what the program makes of zeros, which may not even be finite.
                a = rounded(tl.where(r < rows, a, 0.0), PRECISION)
                b = rounded(tl.where(r < rows, b, 0.0), PRECISION)
                y = tl.dot(a, b.permute(0, 2, 1), y, input_precision=PRECISION, out_dtype=y.dtype)
                start += DEPTH
            table += 2 * WARPS * SIDE
            numbers += WARPS
            terms -= 1
        tl.store(partial + element, y + tl.load(partial + element, (warp < count) & adds, 0.0), warp < count)
        partial += WARPS * SIDE * SIDE
        count -= WARPS
    tl.debug_barrier()
