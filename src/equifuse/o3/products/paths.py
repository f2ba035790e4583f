"""The maths of a tensor product: how each of e3nn's connection modes pairs, weights and sums copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, product
from math import comb
from typing import Any, NamedTuple

from equifuse.o3.clebsch_gordan import Degrees, couple, couple_one, entries, factor
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps
from equifuse.o3.weights import PathWeights, Shape, Weights, split_weights, weight_layout
from equifuse.program.value import Value, add, concat, put, split, sum_copies, take, unscaled, zeros
from equifuse.tracing import features as tracing

# What one more mix in a program is worth, in multiply-adds per row: it takes time to build and to enter.
_MIX_OVERHEAD = 500
# The same for an operation outside a mix, which loads and stores what a mix keeps in registers.
_ELEMENTWISE = 6
# Table entries beyond which building kernels takes several seconds, so that shorter code is worth some copying.
_LONG_PROGRAM = 8000


class Instruction(NamedTuple):
    """A path between three terms. The fields are e3nn's; ``path_weight`` is the final factor."""

    i_in1: int
    i_in2: int
    i_out: int
    connection_mode: str
    has_weight: bool
    path_weight: float
    path_shape: Shape


def tensor_product(layer: Any, x: Features, y: Features, weight: Weights, signs: Sequence[Value | float]) -> Features:
    """The equation of :class:`TensorProduct`, for any module with its attributes and parameters.

    ``signs`` holds each path's table relative to e3nn 0.6's: 1 or -1.
    """
    irreps_out, instructions = layer.irreps_out, layer.instructions
    weights = iter(split_weights(layer, "weight", weight, _weight_shapes(instructions)))
    degrees = [degrees_of(ins, x.irreps, y.irreps, irreps_out) for ins in instructions]
    operands = [(x.blocks[ins.i_in1], y.blocks[ins.i_in2]) for ins in instructions]
    ready = _coupled_together(instructions, degrees, operands)
    sums = [[zeros(mul, ir.dim)] for mul, ir in irreps_out]
    for i, (ins, sign) in enumerate(zip(instructions, signs, strict=True)):
        w = next(weights) if ins.has_weight else None
        if 0 in ins.path_shape:
            continue
        scale = sign * factor(degrees[i], ins.path_weight)
        if ins.connection_mode == "uvu" and w is not None and w.row is not None and operands[i][1].copies == 1:
            sums[ins.i_out].append(_message(degrees[i], *operands[i], w.row, scale))
            continue
        if i in ready:
            z = ready[i] if w is None else ready[i] * w.vector()
        else:
            z = MODES[ins.connection_mode].path(degrees[i], *operands[i], w)
        sums[ins.i_out].append(z * scale)
    return Features(irreps_out, tuple(add(*terms) for terms in sums))


def product_layouts(
    irreps_in1: Irreps, irreps_in2: Irreps, instructions: Sequence[Instruction], shared: bool, internal: bool
) -> dict[str, tracing.Layout]:
    """The inputs of a tensor product, under e3nn's names."""
    weight = weight_layout(_weight_shapes(instructions), shared, internal)
    return {"x": Layout(irreps_in1), "y": Layout(irreps_in2), "weight": weight}


def degrees_of(ins: Instruction, irreps_in1: Irreps, irreps_in2: Irreps, irreps_out: Irreps) -> Degrees:
    return irreps_in1[ins.i_in1].ir.l, irreps_in2[ins.i_in2].ir.l, irreps_out[ins.i_out].ir.l


def _weight_shapes(instructions: Sequence[Instruction]) -> list[Shape]:
    return [ins.path_shape for ins in instructions if ins.has_weight]


def _coupled_together(
    instructions: Sequence[Instruction], degrees: Sequence[Degrees], operands: Sequence[tuple[Value, Value]]
) -> dict[int, Value]:
    """Compute all ``uuu`` paths of the same degrees in one product, and give their unweighted results by position.

    That shortens the code but copies data, so only a very long program does it. For any other, the result is empty.
    """
    groups: dict[Degrees, list[int]] = defaultdict(list)
    for i, ins in enumerate(instructions):
        if ins.connection_mode == "uuu":
            groups[degrees[i]].append(i)
    results: dict[int, Value] = {}
    if sum(entries(table) * len(group) for table, group in groups.items()) > _LONG_PROGRAM:
        for table, group in groups.items():
            left, right = zip(*(operands[i] for i in group), strict=True)
            parts = split(couple(table, concat(left), concat(right)), [a.copies for a in left])
            results.update(zip(group, parts, strict=True))
    return results


def _message(degrees: Degrees, x: Value, y: Value, w: Value, scale: Value | float) -> Value:
    """A path of a convolution. Every constant goes into the single copy ``y``, and none into the work on channels."""
    (a, x), (b, w) = unscaled(x), unscaled(w)
    return couple_one(degrees, x * w, y * (scale * a * b))


def _uuu(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    """The channel-wise path. The weight multiplies whatever has fewest components, but no copy that broadcasts."""
    if w is None:
        return couple(degrees, x, y)
    weight = w.vector()
    dim_x, dim_y = (a.dim if a.copies == weight.copies else float("inf") for a in (x, y))
    if 2 * degrees[2] + 1 <= min(dim_x, dim_y):
        return couple(degrees, x, y) * weight
    return couple(degrees, x * weight, y) if dim_x <= dim_y else couple(degrees, x, y * weight)


def _uuw(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    z = couple(degrees, x, y)
    return sum_copies(z) if w is None else w.mix(w.view, z)


def _uvu(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    if y.copies == 1:
        return _uuu(degrees, x, y, w)
    return couple(degrees, x, sum_copies(y) if w is None else w.mix(w.view.T, y))


def _uvv(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    if x.copies == 1:
        return _uuu(degrees, x, y, w)
    return couple(degrees, sum_copies(x) if w is None else w.mix(w.view, x), y)


def _uvw(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    """The fully connected path. The weights are applied to ``x``, ``y`` or their product, whichever is least work."""
    assert w is not None
    (u, v, n), table, dim = w.view.shape, entries(degrees), 2 * degrees[2] + 1
    coupling = _ELEMENTWISE * (table + dim)
    on_product = u * v * (n * dim + coupling)
    on_x = v * n * (u * x.dim + coupling)
    on_y = u * n * (v * y.dim + coupling) + (u - 1) * _MIX_OVERHEAD
    if on_product <= min(on_x, on_y):
        return w.mix(w.view.reshape(u * v, n), couple(degrees, *_pairs(x, y, product(range(u), range(v)))))
    if on_x <= on_y:
        z = couple(degrees, w.mix(w.view.reshape(u, v * n), x), take(y, [j for j in range(v) for _ in range(n)]))
    else:
        mixed = concat([w.mix(w.view[i], y) for i in range(u)])
        z = couple(degrees, take(x, [i for i in range(u) for _ in range(n)]), mixed)
    return put([([i % n for i in range(z.copies)], z)], n)


def _uvuv(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    return _uuu(degrees, *_pairs(x, y, product(range(x.copies), range(y.copies))), w)


def _upper(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    return _uuu(degrees, *_pairs(x, y, combinations(range(x.copies), 2)), w)


def _upper_mixed(degrees: Degrees, x: Value, y: Value, w: PathWeights | None) -> Value:
    return _uuw(degrees, *_pairs(x, y, combinations(range(x.copies), 2)), w)


def _pairs(x: Value, y: Value, pairs: Iterable[tuple[int, ...]]) -> tuple[Value, Value]:
    left, right = zip(*pairs, strict=True)
    return take(x, left), take(y, right)


class Mode(NamedTuple):
    """``u``, ``v`` and ``w`` are the multiplicities of the two inputs and the output."""

    path: Callable[[Degrees, Value, Value, PathWeights | None], Value]
    shape: Callable[[int, int, int], Shape]  # Of the weights.
    summands: Callable[[int, int], int]  # The products that add up in one output copy.
    rule: str = ""
    fits: Callable[[int, int, int], bool] = lambda u, v, w: True


MODES = {
    "uvw": Mode(_uvw, lambda u, v, w: (u, v, w), lambda u, v: u * v),
    "uvu": Mode(_uvu, lambda u, v, w: (u, v), lambda u, v: v, "w = u", lambda u, v, w: w == u),
    "uvv": Mode(_uvv, lambda u, v, w: (u, v), lambda u, v: u, "w = v", lambda u, v, w: w == v),
    "uuw": Mode(_uuw, lambda u, v, w: (u, w), lambda u, v: u, "u = v", lambda u, v, w: u == v),
    "uuu": Mode(_uuu, lambda u, v, w: (u,), lambda u, v: 1, "u = v = w", lambda u, v, w: u == v == w),
    "uvuv": Mode(_uvuv, lambda u, v, w: (u, v), lambda u, v: 1, "w = u v", lambda u, v, w: w == u * v),
    "uvu<v": Mode(
        _upper,
        lambda u, v, w: (w,),
        lambda u, v: 1,
        "u = v and w = u (u - 1) / 2",
        lambda u, v, w: u == v and w == comb(u, 2),
    ),
    "u<vw": Mode(
        _upper_mixed, lambda u, v, w: (comb(u, 2), w), lambda u, v: comb(u, 2), "u = v", lambda u, v, w: u == v
    ),
}
