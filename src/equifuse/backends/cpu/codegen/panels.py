"""Matrix products with channels in the lanes.

A *panel* is a run of a matrix's columns, a few vectors wide. A *block* is the sums that stay in registers while a loop
runs over the depth of a product: a few rows of one panel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.frames import CACHE_LINE
from equifuse.backends.cpu.codegen.packing import copy_run
from equifuse.backends.cpu.codegen.records import Place
from equifuse.backends.cpu.codegen.routines import Context, Divisible
from equifuse.backends.cpu.codegen.shuffles import fold
from equifuse.backends.cpu.target import Tile

HEIGHT = 6  # The rows of a block. Six rows of a panel fill three quarters of the registers.
_DOT_COLUMNS = 4  # The columns of a block of dot products.
_GATHERED_BYTES = 16 << 10  # Half of the first-level cache.
_LOW = 2  # The rows of a short last block. It waits for its multiply-adds no longer than a single row would.


def panel_width(tile: Tile) -> int:
    """The columns of a full panel."""
    return tile.target.registers // 8 * tile.lanes


class Mixing(NamedTuple):
    """The record of ``y = c x w``, where ``w`` has ``depth`` rows."""

    y: Place
    x: Place
    w: Place  # Its stride is that of the axis which is not dense.
    advance: int  # From one panel of ``w`` to the next.
    depth: int
    panels: int
    c: float


class RowProduct(NamedTuple):
    """One term of a weight gradient: ``Σ_rows a[row, u] b[row, v]``."""

    a: Place
    b: Place
    rescale: float  # Multiplies everything so far.


class Accumulating(NamedTuple):
    """The record of a part of the gradient ``g`` that is ``blocks`` high and ``panels`` wide."""

    g: Place
    blocks: int
    panels: int
    terms: list[RowProduct]


class Panels(NamedTuple):
    """Packed panels in the scratch memory."""

    offset: int
    advance: int
    number: int


class PackedProduct(NamedTuple):
    """The record of a part of the gradient ``g`` whose operands are packed."""

    g: Place
    a: Panels
    b: Panels
    terms: int  # Each panel holds the tile's rows this many times.


def _work(c: Context, weights: int) -> Int:
    """The vector operations of a tile's products with this many weights.

    Fetching the weights takes about as long as their products with one more block of rows.
    """
    return (c.valid + HEIGHT) * math.ceil(weights / c.valid.f.tile.lanes)


class _Block:
    """``height × width`` sums in registers."""

    def __init__(self, f: Function, height: int, width: int) -> None:
        self.f = f
        # The offset in bytes, and the number of lanes, of each vector in a row.
        self.vectors = [(at * f.tile.itemsize, min(width - at, f.tile.lanes)) for at in range(0, width, f.tile.lanes)]
        self.sums = [[Variable(f.constant(0)) for _ in self.vectors] for _ in range(height)]

    def add(self, numbers: Sequence[Pointer], vectors: Pointer) -> None:
        """Add the outer product of one number for each row with one row of a panel."""
        loaded = [(vectors + offset).load(lanes) for offset, lanes in self.vectors]
        for number, sums in zip(numbers, self.sums, strict=True):
            factor = number.splat()
            for total, x in zip(sums, loaded, strict=True):
                total.set(total.get() + factor * x)

    def scale(self, factor: Real) -> None:
        for sums in self.sums:
            for total in sums:
                total.set(total.get() * factor)

    def store(self, row: int, target: Pointer, add: bool) -> None:
        for (offset, lanes), total in zip(self.vectors, self.sums[row], strict=True):
            address = target + offset
            address.store(address.load(lanes) + total.get() if add else total.get(), lanes)


class _Weights(NamedTuple):
    """Some rows of one panel of a matrix."""

    start: Pointer
    stride: Int
    first: Int  # The number of the first row.
    depth: Int


@dataclass(frozen=True)
class MixPanels(Divisible):
    """``y[row, v] = c Σ_u x[row, u] w[u, v]``, for panels of ``width`` adjacent columns of ``w``.

    If it ``gathers``, the rows of ``w`` lie far apart, and it first copies as many as the first-level cache holds.
    """

    takes = Mixing

    width: int
    add: bool
    gathers: bool = False

    def slices(self, c: Context) -> tuple[Int, Int]:
        return c.record.panels, c.record.depth * _work(c, self.width)

    def emit(self, f: Function, c: Context) -> None:
        for panel in f.range(c.slices[1], start=c.slices[0]):
            start = c.find(c.record.w) + panel * c.record.advance
            whole = _Weights(start, c.record.w.stride, f.integer(0), c.record.depth)
            for weights in self._gathered(f, c, whole) if self.gathers else [whole]:
                rest = c.valid % HEIGHT
                # The rows for a short last block. More would cost as much as a full block with spare rows.
                last = rest.compare("<=", _LOW).select(rest, 0, rest)
                for row in f.range(c.valid - last, step=HEIGHT):
                    self._block(f, c, panel, weights, row, HEIGHT)
                with f.when(last.compare(">", 0)):
                    self._block(f, c, panel, weights, c.valid - last, _LOW)

    def _gathered(self, f: Function, c: Context, whole: _Weights) -> Iterator[_Weights]:
        """A run-time loop that copies runs of the panel's rows to the stack, and yields each run.

        A tile of one block would read the copy only once, so it gets the rows where they lie.
        """
        pitch = self.width * f.tile.itemsize
        room = f.words((_GATHERED_BYTES + CACHE_LINE) // 8).address().aligned(CACHE_LINE).pointer()
        most = _GATHERED_BYTES // pitch
        is_reused = c.valid.compare(">", HEIGHT)
        for first in f.range(whole.depth, step=most):
            source = whole.start + first * whole.stride
            depth = (whole.depth - first).min(most)
            for row in f.range(is_reused.select(depth, 0, depth)):
                numbers = source + row * whole.stride
                copy_run(room + row * pitch, numbers, self.width)
                for offset in range(0, pitch, CACHE_LINE):
                    (numbers + (pitch + offset)).prefetch()  # The next panel's.
            start = is_reused.select(room, source, room)
            stride = is_reused.select(pitch, whole.stride, depth)
            yield _Weights(start, stride, first, depth)

    def _block(self, f: Function, c: Context, panel: Int, weights: _Weights, first: Int, height: int) -> None:
        """Compute and store ``height`` rows from ``first`` on. Spare rows repeat the last one, and are not stored."""
        x, x_stride = c.record.x, c.record.x.stride
        rows = [c.address(x.table, (first + j).min(c.valid - 1)) for j in range(height)]
        at = Variable(x.offset + weights.first * x_stride)
        w = Variable(weights.start)
        block = _Block(f, height, self.width)
        for _ in f.range(weights.depth):
            block.add([row + at.get() for row in rows], w.get())
            at.set(at.get() + x_stride)
            w.set(w.get() + weights.stride)
        block.scale(c.record.c)
        y_table = c.record.y.table
        y = c.record.y.offset + panel * (self.width * f.tile.itemsize)

        def store(add: bool) -> None:
            for j in range(height):
                with f.when((first + j).compare("<", c.valid)):
                    block.store(j, c.address(y_table, first + j) + y, add)

        if self.add or not self.gathers:
            store(self.add)
            return
        with f.when(weights.first.compare("==", 0)):
            store(add=False)
        with f.when(weights.first.compare(">", 0)):  # Later runs add to the first one's results.
            store(add=True)


@dataclass(frozen=True)
class MixDots(Divisible):
    """The product of :class:`MixPanels` as dot products, for a ``w`` and an ``x`` that are both dense in ``u``.

    A panel is at most a vector wide, and ``tail`` is what the depth leaves of a last vector.
    """

    takes = Mixing

    width: int
    add: bool
    tail: int

    def slices(self, c: Context) -> tuple[Int, Int]:
        return c.record.panels, c.record.depth * _work(c, self.width)

    def emit(self, f: Function, c: Context) -> None:
        # Several rows share each load of the weights, in blocks whose sums fill three quarters of the registers.
        width = min(_DOT_COLUMNS, self.width)
        height = f.tile.target.registers * 3 // 4 // _DOT_COLUMNS if self.width == f.tile.lanes else 1
        together = c.valid // height * height if height > 1 else f.integer(0)  # The rows that fill whole blocks.
        for panel in f.range(c.slices[1], start=c.slices[0]):
            weights = c.find(c.record.w) + panel * c.record.advance
            blocks = Variable(f.integer(0))  # How many of this panel are done.
            first_rows = f.range(together, step=height) if height > 1 else ()
            for row in first_rows:
                for column in f.range(self.width, step=width):
                    # Each of the first blocks fetches one column of the next panel, which may lie in main memory.
                    following = weights + (c.record.advance + blocks.get() * c.record.w.stride)
                    ahead = blocks.get().compare("<", self.width).select(following, weights, weights)
                    blocks.set(blocks.get() + 1)
                    self._block(f, c, panel, row, column, height, width, ahead)
            for row in f.range(c.valid, start=together):
                self._block(f, c, panel, row, f.integer(0), 1, self.width, None)

    def _block(
        self, f: Function, c: Context, panel: Int, row: Int, column: Int, height: int, width: int, ahead: Pointer | None
    ) -> None:
        """Compute and store ``height × width`` dot products, and meanwhile prefetch the weights at ``ahead``."""
        stride, lanes = c.record.w.stride, f.tile.lanes
        weights = c.find(c.record.w) + (panel * c.record.advance + column * stride)
        rows = [c.find(c.record.x, row + i) for i in range(height)]
        sums = [Variable(f.constant(0)) for _ in range(height * width)]
        for at, count in self._vectors(f, c.record.depth // lanes * f.tile.target.vector_bytes):
            numbers = [(x + at).load(count) for x in rows]
            for j in range(width):
                weight = (weights + (stride * j + at)).load(count)
                for total, x in zip(sums[j::width], numbers, strict=True):
                    total.set(total.get() + weight * x)
            if ahead:
                (ahead + at).prefetch()
        # Folding adds up the lanes of each sum, and leaves the totals of several rows side by side in one vector.
        rows_per_vector = lanes // width
        for first in range(0, height, rows_per_vector):
            group = sums[first * width : (first + rows_per_vector) * width]
            results = fold(f, [total.get() for total in group]) * c.record.c
            for i in range(len(group) // width):
                result = results.shuffle(results, [(i * width + lane) % lanes for lane in range(lanes)])
                target = c.find(c.record.y, row + (first + i)) + (panel * self.width + column) * f.tile.itemsize
                target.store(target.load(width) + result if self.add else result, width)

    def _vectors(self, f: Function, whole: Int) -> Iterator[tuple[Int, int]]:
        """The offset and the number of lanes of each vector along the depth."""
        for at in f.range(whole, step=f.tile.target.vector_bytes):
            yield at, f.tile.lanes
        if self.tail:
            yield whole, self.tail


@dataclass(frozen=True)
class OuterPanels(Divisible):
    """``g[u, v] += Σ_terms c Σ_rows a[row, u] b[row, v]``, in blocks of ``height × width``."""

    takes = Accumulating

    height: int
    width: int

    def slices(self, c: Context) -> tuple[Int, Int]:
        return c.record.blocks, c.record.panels * c.record.terms.count * _work(c, self.height * self.width)

    def emit(self, f: Function, c: Context) -> None:
        size, g = self.width * f.tile.itemsize, c.record.g
        for first in f.range(c.slices[1] * self.height, start=c.slices[0] * self.height, step=self.height):
            for column in f.range(c.record.panels * size, step=size):
                block = _Block(f, self.height, self.width)
                for term in c.record.terms:
                    a_table, b_table = term.a.table, term.b.table
                    b = term.b.offset + column
                    offsets = [term.a.offset + (first + j) * term.a.stride for j in range(self.height)]
                    for row in f.range(c.valid):
                        numbers = c.address(a_table, row)
                        block.add([numbers + offset for offset in offsets], c.address(b_table, row) + b)
                    block.scale(term.rescale)
                corner, stride = c.find(g) + column, g.stride
                for j in range(self.height):
                    block.store(j, corner + (first + j) * stride, add=True)


@dataclass(frozen=True)
class OuterPacked(Divisible):
    """The sum of :class:`OuterPanels` from packed operands, whose panels are ``height`` and ``width`` wide."""

    takes = PackedProduct

    height: int
    width: int

    def slices(self, c: Context) -> tuple[Int, Int]:
        return c.record.a.number, c.record.b.number * c.record.terms * _work(c, self.height * self.width)

    def emit(self, f: Function, c: Context) -> None:
        itemsize, a, b = f.tile.itemsize, c.record.a, c.record.b
        depth, stride = c.record.terms * c.valid, c.record.g.stride
        for number in f.range(c.slices[1], start=c.slices[0]):
            for panel in f.range(b.number):
                corner = c.find(c.record.g) + (number * self.height * stride + panel * (self.width * itemsize))
                for j in range(self.height):  # A large gradient lies outside the cache.
                    for offset in range(0, self.width * itemsize, CACHE_LINE):
                        (corner + (stride * j + offset)).prefetch()
                left = Variable(c.scratch + (a.offset + number * a.advance))
                right = Variable(c.scratch + (b.offset + panel * b.advance))
                block = _Block(f, self.height, self.width)
                for _ in f.range(depth):
                    block.add([left.get() + j * itemsize for j in range(self.height)], right.get())
                    left.set(left.get() + self.height * itemsize)
                    right.set(right.get() + self.width * itemsize)
                for j in range(self.height):
                    block.store(j, corner + stride * j, add=True)
