"""From a program to PyTorch calls. A value is a tensor of shape ``(dim, rows, copies)``, so a mix is one product."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from equifuse.backends.torch import tables
from equifuse.backends.torch.functions import FUNCTIONS
from equifuse.backends.torch.graph import Node, Schedule, numbers, placeholder, window
from equifuse.backends.torch.indexing import concatenate, flatten, gather, grid, positions, scatter, strided
from equifuse.backends.torch.tables import Block
from equifuse.program import ops
from equifuse.program.program import Program, Rows, Total
from equifuse.program.value import Value
from equifuse.program.view import View


def plan(program: Program) -> Schedule:
    """The schedule from the arguments, the row count and the leading shape to the outputs."""
    planner = _Planner(program)
    outputs = [planner.rows_output(x) if isinstance(x, Rows) else planner.total(x) for x in program.outputs]
    return Schedule(outputs, len(program.arguments) + 2)


class _Planner:
    def __init__(self, program: Program) -> None:
        self.arguments = program.arguments
        self.rows, self.leading = placeholder(len(self.arguments)), placeholder(len(self.arguments) + 1)
        self.uses = Counter(arg for x in (*program.values, *program.outputs) for arg in _operands(x))
        self.mixed = {x.args[0] for x in program.values if isinstance(x.op, ops.Mix)}
        self.nodes: dict[Value, Node] = {}
        for value in program.values:
            self.nodes[value] = self.evaluate(value, [self.nodes[arg] for arg in value.args])

    def evaluate(self, value: Value, args: list[Node]) -> Node:
        copies, dim = value.shape
        match value.op:
            case ops.Read(argument, start):
                size = self.arguments[argument].size
                row = Node(_as_rows, placeholder(argument), self.rows, size)
                block = Node(_block, window(row, 1, size, start, start + copies * dim), copies, dim)
                # A mix needs the transposed copy anyway, and every other user runs faster on it.
                return Node(_packed, block) if value in self.mixed and dim > 1 else block
            case ops.Shared(vector):
                return Node(_in_every_row, self.view(vector), dim, self.rows, copies)
            case ops.Fill(number):
                return Node(_in_every_row, numbers(number), dim, self.rows, copies)
            case ops.Mix():
                return self.sum([(1.0, value)], [value])
            case ops.Sum(coefficients):
                private = [x for x in value.args if isinstance(x.op, ops.Mix) and self.uses[x] == 1]
                return self.sum(list(zip(coefficients, value.args, strict=True)), private)
            case ops.Project(table):
                return tables.project(table, [Block(self.nodes[x], x.dim) for x in value.args], dim)
            case ops.Product(table):
                return self.product(table, value.args[0], value.args[1], dim)
            case ops.Map(function):
                return Node(FUNCTIONS[function], *args)
            case ops.Gather(index):
                return gather(args[0], 2, value.args[0].copies, index)
            case ops.Scatter(indices):
                return scatter(list(zip(indices, args, strict=True)), 2, copies)

    def sum(self, terms: list[tuple[float, Value]], mixes: list[Value]) -> Node:
        """``Σ c x``. The terms in ``mixes`` accumulate in their matrix products, with ``c`` on the small matrix."""
        others = [((c,), self.nodes[x]) for c, x in terms if x not in mixes]
        if not mixes:
            return tables.combine(others)
        total = Node(flatten, tables.combine(others), 0) if others else None
        for c, x in terms:
            if x in mixes:
                assert isinstance(x.op, ops.Mix)
                factors = self.flat(x.args[0]), tables.combine([((c,), self.view(x.op.matrix))])
                total = Node(torch.mm, *factors) if total is None else Node(torch.addmm, total, *factors)
        return Node(_unflatten, total, mixes[0].dim, self.rows)

    def product(self, table: ops.Table, a: Value, b: Value, dim: int) -> Node:
        """Pairs of copies stay on two axes that broadcast, so that neither operand is repeated in memory."""
        left, right = (grid(x.op.index) if isinstance(x.op, ops.Gather) else None for x in (a, b))
        if not (left and right and left.tiled != right.tiled and left.times == len(right.distinct)):
            return tables.product(table, Block(self.nodes[a], a.dim), Block(self.nodes[b], b.dim), dim)
        blocks = []
        for x, pattern in ((a, left), (b, right)):
            distinct = gather(self.nodes[x.args[0]], 2, x.args[0].copies, pattern.distinct)
            blocks.append(Block(Node(torch.unsqueeze, distinct, 2 if pattern.tiled else 3), x.dim))
        return Node(flatten, tables.product(table, blocks[0], blocks[1], dim, rank=4), 2)

    def rows_output(self, output: Rows) -> Node:
        """Always a new contiguous tensor, so that it aliases no input and nothing saved for the backward pass."""
        blocks = [self.nodes[x] for x in output.values if x.copies * x.dim]
        if len(blocks) > 1:
            row = Node(concatenate, 1, *(Node(_interleaved, x) for x in blocks))
        else:
            row = Node(_interleaved_copy, blocks[0] if blocks else Node(_in_every_row, numbers(0.0), 1, self.rows, 0))
        return Node(_with_leading, row, self.leading, output.shape)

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


def _packed(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _in_every_row(x: Tensor, dim: int, rows: int, copies: int) -> Tensor:
    return x.expand(dim, rows, copies)


def _unflatten(x: Tensor, dim: int, rows: int) -> Tensor:
    return x.reshape(dim, rows, x.shape[1])


def _interleaved(x: Tensor) -> Tensor:
    return flatten(x.permute(1, 2, 0), 1)


def _interleaved_copy(x: Tensor) -> Tensor:
    return _packed(x.permute(1, 2, 0))


def _with_leading(x: Tensor, leading: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    return x.reshape((*leading, *shape))


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return flatten(torch.mm(a.t(), b), 0)


def _shaped_copy(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _packed(x.reshape(shape))
