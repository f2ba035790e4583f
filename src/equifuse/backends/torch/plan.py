"""From a program to a graph of PyTorch calls, one bundle of alike strips after another."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from equifuse.backends.strips import Column, Lowered, Mixes, Polynomial, Strip
from equifuse.backends.torch import mixes, outputs, rows, species, tables
from equifuse.backends.torch.bundles import ARGUMENTS, Bundle, Place, alike, gather, terms
from equifuse.backends.torch.functions import FUNCTIONS, Normalize, normalize
from equifuse.backends.torch.graph import Constant, Input, Node, Operand, Schedule, merged
from equifuse.backends.torch.indexing import grid, put, reshaped, strided, take, window
from equifuse.backends.torch.lowering import lower
from equifuse.backends.torch.rewrites import rewrite
from equifuse.program.ops import Map, Positions, Put, Shared, Take, progression
from equifuse.program.program import Argument, Program
from equifuse.program.view import View

# From this many alike slices of one bundle on, such as attention heads, they are copied into one.
_SLICES = 6
_WIDE_SLICE = 16  # Such slices of one strip, as the weights of paths are, have unlike users and stay apart.
# From this many products with one bundle on, their other factors are copied into one.
_JOINED = 4

Sources = dict[tuple[Bundle, ...], list[Any]]  # For each bundle or pair of them, the entries of a table.


def plan(program: Program, is_eager: bool, needs_gradients: bool) -> Schedule:
    """The schedule of a program. Unless ``is_eager``, it holds only functional operations."""
    planner = _Planner(program.arguments, lower(program))
    results = merged([planner.output(y, i) for i, y in enumerate(program.results, start=len(program.arguments))])
    if is_eager:
        rewrite(results, needs_gradients)
    return Schedule(results, ARGUMENTS + len(program.arguments))


class _Planner:
    """Gives each strip a place in a bundle, and so builds the graph of calls."""

    def __init__(self, arguments: Sequence[Argument], lowered: Lowered) -> None:
        self.arguments, self.lowered = arguments, lowered
        self.places: dict[Strip, Place] = {}
        read_again = {arg for x in lowered.strips for arg in x.args}
        # The results that are mixed in the layout of the arguments, with no transposition.
        self.in_rows = {x for _, x in lowered.writes if x not in read_again and mixes.is_narrow(x)}
        self.read_arguments()
        for group in alike(lowered.strips, self.places):
            self.places.update(zip(group, self.evaluate(group), strict=True))

    def read_arguments(self) -> None:
        """Make the bundles of the per-row arguments.

        One that reaches a matrix product with shared weights is packed, and its other users run faster on that too.
        """
        to_pack: set[Strip] = set()
        for x in reversed(self.lowered.strips):
            is_repeat = isinstance(x.op, Take) and grid(x.op.positions)
            is_product = isinstance(x.op, Mixes) and x not in self.in_rows and not mixes.is_chosen(x)
            if not is_repeat and (x in to_pack or is_product):
                to_pack.update(x.args)
        reads = {(x.op.argument, x.op.start): x for x in self.lowered.strips if isinstance(x.op, Column)}
        for position, argument in enumerate(self.arguments):
            matrix = reshaped(Input(ARGUMENTS + position), (-1, argument.size))
            for span, columns in rows.spans_of(argument.blocks or ()):
                strips = [reads.get((position, column)) for column in columns]
                span = span._replace(packed=not to_pack.isdisjoint(strips))
                node = Node(rows.bundle_in, window(matrix, 1, argument.size, columns[0], columns[0] + span.size), span)
                bundle = Bundle(node, span.dim, span.copies, True, interleaved=span.interleaved and not span.packed)
                self.places |= {x: Place(bundle, k) for k, x in enumerate(strips) if x is not None}

    def evaluate(self, group: list[Strip]) -> list[Place]:
        """Add the calls that compute a group of alike strips, and return where each then lies."""
        first, dim = group[0], len(group)
        match first.op:
            case Shared():
                return self.vectors([x.op.vector for x in group if isinstance(x.op, Shared)])
            case Take():
                return self.takes(group)
            case Mixes():
                result = mixes.mixed(group, self.places, self.stacked, self.in_rows.issuperset(group))
            case Polynomial():
                result = self.polynomial(group)
            case Normalize(eps=eps):
                (x,) = self.operands(group)
                result = x.derived(Node(normalize, x.node, eps))
            case Map(function):
                operands = self.operands(group)
                node = Node(FUNCTIONS[function], *(x.node for x in operands))
                result = Bundle(node, dim, first.copies, any(x.varies for x in operands))
            case Put(targets):
                result = _put(targets, self.operands(group), first.copies)
        return [Place(result, k) for k in range(dim)]

    def operands(self, group: Sequence[Strip]) -> list[Bundle]:
        """One bundle for each operand of the group's strips."""
        by_operand = zip(*(y.args for y in group), strict=True)
        return [gather([self.places[x] for x in strips]) for strips in by_operand]

    def vectors(self, vectors: Sequence[View]) -> list[Place]:
        """The places of vectors of weights, such as biases. If an index chooses them, each row gets its own."""
        choice = vectors[0].choice
        views = [species.all_options(vector) if choice else vector[None] for vector in vectors]
        stack, numbers = self.stacked(views)
        places = [Place(stack, numbers[view]) for view in views]
        if choice is None:
            return places
        node = Node(torch.index_select, gather(places).node, 1, species.index_of(choice))
        chosen = Bundle(node, len(places), stack.copies, varies=True)
        return [Place(chosen, k) for k in range(len(places))]

    def stacked(self, views: Sequence[View]) -> tuple[Bundle, dict[View, int]]:
        """A stack that holds these matrices of one family, and the number of each in it."""
        first, offsets = views[0], sorted({view.offset for view in views})
        start = offsets[0]
        step = math.gcd(*(offset - start for offset in offsets)) or 1
        count = (offsets[-1] - start) // step + 1
        stack = View(first.argument, (count, *first.shape), (step, *first.strides), start)
        node = strided(Input(ARGUMENTS + first.argument), self.arguments[first.argument].size, stack)
        numbers = {view: (view.offset - start) // step for view in views}
        return Bundle(node, count, first.shape[-1], varies=False), numbers

    def takes(self, group: Sequence[Strip]) -> list[Place]:
        """The places of selections of copies. Many alike ones of one bundle are made by a single call."""
        slices = {op.positions: list(run) for op, run in groupby(group, lambda x: x.op) if isinstance(op, Take)}
        copies = group[0].copies
        sources = {tuple(x.args[0] for x in run) for run in slices.values()}
        all_positions = tuple(u for positions in slices for u in positions)
        are_views = len(group) == len(slices) and progression(all_positions) is not None  # Of one strip, in order.
        stay_apart = are_views and copies >= _WIDE_SLICE
        if len(slices) >= _SLICES and len(sources) == 1 and not stay_apart:
            (x,) = self.operands(next(iter(slices.values())))
            node = Node(_cut, take(x.node, 2, x.copies, all_positions), copies)
            results = [x.derived(node, len(group), copies)]
        else:
            results = [_take(self.operands(run)[0], positions) for positions, run in slices.items()]
        return [Place(result, k) for result in results for k in range(result.dim)]

    def polynomial(self, group: Sequence[Strip]) -> Bundle:
        """Sums of products, as one sparse table for each bundle, and each pair of bundles, that the terms read."""
        dim, copies = len(group), group[0].copies
        by_sources: Sources = defaultdict(list)
        for k, y in enumerate(group):
            for c, factors in terms(y, self.places):
                by_sources[tuple(p.bundle for p in factors)].append((k, *(p.strip for p in factors), c))
        by_sources = _with_joined_sources(by_sources)
        numbers = [0.0] * dim
        for k, c in by_sources.pop((), ()):
            numbers[k] += c
        constant = Constant(tuple(numbers), (dim, 1, 1))
        if not by_sources:
            return Bundle(Node(Tensor.expand, constant, (dim, 1, copies)), dim, copies, varies=False)
        parts = []
        for sources, table in by_sources.items():
            x, *other = sources
            parts.append(tables.product(tuple(table), x, other[0], dim) if other else tables.project(table, x, dim))
        node = tables.combine(parts)
        has_constant = any(constant.data)
        first_coefficients, first_part = parts[0]
        if has_constant and len(parts) == 1 and len(set(first_coefficients)) == 1:  # One call, as in ``mean + eps``.
            node = Node(tables.add, constant, first_part, first_coefficients[0])
        elif has_constant:
            node = Node(torch.add, node, constant if len(set(constant.data)) > 1 else constant.data[0])
        result = Bundle(node, dim, copies, any(x.varies for sources in by_sources for x in sources))
        if other and len(parts) == 1 and not has_constant:  # A single product.
            result.factors = tables.as_scaling(tuple(table), x, other[0], dim)
        return result

    def output(self, y: Argument, position: int) -> Node:
        if y.per_row:
            writes = self.lowered.writes
            return outputs.per_row(y, {to.start: self.places[x] for to, x in writes if to.argument == position})
        sums = [each for each in self.lowered.accumulations if each.matrix.argument == position and each.matrix.size]
        return outputs.shared(y, sums, self.places)


def _with_joined_sources(by_sources: Sources) -> Sources:
    """Where one bundle multiplies many others, as coefficients do, those are joined, and all is one product."""
    counts = Counter(x for sources in by_sources if len(set(sources)) == 2 for x in sources)
    if not counts or max(counts.values()) < _JOINED:
        return by_sources
    common = max(counts, key=counts.__getitem__)
    rest: Sources = {}
    places: dict[Place, int] = {}
    table = []
    for sources, entries in by_sources.items():
        if common not in sources or len(set(sources)) < 2:
            rest[sources] = entries
            continue
        side = sources.index(common)
        other = sources[1 - side]
        for strip in sorted({strips[1 - side] for _, *strips, _ in entries}):
            places[Place(other, strip)] = len(places)
        for k, *strips, c in entries:
            joined_strip = places[Place(other, strips[1 - side])]
            table.append((k, joined_strip, strips[side], c))
    return rest | {(gather(list(places)), common): table}


def _take(x: Bundle, positions: Positions) -> Bundle:
    if pattern := grid(positions):
        return _take(x, pattern.distinct).repeated(pattern)
    return x.derived(take(x.node, 2, x.copies, positions), copies=len(positions))


def _put(targets: Sequence[Positions], operands: Sequence[Bundle], copies: int) -> Bundle:
    varies = any(x.varies for x in operands)
    parts: list[tuple[Positions, Operand]] = []
    for positions, x in zip(targets, operands, strict=True):
        sums = grid(positions)
        node = mixes.summed_over_repeats(x, sums) if sums and x.varies == varies else None
        if sums and node:
            parts.append((sums.distinct, node))
        else:
            parts.append((positions, x.with_rows(varies)))
    return Bundle(put(parts, 2, copies), operands[0].dim, copies, varies)


def _cut(x: Tensor, copies: int) -> Tensor:
    """Each run of this many copies as strips of their own."""
    dim, count = x.shape[0], x.shape[2] // copies
    return x.reshape(dim, -1, count, copies).permute(2, 0, 1, 3).reshape(count * dim, -1, copies)
