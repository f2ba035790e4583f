"""How a program's blocks lie in memory. A matrix product needs the copies innermost, and rows have them outside."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from equifuse.program import ops
from equifuse.program.program import Program, Rows
from equifuse.program.value import Value

# The multiply-adds that take as long as transposing one number: about this many on a CPU, and more on a GPU.
_TRANSPOSITION = 32
# From this many copies on, a loop over those of one row fills the vector lanes or a warp.
_WIDE = 32


class Layouts:
    def __init__(self, program: Program, uses: Counter[Value], any_layout: Collection[Value]) -> None:
        """``any_layout`` holds the mixes that take their operand as it lies."""
        ends = [x for output in program.outputs if isinstance(output, Rows) for x in output.values if uses[x] == 1]
        #: The outputs that need no transposition, and their terms.
        self.in_rows = {y for x in ends if _is_narrow_mix(x, uses) for y in (x, *_terms(x))}
        #: The values whose components reach any other mix. It needs them packed, and other users run faster on that.
        self.mixed: set[Value] = set()
        for x in reversed(program.values):
            if (isinstance(x.op, ops.Mix) and x not in self.in_rows and x not in any_layout) or x in self.mixed:
                self.mixed.update(x.args if x.dim > 1 else ())
        cut = {y.dim for x in program.values if not _keeps_copies_whole(x) for y in (x, *x.args)}
        self.by_row = {x.dim for x in self.mixed if x.copies >= _WIDE} - cut

    def outer(self, x: Value) -> int:
        """The axis that lies outermost when the block is packed: 0 for the components, 1 for the rows.

        With the components outermost, a slice of them is contiguous and loops are long. With the rows, a transposition
        stays within one row.
        """
        return int(x.dim in self.by_row)


def _terms(x: Value) -> tuple[Value, ...]:
    return x.args if isinstance(x.op, ops.Sum) else (x,)


def _is_narrow_mix(value: Value, uses: Counter[Value]) -> bool:
    """Whether it only mixes arguments, and ``W ⊗ 1`` spends less on its zeros than two transpositions would take."""
    return all(
        isinstance(x.op, ops.Mix)
        and isinstance(x.args[0].op, ops.Read)
        and uses[x] == 1
        and x.op.matrix.size * (x.dim - 1) <= _TRANSPOSITION * sum(x.op.matrix.shape)
        for x in _terms(value)
    )


def _keeps_copies_whole(x: Value) -> bool:
    """Whether an operation runs as well on either packing: it joins nothing and picks no components."""
    if isinstance(x.op, ops.Product):
        return 1 in (x.dim, *(arg.dim for arg in x.args))
    return not isinstance(x.op, ops.Project | ops.Put)
