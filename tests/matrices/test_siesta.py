"""SIESTA's files, made with sisl."""

import numpy as np
import pytest
import torch
from e3nn.o3 import spherical_harmonics
from numpy.testing import assert_allclose

from equifuse import matrices, o3
from tests.matrices.support import BASIS, KPOINTS, Plain, crystal

sisl = pytest.importorskip("sisl")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def shell(degree, zeta=1):
    radii = np.linspace(0, 3, 50)
    radial = sisl.SphericalOrbital(degree, (radii, np.exp(-radii)), R=3.0)
    return [sisl.AtomicOrbital(n=4, l=degree, m=m, zeta=zeta, spherical=radial) for m in range(-degree, degree + 1)]


def in_sisl(plain, spin):
    def atom(symbol):
        return sisl.Atom(symbol, [x for i, degree in enumerate(BASIS[symbol]) for x in shell(degree, i + 1)])

    lattice = sisl.Lattice(plain.atoms.cell.array, nsc=2 * abs(np.array(list(plain.H))[:, :3]).max(0) + 1)
    geometry = sisl.Geometry(plain.atoms.positions, [atom(symbol) for symbol in plain.atoms.symbols], lattice)
    source = sisl.Hamiltonian(geometry, spin=spin, orthogonal=False)
    for (*cell, i, j), overlap in plain.S.items():
        blocks = plain.H[(*cell, i, j)].reshape(1 + plain.spin, len(overlap), 1 + plain.spin, -1)
        for a, b in np.ndindex(overlap.shape):
            x = blocks[:, a, :, b]
            values = x.real.diagonal().tolist()
            if spin == "spin-orbit":
                values += [x[0, 1].real, x[0, 1].imag, x[0, 0].imag, x[1, 1].imag, x[1, 0].real, x[1, 0].imag]
            column = geometry.sc_index(cell) * geometry.no + geometry.firsto[j] + b
            source[geometry.firsto[i] + a, column] = [*values, overlap[a, b]]
    return source


@pytest.mark.parametrize("spin", ["unpolarized", "polarized", "spin-orbit"])
def test_a_file_has_sisls_bands_and_its_blocks(spin, tmp_path):
    plain = Plain.drawn(crystal("SH"), spin != "unpolarized", cutoff=3.6)
    source = in_sisl(plain, spin)
    source.write(path := tmp_path / "run.HSX")
    found = matrices.read(path)
    channels = [{"spin": 0}, {"spin": 1}] if spin == "polarized" else [{}]
    expected = [np.sort(np.concatenate([source.eigh(k, **each) for each in channels])) for k in KPOINTS]
    assert_allclose(found.bands(KPOINTS), expected, atol=1e-5)
    if spin != "polarized":
        assert_allclose([x.toarray() for x in found.at(KPOINTS[2], "siesta")], plain.at(KPOINTS[2]), atol=1e-5)

    whole = path.read_bytes()
    for kept in (0, 12, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:kept])
        with pytest.raises(ValueError, match=r"run\.HSX is damaged"):
            matrices.read(path)


def test_the_convention_is_that_of_sisls_orbitals():
    point = np.array([[0.5, -0.7, 0.9]])
    length = np.linalg.norm(point, axis=1)
    theirs = torch.tensor([(x.psi(point) / x.radial(length))[0] for n in range(4) for x in shell(n)])
    ours = spherical_harmonics([0, 1, 2, 3], torch.tensor(point[0]), True, "integral")
    assert_allclose(o3.Orbitals(["spdf"]).convert(theirs.outer(theirs), "siesta"), ours.outer(ours), atol=1e-12)
