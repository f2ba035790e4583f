"""Matrix products with channels in the lanes. Places are those of :mod:`equifuse.backends.cpu.codegen.sweeps`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from equifuse.backends.cpu.codegen.driver import Context, Routine
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.shuffles import fold
from equifuse.backends.cpu.target import Tile

HEIGHT = 6  # Of a block of sums. Six rows of a *panel* fill three quarters of the registers.


def panel_width(tile: Tile) -> int:
    """In copies."""
    return tile.target.registers // 8 * tile.lanes


class _Block:
    """``height × width`` sums in registers."""

    def __init__(self, f: Function, height: int, width: int) -> None:
        self.f = f
        self.pieces = [(at * f.tile.itemsize, min(width - at, f.tile.lanes)) for at in range(0, width, f.tile.lanes)]
        self.sums = [[Variable(f.constant(0)) for _ in self.pieces] for _ in range(height)]

    def add(self, numbers: Sequence[Pointer], vectors: Pointer) -> None:
        """One outer product."""
        loaded = [(vectors + offset).load(lanes) for offset, lanes in self.pieces]
        for number, sums in zip(numbers, self.sums, strict=True):
            factor = number.splat()
            for total, x in zip(sums, loaded, strict=True):
                total.set(total.get() + factor * x)

    def scale(self, factor: Real) -> None:
        for total in (total for sums in self.sums for total in sums):
            total.set(total.get() * factor)

    def store(self, row: int, target: Pointer, add: bool) -> None:
        for (offset, lanes), total in zip(self.pieces, self.sums[row], strict=True):
            address = target + offset
            address.store(address.load(lanes) + total.get() if add else total.get(), lanes)


@dataclass(frozen=True)
class MixPanels(Routine):
    """``y[row, v] = c Σ_u x[row, u] w[u, v]``, for panels of ``width`` adjacent columns of ``w``.

    Record: the place of ``y``; the place of ``x`` and its stride; the place of ``w``, its strides in ``u`` and between
    panels; the depth, the number of panels, and ``c``.
    """

    width: int
    add: bool

    def emit(self, f: Function, c: Context) -> None:
        rest = c.valid - c.valid // HEIGHT * HEIGHT
        singles = rest.compare("<=", 2).select(rest, 0, rest)  # Three cost as much as a block with spare rows.
        for panel in f.range(c.record[10]):
            for row in f.range(c.valid - singles, step=HEIGHT):
                self._block(f, c, panel, row, HEIGHT)
            for row in f.range(c.valid, start=c.valid - singles):
                self._block(f, c, panel, row, 1)

    def _block(self, f: Function, c: Context, panel: Int, first: Int, height: int) -> None:
        y_table, y, x_table, x, x_stride, w_table, w, w_stride, advance, depth = (c.record[k] for k in range(10))
        rows = [c.address(x_table, (first + j).intrinsic("smin", c.valid - 1)) for j in range(height)]
        at, weights = Variable(x), Variable(c.address(w_table) + (w + panel * advance))
        block = _Block(f, height, self.width)
        for _ in f.range(depth):
            block.add([row + at.get() for row in rows], weights.get())
            at.set(at.get() + x_stride)
            weights.set(weights.get() + w_stride)
        block.scale((c.record + 11 * 8).splat())
        for j in range(height):
            with f.when((first + j).compare("<", c.valid)):
                block.store(j, c.address(y_table, first + j) + (y + panel * (self.width * f.tile.itemsize)), self.add)


@dataclass(frozen=True)
class MixDots(Routine):
    """The same, with the same record, where ``w`` and ``x`` are dense in ``u``: the stride of ``w`` is then in ``v``.

    A panel is at most a vector wide, and ``tail`` is what the depth leaves of a last vector.
    """

    width: int
    add: bool
    tail: int

    def emit(self, f: Function, c: Context) -> None:
        y_table, y, x_table, x, _, w_table, w, w_stride, advance, depth, panels = (c.record[k] for k in range(11))
        size = f.tile.target.vector_bytes
        whole = depth // f.tile.lanes * size
        for panel in f.range(panels):
            weights = c.address(w_table) + (w + panel * advance)
            for row in f.range(c.valid):
                sums = [Variable(f.constant(0)) for _ in range(self.width)]
                for at, lanes in self._vectors(f, whole):
                    numbers = (c.address(x_table, row) + (x + at)).load(lanes)
                    for j, total in enumerate(sums):
                        total.set(total.get() + (weights + (w_stride * j + at)).load(lanes) * numbers)
                result = fold(f, [total.get() for total in sums]) * (c.record + 11 * 8).splat()
                target = c.address(y_table, row) + (y + panel * (self.width * f.tile.itemsize))
                target.store(target.load(self.width) + result if self.add else result, self.width)

    def _vectors(self, f: Function, whole: Int) -> Iterator[tuple[Int, int]]:
        for at in f.range(whole, step=f.tile.target.vector_bytes):
            yield at, f.tile.lanes
        if self.tail:
            yield whole, self.tail


@dataclass(frozen=True)
class OuterPanels(Routine):
    """``g[u, v] += Σ_terms c Σ_rows a[row, u] b[row, v]``, in blocks of ``height × width``.

    Record: the place of ``g`` and its stride in ``u``; the numbers of blocks, of panels and of terms. Then for each
    term: the place of ``a`` and its stride, the place of ``b``, and a factor that multiplies everything so far.
    """

    height: int
    width: int

    def emit(self, f: Function, c: Context) -> None:
        g_table, g, g_stride, blocks, panels, terms = (c.record[k] for k in range(6))
        for column in f.range(panels * (self.width * f.tile.itemsize), step=self.width * f.tile.itemsize):
            for first in f.range(blocks * self.height, step=self.height):
                block = _Block(f, self.height, self.width)
                for number in f.range(terms):
                    term = c.record + (number * 6 + 6) * 8
                    a_table, a, a_stride, b_table, b = (term[k] for k in range(5))
                    offsets, b = [a + (first + j) * a_stride for j in range(self.height)], b + column
                    for row in f.range(c.valid):
                        numbers = c.address(a_table, row)
                        block.add([numbers + offset for offset in offsets], c.address(b_table, row) + b)
                    block.scale((term + 5 * 8).splat())
                for j in range(self.height):
                    block.store(j, c.address(g_table) + (g + (first + j) * g_stride + column), add=True)
