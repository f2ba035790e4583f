"""Routines that move numbers: between rows in memory and strips in the tile, and to and from packed matrices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer
from equifuse.backends.cpu.codegen.records import Matrix
from equifuse.backends.cpu.codegen.routines import Context, Prefetcher, Routine
from equifuse.backends.cpu.codegen.shuffles import transpose
from equifuse.backends.cpu.target import Tile


class Chunks(NamedTuple):
    tensor: int
    words: list[int]  # For each chunk, its offset within a row and then the line of each of its columns.


@dataclass(frozen=True)
class Transfer(Routine):
    """Loads or stores chunks of ``width`` adjacent columns of the tile's rows.

    If the rows are ``located``, a table of their addresses takes the tensor's place. If that table is ``padded`` to
    whole vectors, a store may ``add``. If it is not, the spare lanes stand for the last row.
    """

    takes = Chunks

    width: int
    store: bool
    located: bool = False
    add: bool = False
    padded: bool = True

    def emit(self, f: Function, c: Context) -> None:
        if self.located:
            for vector in f.range(c.vectors):
                for scratch, chunk in self._chunks(f, c, vector):
                    numbers = [vector * f.tile.lanes + lane for lane in range(f.tile.lanes)]
                    if not self.padded:
                        numbers = [number.min(c.valid - 1) for number in numbers]
                    rows = [c.address(c.record.tensor, number) + chunk[0] for number in numbers]
                    self._square(f, rows, scratch, chunk, backwards=not self.padded)
            return
        whole, ahead = c.valid // f.tile.lanes, Prefetcher(c)
        for vector in f.range(whole):
            self._squares(f, c, vector, ahead)
        with f.when(whole.compare("<", c.vectors)):
            self._squares(f, c, whole, None)

    def prefetches(self, record: Chunks, tile: Tile) -> int:
        return 0 if self.located else len(record.words) // (self.width + 1) * tile.rows

    def _squares(self, f: Function, c: Context, vector: Int, ahead: Prefetcher | None) -> None:
        """Move all chunks of one vector of rows.

        With nothing ``ahead``, it is the tile's last vector and is not full. Its spare lanes stand for the last row.
        """
        lanes, stride = f.tile.lanes, c.row_stride(c.record.tensor)
        first, last = (c.rows_of(c.record.tensor) + row * stride for row in (vector * lanes, c.valid - 1))
        for scratch, chunk in self._chunks(f, c, vector):
            column = chunk[0]
            rows = [first + column]
            for _ in range(lanes - 1):
                rows.append(rows[-1] + stride)
            if ahead is None:
                rows = [row.address().intrinsic("umin", (last + column).address()).pointer() for row in rows]
            else:
                ahead.fetch_if_any(lanes)
            self._square(f, rows, scratch, chunk, backwards=ahead is None)  # The last row overwrites the spare lanes.

    def _chunks(self, f: Function, c: Context, vector: Int) -> Iterator[tuple[Pointer, Pointer]]:
        """A run-time loop. It gives where this vector lies within the lines, and the words of each chunk."""
        scratch = c.scratch + vector * f.tile.target.vector_bytes
        for number in f.range(c.record.words.count, step=self.width + 1):
            yield scratch, c.record.words.address(number)

    def _square(
        self, f: Function, rows: list[Pointer], scratch: Pointer, chunk: Pointer, backwards: bool = False
    ) -> None:
        """Transpose one chunk of one vector of rows: from the rows to the lines, or back."""
        if not self.store:
            columns = transpose(f, [row.load(self.width) for row in rows])
            for k, x in enumerate(columns[: self.width]):
                (scratch + chunk[1 + k]).store(x)
            return
        lines = [(scratch + chunk[1 + k]).load() for k in range(self.width)]
        padding = [f.constant(0)] * (len(rows) - self.width)
        stores = list(zip(rows, transpose(f, lines + padding), strict=True))
        for row, x in reversed(stores) if backwards else stores:
            row.store(row.load(self.width) + x if self.add else x, self.width)


class Transposition(NamedTuple):
    lines: int
    panel: int


@dataclass(frozen=True)
class Transpose(Routine):
    """Transposes ``vectors × lanes`` lines into a panel whose lanes are copies."""

    takes = Transposition

    vectors: int

    def emit(self, f: Function, c: Context) -> None:
        lanes, size, line = f.tile.lanes, f.tile.target.vector_bytes, f.tile.line
        pitch = self.vectors * size
        for across in f.range(self.vectors):
            for down in f.range(c.vectors):
                source = c.scratch + (c.record.lines + across * (lanes * line) + down * size)
                target = c.scratch + (c.record.panel + down * (lanes * pitch) + across * size)
                square = [(source + k * line).load() for k in range(lanes)]
                for row, x in enumerate(transpose(f, square)):
                    (target + row * pitch).store(x)


class Copying(NamedTuple):
    height: int
    width: int
    target: Matrix
    source: Matrix


@dataclass(frozen=True)
class Copy(Routine):
    """Copies or adds a strided matrix.

    Its elements are numbers or whole vectors; or, for ``sums``, the source's vectors become the target's numbers.
    If the matrices are ``located``, the first entry of a table of addresses takes each tensor's place.
    """

    takes = Copying

    add: bool
    elements: Literal["numbers", "vectors", "sums"]
    located: bool = False

    def emit(self, f: Function, c: Context) -> None:
        find = c.address if self.located else c.tensor
        sides = c.record.target, c.record.source
        starts = [(find(side.tensor) + side.offset, side.down, side.across) for side in sides]
        for i in f.range(c.record.height):
            for j in f.range(c.record.width):
                target, source = (start + (i * down + j * across) for start, down, across in starts)
                read = Pointer.load if self.elements == "vectors" else Pointer.scalar
                x = source.load().sum() if self.elements == "sums" else read(source)
                target.store(read(target) + x if self.add else x)

    def work(self, record: Copying) -> int:
        return 3 * record.height * record.width


class Bytes(NamedTuple):
    tensor: int
    offset: int
    size: int


@dataclass(frozen=True)
class Clear(Routine):
    """Zeroes a run of bytes."""

    takes = Bytes

    def emit(self, f: Function, c: Context) -> None:
        (c.tensor(c.record.tensor) + c.record.offset).clear(c.record.size)
