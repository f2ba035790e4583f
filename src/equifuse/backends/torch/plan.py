"""From a program to PyTorch calls. A value is a tensor of shape ``(dim, rows, copies)``, so a mix is one product."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from equifuse.backends.torch import patterns, tables
from equifuse.backends.torch.functions import FUNCTIONS
from equifuse.backends.torch.graph import Node, Schedule, numbers, placeholder, window
from equifuse.backends.torch.indexing import (
    Grid,
    flatten,
    gather,
    grid,
    join,
    packed,
    positions,
    scatter,
    strided,
)
from equifuse.backends.torch.tables import Block
from equifuse.program import ops
from equifuse.program.program import Program, Rows, Total
from equifuse.program.value import Value
from equifuse.program.view import View


def plan(program: Program, traced: bool) -> Schedule:
    """The schedule from the arguments, the row count and the leading shape to the outputs."""
    planner = _Planner(program)
    outputs = [planner.rows_output(x) if isinstance(x, Rows) else planner.total(x) for x in program.outputs]
    for i, x in enumerate(program.outputs):
        if any(x.values == earlier.values for earlier in program.outputs[:i]):  # They would share their memory.
            outputs[i] = Node(Tensor.clone, outputs[i])
    return Schedule(outputs, len(program.arguments) + 2, traced)


class _Planner:
    def __init__(self, program: Program) -> None:
        self.arguments = program.arguments
        self.rows, self.leading = placeholder(len(self.arguments)), placeholder(len(self.arguments) + 1)
        self.uses = Counter(arg for x in (*program.values, *program.outputs) for arg in _operands(x))
        self.output_shapes = Counter(x.shape for output in program.outputs for x in output.values)
        self.dots = patterns.sibling_dots(program.values)
        self.mixed: set[Value] = set()  # The values whose components reach a mix.
        for x in reversed(program.values):
            if isinstance(x.op, ops.Mix) or x in self.mixed:
                self.mixed.update(x.args if x.dim > 1 else ())
        # The values that get memory of their own from an operation whose backward pass does not read its result.
        self.unsaved = {
            x for x in program.values if isinstance(x.op, ops.Sum | ops.Product | ops.Mix)
        } - self.dots.keys()
        self.nodes: dict[Value, Node] = {}
        for value in program.values:
            self.nodes[value] = self.evaluate(value, [self.nodes[arg] for arg in value.args])

    def evaluate(self, value: Value, args: list[Node]) -> Node:
        copies, dim = value.shape
        if found := patterns.activation(value):
            return Node(found[0], self.nodes[found[1]])
        if value in self.dots:
            family, k = self.dots[value]
            return window(self.product(*family), 0, family.dim, k, k + 1)
        match value.op:
            case ops.Read(argument, start):
                size = self.arguments[argument].size
                row = Node(_as_rows, placeholder(argument), self.rows, size)
                block = Node(_block, window(row, 1, size, start, start + copies * dim), copies, dim)
                # A mix needs the transposed copy anyway, and every other user runs faster on it.
                return Node(packed, block) if value in self.mixed else block
            case ops.Shared(vector):
                return Node(_in_every_row, self.view(vector), dim, self.rows, copies)
            case ops.Fill(number):
                return Node(_in_every_row, numbers(number), dim, self.rows, copies)
            case ops.Mix():
                return self.sum([(1.0, value)], [value])
            case ops.Sum(coefficients):
                mixes = [x for x in value.args if isinstance(x.op, ops.Mix) and self.uses[x] == 1]
                return self.sum(list(zip(coefficients, value.args, strict=True)), mixes)
            case ops.Project(table):
                private = all(self.uses[x] == 1 for x in value.args)
                if len(args) > 1 and private and (joined := patterns.joined_product(table, value.args, dim)):
                    self.unsaved.add(value)
                    return self.product(*joined)
                return tables.project(table, [Block(self.nodes[x], x.dim) for x in value.args], dim)
            case ops.Product(table):
                return self.product(table, value.args[0], value.args[1], dim)
            case ops.Map(function):
                return Node(FUNCTIONS[function], *args)
            case ops.Gather(index):
                return gather(args[0], 2, value.args[0].copies, index)
            case ops.Scatter(indices):
                return scatter(list(self.scatter_parts(indices, value.args)), 2, copies)

    def sum(self, terms: list[tuple[float, Value]], mixes: list[Value]) -> Node:
        """``Σ c x``. The terms in ``mixes`` accumulate in their matrix products, with ``c`` on the small matrix."""
        others = [self.term(c, x) for c, x in terms if x not in mixes]
        if not mixes:
            return tables.combine(others)
        total = Node(flatten, tables.combine(others), 0) if others else None
        for c, x in terms:
            if x in mixes:
                assert isinstance(x.op, ops.Mix)
                factors = self.flat(x.args[0]), tables.combine([((c,), self.view(x.op.matrix))])
                total = Node(torch.mm, *factors) if total is None else Node(torch.addmm, total, *factors)
        return Node(_unflatten, total, mixes[0].dim, self.rows)

    def term(self, c: float, x: Value) -> tables.Term:
        """``c x``, with the coefficients of ``x`` and of the sum that it goes into applied as one."""
        match x.op:
            case _ if self.uses[x] > 1 or x in self.dots or patterns.activation(x):
                pass
            case ops.Product(table) if x.dim > 1 and c != 1:
                return (1.0,), self.product(
                    tuple((k, i, j, c * d) for k, i, j, d in table), x.args[0], x.args[1], x.dim
                )
            case ops.Project(table) if [(k, p) for k, p, _, _ in table] == [(k, 0) for k in range(x.dim)]:
                source, index = x.args[0], tuple(i for _, _, i, _ in table)
                return [c * d for *_, d in table], gather(self.nodes[source], 0, source.dim, index)
        return (c,), self.nodes[x]

    def scatter_parts(
        self, indices: tuple[ops.Index, ...], parts: tuple[Value, ...]
    ) -> Iterator[tuple[ops.Index, Node]]:
        """Neighbours that apply the same function are joined first, so that it runs once."""

        def shared_function(part: tuple[ops.Index, Value]) -> object:
            x = part[1]
            return x.op if isinstance(x.op, ops.Map) and len(x.args) == self.uses[x] == 1 else x

        for function, neighbours in groupby(zip(indices, parts, strict=True), shared_function):
            group = list(neighbours)
            if isinstance(function, ops.Map):
                operand = join([self.nodes[x.args[0]] for _, x in group], 2)
                yield tuple(u for index, _ in group for u in index), Node(FUNCTIONS[function.function], operand)
            else:
                yield from ((index, self.nodes[x]) for index, x in group)

    def product(self, table: ops.Table, a: Value, b: Value, dim: int) -> Node:
        """Repeated copies stay on axes that broadcast, so that neither operand is repeated in memory."""
        (left, x), (right, y) = self.repeats(a), self.repeats(b)
        if left.times != len(right.distinct) or right.times != len(left.distinct) or left.tiled == right.tiled:
            return tables.product(table, Block(self.nodes[a], a.dim), Block(self.nodes[b], b.dim), dim)
        if tables.is_pairwise(table, a.dim, b.dim, dim):
            x, y = (
                Block(Node(torch.unsqueeze, z.node, 2 if side.tiled else 3), z.dim)
                for side, z in ((left, x), (right, y))
            )
            return Node(flatten, tables.product(table, x, y, dim, rank=4), 2)
        if len(left.distinct) < len(right.distinct):
            table, left, x, y = tuple((k, j, i, c) for k, i, j, c in table), right, y, x
        pairs = tables.product_with_each(table, x, y, dim)
        return Node(flatten, Node(torch.transpose, pairs, 2, 3) if left.tiled else pairs, 2)

    def repeats(self, value: Value) -> tuple[Grid, Block]:
        """How a value repeats copies, and each of them once. A broadcast counts as tiled; no repetition does not."""
        if isinstance(value.op, ops.Gather) and (pattern := grid(value.op.index)):
            (source,) = value.args
            return pattern, Block(gather(self.nodes[source], 2, source.copies, pattern.distinct), value.dim)
        return Grid(tuple(range(value.copies)), 1, False), Block(self.nodes[value], value.dim)

    def rows_output(self, output: Rows) -> Node:
        """Always a new contiguous tensor, so that it aliases no input and nothing saved for the backward pass."""
        values = [x for x in output.values if x.copies * x.dim]
        if len(values) > 1:
            return Node(_joined_rows, self.leading, output.shape, *(self.nodes[x] for x in values))
        if not values:
            return Node(_zero_rows, self.leading, output.shape, numbers(0.0))
        (x,) = values
        # Values that differ may still come out of one call, but only if their shapes agree.
        is_new = x in self.unsaved and self.uses[x] == self.output_shapes[x.shape] == 1
        return Node(_block_as_rows, self.leading, output.shape, self.nodes[x], is_new)

    def total(self, output: Total) -> Node:
        parts = [
            (positions(term.matrix), Node(_outer, self.flat(term.a), self.flat(term.b)))
            for term in output.terms
            if term.matrix.size
        ]
        if not parts:
            return Node(Tensor.new_zeros, numbers(0.0), output.shape)
        return Node(_shaped_copy, scatter(parts, 0, output.argument.size), output.shape)

    def flat(self, value: Value) -> Node:
        return Node(flatten, self.nodes[value], 0)

    def view(self, view: View) -> Node:
        return strided(placeholder(view.argument), self.arguments[view.argument].size, view)


def _operands(x: Value | Rows | Total) -> tuple[Value, ...]:
    return x.args if isinstance(x, Value) else x.values


def _as_rows(x: Tensor, rows: int, size: int) -> Tensor:
    return x.reshape(rows, size)


def _block(columns: Tensor, copies: int, dim: int) -> Tensor:
    return columns.unsqueeze(0) if dim == 1 else columns.reshape(columns.shape[0], copies, dim).permute(2, 0, 1)


def _in_every_row(x: Tensor, dim: int, rows: int, copies: int) -> Tensor:
    return x.expand(dim, rows, copies)


def _unflatten(x: Tensor, dim: int, rows: int) -> Tensor:
    return x.reshape(dim, rows, x.shape[1])


def _joined_rows(leading: tuple[int, ...], shape: tuple[int, ...], *blocks: Tensor) -> Tensor:
    return torch.cat([flatten(x.permute(1, 2, 0), 1) for x in blocks], 1).reshape((*leading, *shape))


def _block_as_rows(leading: tuple[int, ...], shape: tuple[int, ...], x: Tensor, is_new: bool) -> Tensor:
    x = x.permute(1, 2, 0)
    return (x.contiguous() if is_new else packed(x)).reshape((*leading, *shape))


def _zero_rows(leading: tuple[int, ...], shape: tuple[int, ...], like: Tensor) -> Tensor:
    return like.new_zeros((*leading, *shape))


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return flatten(torch.mm(a.t(), b), 0)


def _shaped_copy(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return packed(x.reshape(shape))
