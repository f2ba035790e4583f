"""Every layer takes layouts with nothing in them, with no scalars, and with very many terms."""

from functools import partial

import pytest
import torch

from equifuse import lorentz, o3
from equifuse.o3.e3mlp import NONLINEARITIES, VARIANTS
from equifuse.testing import assert_equivariant
from tests.suite.support import assert_finite, derivatives, leaves, normal, present

MANY = o3.Irreps([(1 + n % 21, (n % 5, (-1) ** (n // 5))) for n in range(110)])
FEW = o3.Irreps("2x0e+1x1o+1x2e")
GROUP = lorentz.PrimitivesConfig()


def gate(irreps):
    scalars, gated = (o3.Irreps([term for term in irreps if bool(term.ir.l) == flag]) for flag in (False, True))
    return o3.Gate(scalars, ["tanh"] * len(scalars), [(gated.num_irreps, "0e")], ["sigmoid"], gated)


def e3mlp(source, target, **options):
    return o3.E3MLP(source, target, target, pre_norm=True, **options)


# From the layouts of the input and, where there is a choice, the output.
O3 = {
    "Linear": partial(o3.Linear, biases=True),
    "EquivariantGLU": o3.EquivariantGLU,
    "EquivariantGLU-bilinear": partial(o3.EquivariantGLU, bilinear=True, bilinear_width=2),
    "GLUFeedForward": o3.GLUFeedForward,
    **{f"E3MLP-{name}": partial(e3mlp, variant=name) for name in VARIANTS},
    **{f"E3MLP-basic-{name}": partial(e3mlp, variant="basic", nonlinearity=name) for name in NONLINEARITIES[1:]},
    "Gate": lambda source, _: gate(source),
    "NormActivation": lambda source, _: o3.NormActivation(source, "silu", bias=True),
    "RMSNorm": lambda source, _: o3.RMSNorm(source),
    "Dropout": lambda source, _: o3.Dropout(source, 0.5),
    "FullyConnectedTensorProduct": lambda source, target: o3.FullyConnectedTensorProduct(source, "0e+1o", target),
}
# From the multivector and scalar channels of the input and, where there is a choice, the output.
LORENTZ = {
    "EquiLinear": lambda a, b: lorentz.EquiLinear(a[0], b[0], GROUP, a[1], b[1]),
    "EquivariantGLU": lambda a, b: lorentz.EquivariantGLU(a[0], b[0], GROUP, a[1], b[1], hidden=2),
    "GeometricBilinear": lambda a, b: lorentz.GeometricBilinear(a[0], b[0], GROUP, None, a[1], b[1]),
    "GeoMLP": lambda a, _: lorentz.GeoMLP(lorentz.MLPConfig(*a, dropout_prob=0.5, mlp_ratio=1), GROUP),
    "EquiLayerNorm": lambda a, _: lorentz.EquiLayerNorm(*a, elementwise_affine=True),
    "ScalarGatedNonlinearity": lambda *_: lorentz.ScalarGatedNonlinearity(),
    "GradeDropout": lambda *_: lorentz.GradeDropout(0.5),
}


# Building kernels for so many layers takes long, and the back ends have tests of their own for empty blocks.
kernels_if_exhaustive = pytest.mark.parametrize(
    "backend",
    ["torch", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("cpu", "triton"))],
    indirect=True,
)


def results_of(module, shapes, backend):
    """The trailing shapes of the outputs, once they and their derivatives are known to be finite."""
    inputs = leaves([normal(i, (3, *shape)).to(backend.device) for i, shape in enumerate(shapes)])
    assert_finite(derivatives(module.to(backend.device, torch.float64), inputs, 2))
    outputs = present(module(*inputs))
    sum(y.sum() for y in outputs).backward()
    assert [name for name, x in module.named_parameters() if x.requires_grad and x.grad is None] == []
    # FSDP2 fails on a trainable parameter with no elements.
    assert [name for name, x in module.named_parameters() if x.requires_grad and not x.numel()] == []
    return [y.shape[1:] for y in outputs]


@kernels_if_exhaustive
@pytest.mark.parametrize("name", O3)
def test_zero_multiplicities_and_no_scalars(name, backend):
    for source, target in [("0x1o", "1x0e+0x2e"), ("1x1o", ""), ("2x1o+0x0e", "1x1o+1x1e")]:
        module = O3[name](o3.Irreps(source), o3.Irreps(target))
        shapes = [layout.shape for layout in module.layouts.values() if not layout.optional]
        assert results_of(module, shapes, backend) == [(module.irreps_out.dim,)]


@kernels_if_exhaustive
@pytest.mark.parametrize("name", LORENTZ)
def test_zero_channels(name, backend):
    for source, target in [((0, 2), (1, 0)), ((1, 0), (0, 2)), ((0, 0), (1, 1))]:
        module = LORENTZ[name](source, target)
        mv, s = getattr(module, "out_mv_channels", source[0]), getattr(module, "out_s_channels", source[1])
        assert results_of(module, [(source[0], 16), source[1:]], backend) in ([(mv, 16), (s,)], [(mv, 16)] * (not s))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "EquivariantGLU" else pytest.mark.exhaustive) for name in O3]
)
def test_many_unmerged_terms(name, backend):
    assert MANY.dim > 5000
    module = O3[name](MANY, FEW).to(backend.device)
    module.register_buffer("place", torch.empty(0, device=backend.device))  # The inputs go where its tensors are.
    with torch.no_grad():
        assert_equivariant(module, rows=3)
