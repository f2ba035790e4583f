"""Writes the commands that pack weights, and estimates what that saves, for both planners."""

from __future__ import annotations

import math
from collections.abc import Iterator

from equifuse.backends.cpu.codegen.frames import CACHE_LINE
from equifuse.backends.cpu.codegen.moves import Copy, Copying
from equifuse.backends.cpu.codegen.packing import Packing, PackWeights
from equifuse.backends.cpu.codegen.records import Matrix
from equifuse.backends.cpu.planning.plan import Command
from equifuse.backends.cpu.target import Tile
from equifuse.program.view import View

_COLUMNS = 96  # The most columns that one command packs. Threads take turns at the commands.
_FAR = 512  # Bytes. Rows this far apart are not prefetched.
_WAYS, _WAY_BYTES = 8, 4096  # Of the first-level cache. Addresses a way apart compete for that many places.
_SLOW_LOSS, _LOSS = 0.35, 0.05  # How much longer a product takes with its weights in place, if those lie badly or well.


def is_crowded(matrix: View, tile: Tile) -> bool:
    """Whether the matrix's rows start in so few sets of the first-level cache that they push each other out."""
    stride = matrix.strides[0] * tile.itemsize
    sets = _WAY_BYTES // max(math.gcd(stride, _WAY_BYTES), CACHE_LINE)
    return stride > CACHE_LINE and matrix.shape[0] > _WAYS * sets


def packing_gain(matrix: View, tile: Tile) -> float:
    """The vector operations that one row saves if the matrix is packed. Its product sums over the first axis."""
    spacing = min(matrix.strides) * tile.itemsize
    is_large = matrix.size * min(spacing, CACHE_LINE) > _WAYS * _WAY_BYTES
    is_scattered = matrix.strides[0] * tile.itemsize >= _FAR or spacing > tile.itemsize
    lies_badly = is_large and (is_scattered or is_crowded(matrix, tile))
    return matrix.size / tile.lanes * (_SLOW_LOSS if lies_badly else _LOSS)


def pack(
    target: Matrix, source: Matrix, depth: int, width: int, panels: int, tile: Tile, located: bool = False
) -> Iterator[Command]:
    """Copy ``depth`` rows of the source into panels of ``width`` columns, which lie end to end from ``target`` on."""
    advance = depth * target.down  # From one panel to the next.
    together = max(_COLUMNS // width, 1)  # The panels of one command.
    transposes = source.across != tile.itemsize
    if not transposes:
        by_vectors = depth  # The rows that are copied by whole vectors. The others go number by number.
    elif source.down == tile.itemsize:
        by_vectors = depth - depth % tile.lanes
    else:
        by_vectors = 0

    def sides(panel: int, row: int) -> tuple[Matrix, Matrix]:
        to = target.offset + panel * advance + row * target.down
        start = source.offset + panel * width * source.across + row * source.down
        return target._replace(offset=to), source._replace(offset=start)

    if by_vectors:
        for first in range(0, panels, together):
            to, start = sides(first, 0)
            record = Packing(to, advance, start, by_vectors, min(together, panels - first))
            yield Command(PackWeights(width, transposes, located), record)
    if by_vectors < depth:
        routine = Copy(add=False, elements="numbers", located=located)
        for panel in range(panels):
            yield Command(routine, Copying(depth - by_vectors, width, *sides(panel, by_vectors)))
