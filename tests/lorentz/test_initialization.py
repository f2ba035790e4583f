"""What each scheme makes of unit normal input."""

import pytest
import torch

from equifuse import lorentz
from tests.lorentz.compare import close, inputs

every_kind = pytest.mark.parametrize(
    ("subgroup", "s_in"), [(subgroup, s_in) for subgroup in (True, False) for s_in in (0, 3, 48)]
)


def build(subgroup, s_in, scheme="default"):
    return lorentz.EquiLinear(24, 150, {"subgroup": subgroup}, s_in, 150, initialization=scheme)


@torch.no_grad()
def statistics(layer):
    """The means and variances of the 16 slots, then of the scalars."""
    y, t = layer(*inputs(layer.in_mv_channels, layer.in_s_channels, (200,)))
    samples = torch.cat([y, t[..., None]], -1)
    return samples.mean((0, 1)), samples.var((0, 1))


@every_kind
def test_default_keeps_or_slightly_reduces_variance_alike_in_all_slots(subgroup, s_in):
    mean, variance = statistics(build(subgroup, s_in))
    assert mean.abs().max() < 0.05
    assert 0.25 < variance.min() <= variance.max() < 1
    assert variance[:16].max() < 1.35 * variance[:16].min()


@every_kind
def test_small_has_a_tenth_of_the_variance_everywhere(subgroup, s_in):
    ratio = statistics(build(subgroup, s_in))[1] / statistics(build(subgroup, s_in, "small"))[1]
    assert 7.5 < ratio.min() <= ratio.max() < 13


@every_kind
def test_unit_schemes_centre_on_the_scalar_one(subgroup, s_in):
    tight, loose = (statistics(build(subgroup, s_in, name)) for name in ("unit_scalar", "almost_unit_scalar"))
    for mean, _ in tight, loose:
        assert (mean[:16] - torch.eye(16)[0]).abs().max() < 0.03
    assert tight[1][:16].max() < 0.01
    assert (loose[1][:16] > 10 * tight[1][:16]).all()


@pytest.mark.parametrize("s_in", [0, 3])
def test_reset_redraws_every_parameter_and_scales_with_both_factors(s_in):
    layer = build(True, s_in)

    def after_reset(*args):
        for weight in layer.parameters():
            weight.data.fill_(torch.nan)
        torch.manual_seed(1)
        layer.reset_parameters(*args)
        return torch.nn.utils.parameters_to_vector(layer.parameters())

    close(after_reset("default", 2.0, 0.75), after_reset("default", 1.0, 1.0) * 1.5)
    close(after_reset(), after_reset("default", 1.0, 3**-0.5))


def test_reset_without_arguments_repeats_the_constructors_scheme():
    with torch.device("meta"):
        layer, norm = build(True, 0, "unit_scalar"), lorentz.EquiLayerNorm(2, 3, elementwise_affine=True)
    for module in layer, norm:
        module.to_empty(device="cpu").reset_parameters()
    assert all((weight == 1).all() for weight in (layer.bias, norm.weight_mv, norm.weight_s))
