import random

import pytest
import torch

from equifuse import SymmetryError, o3
from references import on_e3nn
from tests.o3.support import assert_same, random_irreps, rows


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_equal_e3nn(seed):
    rng = random.Random(seed)
    irreps_in, irreps_out = (random_irreps(rng, lmax=1) + "2x0e" for _ in range(2))
    pairs = [(i, o) for i, a in enumerate(irreps_in) for o, b in enumerate(irreps_out) if a.ir == b.ir]
    options = {"path_normalization": rng.choice(["element", "path"])}
    if seed % 2:
        options["instructions"] = pairs = rng.sample(pairs, k=(len(pairs) + 1) // 2)
    # e3nn cannot put a bias on a term that no path reaches.
    reached = {o for i, o in pairs if irreps_in[i].mul and irreps_out[o].mul}
    options["biases"] = [o in reached and ir.is_scalar() and rng.random() < 0.7 for o, (_, ir) in enumerate(irreps_out)]
    ours, theirs = (home.Linear(irreps_in, irreps_out, **options) for home in (o3, on_e3nn))
    assert [tuple(ins) for ins in ours.instructions] == [tuple(ins) for ins in theirs.instructions]
    assert_same(ours, theirs, rows(irreps_in))


@pytest.mark.parametrize("shared", [True, False])
def test_external_weights_and_biases(shared):
    arguments = "2x1o+3x0e+1x1o", "2x0e+3x1o"
    options = {"biases": True, "internal_weights": False, "shared_weights": shared}
    ours, theirs = o3.Linear(*arguments, **options), on_e3nn.Linear(*arguments, **options, _optimize_einsums=False)
    weight = torch.randn(ours.weight_numel) if shared else torch.randn(3, ours.weight_numel)
    assert_same(ours, theirs, rows(arguments[0]), weight, torch.randn(2))
    with pytest.raises(ValueError, match="expects weight of shape"):
        ours(rows(arguments[0]))


def test_per_row_biases_on_a_term_with_no_path():
    layer, bias = o3.Linear("1o", "2x0e", biases=True, shared_weights=False), torch.randn(3, 2)
    assert torch.equal(layer(rows("1o"), bias=bias), bias)


def test_weights_passed_in_override_the_layers_own():
    layer, x = o3.Linear("2x1o", "3x1o"), rows("2x1o")
    torch.testing.assert_close(layer(x, weight=2 * layer.weight), 2 * layer(x))


def test_weight_views_write_through():
    ours, theirs = (home.Linear("2x1o+3x0e", "4x0e+5x1o") for home in (o3, on_e3nn))
    for layer in (ours, theirs):
        for i, _, view in layer.requires_grad_(False).weight_views(yield_instruction=True):
            view.copy_(torch.arange(view.numel()).view(view.shape) + i)
    assert torch.equal(ours.weight, theirs.weight)
    assert torch.equal(ours.weight_view_for_instruction(1), theirs.weight_view_for_instruction(1))
    assert [view.shape for view in ours.weight_views(torch.zeros(7, 22))] == [(7, 2, 5), (7, 3, 4)]


def test_the_same_seed_gives_e3nns_initial_state():
    states = []
    for home in (o3, on_e3nn):
        torch.manual_seed(1)
        states.append(home.Linear("20x0e+9x1o", "7x0e+8x1o+2x2e", biases=True).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_unmatched_irreps_are_ignored_or_zero():
    layer = o3.Linear("2x0e+1x2e", "1x1o+2x0e")
    x = rows(layer.irreps_in).requires_grad_()
    (y := layer(x)).sum().backward()
    assert not y[:, :3].any()
    assert not x.grad[:, 2:].any()
    assert layer.output_mask.tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(("irreps_in", "irreps_out"), [("", "1x1o"), ("1x1o", ""), ("0x0e", "0x0e"), ("", "")])
def test_empty_layouts(irreps_in, irreps_out):
    assert torch.equal(o3.Linear(irreps_in, irreps_out)(rows(irreps_in)), 0 * rows(irreps_out))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"biases": [False, True]}, SymmetryError, "added to 0e only.*2x1o"),
        ({"biases": [True]}, ValueError, "one flag for each term"),
        ({"instructions": [(0, 1)]}, SymmetryError, "its own irrep"),
        ({"instructions": [(-1, 0)]}, IndexError, "2 terms of irreps_in"),
        ({"path_normalization": "none"}, ValueError, "choices are element, path"),
        ({"internal_weights": True, "shared_weights": False}, ValueError, "internal_weights=False"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        o3.Linear("2x0e+2x1o", "2x0e+2x1o", **options)
