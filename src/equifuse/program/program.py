"""A program: what one row's outputs are, in terms of its arguments."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, TypeVar

from equifuse.program.ops import Mix, Product, Read, Shared
from equifuse.program.value import Value, node
from equifuse.program.view import View


@dataclass(frozen=True)
class Argument:
    """Describes a tensor that a program reads or writes.

    With ``blocks``, it has the shape ``(..., *shape)``, and each row holds blocks of those ``(copies, dim)`` end to
    end. Without, it has exactly ``shape``, and all rows share it, as they do a weight.

    With an ``index``, the position of an :data:`INDEX` argument, it has one leading axis of its own, and the program's
    row ``r`` reads its row ``index[r]``.
    """

    shape: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...] | None = None
    index: int | None = None
    is_index: bool = False

    def __post_init__(self) -> None:
        if self.blocks is None or self.is_index:
            return
        if sum(copies * dim for copies, dim in self.blocks) != self.size:
            raise ValueError(f"Blocks of shapes {self.blocks} do not fill a row of shape {self.shape}.")

    @property
    def per_row(self) -> bool:
        return self.blocks is not None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shape_at(self, leading: tuple[int, ...]) -> tuple[int, ...]:
        """The whole tensor's shape, when these axes count the rows."""
        return leading + self.shape if self.per_row else self.shape

    def read(self, position: int) -> tuple[Value, ...]:
        """The blocks of this argument when it is a program's argument number ``position``."""
        blocks = self.blocks or ()
        starts = accumulate((copies * dim for copies, dim in blocks), initial=0)
        return tuple(node(Read(position, start), (), *block) for block, start in zip(blocks, starts, strict=False))


#: One int64 for each row. It holds no values, and has no gradient.
INDEX = Argument((), (), is_index=True)


@dataclass(frozen=True)
class Rows:
    """A per-row output: its blocks, end to end. With an ``index``, row ``r`` is added to its row ``index[r]``."""

    shape: tuple[int, ...]
    values: tuple[Value, ...]
    index: int | None = None

    @cached_property
    def argument(self) -> Argument:
        return Argument(self.shape, tuple(x.shape for x in self.values), self.index)


@dataclass(frozen=True)
class Outer:
    """``matrix[u, v] += Σ_rows Σ_k a[u, k] b[v, k]``, where ``matrix`` is a view of the output that holds this."""

    matrix: View
    a: Value
    b: Value


@dataclass(frozen=True)
class Total:
    """A shared output, such as a weight gradient: zero plus its terms, which may overlap."""

    shape: tuple[int, ...]
    terms: tuple[Outer, ...]

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(x for term in self.terms for x in (term.a, term.b))

    @cached_property
    def argument(self) -> Argument:
        return Argument(self.shape)


@dataclass(frozen=True, eq=False)
class Program:
    """The outputs of one row, as expressions in the arguments. Those with equal ``digest`` compute the same function.

    The first argument is no index, and at least one is per row and read without an index. An indexed output has as
    many rows as the arguments that are read through the same index; there is one, if only of shape ``(rows, 0)``.
    """

    arguments: tuple[Argument, ...]
    outputs: tuple[Rows | Total, ...]

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """Every value that an output needs, each after its operands."""
        return tuple(in_order(x for output in self.outputs for x in output.values))

    @cached_property
    def outer_terms(self) -> tuple[Outer, ...]:
        """The terms of all shared outputs."""
        totals = [output for output in self.outputs if isinstance(output, Total)]
        return tuple(term for total in totals for term in total.terms)

    @cached_property
    def used(self) -> frozenset[int]:
        """The positions of the arguments whose values an output depends on, indices included."""
        read = {position for x in self.values if (position := source(x)) is not None}
        tensors = [*(self.arguments[position] for position in read), *self.results]
        through = {x.index for x in tensors if x.index is not None}
        return frozenset(read | through | self.options.keys())

    @cached_property
    def indices(self) -> tuple[int, ...]:
        """The positions of the arguments that are indices."""
        return tuple(position for position, argument in enumerate(self.arguments) if argument.is_index)

    @cached_property
    def options(self) -> dict[int, int]:
        """For each index that chooses weights, the number that its entries must stay below."""
        views = [view for x in self.values if (view := view_of(x)) is not None]
        views += [term.matrix for term in self.outer_terms]
        # Sorted so that, where one index chooses among several numbers of options, the least comes last and counts.
        choices = sorted((view.choice for view in views if view.choice is not None), reverse=True)
        return {choice.argument: choice.options for choice in choices}

    @cached_property
    def counters(self) -> dict[int, int]:
        """For each index that points to rows, the position of the argument whose first axis counts them."""
        last_first = reversed(list(enumerate(self.arguments)))  # So that the first one counts.
        return {x.index: position for position, x in last_first if x.index is not None}

    def shapes(self, given: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        """The shapes that the arguments, then the outputs, must have, going by the rows of the given ones."""
        leading = {index: tuple(given[counter])[:1] or (1,) for index, counter in self.counters.items()}
        direct = self.leading(given[self.first_row_argument])
        return [x.shape_at(direct if x.index is None else leading[x.index]) for x in self.arguments + self.results]

    def restricted(self, kept: Sequence[int]) -> Program:
        """The same outputs, from only the arguments at the positions ``kept``, in that order."""
        position: dict[Any, Any] = {None: None, **{old: new for new, old in enumerate(kept)}}

        def moved_choice(view: View) -> View:
            return replace(view, choice=view.choice and view.choice._replace(argument=position[view.choice.argument]))

        def moved_view(view: View) -> View:
            return replace(moved_choice(view), argument=position[view.argument])

        def moved_output(y: Rows | Total) -> Rows | Total:
            if isinstance(y, Rows):
                return Rows(y.shape, tuple(moved[x] for x in y.values), position[y.index])
            return Total(y.shape, tuple(Outer(moved_choice(t.matrix), moved[t.a], moved[t.b]) for t in y.terms))

        moved: dict[Value, Value] = {}
        for x in self.values:
            op = x.op
            if isinstance(op, Read):
                op = replace(op, argument=position[op.argument])
            elif isinstance(op, Shared):
                op = Shared(moved_view(op.vector))
            elif isinstance(op, Mix):
                op = Mix(moved_view(op.matrix))
            moved[x] = node(op, [moved[arg] for arg in x.args], *x.shape)
        arguments = tuple(replace(self.arguments[i], index=position[self.arguments[i].index]) for i in kept)
        return Program(arguments, tuple(map(moved_output, self.outputs)))

    def with_values(self, new: Mapping[Value, Value]) -> Program:
        """The same arguments and outputs, with other values in the place of the outputs' own."""
        outputs: list[Rows | Total] = []
        for y in self.outputs:
            if isinstance(y, Rows):
                outputs.append(replace(y, values=tuple(new[x] for x in y.values)))
            else:
                terms = tuple(Outer(term.matrix, new[term.a], new[term.b]) for term in y.terms)
                outputs.append(Total(y.shape, terms))
        return Program(self.arguments, tuple(outputs))

    @cached_property
    def results(self) -> tuple[Argument, ...]:
        """The tensors of the outputs."""
        return tuple(output.argument for output in self.outputs)

    @cached_property
    def first_row_argument(self) -> int:
        """The position of the argument whose leading axes count the rows."""
        return next(position for position, x in enumerate(self.arguments) if x.per_row and x.index is None)

    def leading(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The axes that count the rows, from the shape of the first row argument."""
        return tuple(shape)[: len(shape) - len(self.arguments[self.first_row_argument].shape)]

    @cached_property
    def digest(self) -> str:
        """A hash of the whole program, which is the same in every process."""
        number = {x: i for i, x in enumerate(self.values)}
        body = [(x.op, [number[arg] for arg in x.args], x.shape) for x in self.values]
        ends = [(output.argument, [number[x] for x in output.values]) for output in self.outputs]
        views = [[term.matrix for term in output.terms] for output in self.outputs if isinstance(output, Total)]
        return hashlib.sha256(repr((self.arguments, body, ends, views)).encode()).hexdigest()[:24]

    @cached_property
    def multiply_adds(self) -> int:
        """The multiply-adds of one row, in mixes, products and weight gradients. Nothing else is counted."""
        mixes = sum(x.op.matrix.size * x.dim for x in self.values if isinstance(x.op, Mix))
        products = sum(len(x.op.table) * x.copies for x in self.values if isinstance(x.op, Product))
        gradients = sum(term.matrix.size * term.a.dim for term in self.outer_terms)
        return mixes + products + gradients

    @cached_property
    def traffic(self) -> int:
        """The numbers read and written per row."""
        read = sum(self.arguments[i].size for i in self.used if self.arguments[i].per_row)
        return read + sum(y.size for y in self.results if y.per_row)


def view_of(x: Value) -> View | None:
    """The part of a shared argument that this value's own operation reads, if it reads one."""
    match x.op:
        case Shared(view) | Mix(view):
            return view
    return None


def source(x: Value) -> int | None:
    """The position of the argument that this value's own operation reads, if it reads one."""
    if isinstance(x.op, Read):
        return x.op.argument
    view = view_of(x)
    return None if view is None else view.argument


Node = TypeVar("Node", bound="_Node")


class _Node(Protocol):
    @property
    def args(self: Node) -> Sequence[Node]: ...


def in_order(roots: Iterable[Node], enters: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes of a graph, depth first, each after its ``args``. Deep stacks would overflow a recursion.

    The operands of a node that it never ``enters`` are left out.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, expanded = pending.pop()
        if expanded:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            pending.append((current, True))
            if enters is None or enters(current):
                pending += [(arg, False) for arg in reversed(current.args)]
    return order
