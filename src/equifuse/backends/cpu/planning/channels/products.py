"""Writes the commands of mixes and weight gradients."""

from __future__ import annotations

from collections.abc import Iterator

from equifuse.backends.cpu.codegen.frames import PACKED, SCRATCH
from equifuse.backends.cpu.codegen.moves import Bytes, Clear, Copy, Copying
from equifuse.backends.cpu.codegen.panels import (
    HEIGHT,
    Accumulating,
    MixDots,
    Mixing,
    MixPanels,
    OuterPanels,
    RowProduct,
    panel_width,
)
from equifuse.backends.cpu.codegen.records import Matrix, Place
from equifuse.backends.cpu.planning.channels.places import Places
from equifuse.backends.cpu.planning.channels.tasks import Multiply
from equifuse.backends.cpu.planning.plan import Command, running_factors
from equifuse.backends.strips import Accumulation
from equifuse.program.view import View


def _runs(length: int, size: int) -> Iterator[tuple[int, int, int]]:
    """``(start, size, count)`` for the runs of that size, and for what they leave."""
    count, rest = divmod(length, size)
    if count:
        yield 0, size, count
    if rest:
        yield count * size, rest, 1


def _is_dense(view: View, axis: int) -> bool:
    return view.strides[axis] == 1 or view.shape[axis] == 1


class Products:
    """If it ``packs``, the shared weights are first copied into the order in which they are read."""

    def __init__(self, places: Places, packs: bool) -> None:
        self.places, self.plan, self.tile, self.packs = places, places.plan, places.plan.tile, packs
        self.packed: dict[View, int] = {}

    def mix(self, task: Multiply) -> None:
        tile, matrix, add = self.tile, task.matrix, self.places.adds(task)
        x, y = self.places.of(task.x), self.places.of(task.target).at(task.positions[0])
        depth, copies = matrix.shape
        in_place = bool(matrix.choice) or not self.packs
        dots = _is_dense(matrix, 0) and x.stride == tile.itemsize and matrix.strides[1] != 1
        dots = dots and (in_place or copies < tile.lanes) and depth >= tile.lanes
        for start, width, count in _runs(copies, tile.lanes if dots else panel_width(tile)):
            routine = MixDots(width, add, depth % tile.lanes) if dots else MixPanels(width, add)
            columns = matrix[:, start : start + width * count]
            if dots:
                weights, advance = self.places.of(columns.T), width * matrix.strides[1] * tile.itemsize
            elif in_place and _is_dense(matrix, 1):
                weights, advance = self.places.of(columns), width * tile.itemsize
            else:
                weights = self._packed(columns, width)
                advance = depth * weights.stride
            record = Mixing(y.at(start), x, weights, advance, depth, count, task.coefficient)
            self.plan.each_tile.append(Command(routine, record))

    def _packed(self, view: View, width: int) -> Place:
        """The view as dense panels, one after another. Each part packs chosen weights for each of its tiles."""
        plan, tile, locator, (depth, copies) = self.plan, self.tile, self.places.locator, view.shape
        pitch = self.places.pitch(width)
        memory, table = (plan.scratch, locator.scratch(0)) if view.choice else (plan.packed, locator.packed())
        if view not in self.packed:
            self.packed[view] = memory.reserve(copies // width * depth * pitch)
            is_whole = _is_dense(view, 1) and width % tile.lanes == 0
            routine = Copy(False, "vectors" if is_whole else "numbers", located=bool(view.choice))
            group = tile.lanes if is_whole else 1
            for panel, start in enumerate(range(0, copies, width)):
                offset = self.packed[view] + panel * depth * pitch
                target = Matrix(table if view.choice else PACKED, offset, pitch, group * tile.itemsize)
                source = plan.matrix(view[:, start::group])
                if view.choice:
                    source = source._replace(tensor=locator.tensor(view.argument, view.choice))
                    plan.each_tile.append(Command(routine, Copying(depth, width // group, target, source)))
                else:
                    plan.pack(routine, Copying(depth, width // group, target, source))
        return Place(table, self.packed[view], pitch)

    def gradient(self, accumulation: Accumulation) -> None:
        """Straight into the output, if one of its axes is dense. Else through the scratch memory."""
        plan, tile, view, terms = self.plan, self.tile, accumulation.matrix, accumulation.terms
        if (_is_dense(view, 0), view.shape[0]) > (_is_dense(view, 1), view.shape[1]):
            view, terms = view.T, tuple((c, b, a) for c, a, b in terms)
        height, copies = view.shape
        output = sums = self.places.of(view)
        if not _is_dense(view, 1):
            pitch = self.places.pitch(copies)
            sums = Place(self.places.locator.scratch(0), plan.scratch.acquire(view, height * pitch), pitch)
            plan.each_tile.append(Command(Clear(), Bytes(SCRATCH, sums.offset, height * pitch)))
        factors = running_factors([c for c, _, _ in terms])
        for start, width, panels in _runs(copies, panel_width(tile)):
            for first, rows, blocks in _runs(height, HEIGHT):
                corner = sums._replace(offset=sums.at(first).offset + start * tile.itemsize)
                products = [
                    RowProduct(self.places.of(a).at(first), self.places.of(b).at(start), factor)
                    for (_, a, b), factor in zip(terms, factors, strict=True)
                ]
                plan.each_tile.append(Command(OuterPanels(rows, width), Accumulating(corner, blocks, panels, products)))
        if sums is not output:
            record = Copying(
                height, copies, Matrix(*output, view.strides[1] * tile.itemsize), Matrix(*sums, tile.itemsize)
            )
            plan.each_tile.append(Command(Copy(True, "numbers", located=True), record))
            plan.scratch.release(view)
