"""The matrix product behind both mixes and weight gradients."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from equifuse.backends.cpu.codegen.driver import Context, Prefetcher, Routine
from equifuse.backends.cpu.codegen.emit import Function, Variable
from equifuse.backends.cpu.target import Tile

_HEAD_WORDS, _TERM_WORDS = 6, 7
_PREFETCHES = 2  # In each iteration of the inner loop.


@dataclass(frozen=True)
class Matmul(Routine):
    """``y[j, :] = addend[j] + Σ_terms c Σ_k a[j, k] b[k, :]``, in blocks of ``height × vectors`` accumulators.

    ``y`` and ``b`` are dense, ``vectors`` wide; the numbers of ``a`` are broadcast, ``stride`` bytes apart in ``j``.
    The addend is shaped like ``y``, or is one number for each ``j``. With ``over_rows``, ``k`` counts the tile's
    valid rows; otherwise the rows lie in the lanes.

    Record: y, number of blocks, the addend's tensor, offset and stride in ``j``, number of terms. Then for each term:
    the tensor and offset of ``a``, its strides between blocks and in ``k``, the depth, ``b``, and a factor that
    multiplies everything so far.
    """

    height: int
    vectors: int
    stride: int
    addend: Literal["lines", "numbers"] | None
    over_rows: bool

    def emit(self, f: Function, c: Context) -> None:
        if self.over_rows:
            self._blocks(f, c, self.vectors)
            return
        with f.when(c.vectors.compare(">", 1)):
            self._blocks(f, c, self.vectors)
        with f.when(c.vectors.compare("==", 1)):
            self._blocks(f, c, 1)

    def prefetches(self, record: Sequence[int], tile: Tile) -> int:
        return _PREFETCHES * record[1] * sum(record[_HEAD_WORDS + 4 :: _TERM_WORDS])

    def _blocks(self, f: Function, c: Context, vectors: int) -> None:
        size = f.tile.target.vector_bytes
        pitch = self.vectors * size
        ahead = Prefetcher(c)
        for block in f.range(c.record[1]):
            sums = [[Variable(f.constant(0)) for _ in range(vectors)] for _ in range(self.height)]
            for number in f.range(c.record[5]):
                term = c.record + (number * _TERM_WORDS + _HEAD_WORDS) * 8
                a, step = Variable(c.tensor(term[0]) + (term[1] + block * term[2])), term[3]
                depth, b = c.valid if self.over_rows else term[4], c.scratch + term[5]
                for k in f.range(depth):
                    line = [(b + (k * pitch + v * size)).load() for v in range(vectors)]
                    for j, row in enumerate(sums):
                        weight = (a.get() + j * self.stride).splat()
                        for total, x in zip(row, line, strict=True):
                            total.set(total.get() + weight * x)
                    a.set(a.get() + step)
                    ahead.fetch(_PREFETCHES)
                with f.when(term[6].compare("!=", encode(1.0, f.tile))):
                    factor = (term + 6 * 8).splat()
                    for total in (total for row in sums for total in row):
                        total.set(total.get() * factor)
            y = c.scratch + (c.record[0] + block * (self.height * pitch))
            step = c.record[4]
            addend = c.tensor(c.record[2]) + (c.record[3] + block * self.height * step)
            for j, row in enumerate(sums):
                for v, total in enumerate(row):
                    x = total.get()
                    if self.addend == "lines":
                        x += (addend + (j * pitch + v * size)).load()
                    elif self.addend == "numbers":
                        x += (addend + step * j).splat()
                    (y + (j * pitch + v * size)).store(x)


def encode(number: float, tile: Tile) -> int:
    """A word of a record that begins with this real."""
    return struct.unpack("q", struct.pack("f4x" if tile.itemsize == 4 else "d", number))[0]


def blocks(length: int, vectors: int, tile: Tile) -> list[tuple[int, int, int]]:
    """Splits ``length`` into runs ``(start, height, count)`` of blocks that fit the registers, as evenly as can be."""
    # A quarter of the registers hold operands. Past 16 rows, a block only makes the code longer.
    tallest = min(tile.target.registers * 3 // 4 // vectors, 16)
    # Two thirds of the tallest block still hide the latency, and one height means one routine.
    for height in range(tallest, 2 * tallest // 3 - 1, -1):
        if length % height == 0 and height * vectors >= 10:
            return [(0, height, length // height)]
    count = -(-length // tallest)
    height, taller = divmod(length, count)
    runs = [(0, height + 1, taller), ((height + 1) * taller, height, count - taller)]
    return [run for run in runs if run[2]]
