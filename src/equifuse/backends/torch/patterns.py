"""Groups of values that PyTorch computes in fewer calls together than one by one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from equifuse.backends.torch.indexing import Grid, grid
from equifuse.program import ops
from equifuse.program.activations import ACTIVATIONS
from equifuse.program.value import Value

FUSED_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Product(NamedTuple):
    table: ops.Table
    a: Value
    b: Value
    dim: int


class Scaling(NamedTuple):
    """A product that repeats the copies of ``block``, projects them by ``table``, and scales them by ``factors``."""

    table: ops.Table
    block: Value
    factors: Value
    dim: int


def repeats(x: Value) -> Grid:
    """How a value repeats copies. A broadcast counts as tiled, and no repetition does not."""
    return (isinstance(x.op, ops.Take) and grid(x.op.positions)) or Grid(tuple(range(x.copies)), 1, False)


def scaling(x: Value, other: Grid) -> Scaling | None:
    """The value as a scaling whose repeats cross ``other``, if it is one."""
    if isinstance(x.op, ops.Product):
        for side in (0, 1):
            block, factors = x.args[side], x.args[1 - side]
            if factors.dim == 1 and (pattern := repeats(block)).crosses(other) and pattern.times > 1 < other.times:
                return Scaling(tuple((k, 0, ij[side], c) for k, *ij, c in x.op.table), block, factors, x.dim)
    return None


def mixes_of_pairs(values: Sequence[Value], uses: Counter[Value]) -> dict[Value, Scaling]:
    """Mixes of every copy of a block times each of some numbers, where a matrix for each row is smaller than that."""
    found = {}
    for y in values:
        if isinstance(y.op, ops.Mix) and uses[x := y.args[0]] == 1:
            for pattern in map(repeats, x.args):
                if (pairs := scaling(x, pattern)) and y.copies <= x.dim * len(pattern.distinct):
                    found[y] = pairs
    return found


def activation(value: Value) -> tuple[Callable[[Tensor], Tensor], Value] | None:
    """PyTorch's function and its operand, if the value is one of these activations. Equal values are one object."""
    product = value.args[0] if isinstance(value.op, ops.Sum) and len(value.args) == 1 else value
    if isinstance(product.op, ops.Product) and isinstance(product.args[1].op, ops.Map | ops.Sum):
        for name, function in FUSED_ACTIVATIONS.items():
            if ACTIVATIONS[name](product.args[0]) is value:
                return function, product.args[0]
    return None


def joined_product(table: ops.Table, parts: Sequence[Value], dim: int) -> Product | None:
    """One product for a projection of products that all multiply components of the same two values."""
    products = [_on_sources(x) for x in parts if isinstance(x.op, ops.Product)]
    if len(products) != len(parts) or len({(x.a, x.b) for x in products}) != 1 or len(table) != dim:
        return None
    entries = [(k, i, j, c * d) for k, p, m, c in table for n, i, j, d in products[p].table if n == m]
    if len({(k, i, j) for k, i, j, _ in entries}) != len(entries) or not entries:
        return None
    return Product(tuple(entries), products[0].a, products[0].b, dim)


def sibling_dots(values: Sequence[Value]) -> dict[Value, tuple[Product, int]]:
    """For dot products over different components of the same two values, one product of all, and their places in it."""
    families: dict[tuple[Value, Value], dict[Value, ops.Table]] = defaultdict(dict)
    for x in values:
        if isinstance(x.op, ops.Product) and x.dim == 1:
            table, a, b, _ = _on_sources(x)
            if a.dim == b.dim > 1 and all(i == j for _, i, j, _ in table):
                families[a, b][x] = table
    places: dict[Value, tuple[Product, int]] = {}
    for (a, b), family in families.items():
        if sum(len(table) > 1 for table in family.values()) > 1:
            entries = tuple((k, i, j, c) for k, table in enumerate(family.values()) for _, i, j, c in table)
            places |= {x: (Product(entries, a, b, len(family)), k) for k, x in enumerate(family)}
    return places


def sibling_maps(values: Sequence[Value], dots: Collection[Value]) -> dict[Value, tuple[Value, ...]]:
    """Values that apply one function to operands that are cheap to join: single numbers, or siblings already."""
    depth = depths(values)
    families: dict[tuple[object, ...], list[Value]] = defaultdict(list)
    for x in values:
        if isinstance(x.op, ops.Map) and len(x.args) == 1 and (x.shape == (1, 1) or x.args[0] in dots):
            families[x.op, x.shape, depth[x]].append(x)
    return {x: tuple(family) for family in families.values() if len(family) > 2 for x in family}


def depths(values: Sequence[Value]) -> dict[Value, int]:
    """The longest path through these values to each. No value depends on another of its depth."""
    depth: dict[Value, int] = {}
    for x in values:
        depth[x] = 1 + max((depth.get(arg, 0) for arg in x.args), default=0)
    return depth


def _on_sources(product: Value) -> Product:
    """A product, in terms of the values that its operands select their components from."""
    assert isinstance(product.op, ops.Product)
    (a, left), (b, right) = map(selection, product.args)
    return Product(tuple((k, left[i], right[j], c) for k, i, j, c in product.op.table), a, b, product.dim)


def selection(x: Value) -> tuple[Value, Sequence[int]]:
    """The value that ``x`` picks its components from, and which. Otherwise ``x`` itself, and all."""
    if isinstance(x.op, ops.Project) and [(k, p, c) for k, p, _, c in x.op.table] == [(k, 0, 1) for k in range(x.dim)]:
        return x.args[0], [i for _, _, i, _ in x.op.table]
    return x, range(x.dim)
