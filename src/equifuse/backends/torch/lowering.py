"""From a program to strips, with what PyTorch does in one call kept together."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from equifuse.backends import strips
from equifuse.backends.strips import Lowered, Polynomial, as_polynomial
from equifuse.backends.torch.functions import FUSED
from equifuse.program.activations import ACTIVATIONS
from equifuse.program.ops import Map, Product, Sum, Take
from equifuse.program.program import Program, in_order
from equifuse.program.value import Value, node, unscaled


def lower(program: Program) -> Lowered:
    new: dict[Value, Value] = {}
    for x in program.values:
        new[x] = _for_pytorch(x, new)
    return _flattened(strips.lower(program.with_values(new)))


def _for_pytorch(x: Value, new: dict[Value, Value]) -> Value:
    """Activations become PyTorch's own: 1.3× for training a gated nonlinearity."""
    product = unscaled(x)[1]
    if isinstance(product.op, Product) and isinstance(product.args[1].op, Map | Sum):
        for name in FUSED:
            if ACTIVATIONS[name](product.args[0]) is x:  # Equal values are one object.
                return node(Map(name), [new[product.args[0]]], *x.shape)
    operands = [new[arg] for arg in x.args]
    if x.op == Map("detach"):  # Strips would drop it, since their derivatives are programs.
        return node(Map("constant"), operands, *x.shape)
    if isinstance(x.op, Take) and unscaled(operands[0])[0] != 1:  # Scale the whole, not each slice: 1.2× for a gate.
        operands = [node(Map("identity"), operands, *operands[0].shape)]
    return node(x.op, operands, *x.shape)


def _flattened(lowered: Lowered) -> Lowered:
    """A polynomial that is only a term of another is written into it: 1.2× for training a layer norm."""
    roots = [x for _, x in lowered.writes] + [x for y in lowered.accumulations for _, *pair in y.terms for x in pair]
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
