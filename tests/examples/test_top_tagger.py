"""The top tagger learns, keeps its symmetry and equals the same model on lgatr."""

import copy

import pytest
import torch

pytest.importorskip("lgatr")
import top_tagger


@pytest.fixture(scope="module")
def jets():
    momenta, labels = (x[:64] for x in top_tagger.load_data())
    return momenta, [x.float() for x in top_tagger.features(momenta)], labels


@pytest.fixture(scope="module")
def models(jets):
    """One model before and after a short training."""
    torch.manual_seed(0)
    before = top_tagger.Tagger()
    after = copy.deepcopy(before)
    top_tagger.train(after, *jets[1:], epochs=30)
    return before, after


def test_the_loss_falls(models, jets):
    before, after = (top_tagger.loss(model, *jets[1:], slice(None)) for model in models)
    assert after < before / 2


def test_it_is_invariant(models, jets):
    assert top_tagger.equivariance_error(models[1], jets[0][:8]) < 1e-9


def test_it_equals_its_peer(models, jets):
    peer = top_tagger.lgatr_tagger()
    peer.load_state_dict(models[1].state_dict(), strict=True)
    ours, theirs = (top_tagger.exact_logits(model, jets[0][:8]) for model in (models[1], peer))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
