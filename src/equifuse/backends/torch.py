"""The ``torch`` back end: interprets a program with ordinary operations, on any device and under any transform.

PyTorch differentiates these operations itself. A value is a tensor of shape ``(dim, rows, copies)``, so that a mix
is one matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from equifuse.program import ops
from equifuse.program.functions import root_floor
from equifuse.program.program import Program, Rows, Total
from equifuse.program.value import Value
from equifuse.program.view import View


def _root(x: Tensor) -> Tensor:
    info = torch.finfo(x.dtype)
    vanishes = x < root_floor(info.tiny, info.eps)
    return x.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)


def _inverse(x: Tensor) -> Tensor:
    vanishes = x == 0
    return x.masked_fill(vanishes, 1).reciprocal().masked_fill(vanishes, 0)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "exp": torch.exp,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    "asinh": torch.asinh,
    "erf": torch.erf,
    "absolute": torch.abs,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "inverse": _inverse,
    "root": _root,
    "where": lambda condition, positive, otherwise: torch.where(condition <= 0, otherwise, positive),
}


def run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, in the dtype of the tensors, which is float32 or float64."""
    interpreter = _Interpreter(program, tensors)
    if not torch.amp.is_autocast_available(tensors[0].device.type):
        return interpreter.outputs()
    with torch.autocast(tensors[0].device.type, enabled=False):
        return interpreter.outputs()


def kernel_count(program: Program, dtype: torch.dtype) -> int:
    return 0


class _Interpreter:
    def __init__(self, program: Program, tensors: Sequence[Tensor]) -> None:
        self.program, self.tensors = program, tensors
        position, rank = program.first_row_argument
        self.like = tensors[position]
        self.leading = self.like.shape[: self.like.ndim - rank]
        self.rows = math.prod(self.leading)
        self.known: dict[Value, Tensor] = {}

    def outputs(self) -> list[Tensor]:
        for value in self.program.values:
            self.known[value] = self.evaluate(value, [self.known[arg] for arg in value.args])
        outputs = [self.join(x) if isinstance(x, Rows) else self.total(x) for x in self.program.outputs]
        for position, tensor in enumerate(self.tensors):
            if tensor.requires_grad and position not in self.program.used:
                # An empty sum ties the tensor to the graph: its gradient is zero, as on the other back ends.
                outputs = [output + tensor.reshape(-1)[:0].sum() for output in outputs]
        return outputs

    def evaluate(self, value: Value, args: list[Tensor]) -> Tensor:
        copies, dim = value.shape
        match value.op:
            case ops.Read(argument, start):
                row = self.tensors[argument].reshape(self.rows, self.program.arguments[argument].size)
                return row[:, start : start + copies * dim].reshape(self.rows, copies, dim).permute(2, 0, 1)
            case ops.Shared(vector):
                return self.view(vector).expand(1, self.rows, copies)
            case ops.Fill(number):
                return self.constant(number).expand(dim, self.rows, copies)
            case ops.Mix(matrix):
                return args[0] @ self.view(matrix)
            case ops.Sum(coefficients):
                return _combine(list(zip(coefficients, args, strict=True)))
            case ops.Project(table):
                parts = [x.unbind() for x in args]
                return self.stack(value, [(k, c, parts[p][i]) for k, p, i, c in table])
            case ops.Product(table):
                a, b = (x.unbind() for x in args)
                return self.stack(value, [(k, c, a[i] * b[j]) for k, i, j, c in table])
            case ops.Map(function):
                return _FUNCTIONS[function](*args)
            case ops.Gather(index):
                return args[0].index_select(2, self.index(index))
            case ops.Scatter(indices):
                targets = self.index([u for part in indices for u in part])
                return self.constant(0.0).expand(dim, self.rows, copies).index_add(2, targets, torch.cat(args, 2))

    def stack(self, value: Value, terms: list[tuple[int, float, Tensor]]) -> Tensor:
        zero = [(1.0, self.constant(0.0).expand(self.rows, value.copies))]
        return torch.stack([_combine([(c, x) for m, c, x in terms if m == k] or zero) for k in range(value.dim)])

    def join(self, output: Rows) -> Tensor:
        blocks = [self.known[x].permute(1, 2, 0).reshape(self.rows, x.copies * x.dim) for x in output.values]
        return torch.cat(blocks or [self.constant(0.0).expand(self.rows, 0)], 1).reshape(*self.leading, *output.shape)

    def total(self, output: Total) -> Tensor:
        flat = self.constant(0.0).expand(output.argument.size)
        for term in output.terms:
            a, b = (self.known[x].reshape(x.dim * self.rows, x.copies) for x in (term.a, term.b))
            flat = flat.index_add(0, self.positions(term.matrix).reshape(-1), (a.T @ b).reshape(-1))
        return flat.contiguous().reshape(output.shape)

    def view(self, view: View) -> Tensor:
        return self.tensors[view.argument].reshape(-1)[self.positions(view)]

    def positions(self, view: View) -> Tensor:
        positions = self.index(view.offset)
        for length, stride in zip(view.shape, view.strides, strict=True):
            positions = positions[..., None] + torch.arange(length, device=self.like.device) * stride
        return positions

    def constant(self, number: float) -> Tensor:
        return torch.full((), number, dtype=self.like.dtype, device=self.like.device)

    def index(self, index: int | Sequence[int]) -> Tensor:
        return torch.tensor(index, device=self.like.device)


def _combine(terms: list[tuple[float, Tensor]]) -> Tensor:
    (c, total), *rest = terms
    total = total if c == 1 else total * c
    for c, x in rest:
        total = torch.add(total, x, alpha=c)
    return total
