"""Softmax attention within groups of rows, and its gradients.

Queries lie in the lanes, so a softmax needs no sum across lanes. The weights of one *span* of queries lie in scratch
memory, key by key, and nothing of the size of all pairs is ever stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.frames import CACHE_LINE, Number
from equifuse.backends.cpu.codegen.mathlib import exp
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.shuffles import transpose
from equifuse.backends.cpu.target import Tile, rounded_up

SPAN = 64  # Queries. More would leave the first-level cache, and fewer would add to the keys' gradients more often.
GROUP_WORDS = 4  # Where a group's queries start and stop, then its keys.
_WIDE = 2  # Vectors in one row of a block of sums, so that each broadcast number feeds two multiply-adds.
_TALLEST = 8  # Rows of such a block. More would not find registers for their addresses.


class AttentionWord(IntEnum):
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
        """The address of row ``i``. Past the end, it is that of the last row."""
        return self.first + i.min(self.length - 1) * self.stride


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

    def scratch_bytes(self, keys: Number, tile: Tile) -> Number:
        """The scratch memory that one thread needs, for groups of at most this many keys."""
        row = _whole_lines(self.width * tile.itemsize)
        for_each_key = 2 * (SPAN * tile.itemsize + row)
        fixed = self.width * _WIDE * tile.target.vector_bytes + SPAN * (tile.itemsize + 2 * row)
        return (keys + _TALLEST) * for_each_key + _whole_lines(fixed)

    def define(self, module: ir.Module, name: str, tile: Tile) -> None:
        run_parts = self._run_parts(Function(module, f"{name}_parts", "iip", tile))
        f = Function(module, name, "p", tile, returns=True)
        (frame,) = f.args
        parts = frame[AttentionWord.PARTS]
        with f.when(parts.compare("==", 1)):
            Pointer(f, run_parts.value).invoke(f.integer(0), parts, frame)
        with f.when(parts.compare(">", 1)):
            frame[AttentionWord.PARALLEL_FOR].pointer().invoke(f.integer(0), parts, f.integer(1), run_parts, frame)
        f.finish(f.integer(0))

    def _run_parts(self, f: Function) -> Pointer:
        begin, end, frame = f.args
        count, parts = frame[AttentionWord.COUNT], frame[AttentionWord.PARTS]
        # The parts take turns at whole groups, since neighbouring heads share cache lines. A few groups are cut up,
        # but into no more cuts than they have heads: an empty cut would leave the same parts idle in every turn.
        cuts = count.compare("<", parts * 4).select(parts.min(self.heads), 1, parts)
        for part in f.range(end, start=begin):
            scratch = frame[AttentionWord.WORKSPACE].pointer() + part * frame[AttentionWord.SCRATCH_BYTES]
            for turn in f.range((count * cuts - part + parts - 1) // parts):
                task = turn * parts + part
                group = frame[AttentionWord.GROUPS].pointer() + task // cuts * (8 * GROUP_WORDS)
                cut = task % cuts
                for head in f.range((cut + 1) * self.heads // cuts, start=cut * self.heads // cuts):
                    for start in f.range(group[1], start=group[0], step=SPAN):
                        self._span(f, frame, scratch, group, head, start)
        return f.finish()

    def _span(self, f: Function, frame: Pointer, scratch: Pointer, group: Pointer, head: Int, start: Int) -> None:
        """Emit the work on one head of the span of queries that begins at ``start``."""
        size = self.width * f.tile.itemsize

        def rows(tensor: int, start: Int, length: Int, shared: bool = False) -> _Rows:
            stride = size if shared else self.heads * size
            offset = start * stride if shared else start * stride + head * size
            return _Rows(frame[AttentionWord.TENSORS + tensor].pointer() + offset, stride, length)

        queries = (group[1] - start).min(SPAN)
        keys = group[3] - group[2]
        span = _Span(f, self.width, scratch, keys, (frame + 8 * AttentionWord.SCALE).splat())
        k, v = (span.copied(rows(tensor, group[2], keys, self.shared_keys), keys + _TALLEST) for tensor in (1, 2))
        q, last = rows(0, start, queries), rows(3, start, queries)  # The last is y, or in a backward pass dy.
        if not self.backward:
            for first, vectors in _columns(f, queries):
                span.weigh(first, vectors, q, k)
            span.sum_over_keys(last, span.weights, v, span.factors)
            return
        q, dy = span.copied(q, SPAN), span.copied(last, SPAN)
        for first, vectors in _columns(f, queries):
            span.weigh(first, vectors, q, k)
            span.differentiate(first, vectors, dy, v)
        span.sum_over_keys(rows(4, start, queries), span.slopes, k)
        span.add_over_queries(rows(5, group[2], keys), span.slopes, q)
        span.add_over_queries(rows(6, group[2], keys), span.weights, dy)


def _whole_lines(size: int) -> int:
    return rounded_up(size, CACHE_LINE)


def _columns(f: Function, queries: Int) -> Iterator[tuple[Int, int]]:
    """A run-time loop over the queries: the first of some, and how many vectors they fill."""
    step = _WIDE * f.tile.lanes
    in_pairs = (queries + (f.tile.lanes - 1)) // step * step
    for first in f.range(in_pairs, step=step):
        yield first, _WIDE
    with f.when(in_pairs.compare("<", queries)):
        yield in_pairs, 1


class _Span:
    """The work on one head of up to ``SPAN`` queries, and its scratch memory.

    ``weights`` and ``slopes``, the gradients of the scores, are ``(keys, SPAN)``.
    ``factors`` holds 1 over each query's sum of weights.
    """

    def __init__(self, f: Function, width: int, scratch: Pointer, keys: Int, scale: Real) -> None:
        self.f, self.width, self.keys, self.scale = f, width, keys, scale
        self.pitch, self.free = SPAN * f.tile.itemsize, scratch
        self.columns = self._take(width * _WIDE * f.tile.target.vector_bytes)
        self.factors = self._take(self.pitch)
        self.weights, self.slopes = (self._take((keys + _TALLEST) * self.pitch) for _ in range(2))

    def _take(self, size: Int | int) -> Pointer:
        start, self.free = self.free, self.free + size
        return start

    def _height(self, vectors: int) -> int:
        """The rows of a block of sums. A quarter of the registers hold operands."""
        return min(self.f.tile.target.registers * 3 // 4 // vectors, _TALLEST)

    def _row_vectors(self) -> tuple[list[int], int]:
        """Where each vector of a row starts, and how many numbers each has. The last two may overlap."""
        lanes = self.f.tile.lanes
        count = min(lanes, self.width)
        starts = [min(start, self.width - count) for start in range(0, self.width, lanes)]
        return [start * self.f.tile.itemsize for start in starts], count

    def at(self, table: Pointer, key: Int | int, query: Int) -> Pointer:
        return table + (query * self.f.tile.itemsize + key * self.pitch)

    def copied(self, rows: _Rows, room: Int | int) -> _Rows:
        """Copy the rows side by side. In their tensor they lie all heads apart, and would evict each other."""
        stride = _whole_lines(self.width * self.f.tile.itemsize)
        offsets, count = self._row_vectors()
        first = self._take(room * stride)
        for i in self.f.range(rows.length):
            for offset in offsets:
                target = first + (i * stride + offset)
                source = rows.first + (i * rows.stride + offset)
                target.store(source.load(count), count)
        return _Rows(first, stride, rows.length)

    def weigh(self, first: Int, vectors: int, q: _Rows, k: _Rows) -> None:
        """Write the weights and the factors of some vectors of queries."""
        f = self.f
        queries = [first + i * self.f.tile.lanes for i in range(vectors)]
        largest = [Variable(f.constant(-math.inf)) for _ in queries]
        for scores in self._dots(self.weights, queries, q, k, self.scale):
            for most, score in zip(largest, scores, strict=True):
                most.set(score.where(">", most.get(), score, most.get()))  # type: ignore[arg-type]
        totals = [Variable(f.constant(0)) for _ in queries]
        for key in f.range(self.keys):
            for query, most, total in zip(queries, largest, totals, strict=True):
                place = self.at(self.weights, key, query)
                place.store(weight := exp(place.load() - most.get()))
                total.set(total.get() + weight)
        for query, total in zip(queries, totals, strict=True):  # A query without keys gets zero.
            self.at(self.factors, 0, query).store(total.get().where("==", 0.0, 0.0, 1.0 / total.get()))

    def differentiate(self, first: Int, vectors: int, dy: _Rows, v: _Rows) -> None:
        """Write the slopes in the dot products of queries and keys, and make the weights sum to 1."""
        f = self.f
        queries = [first + i * self.f.tile.lanes for i in range(vectors)]
        for _ in self._dots(self.slopes, queries, dy, v):
            pass
        factors = [self.at(self.factors, 0, i).load() for i in queries]
        means = [Variable(f.constant(0)) for _ in queries]
        for key in f.range(self.keys):
            for query, factor, mean in zip(queries, factors, means, strict=True):
                place = self.at(self.weights, key, query)
                place.store(weight := place.load() * factor)
                mean.set(mean.get() + weight * self.at(self.slopes, key, query).load())
        for key in f.range(self.keys):
            for query, mean in zip(queries, means, strict=True):
                slope = self.at(self.slopes, key, query)
                slope.store((slope.load() - mean.get()) * self.at(self.weights, key, query).load() * self.scale)

    def _dots(
        self, table: Pointer, queries: Sequence[Int], left: _Rows, right: _Rows, scale: Real | None = None
    ) -> Iterator[list[Real]]:
        """``table[j, i] = scale left[i] · right[j]``, for the vectors of ``i`` that start at ``queries``.

        It is a run-time loop, which gives each ``j``'s vectors as they are stored. The last ``j`` may come again.
        """
        f, lanes, itemsize = self.f, self.f.tile.lanes, self.f.tile.itemsize
        size, count = f.tile.target.vector_bytes, min(lanes, self.width)
        for vector in f.range(len(queries)):  # First transpose the left rows, so that they lie in the lanes.
            for start in f.range(self.width, step=lanes):
                column = start.min(self.width - count)
                first = queries[0] + vector * lanes
                square = [(left.row(first + lane) + column * itemsize).load(count) for lane in range(lanes)]
                for offset, x in enumerate(transpose(f, square)[:count]):
                    target = self.columns + ((column + offset) * _WIDE + vector) * size
                    target.store(x if scale is None else x * scale)
        height = self._height(len(queries))
        for key in f.range(self.keys, step=height):
            rows = [right.row(key + j) for j in range(height)]
            sums = [[Variable(f.constant(0)) for _ in queries] for _ in rows]
            for column in f.range(self.width):
                line = [(self.columns + (column * _WIDE + i) * size).load() for i in range(len(queries))]
                _add_products(sums, [row + column * itemsize for row in rows], line)
            for j, totals in enumerate(sums):
                for query, total in zip(queries, totals, strict=True):
                    self.at(table, key + j, query).store(total.get())
                yield [total.get() for total in totals]

    def sum_over_keys(self, target: _Rows, table: Pointer, source: _Rows, factors: Pointer | None = None) -> None:
        """``target[i] = factors[i] Σ_j table[j, i] source[j]``."""
        self._weighted(target, lambda i, j: self.at(table, j, i), source, False, factors)

    def add_over_queries(self, target: _Rows, table: Pointer, source: _Rows) -> None:
        """``target[j] += Σ_i table[j, i] source[i]``."""
        self._weighted(target, lambda j, i: self.at(table, j, i), source, True, None)

    def _weighted(
        self, target: _Rows, weight: Callable[[Int, Int], Pointer], source: _Rows, add: bool, factors: Pointer | None
    ) -> None:
        """Set each row ``i`` of the target to ``Σ_j weight(i, j) source[j]``, or add that to it.

        Rows past the end repeat the last, and the last two vectors overlap. So all are read before any is stored.
        """
        f = self.f
        offsets, count = self._row_vectors()
        # Panels are pairs of vectors. An odd one joins the last pair, so the two that overlap stay together.
        starts = range(0, max(len(offsets) - 1, 1), _WIDE)
        for start, stop in zip(starts, [*starts[1:], len(offsets)], strict=True):
            panel = offsets[start:stop]
            height = self._height(len(panel))
            for first in f.range(target.length, step=height):
                rows = [(first + i).min(target.length - 1) for i in range(height)]
                places = [[target.first + (row * target.stride + offset) for offset in panel] for row in rows]
                sums = [[Variable(p.load(count) if add else f.constant(0)) for p in line] for line in places]
                for term in f.range(source.length):
                    line = [(source.first + (term * source.stride + offset)).load(count) for offset in panel]
                    _add_products(sums, [weight(row, term) for row in rows], line)
                for row, own_places, totals in zip(rows, places, sums, strict=True):
                    for place, total in zip(own_places, totals, strict=True):
                        x = total.get() if factors is None else total.get() * self.at(factors, 0, row).splat()
                        place.store(x, count)


def _add_products(sums: Sequence[Sequence[Variable[Real]]], numbers: Sequence[Pointer], line: Sequence[Real]) -> None:
    """``sums[j][i] += numbers[j] line[i]``."""
    for number, totals in zip(numbers, sums, strict=True):
        factor = number.splat()
        for total, x in zip(totals, line, strict=True):
            total.set(total.get() + factor * x)
