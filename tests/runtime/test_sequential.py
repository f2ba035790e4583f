"""``equifuse.Sequential`` is ``nn.Sequential`` with its runs of blocks fused."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import Sequential, lorentz, o3
from tests.runtime.blocks import Gated, results

GROUP = lorentz.PrimitivesConfig()


def programs(model, *inputs):
    return len(equifuse.explain(model, *inputs).programs)


def assert_like_torch(model, count):
    x = torch.randn(6, 4)
    assert_close(results(model, model, x), results(nn.Sequential(*model), model, x))
    assert programs(model, x) == count


def test_runs_of_blocks_fuse_and_other_modules_run():
    model = Sequential(nn.Tanh(), Gated(), Gated(), nn.Linear(4, 3), nn.ReLU(inplace=True), Gated(3), Gated(3))
    assert_like_torch(model, 2)
    assert model.state_dict().keys() == nn.Sequential(*model).state_dict().keys()


def test_editing_after_a_call():
    model = Sequential(Gated(), Gated())
    assert_like_torch(model, 1)
    assert_like_torch(model.append(Gated()), 1)
    assert_like_torch(model.insert(1, nn.Mish()), 2)
    del model[1]
    assert_like_torch(model, 1)
    model[1].forward = torch.sin
    assert_like_torch(model, 2)
    model[1] = Sequential(Gated(), Gated())
    assert_like_torch(model, 1)
    model[1].insert(1, nn.Mish())
    assert_like_torch(model, 4)


def test_slices_names_and_a_repeated_member():
    shared = Gated()
    model = Sequential(OrderedDict(first=shared, second=Gated(), again=shared))
    assert_like_torch(model, 1)
    assert type(model[1:]) is Sequential
    assert model[1:].again is shared
    assert_like_torch(model[1:], 1)
    x = torch.randn(6, 4)
    assert_close(model(x=x), model(x))
    assert model[:0](x) is x


def test_pairs_pass_through_blocks_and_plain_modules():
    class Doubles(nn.Module):
        def forward(self, multivectors, scalars):
            return 2 * multivectors, scalars

    members = lorentz.EquiLinear(2, 3, GROUP, 0, 2), lorentz.EquiLayerNorm(), Doubles(), lorentz.EquiLayerNorm()
    x = torch.randn(6, 2, 16)
    expected = (x,)
    for member in members:
        expected = member(*expected)
    assert_close(Sequential(*members)(x), expected)
    assert programs(Sequential(*members), x) == 2


def test_irreps_come_from_the_ends():
    model = Sequential(o3.Linear("2x0e+1x1o", "3x1o"), o3.Linear("3x1o", "1x1o"))
    assert (model.irreps_in, model.irreps_out) == (o3.Irreps("2x0e+1x1o"), o3.Irreps("1x1o"))
    assert not hasattr(Sequential(), "irreps_in")
    assert not hasattr(model.append(nn.Flatten()), "irreps_out")


def test_mismatched_neighbours_are_refused_even_at_equal_width():
    first, wrong = o3.Linear("3x0e", "3x0e"), o3.Linear("1x1o", "1x1o")
    message = r"Linear \(Sequential.1\) expects features to hold 1x1o, but got 3x0e"
    with pytest.raises(ValueError, match=message):
        Sequential(first, wrong)
    with pytest.raises(ValueError, match=message):
        Sequential(first).append(wrong)(torch.randn(2, 3))
    with pytest.raises(ValueError, match="to hold 4 multivector channels, but got 3"):
        Sequential(lorentz.EquiLayerNorm(), lorentz.EquiLinear(2, 3, GROUP), lorentz.EquiLinear(4, 1, GROUP))


def test_a_long_run_is_cut_into_pieces_that_share_one_program():
    model = Sequential(*[Gated() for _ in range(17)])
    assert_like_torch(model, 3)
    first, second, _ = equifuse.explain(model, torch.randn(6, 4)).programs
    assert first.program is second.program
    model = Sequential(*[o3.Linear("3x0e", "3x0e") for _ in range(8)]).append(o3.Linear("1x1o", "1x1o"))
    with pytest.raises(ValueError, match="to hold 1x1o, but got 3x0e"):
        model(torch.randn(2, 3))


@pytest.mark.parametrize("reader", [nn.ReLU(), nn.ELU(), nn.LayerNorm(3), nn.Linear(3, 3), nn.Sequential(nn.Dropout())])
def test_pytorchs_layers_may_only_meet_invariants(reader):
    vectors, x = o3.Linear("1x1o", "1x1o"), torch.randn(2, 3)
    message = r"but got .*1o.* use nn\.Sequential"
    with pytest.raises(equifuse.SymmetryError, match=message):
        Sequential(vectors, nn.Identity(), reader)
    with pytest.raises(equifuse.SymmetryError, match=message):
        Sequential(vectors).append(reader)(x)
    with pytest.raises(equifuse.SymmetryError, match=message):
        Sequential(reader, vectors)
    members = reader.eval(), o3.Linear("3x0e", "3x0e"), reader
    assert_close(Sequential(*members)(x), nn.Sequential(*members)(x))


@pytest.mark.parametrize("hooked", [0, 1])
def test_a_hook_does_not_let_an_activation_read_vectors(hooked):
    members = o3.Linear("1x1o", "1x1o"), nn.ReLU()
    members[hooked].register_forward_hook(lambda *_: None)
    with pytest.raises(equifuse.SymmetryError, match=r"use nn\.Sequential"):
        Sequential(*members)
