"""Users' own blocks: each step computes what it says and keeps the symmetry, or is refused."""

import pytest
import torch
from lgatr import primitives
from torch import nn

import equifuse
from equifuse import lorentz
from tests.lorentz import dirac
from tests.lorentz.compare import close, inputs


class Step(equifuse.Block):
    """A function of 3 multivectors, 3 scalars and a getter of parameters."""

    def __init__(self, function, subgroup=False):
        super().__init__(x=lorentz.Layout(3, subgroup=subgroup), s=equifuse.ScalarLayout(3))
        self.function = function
        shapes = {"channel": (3,), "grade": (3, 5), "slot": (3, 16), "matrix": (2, 3), "maps": (2, 3, 10)}
        self.weights = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})

    def trace(self, x, s):
        return self.function(x, s, lambda name: equifuse.parameter(self.weights, name))


def times(x, y):
    return dirac.components(dirac.matrix(x) @ dirac.matrix(y))


def grade(x, k):
    return primitives.grade_project(x)[..., k, :]


EYE = torch.eye(16, dtype=torch.float64)

# Each step, then the same on tensors.
BOTH_GROUPS = {
    "sums": (lambda x, s, w: 2 * x - x[::-1] / 4 + -x, lambda x, s, w: x - x.flip(1) / 4),
    "scales": (lambda x, s, w: s * x * w("channel") / s[0], lambda x, s, w: x * (s * w.channel / s[:, :1])[..., None]),
    "product": (lambda x, s, w: x * x[1], lambda x, s, w: times(x, x[:, 1:2])),
    "reverse": (lambda x, s, w: x.reverse(), lambda x, s, w: primitives.reverse(x)),
    "grades": (lambda x, s, w: x.grade(1, 4), lambda x, s, w: grade(x, 1) + grade(x, 4)),
    "bias": (lambda x, s, w: x.add_bias(s).add_bias(1.5), lambda x, s, w: x + (s[..., None] + 1.5) * EYE[0]),
    "mix": (lambda x, s, w: x.mix(w("matrix")), lambda x, s, w: w.matrix @ x),
    "runs": (lambda x, s, w: lorentz.Multivectors.concat(x.split([1, 2])[::-1]), lambda x, s, w: x.roll(-1, 1)),
    "gates": (
        lambda x, s, w: x.scale_grades(w("grade")),
        lambda x, s, w: (primitives.grade_project(x) * w.grade[..., None]).sum(-2),
    ),
    "invariants": (
        lambda x, s, w: x.scalar + x.dot(x[0], 2) + x.square(4),
        lambda x, s, w: x[..., 0] + times(primitives.reverse(grade(x, 2)), x[:, :1])[..., 0] - x[..., 15] ** 2,
    ),
}
CONNECTED_ONLY = {
    "dual": (lambda x, s, w: x.dual(), lambda x, s, w: times(x, EYE[15])),
    "pseudoscalar": (lambda x, s, w: x.pseudoscalar.apply("silu"), lambda x, s, w: nn.functional.silu(x[..., 15])),
    "odd bias": (lambda x, s, w: x.add_pseudoscalar(s), lambda x, s, w: x + s[..., None] * EYE[15]),
    "ten maps": (lambda x, s, w: x.mix(w("maps")), lambda x, s, w: lorentz.equi_linear(x, w.maps)),
}


@pytest.mark.parametrize("name", BOTH_GROUPS | CONNECTED_ONLY)
def test_steps_are_right_and_equivariant(name):
    function, oracle = (BOTH_GROUPS | CONNECTED_ONLY)[name]
    block, (x, s) = Step(function, subgroup=name in CONNECTED_ONLY), inputs(3, 3)
    y = block(x, s)
    close(y, oracle(x, s, block.weights))
    for kind in ["identity"] if name in CONNECTED_ONLY else ["identity", "parity", "time reversal"]:
        action = dirac.transformation(kind)
        close(block(x @ action.T, s), y @ action.T if y.ndim == 3 else y)


@pytest.mark.parametrize("name", CONNECTED_ONLY)
def test_the_full_group_refuses_steps_that_break_parity(name):
    with pytest.raises(equifuse.SymmetryError, match="breaks parity"):
        Step(CONNECTED_ONLY[name][0])(*inputs(3, 3))


@pytest.mark.parametrize("hooked", [False, True])
def test_the_full_group_holds_through_children(hooked):
    block = Step(lambda x, s, w: equifuse.trace(block.linear, *equifuse.trace(block.norm, x)))
    block.norm, block.linear = lorentz.EquiLayerNorm(), lorentz.EquiLinear(3, 2, {"subgroup": False})
    if hooked:
        block.norm.register_forward_hook(lambda *_: None)
    x, s = inputs(3, 3)
    close(block(x, s), block.linear(*block.norm(x)))
    block.linear = lorentz.EquiLinear(3, 2, {"subgroup": True})
    with pytest.raises(equifuse.SymmetryError, match="breaks parity"):
        block(x, s)


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda x, s, w: x + w("slot"), "scalar slot alone"),
        (lambda x, s, w: s - x, "scalar slot alone"),
        (lambda x, s, w: x - 1, "scalar slot alone"),
        (lambda x, s, w: x + x[:2], "equal layouts"),
        (lambda x, s, w: x.add_bias(w("slot")), "one invariant for each"),
        (lambda x, s, w: x * w("slot"), "one invariant for each"),
        (lambda x, s, w: x * s[:2], "one invariant for each"),
        (lambda x, s, w: x / x, "one invariant for each"),
        (lambda x, s, w: x.scale_grades(w("slot")), "share one factor"),
        (lambda x, s, w: x.mix(w("maps")[:, :, :7]), "whole grades"),
        (lambda x, s, w: x.apply("silu"), "invariants only"),
        (lambda x, s, w: x[:, 1], "by channel only"),
    ],
)
def test_steps_that_break_both_groups_are_refused(function, rule):
    with pytest.raises(equifuse.SymmetryError, match=rule):
        Step(function, subgroup=True)(*inputs(3, 3))
