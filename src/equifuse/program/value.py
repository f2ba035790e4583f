"""The builder: values, and the functions that combine them.

Each function simplifies as it builds, and equal expressions are one object. So zeros propagate, common
subexpressions are shared, and whatever no output reaches is never part of a program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from weakref import WeakValueDictionary

from equifuse.program.ops import Coefficients, Fill, Mix, Op, Positions, Product, Project, Put, Shared, Sum, Take
from equifuse.program.view import View

Entries = Iterable[tuple[int, int, int, float]]


class Value:
    """One row's block of ``copies × dim`` numbers. Arithmetic broadcasts over either axis."""

    __slots__ = ("__weakref__", "args", "copies", "dim", "op")

    def __init__(self, op: Op, args: tuple[Value, ...], copies: int, dim: int) -> None:
        self.op, self.args, self.copies, self.dim = op, args, copies, dim

    @property
    def shape(self) -> tuple[int, int]:
        return self.copies, self.dim

    @property
    def is_zero(self) -> bool:
        return isinstance(self.op, Fill) and self.op.number == 0

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.copies}×{self.dim}>"

    def __add__(self, other: Value | float) -> Value:
        return add(*broadcast(self, other))

    def __sub__(self, other: Value | float) -> Value:
        return self + -other

    def __rsub__(self, other: float) -> Value:
        return -self + other

    def __neg__(self) -> Value:
        return self * -1.0

    def __mul__(self, other: Value | float) -> Value:
        if not isinstance(other, Value):
            return combine([(float(other), self)])
        dim = _common(self.dim, other.dim, "components")
        return product([(k, k % self.dim, k % other.dim, 1.0) for k in range(dim)], self, other, dim)

    __radd__, __rmul__ = __add__, __mul__


_VALUES: WeakValueDictionary[tuple[object, ...], Value] = WeakValueDictionary()


def node(op: Op, args: Sequence[Value], copies: int, dim: int) -> Value:
    """The one value for this operation and these operands, with no simplification but of empty blocks."""
    if copies == 0:
        op, args = Fill(0.0), ()
    key = (op, tuple(args), copies, dim)
    return _VALUES.setdefault(key, Value(*key))


def fill(number: float, copies: int = 1, dim: int = 1) -> Value:
    return node(Fill(float(number) + 0.0), (), copies, dim)  # Adding zero turns -0.0 into 0.0.


def zeros(copies: int, dim: int) -> Value:
    return fill(0.0, copies, dim)


def shared(vector: View) -> Value:
    """A one-axis view of a parameter as a value of one component: a bias, a gain or channel-wise weights."""
    if len(vector.shape) != 1:
        raise ValueError(f"A value is made from a view with one axis, but got shape {vector.shape}.")
    return node(Shared(vector), (), vector.shape[0], 1)


def mix(matrix: View, x: Value) -> Value:
    """``y[v, k] = Σ_u matrix[u, v] x[u, k]``."""
    if len(matrix.shape) != 2 or matrix.shape[0] != x.copies:
        raise ValueError(f"Mixing {x.copies} copies needs a matrix of shape ({x.copies}, n), but got {matrix.shape}.")
    if x.is_zero:
        return zeros(matrix.shape[1], x.dim)
    if isinstance(x.op, Fill) and x.shape == (1, 1):
        return shared(matrix[0]) * x.op.number
    return node(Mix(matrix), (x,), matrix.shape[1], x.dim)


def add(*values: Value) -> Value:
    """The sum of one or more values of the same shape."""
    return combine([(1.0, x) for x in values])


def combine(terms: Sequence[tuple[float, Value]]) -> Value:
    """``Σ c x`` over one or more pairs ``(c, x)`` whose values have the same shape."""
    copies, dim = terms[0][1].shape
    weights: dict[Value, float] = defaultdict(float)
    constant = 0.0
    for c, x in terms:
        if x.shape != (copies, dim):
            raise ValueError(f"Cannot add blocks of shapes {(copies, dim)} and {x.shape}.")
        factor, x = unscaled(x)
        if isinstance(x.op, Fill):
            constant += c * factor * x.op.number
        else:
            weights[x] += c * factor
    puts = [(x, x.op) for x in weights if isinstance(x.op, Put)]
    if len(puts) > 1:  # The gradients of a value's slices become one concatenation.
        parts = [(i, p * weights[x]) for x, op in puts for i, p in zip(op.targets, x.args, strict=True)]
        rest = [(c, x) for x, c in weights.items() if not isinstance(x.op, Put)]
        return combine([(1.0, put(parts, copies)), (constant, fill(1.0, copies, dim)), *rest])
    weights = {x: c for x, c in weights.items() if c}
    if constant or not weights:
        weights[fill(constant, copies, dim)] = 1.0
    if list(weights.values()) == [1.0]:
        return next(iter(weights))
    return node(Sum(tuple(weights.values())), tuple(weights), copies, dim)


def project(entries: Entries, parts: Sequence[Value], dim: int) -> Value:
    """``y[u, k] = Σ c parts[p][u, i]`` over the entries ``(k, p, i, c)``."""
    copies = parts[0].copies
    if any(x.copies != copies for x in parts):
        raise ValueError(f"Joined components need equal numbers of copies, but got {[x.copies for x in parts]}.")
    sources: dict[Value, int] = {}
    flat = []
    for k, p, i, c in entries:
        x = parts[p]
        if not (0 <= k < dim and 0 <= i < x.dim):
            raise ValueError(f"Entry {(k, p, i)} lies outside a projection from {x.dim} to {dim} components.")
        for y, j, d in _origin(x, i):
            if c and not y.is_zero:
                flat.append((k, sources.setdefault(y, len(sources)), j, c * d))
    table, args = _table(flat), tuple(sources)
    if not table:
        return zeros(copies, dim)
    factor = table[0][3]
    is_scaling = table == tuple((k, 0, k, factor) for k in range(dim))
    if is_scaling and len(args) == 1 and args[0].dim == dim:
        return args[0] * factor
    return node(Project(table), args, copies, dim)


def product(entries: Entries, a: Value, b: Value, dim: int) -> Value:
    """``y[u, k] = Σ c a[u, i] b[u, j]`` over the entries ``(k, i, j, c)``. A single copy broadcasts."""
    table = _table(entries)
    if not all(0 <= k < dim and 0 <= i < a.dim and 0 <= j < b.dim for k, i, j, _ in table):
        raise ValueError(f"The table does not fit a product of {a.dim} and {b.dim} into {dim} components.")
    copies = _common(a.copies, b.copies, "copies")
    a, b = _stretch(a, copies), _stretch(b, copies)
    if not table or a.is_zero or b.is_zero:
        return zeros(copies, dim)
    if isinstance(a.op, Fill):
        return project([(k, 0, j, c * a.op.number) for k, _, j, c in table], [b], dim)
    if isinstance(b.op, Fill):
        return project([(k, 0, i, c * b.op.number) for k, i, _, c in table], [a], dim)
    return node(Product(table), (a, b), copies, dim)


def take(x: Value, positions: Iterable[int]) -> Value:
    """``y[u] = x[positions[u]]``."""
    positions = _positions(positions, x.copies)
    if positions == tuple(range(x.copies)):
        return x
    if isinstance(x.op, Fill):
        return fill(x.op.number, len(positions), x.dim)
    if isinstance(x.op, Take):
        return take(x.args[0], [x.op.positions[u] for u in positions])
    if isinstance(x.op, Put):
        wanted = set(positions)
        parts = [(i, p) for i, p in zip(x.op.targets, x.args, strict=True) if not wanted.isdisjoint(i)]
        if not parts:
            return zeros(len(positions), x.dim)
        targets, part = parts[0]
        origin = {target: u for u, target in enumerate(targets)}
        has_no_sums = len(parts) == 1 and len(origin) == part.copies
        if has_no_sums and wanted <= origin.keys():
            return take(part, [origin[u] for u in positions])
    return node(Take(positions), (x,), len(positions), x.dim)


def put(parts: Sequence[tuple[Iterable[int], Value]], copies: int) -> Value:
    """``y[positions[u]] += x[u]`` over one or more pairs ``(positions, x)``, starting from zero."""
    dim = parts[0][1].dim
    groups: dict[Positions, list[Value]] = defaultdict(list)
    for targets, x in parts:
        positions = _positions(targets, copies)
        if x.shape != (len(positions), dim):
            raise ValueError(f"Cannot place a block of shape {x.shape} in {len(positions)} copies of {dim} components.")
        groups[positions].append(x)
    totals = {positions: add(*groups[positions]) for positions in sorted(groups)}
    kept = {positions: total for positions, total in totals.items() if not total.is_zero}
    if not kept:
        return zeros(copies, dim)
    is_concatenation = [u for positions in kept for u in positions] == list(range(copies))
    if is_concatenation:
        first, *others = kept.values()
        if not others:
            return first
        if all(isinstance(x.op, Take) and x.args == first.args for x in kept.values()):
            return take(first.args[0], [u for x in kept.values() if isinstance(x.op, Take) for u in x.op.positions])
    return node(Put(tuple(kept)), tuple(kept.values()), copies, dim)


def concat(values: Sequence[Value]) -> Value:
    """The copies of one or more values, one after another."""
    ends = list(accumulate(x.copies for x in values))
    return put([(range(end - x.copies, end), x) for x, end in zip(values, ends, strict=True)], ends[-1])


def split(x: Value, sizes: Sequence[int]) -> list[Value]:
    """Consecutive runs of copies."""
    if sum(sizes) != x.copies:
        raise ValueError(f"Cannot split {x.copies} copies into runs of {list(sizes)}.")
    return [take(x, range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def components(x: Value, chosen: Sequence[int]) -> Value:
    """``y[u, k] = x[u, chosen[k]]``."""
    return project([(k, 0, i, 1.0) for k, i in enumerate(chosen)], [x], len(chosen))


def stack(values: Sequence[Value]) -> Value:
    """The components of one or more values, one after another."""
    sources = [(p, i) for p, x in enumerate(values) for i in range(x.dim)]
    return project([(k, p, i, 1.0) for k, (p, i) in enumerate(sources)], values, len(sources))


def sum_copies(x: Value) -> Value:
    return put([([0] * x.copies, x)], 1)


def dot(a: Value, b: Value) -> Value:
    """``y[u, 0] = Σ_k a[u, k] b[u, k]``."""
    return product([(0, k, k, 1.0) for k in range(max(a.dim, b.dim))], a, b, 1)


def broadcast(*operands: Value | float) -> list[Value]:
    """The operands at their common shape."""
    values = [x if isinstance(x, Value) else fill(x) for x in operands]
    copies, dim = 1, 1
    for x in values:
        copies, dim = _common(copies, x.copies, "copies"), _common(dim, x.dim, "components")

    def widen(x: Value) -> Value:
        if isinstance(x.op, Fill):
            return fill(x.op.number, copies, dim)
        return _stretch(x if x.dim == dim else components(x, [0] * dim), copies)

    return [widen(x) for x in values]


def _common(a: int, b: int, axis: str) -> int:
    if a != b and 1 not in (a, b):
        raise ValueError(f"Cannot combine blocks of {a} and {b} {axis}.")
    return b if a == 1 else a


def _stretch(x: Value, copies: int) -> Value:
    return x if x.copies == copies else take(x, [0] * copies)


def unscaled(x: Value) -> tuple[float, Value]:
    """A constant factor of a value, and the rest."""
    if isinstance(x.op, Sum) and len(x.args) == 1:
        return x.op.coefficients[0], x.args[0]
    return 1.0, x


def _origin(x: Value, component: int) -> list[tuple[Value, int, float]]:
    """A component as scaled components of other values. Looks through a projection if that repeats no sum."""
    if isinstance(x.op, Project):
        terms = [(x.args[p], i, c) for k, p, i, c in x.op.table if k == component]
        if len(terms) <= 1:
            return terms
    return [(x, component, 1.0)]


def _positions(positions: Iterable[int], copies: int) -> Positions:
    positions = tuple(map(int, positions))
    if positions and not 0 <= min(positions) <= max(positions) < copies:
        raise ValueError(f"Positions from {min(positions)} to {max(positions)} do not fit {copies} copies.")
    return positions


def _table(entries: Entries) -> Coefficients:
    """The entries in order, with those at one position added up, and without zeros."""
    merged: dict[tuple[int, int, int], float] = defaultdict(float)
    for k, i, j, c in entries:
        merged[int(k), int(i), int(j)] += float(c)
    return tuple((*key, c) for key, c in sorted(merged.items()) if c)
