import random

import pytest
import torch

import equifuse
from equifuse import o3
from equifuse.o3.e3mlp import DEFAULTS, NONLINEARITIES, VARIANTS, unread_options
from equifuse.o3.e3mlp.steps import Radial
from equifuse.testing import assert_equivariant
from references import on_e3nn
from tests.o3.support import assert_same, random_irreps, rows
from tests.suite.support import assert_finite, derivatives, leaves

NAMES = list(on_e3nn.ACTIVATIONS)
KINDS = [(variant, "normact") for variant in VARIANTS] + [("basic", name) for name in NONLINEARITIES[1:]]


def build(variant, nonlinearity, *irreps, **options):
    """With those of the options that the variant reads."""
    unread = unread_options(variant, nonlinearity, "channelwise")
    read = {name: x for name, x in (options | {"nonlinearity": nonlinearity}).items() if name not in unread}
    return o3.E3MLP(*irreps, variant=variant, **read)


@pytest.mark.parametrize(("variant", "nonlinearity"), KINDS)
def test_exactly_the_options_without_effect_are_refused(variant, nonlinearity):
    """The oracle takes every option, and shows which ones change its function."""

    def result(**options):
        torch.manual_seed(0)
        return on_e3nn.E3MLP("1x0e+1x1o", variant=variant, nonlinearity=nonlinearity, **options)(torch.ones(4))

    usual, chosen = result(), {"nonlinearity": nonlinearity} if variant == "basic" else {}
    others = dict.fromkeys(["scalar_activation", "gate_activation", "norm_activation"], "softsign")
    others |= {"residual_scale": 1.0, "film_hidden": 2, "gate_hidden": 2, "bilinear_width": 2, "invariants": "smooth"}
    for name, other in others.items():
        if torch.equal(result(**{name: other}), usual):
            with pytest.raises(ValueError, match=f"'{variant}'.* never reads {name}"):
                o3.E3MLP("1x0e+1x1o", variant=variant, **chosen, **{name: DEFAULTS[name]})
        else:
            o3.E3MLP("1x0e+1x1o", variant=variant, **chosen, **{name: other})


def test_the_full_product_with_copy_norms_and_a_scale_equals_its_equation():
    irreps, products = "2x0e+2x1o", "0e+1o+1e+2e"
    options = {"product": "full", "norm_activation": "sigmoid", "pre_norm": "copy", "output_scale": 0.5}
    mlp = o3.E3MLP(irreps, variant="bilinear", **options)
    for weight in mlp.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    terms, (first, last), x = on_e3nn.Terms(irreps), mlp.blocks, rows(irreps)
    branch = first.residual.branch

    def linear(layer, x):
        return on_e3nn.Linear(layer.irreps_in, layer.irreps_out)(x, layer.weight)

    def normed(layer, x):
        return terms.scale_copies(x, layer.weight / torch.cat([t.norm(dim=-1) for t in terms.split(x)], -1))

    u = normed(first.norm, x)
    left, right = (0.5 * linear(side, u) for side in (branch.product.left, branch.product.right))
    product = on_e3nn.FullyConnectedTensorProduct(irreps, irreps, branch.product.irreps_out)
    assert set(product.irreps_out) == set(o3.Irreps(products))
    z = on_e3nn.NormActivation(product.irreps_out, torch.sigmoid)(product(left, right, branch.product.product.weight))
    u = u + terms.scale_copies(linear(branch.linear, z), first.residual.scale)
    with equifuse.backend("torch"):
        torch.testing.assert_close(mlp(x), 0.5 * linear(last.linear, normed(last.norm, u)))


@pytest.mark.parametrize(("variant", "nonlinearity"), KINDS)
def test_random_options_equal_the_equation_on_e3nn(variant, nonlinearity):
    rng = random.Random(variant + nonlinearity)
    irreps = [random_irreps(rng, lmax=1, fewest=1)[:2] + "1x0e+1x1o" for _ in range(3)]
    options = {name: rng.choice(NAMES) for name in ("scalar_activation", "gate_activation", "norm_activation")}
    options |= {name: rng.random() < 0.5 for name in ("activate_last", "pre_norm", "biases")}
    options |= {"layers": rng.choice([2, 3]), "invariants": rng.choice(["norm", "smooth"]), "bilinear_width": 2}
    ours = build(variant, nonlinearity, *irreps, **options)
    theirs = on_e3nn.E3MLP(*irreps, variant=variant, nonlinearity=nonlinearity, **options)
    assert_same(ours, theirs, x := rows(irreps[0]), order=1)
    assert len(equifuse.explain(ours, x).programs) == 1


@pytest.mark.parametrize(("variant", "nonlinearity"), KINDS)
def test_defaults_are_nonlinear_in_every_irrep(variant, nonlinearity):
    mlp = build(variant, nonlinearity, "2x0e+2x0o+2x1o")
    x = rows(mlp.irreps_in, 20)
    with equifuse.backend("torch"):
        departure = mlp(2 * x) - 2 * mlp(x)
    assert all(departure[:, part].abs().max() > 1e-3 for part in mlp.irreps_out.slices())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("irreps", ["2x1o+0x0e", "2x0e"])
@pytest.mark.parametrize(("variant", "nonlinearity"), KINDS)
def test_layouts_without_scalars_or_with_nothing_else(variant, nonlinearity, irreps):
    with equifuse.backend("torch"):
        assert_equivariant(build(variant, nonlinearity, irreps, pre_norm=True))


@pytest.mark.parametrize("name", NAMES)
def test_radial_activations_equal_their_quotient(name):
    lengths = torch.tensor([0, 0.01, 0.2, 0.499, 0.501, 3, 15])
    x = torch.nn.functional.normalize(torch.randn(7, 3)) * lengths[:, None]
    assert_same(Radial(o3.Irreps("1o"), name), on_e3nn.Radial("1o", name), x)


@pytest.mark.parametrize("name", NAMES)
def test_radial_activations_are_finite_at_every_size(name, backend):
    x = torch.nn.functional.normalize(torch.randn(61, 3)) * torch.logspace(-30, 0, 61)[:, None]
    assert_finite(derivatives(Radial(o3.Irreps("1o"), name), leaves([x.float()]), order=2))


@pytest.mark.parametrize(
    ("name", "slope", "curvature"),
    [("silu", 0.5, 0.5), ("gelu", 0.5, (2 / torch.pi) ** 0.5), ("softsign", 1, -2), ("tanh", 1, 0)],
)
def test_tiny_copies_have_the_derivatives_of_the_activation_at_zero(name, slope, curvature, backend):
    x = torch.tensor([[1e-7, 0, 0], [1e-12, 0, 0]], dtype=torch.float32, requires_grad=True)
    (first,) = torch.autograd.grad(Radial(o3.Irreps("1o"), name)(x)[:, 0].sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x)
    assert first[:, 0].tolist() == pytest.approx([slope] * 2, abs=1e-5)
    assert second[:, 0].tolist() == pytest.approx([curvature] * 2, abs=1e-5)


def test_layers_and_residual_scale():
    mlp = o3.E3MLP("2x0e", "1x0e+2x1o", "3x0e", variant="resnormact", layers=3, activate_last=True, residual_scale=0.1)
    scales = [x.tolist() for key, x in mlp.state_dict().items() if key.endswith("scale")]
    assert scales == [[0.1] * 3] * 3
    assert [key for key in mlp.state_dict() if key.endswith("skip.weight")] == ["blocks.0.residual.skip.weight"]
    assert list(dict(o3.E3MLP("2x0e", layers=1).named_parameters())) == ["blocks.0.weight"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "mlp"}, "choices are basic, normact, gate, .*, glu"),
        ({"nonlinearity": "gate"}, "choices are normact, gate_magnitudes, gate_scalars_mlp"),
        ({"norm_activation": "swish"}, "norm_activation 'swish'. The choices are silu, relu"),
        ({"layers": 0}, "layers must be"),
        ({"film_hidden": -1}, "film_hidden must be"),
        ({"residual_scale": float("nan")}, "finite"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        o3.E3MLP("2x0e", **options)
