"""From a program to strips, with what PyTorch does in one call kept together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from equifuse.backends import strips
from equifuse.backends.strips import Lowered, Polynomial, as_polynomial
from equifuse.backends.torch.functions import FUSED, Normalize
from equifuse.program.activations import ACTIVATIONS, normalized
from equifuse.program.ops import Fill, Map, Mix, Product, Put, Sum, Take
from equifuse.program.program import Program, in_order
from equifuse.program.value import Value, mix, node, take, unscaled
from equifuse.program.view import View


def lower(program: Program) -> Lowered:
    new: dict[Value, Value] = {}
    wide = _side_by_side(program.values)
    for x in program.values:
        if x in wide:
            matrix, start = wide[x]
            new[x] = take(mix(matrix, new[x.args[0]]), range(start, start + x.copies))
        else:
            new[x] = _for_pytorch(x, new)
    return _flattened(strips.lower(program.with_values(new)))


def _for_pytorch(x: Value, new: dict[Value, Value]) -> Value:
    """A value on the ``new`` operands, with a single PyTorch operator in the place of a pattern that has one.

    PyTorch's own activations train a gated nonlinearity 1.3× as fast.
    """
    product = unscaled(x)[1]
    if isinstance(product.op, Product) and isinstance(product.args[1].op, Map | Sum):
        for name in FUSED:
            if ACTIVATIONS[name](product.args[0]) is x:  # Equal values are one object.
                return node(Map(name), [new[product.args[0]]], *x.shape)
    if found := _layer_norm(x):
        operand, eps = found
        return node(Normalize("normalize", eps), [new[operand]], *x.shape)
    if x.op == Map("reciprocal") and x.args[0].op == Map("sqrt"):
        return node(Map("rsqrt"), [new[x.args[0].args[0]]], *x.shape)
    operands = [new[arg] for arg in x.args]
    if x.op == Map("detach"):  # Strips would drop it, since their derivatives are programs.
        return node(Map("constant"), operands, *x.shape)
    if isinstance(x.op, Take) and unscaled(operands[0])[0] != 1:  # Scale the whole, not each slice: 1.2× for a gate.
        operands = [node(Map("identity"), operands, *operands[0].shape)]
    return node(x.op, operands, *x.shape)


def _layer_norm(y: Value) -> tuple[Value, float] | None:
    """The operand and the epsilon, if this value is a layer norm. It then trains in 2 calls, not 30."""
    if not isinstance(y.op, Product) or y.dim != 1 or not isinstance(y.args[0].op, Sum):
        return None
    x = _first_below(y.args[0].args[-1], Put)  # The sum that gives the mean.
    variance = _first_below(y.args[1], Sum)
    if x is None or variance is None or not isinstance(eps := variance.args[-1].op, Fill):
        return None
    return (x.args[0], eps.number) if normalized(x.args[0], eps.number) is y else None


def _first_below(x: Value, kind: type) -> Value | None:
    """Going down through values of one operand, the first of this kind."""
    while not isinstance(x.op, kind):
        if len(x.args) != 1:
            return None
        (x,) = x.args
    return x


def _side_by_side(values: Sequence[Value]) -> dict[Value, tuple[View, int]]:
    """Mixes of one operand by neighbouring columns of a matrix, as a radial network's last layer makes them.

    Each gets the whole matrix, and its own first column.
    """
    groups: dict[Hashable, dict[View, Value]] = defaultdict(dict)
    for x in values:
        if isinstance(x.op, Mix) and x.dim == 1 and x.op.matrix.choice is None:
            groups[x.args[0], x.op.matrix.argument, x.op.matrix.strides][x.op.matrix] = x
    found: dict[Value, tuple[View, int]] = {}
    for group in groups.values():
        views = sorted(group, key=lambda view: view.offset)
        first = views[0]
        starts = list(accumulate((view.shape[1] for view in views), initial=0))
        whole = replace(first, shape=(first.shape[0], starts[-1]))
        if len(views) > 2 and views == [whole[:, start:stop] for start, stop in pairwise(starts)]:
            found |= {group[view]: (whole, start) for view, start in zip(views, starts, strict=False)}
    return found


def _flattened(lowered: Lowered) -> Lowered:
    """Write each polynomial that is only a term of another into that one. A layer norm trains 1.2× as fast."""
    roots = lowered.roots
    uses = Counter(roots + [arg for x in lowered.strips for arg in x.args])
    for x in lowered.strips:
        if not isinstance(x.op, Polynomial):
            continue
        appearances = Counter(i for _, factors in x.op.terms for i in factors)
        flat = []
        for c, factors in x.op.terms:
            inner = x.args[factors[0]] if len(factors) == 1 and appearances[factors[0]] == 1 else None
            if inner is not None and isinstance(inner.op, Polynomial) and uses[inner] == 1:
                flat += [(c * d, tuple(inner.args[i] for i in each)) for d, each in inner.op.terms]
            else:
                flat.append((c, tuple(x.args[i] for i in factors)))
        x.op, x.args = as_polynomial(flat)
    return replace(lowered, strips=tuple(in_order(roots)))
