import pytest
import torch
from torch import nn

import equifuse
from equifuse import o3
from references import on_e3nn
from tests.o3.support import rows


def test_rms_norm_scales_a_row_as_a_whole():
    norm = o3.RMSNorm("3x1o+2x0e+1x1o", eps=1e-30)
    x = rows(norm.irreps_in) * torch.logspace(-3, 3, 14)
    torch.testing.assert_close(norm(x), torch.nn.functional.normalize(x) * 14**0.5)


@pytest.mark.parametrize("per_term", [False, True])
def test_a_graph_norm_equals_its_reference(per_term):
    norm, reference = (home.GraphNorm("3x1o+2x0e+1x1o+1x0e", per_term=per_term) for home in (o3, on_e3nn))
    x, batch = torch.randn(7, 15) + 1, torch.arange(7) % 2
    with equifuse.backend("torch"):
        torch.testing.assert_close(norm(x, batch), reference(x, batch))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("built", [False, True])
def test_a_state_dict_brings_its_kind_of_norm(saved, built):
    source, model = (nn.Sequential(o3.RMSNorm("1o+0e", per_term=x), nn.Linear(4, 1)) for x in (saved, built))
    x = torch.randn(3, 4)
    with equifuse.backend("torch"):
        before = model[0](x)
        model.load_state_dict(source[1].state_dict(prefix="1."), strict=False)
        assert torch.equal(model[0](x), before)
        model.load_state_dict({name: tensor.clone() for name, tensor in source.state_dict().items()})
        assert torch.equal(model(x), source(x))
    assert model.state_dict().keys() == source.state_dict().keys()


def test_per_term_gives_each_term_unit_mean_square():
    norm = o3.RMSNorm("3x1o+2x0e+1x1o", eps=1e-30, per_term=True)
    y = norm(rows(norm.irreps_in) * torch.logspace(-3, 3, 14))
    for part in norm.irreps_out.slices():
        torch.testing.assert_close(y[:, part].square().mean(-1), torch.ones(3))
    assert (norm.weight.shape, norm.bias.shape) == ((6,), (2,))


def test_dropout_drops_whole_copies_by_pytorchs_generator(backend):
    dropout, x = o3.Dropout("4x1o+4x0e", 0.25), torch.ones(20, 50, 16, requires_grad=True)
    torch.manual_seed(3)
    y = dropout(x)
    vectors = y[..., :12].unflatten(-1, (4, 3))
    assert torch.equal(vectors, vectors[..., :1].expand_as(vectors))
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).double().mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(dropout(x), y)
    torch.manual_seed(3)
    assert torch.equal(dropout(x), y)
    assert torch.equal(dropout.eval()(x), x)
    assert not o3.Dropout("4x1o+4x0e", 1)(x).any()


@pytest.mark.parametrize(
    ("build", "message"),
    [(lambda: o3.RMSNorm("1o", eps=0), "positive"), (lambda: o3.Dropout("1o", 1.5), "between 0 and 1")],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
