"""What is particular to the Lorentz layers: their pair of inputs, their options, their cost and their children."""

import lgatr
import pytest
import torch

import equifuse
from equifuse import lorentz
from equifuse.backends import strips
from equifuse.program.derive import backward
from equifuse.tracing.tracer import record
from tests.lorentz.compare import close, inputs, moved
from tests.wrapper import Wrapper

GROUP = lorentz.PrimitivesConfig()


def mlp(**options):
    return lorentz.GeoMLP(lorentz.MLPConfig(**{"mv_channels": 2, "s_channels": 3, "mlp_ratio": 2} | options), GROUP)


MAPS = {
    "linear": lambda mv_in, mv_out, s_in, s_out: lorentz.EquiLinear(mv_in, mv_out, GROUP, s_in, s_out),
    "glu": lambda mv_in, mv_out, s_in, s_out: lorentz.EquivariantGLU(mv_in, mv_out, GROUP, s_in, s_out),
    "bilinear": lambda mv_in, mv_out, s_in, s_out: lorentz.GeometricBilinear(mv_in, mv_out, GROUP, 2, s_in, s_out),
}
every_map = pytest.mark.parametrize("build", MAPS.values(), ids=MAPS)


@every_map
def test_leading_axes_broadcast(build):
    layer, x, s = build(2, 3, 4, 5), torch.randn(3, 1, 2, 16), torch.randn(6, 4)
    close(layer(x, scalars=s), layer(x.expand(3, 6, 2, 16).contiguous(), s.expand(3, 6, 4).contiguous()))


@every_map
def test_scalars_must_match_the_layer(build):
    x, s = inputs(2, 4)
    with pytest.raises(ValueError, match=r"scalars of shape \(..., 4\).*but got None"):
        build(2, 3, 4, 5)(x)
    without = build(2, 3, 0, 0)
    with pytest.raises(ValueError, match=r"scalars of shape \(..., 0\).*but got \(5, 4\)"):
        without(x, s)
    close(without(x, s[:, :0]), (without(multivectors=x)[0], None))


@every_map
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("channels", [(0, 2, 3, 4), (2, 0, 3, 4), (0, 0, 3, 3), (0, 2, 0, 3), (2, 0, 0, 0)])
def test_zero_multivector_channels(build, channels):
    layer = moved(build(*channels))
    x, s = inputs(channels[0], channels[2])
    y, t = layer(x.requires_grad_(), s)
    assert y.shape == (5, channels[1], 16)
    assert t is None if channels[3] == 0 else t.shape == (5, channels[3])
    (y.sum() + (0 if t is None else t.square().sum())).backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters() if weight.requires_grad)


def test_scalars_alone_pass_through_an_ordinary_linear_map():
    layer, (x, s) = lorentz.EquiLinear(0, 0, GROUP, 3, 4), inputs(0, 3)
    close(layer(x, s)[1], layer.s2s(s) + layer.mvs2s.bias)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lorentz.EquiLinear(1, 1, GROUP, initialization="tiny"), "default, small, unit_scalar, almost_unit"),
        (lambda: lorentz.EquiLinear(1, 1, GROUP, bias=False, initialization="unit_scalar"), "needs bias=True"),
        (lambda: lorentz.EquiLinear(1, 1, GROUP, 2, 2, False).reset_parameters("almost_unit_scalar"), "bias=True"),
        (lambda: lorentz.EquiLinear(1, -1, GROUP), "out_mv_channels must be at least 0, but got -1"),
        (lambda: lorentz.EquiLinear(1, 1, {"subgrup": True}), "subgroup, bivector, geometric_product"),
        (lambda: lorentz.EquivariantGLU(1, 1, GROUP, hidden=0), "hidden must be at least 1"),
        (lambda: lorentz.EquiLayerNorm(mv_channel_dim=-3), "mv_channel_dim must be -2"),
        (lambda: lorentz.EquiLayerNorm(epsilon=-1), "epsilon ≥ 0"),
        (lambda: lorentz.ScalarGatedNonlinearity("elu"), "relu, sigmoid, tanh, gelu, silu"),
        (lambda: lorentz.GradeDropout(1.5), "between 0 and 1"),
        (lambda: mlp(num_layers_mlp=0), "num_layers_mlp must be at least 1"),
        (lambda: mlp(num_layers_mlp=1, nonlinearity="elu"), "relu, sigmoid, tanh, gelu, silu"),
    ],
)
def test_bad_values_fail_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lorentz.EquiLinear(1, 1, 8, 8), "Expected a PrimitivesConfig.*but got 8"),
        (lambda: lorentz.EquiLinear(1, 1, GROUP, None), "in_s_channels must be an integer"),
        (lambda: lorentz.PrimitivesConfig(subgroup="false"), "True or False"),
        (lambda: lorentz.EquiLinear(1, 1, GROUP, bias="false"), "bias must be True or False"),
        (lambda: lorentz.EquiLayerNorm(1, elementwise_affine="false"), "elementwise_affine must be True or False"),
        (lambda: mlp(mv_channels=None), "mv_channels must be an integer"),
    ],
)
def test_bad_types_fail_at_construction(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_each_layer_keeps_its_own_group():
    theirs = lgatr.PrimitivesConfig(subgroup=False, sparse_linear=True)
    built = [lorentz.EquiLinear(1, 1, config) for config in (theirs, vars(theirs))]
    theirs.subgroup = True
    assert [layer.primitives for layer in built] == [lorentz.PrimitivesConfig(subgroup=False)] * 2


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_dropout_draws_once_per_row_channel_and_grade(backend):
    layer, x, s = lorentz.GradeDropout(0.25), torch.ones(2000, 3, 16, requires_grad=True), torch.ones(2000, 4)
    with equifuse.backend(backend):
        y, t = layer(x, s)
        close(torch.autograd.grad(y.sum(), x)[0], y)
        close(layer.eval()(x, s), (x, s), 0)
    grades = y.detach().split([1, 4, 6, 4, 1], -1)
    assert all((grade == grade[..., :1]).all() for grade in grades)
    draws = torch.cat([*(grade[..., 0] for grade in grades), t.detach()], -1)
    close(draws.unique(), torch.tensor([0, 4 / 3]))
    assert (draws.mean(0) - 1).abs().max() < 0.06
    assert (draws.T.corrcoef() - torch.eye(19)).abs().max() < 0.1


@pytest.mark.parametrize(("subgroup", "cost"), [(True, 32), (False, 16)])
def test_linear_is_matrix_products_alone(subgroup, cost):
    def program(layer):
        return record(layer, layer.equation(), layer.layouts)[1].steps[0].program.program

    assert program(lorentz.EquiLinear(3, 7, {"subgroup": subgroup})).multiply_adds == cost * 3 * 7
    forward = program(lorentz.EquiLinear(3, 7, {"subgroup": subgroup}, 4, 5))
    for each in forward, backward(forward, range(len(forward.arguments)), (0, 1)):
        assert not [x for x in strips.lower(each).strips if isinstance(x.op, strips.Polynomial) and x.args]


@pytest.mark.parametrize(
    ("build", "path"),
    [
        *[(lambda: MAPS["linear"](2, 4, 3, 5), path) for path in ("s2mvs", "mvs2s", "s2s")],
        *[(lambda: MAPS["glu"](2, 4, 3, 5), path) for path in ("value", "gate", "gate.0")],
        *[(mlp, f"layers.{path}") for path in ("0", "1", "2", "0.linear_left", "0.linear_out", "0.norm")],
    ],
)
def test_a_wrapped_child_is_called(build, path):
    layer, tensors = build(), inputs(2, 3)
    fused = layer(*tensors)
    wrapper = Wrapper(layer.get_submodule(path))
    layer.set_submodule(path, wrapper)
    close(layer(*tensors), fused)
    assert wrapper.calls == 1


def test_sequential_may_mix_the_groups():
    members = [lorentz.EquiLinear(2, 3, {"subgroup": False}), lorentz.EquiLayerNorm(), MAPS["glu"](3, 1, 0, 2)]
    x = torch.randn(5, 2, 16)
    close(equifuse.Sequential(*members)(x), members[2](*members[1](*members[0](x))))
