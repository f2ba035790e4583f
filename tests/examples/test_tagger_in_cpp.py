"""The example's tagger computes what plain PyTorch does, and the C++ program, built by CMake, gives its scores."""

import math
import subprocess
from pathlib import Path

import export_tagger
import numpy as np
import pytest
import torch

import equifuse
from equifuse.testing import assert_equivariant
from tests.lorentz.compare import close, moved


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return moved(export_tagger.Tagger(blocks=1, vectors=2, scalars=4, heads=1))


@pytest.fixture(scope="module")
def jets():
    return export_tagger.load_jets()[0][:20]


def plain_score(model, p):
    """Of one jet, with the features as a physicist writes them."""
    both = torch.cat([p, p.sum(0, keepdim=True)])
    pt, energy, phi = both[:, 1:3].norm(dim=1), both[:, 0], both[:, 2].atan2(both[:, 1])
    eta = -(pt.atan2(both[:, 3]) / 2).tan().log()
    d_phi, d_eta = (phi - phi[-1] + math.pi) % (2 * math.pi) - math.pi, eta - eta[-1]
    logs = [pt.log() - 2, energy.log() - 2, (pt / pt[-1]).log() + 4, (energy / energy[-1]).log() + 4]
    features = torch.stack([x[:-1] for x in (*logs, 4 * d_phi, 4 * d_eta)], 1)
    features = torch.cat([features, features[:, 4:].norm(dim=1, keepdim=True)], 1)
    vectors = torch.cat([p.new_tensor([[0, 0, 0, 0], [1, 0, 0, 1], [1, 0, 0, -1], [1, 0, 0, 0]]), p / 20])
    return model.net(vectors[:, None], torch.cat([model.token_features, features]))[1][0, 0]


def test_scores_and_gradients_are_those_of_plain_features(jets):
    model = moved(export_tagger.Tagger(blocks=1, vectors=2, scalars=4, heads=1)).double()
    jets = [jet.double().requires_grad_() for jet in (*jets[:3], jets[3][:1])]
    leaves = [*jets[:3], model.token_features, model.net.linear_in.weight_v]
    with equifuse.backend("torch"):
        got, expected = export_tagger.scores(model, jets), torch.stack([plain_score(model, p[:, 0]) for p in jets])
        close(got, expected)
        close(*(torch.autograd.grad(y[:3].sum(), leaves, retain_graph=True) for y in (got, expected)), 1e-8)
        assert torch.autograd.grad(got[3], jets[3])[0].isfinite().all()  # A lone particle lies on its jet's axis.
        assert_equivariant(model)


def test_the_programs_scores_are_pythons(tmp_path, model, jets):
    export_tagger.write(model, jets, tmp_path, target="native")
    source = Path(export_tagger.__file__).with_name("tagger")
    subprocess.run(["cmake", "-S", source, "-B", tmp_path, f"-DMODEL_DIR={tmp_path}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    printed = subprocess.check_output(tmp_path / "tag_jets", input=(tmp_path / "jets.txt").read_bytes())
    expected = np.loadtxt(tmp_path / "scores.txt")
    assert expected.std() > 0.01
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-4)


def test_after_the_last_attention_only_the_scores_token_is_computed(model, jets):
    with equifuse.backend("torch"):
        calls = equifuse.explain(model, jets[0], torch.arange(len(jets[0])) % 2).calls
    last = max(i for i, call in enumerate(calls) if hasattr(call, "pairs"))
    assert [call.rows for call in calls[last + 1 :]] == [2]
