"""Where each strip of a tile lies."""

from __future__ import annotations

from equifuse.backends.cpu.codegen.records import Place
from equifuse.backends.cpu.planning.channels.tasks import Write, is_alias, is_broadcast, is_in_tensor
from equifuse.backends.cpu.planning.indices import Locator
from equifuse.backends.cpu.planning.plan import Plan
from equifuse.backends.cpu.target import rounded_up
from equifuse.backends.strips import Column, Strip
from equifuse.program.ops import Positions, Shared, Take
from equifuse.program.view import View


class Places:
    """Finds strips in their tensors or in scratch memory. ``zeroed`` are the strips that start from zero."""

    def __init__(self, plan: Plan, locator: Locator, zeroed: set[Strip]) -> None:
        self.plan, self.locator, self.zeroed = plan, locator, zeroed
        self.written: set[tuple[Strip, Positions | None]] = set()

    def is_output(self, strip: Strip) -> bool:
        return isinstance(strip.op, Column) and strip.op.argument >= len(self.locator.program.arguments)

    def needs_scratch(self, strip: Strip) -> bool:
        return not (is_in_tensor(strip) or self.is_output(strip))

    def pitch(self, copies: int) -> int:
        """The bytes of one row of a strip in the scratch memory."""
        tile = self.plan.tile
        if copies == 1:  # No padding, so that rows lie in the lanes.
            return tile.itemsize
        return rounded_up(copies, tile.lanes) * tile.itemsize

    def size(self, strip: Strip) -> int:
        """The bytes of a whole tile of a strip in the scratch memory."""
        return rounded_up(self.pitch(strip.copies) * self.plan.tile_rows, self.plan.tile.target.vector_bytes)

    def of(self, x: Strip | View | Column) -> Place:
        """Where it lies now. A strip in the scratch memory must have been acquired."""
        itemsize = self.plan.tile.itemsize
        if isinstance(x, View):
            return Place(self.locator.tensor(x.argument, x.choice), x.offset * itemsize, x.strides[0] * itemsize)
        if isinstance(x, Column):
            return Place(self.locator.tensor(x.argument), x.start * itemsize, x.step * itemsize)
        if is_alias(x) and isinstance(x.op, Take):
            place = self.of(x.args[0]).at(x.op.positions[0])
            return place._replace(stride=0) if is_broadcast(x) else place
        if self.needs_scratch(x):
            return Place(self.locator.scratch(self.pitch(x.copies)), self.plan.scratch.live[x], itemsize)
        if isinstance(x.op, Shared):
            return self.of(x.op.vector)._replace(stride=itemsize if x.copies > 1 else 0)
        assert isinstance(x.op, Column)
        return self.of(x.op)

    def adds(self, write: Write) -> bool:
        """Whether this write adds to what is there. Ask once for each, in the order in which they run."""
        target = write.target
        if isinstance(target.op, Column) and self.plan.is_summed(target.op.argument):
            return True
        key = (target, None if target in self.zeroed else write.reach)  # Zeroing counts as a write to all copies.
        was_written = key in self.written
        self.written.add(key)
        return was_written
