"""The Hamiltonian example learns, keeps its symmetry and equals the same model on e3nn."""

import copy

import hamiltonian
import pytest
import torch
from hamiltonian import FockModel, errors_by_entry, in_float64


@pytest.fixture(scope="module")
def molecules():
    return hamiltonian.load_data()[:60]


@pytest.fixture(scope="module")
def models(molecules):
    """One model before and after a short training."""
    torch.manual_seed(0)
    before = FockModel(hamiltonian.glu_readout, molecules)
    after = copy.deepcopy(before)
    hamiltonian.train(after, molecules, steps=100)
    return before, after


def test_the_error_falls(models, molecules):
    before, after = (errors_by_entry(model, molecules).mean() for model in models)
    assert after < before / 2


def test_it_is_equivariant(models, molecules):
    assert hamiltonian.equivariance_error(models[1], molecules[:8]) < 1e-9


def test_it_equals_its_peer(models, molecules):
    ours, peer = copy.deepcopy(models[1]), FockModel(hamiltonian.e3nn_readout, molecules)
    peer.load_state_dict(ours.state_dict(), strict=True)
    torch.testing.assert_close(*(in_float64(m, molecules[:8]) for m in (ours, peer)), rtol=0, atol=1e-9)
