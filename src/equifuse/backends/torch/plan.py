"""From a program to PyTorch calls. A value is a tensor of shape ``(dim, rows, copies)``, so a mix is one product."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby
from operator import getitem

import torch
from torch import Tensor

from equifuse.backends.torch import outputs, patterns, rows, tables
from equifuse.backends.torch.functions import FUNCTIONS
from equifuse.backends.torch.graph import Node, Schedule, join, merged, numbers, placeholder, window
from equifuse.backends.torch.indexing import flatten, grid, packed, put, reshaped, strided, take
from equifuse.backends.torch.layouts import Layouts
from equifuse.backends.torch.rewrites import rewrite
from equifuse.backends.torch.tables import Block
from equifuse.backends.watcher import Watcher
from equifuse.program import ops
from equifuse.program.program import Program, Rows, Total
from equifuse.program.value import Value
from equifuse.program.view import View


def plan(program: Program, watcher: Watcher) -> Schedule:
    """The schedule from the arguments, the row count and the leading shape to the outputs."""
    planner = _Planner(program, watcher)
    results = merged([planner.output(x) for x in program.outputs])
    rewrite(results, watcher)
    return Schedule(results, len(program.arguments) + 2, watcher is Watcher.TRACER)


class _Planner:
    def __init__(self, program: Program, watcher: Watcher) -> None:
        self.arguments, self.watcher = program.arguments, watcher
        self.uses = Counter(arg for x in (*program.values, *program.outputs) for arg in _operands(x))
        self.dots = patterns.sibling_dots(program.values)
        self.of_pairs = patterns.mixes_of_pairs(program.values, self.uses)
        self.layouts = Layouts(program, self.uses, self.of_pairs.keys())
        self.maps: dict[Value, tuple[Value, ...]] = {}
        self.nodes: dict[Value, Node] = {}
        # What is the same in every row is computed for one row, so that its gradient is summed over the rows early.
        self.rows = Node(int, 1)
        for x in program.values:
            if not isinstance(x.op, ops.Read) and all(arg in self.nodes for arg in x.args):
                self.nodes[x] = self.evaluate(x, [self.nodes[arg] for arg in x.args])
        varying = [x for x in program.values if x not in self.nodes]
        self.rows, self.leading = placeholder(len(self.arguments)), placeholder(len(self.arguments) + 1)
        self.nodes = {x: Node(_in_every_row, node, x.dim, self.rows, x.copies) for x, node in self.nodes.items()}
        self.maps = patterns.sibling_maps(varying, self.dots.keys())
        for x in sorted(varying, key=patterns.depths(varying).__getitem__):  # The operands of all siblings come first.
            self.nodes[x] = self.evaluate(x, [self.nodes[arg] for arg in x.args])

    def evaluate(self, value: Value, args: list[Node]) -> Node:
        copies, dim = value.shape
        if found := patterns.activation(value):
            return Node(found[0], self.nodes[found[1]])
        if value in self.dots:
            family, k = self.dots[value]
            return window(self.product(*family), 0, family.dim, k, k + 1)
        match value.op:
            case ops.Read(argument, start):
                return self.read(argument, start, value)
            case ops.Shared(vector):
                return reshaped(self.view(vector), (1, 1, copies))
            case ops.Fill(number):
                return Node(_in_every_row, numbers(number), dim, 1, copies)
            case ops.Mix() if value in self.of_pairs:
                return self.mix_of_pairs(1.0, value)
            case ops.Mix():
                return self.sum([(1.0, value)], [value])
            case ops.Sum(coefficients):
                mixes = [x for x in value.args if isinstance(x.op, ops.Mix) and self.uses[x] == 1]
                terms = list(zip(coefficients, value.args, strict=True))
                return self.sum(terms, [x for x in mixes if x not in self.of_pairs])
            case ops.Project(table):
                source, picked = patterns.selection(value)
                if isinstance(source.op, ops.Read) and source.dim > 1 and source not in self.layouts.mixed:
                    # Cut in the order of the rows, the gradient has their layout. Packed, the rest is read only once.
                    part = take(Node(torch.permute, args[0], (1, 2, 0)), 2, source.dim, tuple(picked))
                    return Node(packed, Node(torch.permute, part, (2, 0, 1)))
                private = all(self.uses[x] == 1 for x in value.args)
                if len(args) > 1 and private and (joined := patterns.joined_product(table, value.args, dim)):
                    return self.product(*joined)
                return tables.project(table, [Block(self.nodes[x], x.dim) for x in value.args], dim)
            case ops.Product(table):
                return self.product(table, value.args[0], value.args[1], dim)
            case ops.Map(function) if value in self.maps:
                siblings = self.maps[value]
                k, operand = siblings.index(value), join([self.nodes[x.args[0]] for x in siblings], 0)
                return window(Node(FUNCTIONS[function], operand), 0, len(siblings), k, k + 1)
            case ops.Map(function):
                return Node(FUNCTIONS[function], *args)
            case ops.Take(index):
                return take(args[0], 2, value.args[0].copies, index)
            case ops.Put(indices):
                return put(list(self.put_parts(indices, value.args)), 2, copies)

    def read(self, argument: int, start: int, value: Value) -> Node:
        size, blocks = self.arguments[argument].size, self.arguments[argument].read(argument)
        matrix = Node(rows.matrix, placeholder(argument), self.rows, size)
        if self.watcher is Watcher.AUTOGRAD and len(blocks) > 1 and not self.layouts.mixed.isdisjoint(blocks):
            return Node(getitem, Node(rows.split, matrix, tuple(map(self.form, blocks))), blocks.index(value))
        return Node(rows.block, window(matrix, 1, size, start, start + value.copies * value.dim), *self.form(value))

    def form(self, x: Value) -> rows.Form:
        return rows.Form(x.copies, x.dim, self.layouts.outer(x) if x in self.layouts.mixed else None)

    def sum(self, terms: list[tuple[float, Value]], mixes: list[Value]) -> Node:
        """``Σ c x``. The terms in ``mixes`` accumulate in their matrix products, with ``c`` on the small matrix."""
        others = [self.term(c, x) for c, x in terms if x not in mixes]
        if not mixes:
            return tables.combine(others)
        (copies, dim), outer = mixes[0].shape, self.layouts.outer(mixes[0])
        total = Node(rows.stacked, tables.combine(others), outer) if others else None
        for factors in (self.factors(c, x) for c, x in terms if x in mixes):
            total = Node(torch.mm, *factors) if total is None else Node(torch.addmm, total, *factors)
        if mixes[0] in self.layouts.in_rows:
            return Node(rows.block, total, copies, dim)
        return Node(rows.unstacked, total, outer, dim, self.rows)

    def factors(self, c: float, mix: Value) -> tuple[Node, Node]:
        """The two matrices whose product holds ``c`` times a mix."""
        assert isinstance(mix.op, ops.Mix)
        (x,), matrix, dim = mix.args, self.view(mix.op.matrix), mix.dim
        if mix in self.layouts.in_rows and dim > 1:
            identity = numbers([c * (i == j) for i in range(dim) for j in range(dim)], dim, 1, dim)
            return Node(rows.columns, self.nodes[x]), Node(_kronecker, matrix, identity)
        return self.flat(x), tables.combine([((c,), matrix)])

    def term(self, c: float, x: Value) -> tables.Term:
        """``c x``, with the coefficients of ``x`` and of the sum that it goes into applied as one."""
        match x.op:
            case _ if self.uses[x] > 1 or x in self.dots or patterns.activation(x):
                pass
            case ops.Mix() if x in self.of_pairs:
                return (1.0,), self.mix_of_pairs(c, x)
            case ops.Product(table) if x.dim > 1 and c != 1:
                return (1.0,), self.product(
                    tuple((k, i, j, c * d) for k, i, j, d in table), x.args[0], x.args[1], x.dim
                )
            case ops.Project(table) if [(k, p) for k, p, _, _ in table] == [(k, 0) for k in range(x.dim)]:
                source, index = x.args[0], tuple(i for _, _, i, _ in table)
                return [c * d for *_, d in table], take(self.nodes[source], 0, source.dim, index)
        return (c,), self.nodes[x]

    def put_parts(
        self, indices: tuple[ops.Positions, ...], parts: tuple[Value, ...]
    ) -> Iterator[tuple[ops.Positions, Node]]:
        """Neighbours that apply the same function, or mix the same value, do so in one call."""

        def shared_call(part: tuple[ops.Positions, Value]) -> object:
            x = part[1]
            if len(x.args) == self.uses[x] == 1 and isinstance(x.op, ops.Map | ops.Mix) and x not in self.of_pairs:
                return x.op if isinstance(x.op, ops.Map) else x.args
            return part

        for _, neighbours in groupby(zip(indices, parts, strict=True), shared_call):
            places, group = zip(*neighbours, strict=True)
            index, x = tuple(chain(*places)), group[0]
            if len(group) > 1 and isinstance(x.op, ops.Map):
                yield index, Node(FUNCTIONS[x.op.function], join([self.nodes[y.args[0]] for y in group], 2))
            elif len(group) > 1 and isinstance(x.op, ops.Mix):
                product = Node(torch.mm, self.flat(x.args[0]), join([self.view(y.op.matrix) for y in group], 1))
                yield index, Node(rows.unstacked, product, self.layouts.outer(x), x.dim, self.rows)
            elif self.uses[x] == 1 and (sums := grid(index)) and (scaling := patterns.scaling(x, sums)):
                matrices = Node(rows.columns, self.nodes[scaling.factors])
                yield sums.distinct, self.mix_per_row(scaling, matrices, not sums.tiled)
            else:
                yield index, self.nodes[x]

    def product(self, table: ops.Table, a: Value, b: Value, dim: int) -> Node:
        """Repeated copies stay on axes that broadcast, so that neither operand is repeated in memory."""
        left, right = patterns.repeats(a), patterns.repeats(b)
        if not left.crosses(right):
            return tables.product(table, Block(self.nodes[a], a.dim), Block(self.nodes[b], b.dim), dim)
        x, y = self.once(a), self.once(b)
        if tables.is_pairwise(table, a.dim, b.dim, dim):
            if 1 in (left.times, right.times):
                return tables.product(table, x, y, dim)
            x, y = (
                Block(Node(torch.unsqueeze, z.node, 2 if side.tiled else 3), z.dim)
                for side, z in ((left, x), (right, y))
            )
            return Node(flatten, tables.product(table, x, y, dim, rank=4), 2)
        if len(left.distinct) < len(right.distinct):
            table, left, x, y = tuple((k, j, i, c) for k, i, j, c in table), right, y, x
        pairs = tables.product_with_each(table, x, y, dim)
        return Node(flatten, Node(torch.transpose, pairs, 2, 3) if left.tiled else pairs, 2)

    def once(self, x: Value) -> Block:
        """Each of the copies that a value repeats, once."""
        if (pattern := patterns.repeats(x)).times == 1:
            return Block(self.nodes[x], x.dim)
        return Block(take(self.nodes[x.args[0]], 2, x.args[0].copies, pattern.distinct), x.dim)

    def mix_per_row(self, scaling: patterns.Scaling, matrices: Node, transposed: bool) -> Node:
        """The sum of a scaling over the copies that it repeats: a product with one matrix for each row."""
        x, pattern = self.once(scaling.block), patterns.repeats(scaling.block)
        operand = tables.project(scaling.table, [x], scaling.dim)
        return Node(_mix_per_row, operand, matrices, len(pattern.distinct), transposed)

    def mix_of_pairs(self, c: float, mix: Value) -> Node:
        """``c`` times a mix of a block's copies, each times each of some numbers. These meet the weights first."""
        assert isinstance(mix.op, ops.Mix)
        scaling = self.of_pairs[mix]
        matrix = tables.combine([((c,), self.view(mix.op.matrix))])
        weights = Node(_by_factor, matrix, *patterns.repeats(scaling.factors)[1:])
        numbers_in_rows = Node(rows.columns, self.once(scaling.factors).node)
        return self.mix_per_row(scaling, Node(torch.mm, numbers_in_rows, weights), False)

    def output(self, output: Rows | Total) -> Node:
        if isinstance(output, Total):
            return outputs.total(output, [(self.flat(term.a), self.flat(term.b)) for term in output.terms])
        values = [x for x in output.values if x.copies * x.dim]
        blocks, sizes = [self.nodes[x] for x in values], (self.leading, output.shape)
        if not values:
            return Node(outputs.zeros, *sizes, numbers(0.0))
        if len(values) > 1 and all(x.dim == 1 or x in self.layouts.in_rows for x in values):
            return Node(outputs.concatenated, *sizes, *(Node(rows.columns, x) for x in blocks))
        if len(values) > 1 and self.watcher is Watcher.NOBODY:
            return outputs.written(*sizes, self.rows, list(zip(values, blocks, strict=True)))
        return Node(outputs.joined, *sizes, *blocks)

    def flat(self, value: Value) -> Node:
        return Node(rows.stacked, self.nodes[value], self.layouts.outer(value))

    def view(self, view: View) -> Node:
        return strided(placeholder(view.argument), self.arguments[view.argument].shape, view)


def _operands(x: Value | Rows | Total) -> tuple[Value, ...]:
    return x.args if isinstance(x, Value) else x.values


def _in_every_row(x: Tensor, dim: int, rows: int, copies: int) -> Tensor:
    return x.expand(dim, rows, copies)


def _kronecker(matrix: Tensor, identity: Tensor) -> Tensor:
    (u, v), dim = matrix.shape, len(identity)
    return (matrix.reshape(u, 1, v, 1) * identity).reshape(u * dim, v * dim)


def _by_factor(matrix: Tensor, copies: int, tiled: bool) -> Tensor:
    """The weights of all pairs of copies and factors, with one row for each factor."""
    factors, width = matrix.shape[0] // copies, matrix.shape[1]
    ordered = matrix.reshape(copies, factors, width).transpose(0, 1) if tiled else matrix
    return ordered.reshape(factors, copies * width)


def _mix_per_row(x: Tensor, matrices: Tensor, copies: int, transposed: bool) -> Tensor:
    rows, width = x.shape[1], matrices.shape[1] // copies
    matrices = matrices.reshape(rows, width, copies).mT if transposed else matrices.reshape(rows, copies, width)
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
