"""Softmax attention within groups of rows, and its gradients.

Queries lie in the lanes, so a softmax needs no sum across lanes. The weights of one *span* of queries lie in scratch
memory, key by key, and nothing of the size of all pairs is ever stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.mathlib import exp
from equifuse.backends.cpu.codegen.moves import transpose
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.target import Tile

SPAN = 64  # Queries. More would leave the first-level cache, and fewer would add to the keys' gradients more often.
GROUP_WORDS = 4  # Where a group's queries start and stop, then its keys.
_KEYS = 8  # Scored together, which hides the latency of a multiply-add.
_ACCUMULATORS, _PANEL = 12, 3  # Vectors of a weighted sum that stay in registers, and how many of them share a row.


class Frame(IntEnum):
    """The words that describe one call. The addresses of the tensors follow them."""

    GROUPS = 0
    COUNT = 1
    SCALE = 2
    PARALLEL_FOR = 3
    PARTS = 4
    WORKSPACE = 5
    SCRATCH_BYTES = 6  # Of each part.
    TENSORS = 7


class _Rows(NamedTuple):
    """One head of consecutive rows."""

    first: Pointer
    stride: int
    length: Int

    def row(self, i: Int) -> Pointer:
        """Past the end, the last row."""
        return self.first + i.intrinsic("smin", self.length - 1) * self.stride


@dataclass(frozen=True)
class Attention(Code):
    """On dense ``(rows, heads, width)`` tensors: ``y`` from ``q, k, v``, or ``dq, dk, dv`` from ``q, k, v, dy``.

    With ``shared_keys``, ``k`` and ``v`` have one head, though their gradients have all. ``dk`` and ``dv`` must start
    at zero. Every query lies in one group, and no key in two.
    """

    heads: int
    width: int
    shared_keys: bool
    backward: bool

    def scratch_bytes(self, keys: Any, tile: Tile) -> Any:
        """For groups of at most this many keys, as a number or in a register."""
        return (keys + _KEYS) * (2 * SPAN * tile.itemsize) + self.width * tile.target.vector_bytes

    def define(self, module: Any, name: str, tile: Tile) -> None:
        run_parts = self._run_parts(Function(module, f"{name}_parts", "iip", tile))
        f = Function(module, name, "p", tile, returns=True)
        (frame,) = f.args
        parts = frame[Frame.PARTS]
        with f.when(parts.compare("==", 1)):
            Pointer(f, run_parts.value).invoke(f.integer(0), parts, frame)
        with f.when(parts.compare(">", 1)):
            frame[Frame.PARALLEL_FOR].pointer().invoke(f.integer(0), parts, f.integer(1), run_parts, frame)
        f.finish(f.integer(0))

    def _run_parts(self, f: Function) -> Pointer:
        begin, end, frame = f.args
        count, parts = frame[Frame.COUNT], frame[Frame.PARTS]
        # The parts take turns at whole groups, since neighbouring heads share cache lines. A few groups are cut up.
        cuts = count.compare("<", parts * 4).select(parts, 1, parts)
        for part in f.range(end, start=begin):
            scratch = frame[Frame.WORKSPACE].pointer() + part * frame[Frame.SCRATCH_BYTES]
            for turn in f.range((count * cuts - part + parts - 1) // parts):
                task = turn * parts + part
                group = frame[Frame.GROUPS].pointer() + task // cuts * (8 * GROUP_WORDS)
                cut = task.binary("srem", cuts)
                for head in f.range((cut + 1) * self.heads // cuts, start=cut * self.heads // cuts):
                    for start in f.range(group[1], start=group[0], step=SPAN):
                        self._span(f, frame, scratch, group, head, start)
        return f.finish()

    def _span(self, f: Function, frame: Pointer, scratch: Pointer, group: Pointer, head: Int, start: Int) -> None:
        size = self.width * f.tile.itemsize

        def rows(tensor: int, start: Int, length: Int, shared: bool = False) -> _Rows:
            stride = size if shared else self.heads * size
            offset = start * stride if shared else start * stride + head * size
            return _Rows(frame[Frame.TENSORS + tensor].pointer() + offset, stride, length)

        queries, keys = (group[1] - start).intrinsic("smin", SPAN), group[3] - group[2]
        q = rows(0, start, queries)
        k, v = (rows(tensor, group[2], keys, self.shared_keys) for tensor in (1, 2))
        span = _Span(f, self.width, scratch, keys, (frame + 8 * Frame.SCALE).splat())
        for first in f.range(queries, step=f.tile.lanes):
            span.dots(span.weights, first, q, k)
            span.softmax(first)
            if self.backward:
                span.dots(span.slopes, first, rows(3, start, queries), v)
                span.softmax_backward(first)
        if self.backward:
            span.sum_over_keys(rows(4, start, queries), span.slopes, k)
            span.add_over_queries(rows(5, group[2], keys), span.slopes, q)
            span.add_over_queries(rows(6, group[2], keys), span.weights, rows(3, start, queries))
        else:
            span.sum_over_keys(rows(3, start, queries), span.weights, v)


class _Span:
    """Scratch memory: a vector of queries, transposed; then ``weights`` and ``slopes``, each ``(keys, SPAN)``."""

    def __init__(self, f: Function, width: int, scratch: Pointer, keys: Int, scale: Real) -> None:
        self.f, self.width, self.keys, self.scale = f, width, keys, scale
        self.pitch = SPAN * f.tile.itemsize
        self.columns = scratch
        self.weights = scratch + width * f.tile.target.vector_bytes
        self.slopes = self.weights + (keys + _KEYS) * self.pitch

    def at(self, table: Pointer, key: Int, query: Int) -> Pointer:
        return table + (key * self.pitch + query * self.f.tile.itemsize)

    def dots(self, table: Pointer, first: Int, left: _Rows, right: _Rows) -> None:
        """``table[j, i] = left[i] · right[j]``, for one vector of ``i``."""
        f, lanes, itemsize = self.f, self.f.tile.lanes, self.f.tile.itemsize
        size, count = f.tile.target.vector_bytes, min(lanes, self.width)
        for start in f.range(self.width, step=lanes):
            column = start.intrinsic("smin", self.width - count)
            square = [(left.row(first + lane) + column * itemsize).load(count) for lane in range(lanes)]
            for offset, x in enumerate(transpose(f, square)[:count]):
                (self.columns + (column + offset) * size).store(x)
        for key in f.range(self.keys, step=_KEYS):
            rows = [right.row(key + j) for j in range(_KEYS)]
            sums = [Variable(f.constant(0)) for _ in rows]
            for column in f.range(self.width):
                x = (self.columns + column * size).load()
                for row, total in zip(rows, sums, strict=True):
                    total.set(total.get() + (row + column * itemsize).splat() * x)
            for j, total in enumerate(sums):
                self.at(table, key + j, first).store(total.get())

    def softmax(self, first: Int) -> None:
        f = self.f
        largest, total = Variable(f.constant(-math.inf)), Variable(f.constant(0))
        for key in f.range(self.keys):
            place = self.at(self.weights, key, first)
            place.store(score := place.load() * self.scale)
            largest.set((score - largest.get()).where(">", 0.0, score, largest.get()))
        for key in f.range(self.keys):
            place = self.at(self.weights, key, first)
            place.store(weight := exp(place.load() - largest.get()))
            total.set(total.get() + weight)
        factor = 1.0 / total.get()
        for key in f.range(self.keys):
            place = self.at(self.weights, key, first)
            place.store(place.load() * factor)

    def softmax_backward(self, first: Int) -> None:
        """Turns the slopes in the weights into those in the dot products."""
        mean = Variable(self.f.constant(0))
        for key in self.f.range(self.keys):
            mean.set(mean.get() + self.at(self.weights, key, first).load() * self.at(self.slopes, key, first).load())
        for key in self.f.range(self.keys):
            slope = self.at(self.slopes, key, first)
            slope.store((slope.load() - mean.get()) * self.at(self.weights, key, first).load() * self.scale)

    def sum_over_keys(self, target: _Rows, table: Pointer, source: _Rows) -> None:
        """``target[i] = Σ_j table[j, i] source[j]``."""
        self._weighted(target, lambda i, j: self.at(table, j, i), source, add=False)

    def add_over_queries(self, target: _Rows, table: Pointer, source: _Rows) -> None:
        """``target[j] += Σ_i table[j, i] source[i]``."""
        self._weighted(target, lambda j, i: self.at(table, j, i), source, add=True)

    def _weighted(self, target: _Rows, weight: Callable[[Int, Int], Pointer], source: _Rows, add: bool) -> None:
        """Rows past the end repeat the last, and the last two vectors overlap. So all are read before any is stored."""
        f, lanes = self.f, self.f.tile.lanes
        count = min(lanes, self.width)
        offsets = [min(start, self.width - count) * f.tile.itemsize for start in range(0, self.width, lanes)]
        for stop in range(len(offsets), 0, -_PANEL):
            panel = offsets[max(stop - _PANEL, 0) : stop]
            height = min(_ACCUMULATORS // len(panel), _KEYS)
            for first in f.range(target.length, step=height):
                rows = [(first + i).intrinsic("smin", target.length - 1) for i in range(height)]
                places = [[target.first + (row * target.stride + offset) for offset in panel] for row in rows]
                sums = [[Variable(p.load(count) if add else f.constant(0)) for p in line] for line in places]
                for term in f.range(source.length):
                    vectors = [(source.first + (term * source.stride + offset)).load(count) for offset in panel]
                    for row, totals in zip(rows, sums, strict=True):
                        factor = weight(row, term).splat()
                        for total, x in zip(totals, vectors, strict=True):
                            total.set(total.get() + factor * x)
                for line, totals in zip(places, sums, strict=True):
                    for place, total in zip(line, totals, strict=True):
                        place.store(total.get(), count)
