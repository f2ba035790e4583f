"""Models that older releases of their hosts wrote. ``make test-hosts`` installs those beside the present ones."""

import numpy as np
import pytest
import torch

import equifuse
from equifuse.dynamics import load
from references.precision import host_dtype
from references.structures import crystal
from tests.dynamics import old_releases
from tests.dynamics.hosts import needs


@needs("nequip")
@pytest.mark.parametrize("version", ["0.14.0", "0.15.0"])
def test_nequips_packages_run_as_their_own_code_does(version, tmp_path):
    """A package carries the code that wrote it, so that code is the reference."""
    from nequip.integrations.ase import NequIPCalculator

    atoms = crystal(1)
    atoms.numbers[0] = 1
    old_releases.run("nequip", version, tmp_path)
    for name in "nequip", "allegro", "splines":
        path = tmp_path / f"{name}.nequip.zip"
        with host_dtype(torch.float64), equifuse.backend("torch"), torch.jit.optimized_execution(False):
            stock = NequIPCalculator._from_saved_model(path, chemical_species_to_atom_type_map=True)
            energy, forces = stock.get_potential_energy(atoms), stock.get_forces(atoms)
            potential = load(path)
            found = potential(potential.graph(atoms))
            report = equifuse.accelerate(stock, atoms)
        assert found.energy.item() == pytest.approx(energy, abs=1e-10)
        np.testing.assert_allclose(found.forces.detach(), forces, atol=1e-10)
        assert not report.skipped
        assert {"InteractionBlock", "Allegro_Module"} & {entry.kind for entry in report.fused}


@needs("mace")
@pytest.mark.parametrize("version", ["0.3.3", "0.3.7"])
def test_maces_files_give_what_the_release_that_wrote_them_gives(version, tmp_path):
    old_releases.run("mace", version, tmp_path)
    atoms, energy, forces, beside_the_old = torch.load(tmp_path / "results.pt", weights_only=False)
    assert forces.abs().max() > 1e-3
    with equifuse.backend("torch"):
        potential = load(tmp_path / "mace.model")
        predictions = [potential(potential.graph(atoms))]
    if version == "0.3.3":
        assert "older than 0.3.7" in beside_the_old
    else:
        predictions.append(beside_the_old)
    for found in predictions:
        torch.testing.assert_close((found.energy, found.forces), (energy, forces), rtol=0, atol=1e-11)
    assert not equifuse.accelerate(torch.load(tmp_path / "mace.model", weights_only=False)).skipped
