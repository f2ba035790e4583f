"""Frozen networks against the potential's own equation, and tables against a formula in NumPy."""

import numpy as np
import pytest
import torch
from ase import Atoms
from torch import nn

import equifuse
from equifuse import o3, trace
from equifuse.dynamics import UnsupportedModelError, load
from equifuse.dynamics.freezing import Frozen, tables
from tests.dynamics.potentials import ELEMENTS, Charged, Gated, Pairwise, built, rattled


@pytest.fixture(autouse=True)
def no_kernels():
    with equifuse.backend("torch"):
        yield


class Summed(equifuse.Potential):
    """Each atom's energy is the sum over its edges of ``term(self, species, vectors, edges)``, times an envelope."""

    def __init__(self, term, **children):
        super().__init__(ELEMENTS, 4.0)
        self.term, self.envelope, self.basis = term, o3.PolynomialCutoff(4.0), o3.GaussianBasis(4, 4.0)
        self.embedding, self.dense = nn.Embedding(4, 4), nn.Linear(4, 4)
        for name, child in children.items():
            self.add_module(name, child)

    def trace(self, species, vectors, edges):
        term = self.term(self, species, vectors, edges)
        return edges.target.sum(term.sum() * trace(self.envelope, vectors.norms()))


def radial(self, vectors):
    return trace(self.dense, trace(self.basis, vectors.norms()))


def of_length(self, species, vectors, edges):
    return radial(self, -2 * vectors)


def scaled_by_the_source(self, species, vectors, edges):
    return radial(self, vectors) * edges.source.gather(trace(self.embedding, species))


def reading_the_target(self, species, vectors, edges):
    on_atoms = trace(self.dense, trace(self.embedding, species)).apply("silu")
    return (radial(self, vectors) + edges.target.gather(on_atoms)).apply("tanh")


def symmetric(self, species, vectors, edges):
    source, target = (trace(self.embedding, end.gather(species)) for end in (edges.source, edges.target))
    return (radial(self, vectors) * source * target).apply("tanh")


def attending(self, species, vectors, edges):
    weights = edges.target.softmax(radial(self, vectors))
    return weights * edges.source.gather(edges.target.sum(weights * radial(self, vectors)))


def prepared(potential, atoms, tolerance=1e-9, **options):
    frozen = Frozen(load(potential), "float64", tolerance, **options)
    prepare(frozen, atoms)
    return frozen


def prepare(frozen, atoms, **options):
    counts = frozen.potential.graph(atoms).species.bincount(minlength=4)
    frozen.prepare(counts, frozen.potential.info_of(atoms.info), **options)


def outcome(network, potential, atoms):
    species, vectors, *others = potential.inputs(potential.graph(atoms))
    energies = network(species, vectors.requires_grad_(), *others)
    return energies.detach(), torch.autograd.grad(energies.sum(), vectors)[0]


def assert_both_networks_agree(frozen, potential, atoms):
    expected = outcome(potential, potential, atoms)
    torch.testing.assert_close(outcome(frozen.exact, potential, atoms), expected, rtol=1e-12, atol=1e-14)
    for found, exact in zip(outcome(frozen.tabulated, potential, atoms), expected, strict=True):
        assert 0 < (found - exact).abs().max() < 1e-7 * exact.abs().max()


def count_of_tables(frozen):
    spans = frozen.tables.splines.spans
    return len(spans[spans[:, 1] > 0].unique(dim=0))


@pytest.mark.parametrize("kind", [Gated, Charged, Pairwise])
def test_both_networks_compute_the_potential(kind):
    potential, atoms = built(kind), rattled()
    atoms.info = {"charge": 1, "temperature": 0.3}
    assert_both_networks_agree(prepared(potential, atoms), potential, atoms)


@pytest.mark.parametrize(
    ("term", "count"),
    [(of_length, 1), (scaled_by_the_source, 1), (reading_the_target, 2), (symmetric, 3), (attending, 1)],
)
def test_there_are_as_few_tables_as_the_equation_allows(term, count):
    potential, atoms = built(Summed, term=term), rattled("MgOMgOMgOMgO")
    potential.must_be_smooth = term is not attending
    frozen = prepared(potential, atoms)
    assert count_of_tables(frozen) == count
    assert_both_networks_agree(frozen, potential, atoms)


def test_each_pair_reads_its_own_table_with_its_own_kink():
    potential = built(Pairwise)
    frozen = prepared(potential, rattled())
    lengths = torch.linspace(frozen.shortest, 4.0, 1600, dtype=torch.float64)
    sources, targets = torch.arange(1600) % 4, torch.arange(1600) // 4 % 4
    edges, vectors = torch.arange(3200).view(2, -1), nn.functional.pad(lengths[:, None], (0, 2))
    found = frozen.tabulated(torch.cat([sources, targets]), vectors, edges)[1600:, 0]
    np.testing.assert_allclose(found, potential.formula(sources.numpy(), targets.numpy(), lengths.numpy()), atol=1e-8)


@pytest.mark.parametrize("reserve", [False, True])
def test_a_pair_without_a_table_never_reads_another(reserve):
    potential, first, second = built(Pairwise), rattled("MgOMgOMgOMgO"), rattled("CaHCaHCaHCaH")
    frozen = prepared(potential, first, reserve=reserve)
    network, before = frozen.tabulated, outcome(frozen.tabulated, potential, first)
    with pytest.raises((IndexError, RuntimeError)):
        outcome(network, potential, second)
    prepare(frozen, second, tables=False)
    assert frozen.tabulated is None
    prepare(frozen, second)
    assert (frozen.tabulated is network) == reserve
    assert_both_networks_agree(frozen, potential, second)
    torch.testing.assert_close(outcome(frozen.tabulated, potential, first), before, rtol=0, atol=0)


def test_tables_make_room_for_new_ones_and_say_when_they_cannot(monkeypatch):
    monkeypatch.setattr(tables, "_TABLE_BYTES", 360_000)
    potential = built(Pairwise)
    frozen = prepared(potential, rattled("H8"), reserve=True)
    for symbols in ("MgOMgOMgOMgO", "CaHCaHCaHCaH", "MgOMgOMgOMgO"):
        prepare(frozen, rattled(symbols))
        assert count_of_tables(frozen) < 8
        assert_both_networks_agree(frozen, potential, rattled(symbols))
    with pytest.warns(UserWarning, match="without radial tables.*more than"):
        prepare(frozen, rattled())
    assert frozen.tabulated is None


class Mixed(Summed):
    """Its radial weights follow the composition."""

    needs_composition = True

    def prepare(self, counts, info):
        self.dense.weight.data.fill_(counts[1] / counts.sum())


def test_weights_and_tables_follow_a_potential_that_changes_itself():
    potential = built(Mixed, term=of_length).requires_grad_(False)
    frozen = prepared(potential, rattled())
    for atoms in (rattled("O8"), rattled("O4Mg4"), rattled("O2Mg6")):
        prepare(frozen, atoms)
        potential(potential.graph(atoms))
        assert_both_networks_agree(frozen, potential, atoms)


def test_what_is_cheaper_than_a_lookup_gets_no_table():
    potential = built(Summed, term=lambda self, species, vectors, edges: 1 / vectors.norms() ** 6)
    assert prepared(potential, Atoms("H")).tables is None


@pytest.mark.parametrize(
    ("envelope", "message"),
    [(o3.PolynomialCutoff(4.2), "change the energies"), (nn.Linear(1, 1), "change the energies"), (None, "the forces")],
)
def test_a_pair_that_counts_at_the_cutoff_is_refused(envelope, message):
    potential = built(Summed, term=of_length)
    if envelope is None:  # It reaches zero, but not flatly.
        envelope = nn.Linear(1, 1)
        envelope.load_state_dict({"weight": torch.tensor([[-0.25]]), "bias": torch.ones(1)})
    potential.envelope = envelope
    with pytest.raises(ValueError, match=f"cutoff of 4 Å still .*{message}.*PolynomialCutoff"):
        Frozen(load(potential))


def test_the_plain_norm_of_features_is_refused():
    with pytest.raises(ValueError, match=r"first_glu.*smooth"):
        Frozen(load(built(Gated, invariants="norm")))


def test_a_part_without_an_equation_is_named():
    potential = built(Summed, term=of_length)
    potential.dense = nn.ELU()
    with pytest.raises(UnsupportedModelError, match=r"dense \(ELU\) is hooked or has no equation"):
        Frozen(load(potential))
