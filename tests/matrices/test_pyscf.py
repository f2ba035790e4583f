"""PySCF's calculations, small enough to run here."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from equifuse import matrices
from tests.matrices.support import KPOINTS, share_beyond_two_centres

pytest.importorskip("pyscf")
from pyscf import gto, pbc, scf
from pyscf.data.nist import HARTREE2EV
from pyscf.pbc import dft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ATOMS = [("He", (0, 0, 0)), ("H", (0.5, 0.7, -0.6))]
# Shells up to f and out of order, and two p shells that share their Gaussians.
BASIS = {"He": [[degree, [1.0, 1]] for degree in (0, 3, 2)] + [[1, [2.0, 1, 0], [0.7, 0, 1]]], "H": "sto-3g"}


@pytest.mark.parametrize(("method", "charge"), [(scf.RHF, 1), (scf.UHF, 0), (scf.GHF, 0)])
def test_a_molecule(method, charge):
    run = method(gto.M(atom=ATOMS, basis=BASIS, charge=charge, spin=1 - charge, verbose=0)).run(conv_tol=1e-12)
    found = matrices.from_pyscf(run)
    assert_allclose(found.bands(), np.sort(run.mo_energy, None) * HARTREE2EV, atol=1e-4)
    assert (found.bands() < found.fermi_energy).sum() == (1 if charge else 3)
    assert_allclose(found.S.at(convention="pyscf").toarray(), run.mol.intor("int1e_ovlp"), atol=1e-14)
    assert share_beyond_two_centres(found.S) < 1e-13
    by_hand = matrices.BlockMatrix.from_dense(found.atoms, found.basis, run.mol.intor("int1e_ovlp"), "pyscf")
    assert_allclose(by_hand.on(found.S.edges, found.S.shifts), found.S.blocks, atol=1e-14)


def test_the_spin_orbit_coupling_of_an_atom_is_invariant():
    run = scf.GHF(gto.M(atom="Ne", basis="sto-3g", verbose=0)).x2c1e().run(conv_tol=1e-12)
    matrix = matrices.from_pyscf(run).H
    couplings, x = matrix.orbitals.couplings, matrix.orbitals.to_irreps(matrix.blocks)[0]
    copies = zip(couplings, x.split([coupling.ir.dim for coupling in couplings]), strict=True)
    present = {(str(coupling.ir), coupling.acts_on_spin) for coupling, copy in copies if copy.norm() > 1e-4}
    assert present == {("0e", False), ("0e", True)}
    torch.testing.assert_close(matrix.orbitals.to_blocks(x), matrix.blocks[0], atol=1e-4, rtol=0)


def cell(**options):
    basis = {"He": [[0, [1.0, 1]], [1, [1.2, 1]]]}
    atoms, vectors = [("He", (0, 0, 0)), ("He", (-0.9, 0.8, 3.3))], [[2.2, 0, 0], [0.7, 2.4, 0], [0, 0.3, 2.6]]
    return pbc.gto.M(atom=atoms, a=vectors, basis=basis, pseudo="gth-pade", mesh=[13] * 3, verbose=0, **options)


@pytest.mark.parametrize("mesh", [None, [2, 1, 1], [3, 3, 3]])
def test_a_crystal_has_pyscfs_bands_between_the_points_of_any_mesh(mesh):
    system = cell()
    run = (dft.RKS(system) if mesh is None else dft.KRKS(system, system.make_kpts(mesh))).run(conv_tol=1e-10)
    found = matrices.from_pyscf(run, tolerance=1e-6)
    assert_allclose(
        found.bands(KPOINTS), np.array(run.get_bands(system.get_abs_kpts(KPOINTS))[0]) * HARTREE2EV, atol=2e-3
    )
    assert share_beyond_two_centres(found.S) < 1e-5
    found.H.check()


def test_calculations_that_cannot_be_converted_are_refused():
    with pytest.raises(ValueError, match="not converged"):
        matrices.from_pyscf(scf.RHF(gto.M(atom="He", verbose=0)))
    with pytest.raises(ValueError, match="cart=False"):
        matrices.from_pyscf(scf.RHF(gto.M(atom="He", cart=True, verbose=0)).run())
    with pytest.raises(ValueError, match=r"make_kpts\(\[\d, \d, \d\]\)"):
        matrices.from_pyscf(pbc.scf.RHF(cell()).run())
