"""Writes the commands of *mixes*: the products of a strip with a matrix of weights."""

from __future__ import annotations

from collections.abc import Iterator

from equifuse.backends.cpu.codegen.frames import PACKED
from equifuse.backends.cpu.codegen.panels import MixDots, Mixing, MixPanels, panel_width
from equifuse.backends.cpu.codegen.records import Matrix, Place
from equifuse.backends.cpu.codegen.routines import Routine
from equifuse.backends.cpu.planning.channels.places import Places
from equifuse.backends.cpu.planning.channels.tasks import Multiply
from equifuse.backends.cpu.planning.packing import is_crowded, pack, packing_gain
from equifuse.backends.cpu.planning.plan import Command
from equifuse.program.view import View

_GATHER = 0.8  # Vector operations that it takes a tile to copy one number of a matrix whose rows lie far apart.
_FOLD = 3.5  # Vector operations that it takes to add up the lanes of one dot product, and to store it.


def runs(length: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Cut a length into blocks. Yields ``(start, size, count)`` for those of the full size, and for what they leave."""
    count, rest = divmod(length, size)
    if count:
        yield 0, size, count
    if rest:
        yield count * size, rest, 1


def is_dense(view: View, axis: int) -> bool:
    """Whether the elements along this axis lie side by side."""
    return view.strides[axis] == 1 or view.shape[axis] == 1


class MixPlanner:
    """Adds mixes to a plan. If it ``packs``, the weights are first copied into the order in which they are read."""

    def __init__(self, places: Places, packs: bool) -> None:
        self.places, self.packs = places, packs
        self.plan, self.tile = places.plan, places.plan.tile
        self.packed: dict[View, int] = {}  # The offset of each view's packed copy.

    def add(self, task: Multiply) -> None:
        """Write the commands of one mix. Each takes *panels* of the matrix: runs of columns of one width."""
        tile, matrix = self.tile, task.matrix
        adds = self.places.adds(task)
        x = self.places.of(task.x)
        y = self.places.of(task.target).at(task.positions[0])
        depth, copies = matrix.shape
        in_place = bool(matrix.choice) or not self.packs
        is_transposed = is_dense(matrix, 0) and matrix.strides[1] != 1
        can_take_dots = is_transposed and x.stride == tile.itemsize and depth >= tile.lanes
        takes_dots = can_take_dots and (in_place or copies < tile.lanes)
        can_gather = is_dense(matrix, 1) and is_crowded(matrix, tile)
        if not in_place and not takes_dots:
            self.plan.packing_gain += self._gain(matrix, can_take_dots, can_gather)
        full_width = tile.lanes if takes_dots else panel_width(tile)
        for start, width, count in runs(copies, full_width):
            routine: Routine = MixPanels(width, adds, gathers=in_place and can_gather)
            columns = matrix[:, start : start + width * count]
            if takes_dots:
                routine = MixDots(width, adds, depth % tile.lanes)
                weights = self.places.of(columns.T)
                advance = width * matrix.strides[1] * tile.itemsize
            elif in_place and is_dense(matrix, 1):
                weights = self.places.of(columns)
                advance = width * tile.itemsize
            else:
                weights = self._packed(columns, width)
                advance = depth * weights.stride
            record = Mixing(y.at(start), x, weights, advance, depth, count, task.coefficient)
            self.plan.each_tile.append(Command(routine, record))

    def _gain(self, matrix: View, can_take_dots: bool, can_gather: bool) -> float:
        """The vector operations that one row saves if the matrix is packed."""
        if can_take_dots:
            return _FOLD * matrix.shape[1]
        if can_gather:
            return _GATHER * matrix.size / self.plan.tile_rows
        return packing_gain(matrix, self.tile)

    def _packed(self, view: View, width: int) -> Place:
        """Where the view lies as dense panels, one after another. The first request adds the commands that pack it.

        Weights that an index chooses are packed for each tile, in scratch memory. Others are packed once in a call.
        """
        plan, tile, locator = self.plan, self.tile, self.places.locator
        depth, panels = view.shape[0], view.shape[1] // width
        pitch = self.places.pitch(width)
        table = locator.scratch(0) if view.choice else locator.packed()
        if view not in self.packed:
            memory = plan.scratch if view.choice else plan.packed
            self.packed[view] = memory.reserve(panels * depth * pitch)
            target = Matrix(PACKED, self.packed[view], pitch, tile.itemsize)
            source = plan.matrix(view)
            if view.choice:
                target = target._replace(tensor=table)
                source = source._replace(tensor=locator.tensor(view.argument, view.choice))
                plan.each_tile += pack(target, source, depth, width, panels, tile, located=True)
            else:
                plan.prepare_in_turns(pack(target, source, depth, width, panels, tile))
        return Place(table, self.packed[view], pitch)
