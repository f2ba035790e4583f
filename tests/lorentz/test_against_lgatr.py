"""Seeded random sizes and options, to second order, and the numerical corners."""

import random

import lgatr
import pytest
import torch
from lgatr import layers

import equifuse
from equifuse import lorentz
from references import on_lgatr
from tests.lorentz.compare import assert_same_layer, close, inputs, moved

NONLINEARITIES = ["relu", "sigmoid", "tanh", "gelu", "silu"]


def draw(seed, least_scalars=0):
    """A generator, and the leading arguments of a linear layer. Both groups take turns."""
    rng = random.Random(seed)
    config = lgatr.PrimitivesConfig(subgroup=seed % 2 == 0, bivector=seed % 3 > 0, geometric_product=seed % 5 != 2)
    mv_in, s_in = rng.randint(1, 19), rng.choice([least_scalars, 1, rng.randint(2, 35)])
    mv_out, s_out = rng.choice([mv_in, rng.randint(1, 19)]), rng.choice([0, s_in, rng.randint(2, 35)])
    return rng, (mv_in, mv_out, config, s_in, s_out)


def runs(seeds, compiled=0):
    """Every seed on the interpreter, and the first few on generated kernels too."""
    cases = [(seed, "torch") for seed in range(seeds)] + [(seed, "cpu") for seed in range(compiled)]
    return pytest.mark.parametrize(("seed", "backend"), cases)


@runs(16, compiled=2)
def test_linear(seed, backend):
    rng, args = draw(seed)
    bias = rng.random() < 0.7
    with equifuse.backend(backend):
        assert_same_layer(lorentz.EquiLinear(*args, bias), layers.EquiLinear(*args, bias), inputs(args[0], args[3]))


@runs(12, compiled=1)
def test_glu(seed, backend):
    rng, args = draw(seed)
    args = (*args, rng.randint(1, 40))
    with equifuse.backend(backend):
        assert_same_layer(lorentz.EquivariantGLU(*args), on_lgatr.EquivariantGLU(*args), inputs(args[0], args[3]))


@pytest.mark.parametrize("seed", range(6))
def test_bilinear(seed):
    rng, (mv_in, mv_out, config, s_in, s_out) = draw(seed, least_scalars=1)
    args = mv_in, mv_out, config, rng.choice([None, 1, 7]), s_in, s_out
    oracle = on_lgatr.unrounded(layers.GeometricBilinear(*args))
    assert_same_layer(lorentz.GeometricBilinear(*args), oracle, inputs(mv_in, s_in))


@pytest.mark.parametrize("seed", range(10))
def test_mlp(seed):
    rng, (_, _, primitives, _, _) = draw(seed)
    mv, s, dropout = rng.randint(1, 5), rng.randint(3, 9), rng.choice([None, 0.0, 0.5])
    config = lgatr.MLPConfig(mv, s, dropout, NONLINEARITIES[seed % 5], rng.randint(1, 3), 1 + seed % 3)
    oracle = on_lgatr.unrounded(layers.GeoMLP(config, primitives)).eval()
    assert_same_layer(lorentz.GeoMLP(config, primitives).eval(), oracle, inputs(mv, s))


def test_mlp_without_scalars_equals_one_whose_scalars_are_disconnected():
    primitives = lgatr.PrimitivesConfig()
    ours = moved(lorentz.GeoMLP({"mv_channels": 2, "mlp_ratio": 2}, primitives))
    oracle = on_lgatr.unrounded(layers.GeoMLP(lgatr.MLPConfig(2, 1, mlp_ratio=2), primitives))
    state = {name: torch.zeros_like(weight) for name, weight in oracle.state_dict().items()}
    for name, weight in ours.state_dict().items():
        if name.endswith("bias"):
            state[name.replace("bias", "s2mvs.bias")][::2] = weight[:, 0]
        else:
            state[name] = weight
    oracle.load_state_dict(state)
    x, s = inputs(2, 1)
    close(ours(x), (oracle(x, s)[0], None))


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("s_channels", [0, 6])
def test_layer_norm_on_both_sides_of_the_floor(affine, s_channels):
    args = 3, s_channels, -2, 0.02, 1.3, affine
    x, s = inputs(3, s_channels)
    x *= torch.tensor([0, 1e-3, 0.03, 1, 30])[:, None, None]
    oracle = on_lgatr.unrounded(layers.EquiLayerNorm(*args), 0.02, 1.3)
    assert_same_layer(lorentz.EquiLayerNorm(*args), oracle, (x, s))


def test_layer_norm_floor_differs_from_stock_lgatr_by_its_rounding_only():
    x = 0.01 * torch.randn(4, 3, 16)
    close(lorentz.EquiLayerNorm()(x), layers.EquiLayerNorm()(x), 1e-8)


@pytest.mark.parametrize("name", NONLINEARITIES)
def test_nonlinearity_takes_any_channels(name):
    ours = lorentz.ScalarGatedNonlinearity(name)
    for channels in (3, 4), (1, 0), (7, 2):
        assert_same_layer(ours, layers.ScalarGatedNonlinearity(name), inputs(*channels))


def test_a_seed_gives_lgatrs_dropout_masks():
    tensors, results = inputs(3, 5, (4, 7)), []
    for home in (lorentz, layers):
        torch.manual_seed(1)
        results.append(home.GradeDropout(0.4)(*tensors))
    close(*results)
