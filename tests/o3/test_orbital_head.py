"""The head's reverse edges, its fitted shift and scale, two-centre blocks and spin."""

import pytest
import torch
from torch.utils._pytree import tree_map

import equifuse
from equifuse import o3
from equifuse.pipeline import load
from equifuse.testing import assert_equivariant
from references import on_e3nn
from tests.deployment.linking import BAD_INDEX, OK, Linked
from tests.suite.support import assert_close, derivatives

IRREPS, SHELLS = "2x1o+2x0e+1x2e+1x1e", [[1, 0], [0]]
# Two molecules, one with edges from its atoms to themselves, a lone atom, and a chain's two images.
SPECIES = torch.tensor([0, 1, 0, 0, 1, 0])
EDGES = torch.tensor([[0, 1, 0, 1, 2, 3, 5, 5], [1, 0, 0, 1, 3, 2, 5, 5]])
REVERSE = torch.tensor([1, 0, 2, 3, 5, 4, 7, 6])
WRONG = {"batched without offsets": [1, 0, 2, 3, 1, 0, 7, 6], "other atoms": [4, 5, 2, 3, 0, 1, 7, 6]}
WRONG |= {"each its own": range(8), "one way only": [1, 0, 2, 3, 5, 4, 7, 7]}
PAULI = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], dtype=torch.complex128)
TWO = torch.eye(2, dtype=torch.complex128)


def some_blocks(count):
    """Blocks that fill what the species have."""
    with equifuse.backend("torch"), torch.no_grad():
        return o3.OrbitalHead(IRREPS, SHELLS)(torch.randn(count, 16), SPECIES, EDGES[:, :count], REVERSE[:count])


def fitted():
    head = o3.OrbitalHead(IRREPS, SHELLS)
    head.fit(some_blocks(8), SPECIES, EDGES, REVERSE)
    return head


@pytest.mark.parametrize("count", [0, 8])
def test_a_fitted_head_equals_the_equation_on_e3nn(count, backend):
    ours, theirs = fitted(), on_e3nn.OrbitalHead(IRREPS, SHELLS)
    theirs.load_state_dict(ours.state_dict())
    inputs = torch.randn(count, 16, requires_grad=True), SPECIES, EDGES[:, :count].int(), REVERSE[:count].int()
    moved = tree_map(lambda x: x.to(backend.device), inputs)
    assert_close(derivatives(ours.to(backend.device), moved), derivatives(theirs, inputs))


@pytest.mark.parametrize("wrong", WRONG)
def test_a_reverse_that_does_not_belong_to_the_edges_is_refused(wrong):
    inputs = torch.randn(8, 16), SPECIES, EDGES, torch.tensor(WRONG[wrong])
    with pytest.raises(ValueError, match="reverse must pair each edge"):
        fitted()(*inputs)
    with pytest.raises(ValueError, match="reverse must pair each edge"):
        fitted().fit(some_blocks(8), *inputs[1:])


@pytest.mark.parametrize("entry", [-1, 8])
def test_a_reverse_out_of_range_is_named(entry):
    with pytest.raises(IndexError, match="reverse"):
        fitted()(torch.randn(8, 16), SPECIES, EDGES, REVERSE.index_fill(0, torch.tensor(3), entry))


@pytest.mark.exhaustive
def test_compiled_and_exported_heads_keep_their_fit_and_refuse_a_wrong_reverse(tmp_path):
    head, x = fitted(), torch.randn(8, 16)
    compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
    run = Linked(equifuse.export(head, tmp_path / "head", target="native"))
    result = torch.empty(8, 4, 4)
    given = {"n_nodes": 6, "n_edges": 8, "in_x": x, "in_species": SPECIES, run.names[-1]: result}
    given |= {"in_edges_source": EDGES[0], "in_edges_target": EDGES[1]}
    with torch.no_grad():
        assert run(**given, in_reverse=REVERSE) == OK
        assert_close([result, compiled(x, SPECIES, EDGES, REVERSE)], [head(x, SPECIES, EDGES, REVERSE)] * 2)
        for wrong in map(torch.tensor, WRONG.values()):
            assert run(**given, in_reverse=wrong) == BAD_INDEX
            with pytest.raises((IndexError, RuntimeError)):
                compiled(x, SPECIES, EDGES, wrong)


@pytest.mark.parametrize("onsite", [False, True])
def test_the_shift_is_each_elements_mean_and_the_scale_the_spread(onsite):
    """Atoms of kind 0 have the levels -9 ± 0.5 for s and 2 for p, and the one of kind 1 has -4."""
    blocks = torch.tensor([[-9.5, 2, 2, 2], [-8.5, 2, 2, 2], [-4, 0, 0, 0]]).diag_embed()
    atoms = torch.arange(3)
    graph = [torch.tensor([0, 0, 1])] + ([] if onsite else [atoms.expand(2, -1), atoms])
    head = o3.OrbitalHead(IRREPS, SHELLS, onsite=onsite)
    head.fit(blocks, *graph)
    with equifuse.backend("torch"):
        assert_close(head(torch.zeros(3, 16), *graph), torch.stack([blocks[:2].mean(0)] * 2 + [blocks[2]]))
    assert head.scale[0 if onsite else 1].tolist() == pytest.approx([0.5] + [5e-4] * 5)


def test_an_overlap_head_needs_no_irreps_that_are_always_zero():
    inputs = {
        "z": {"domain": "node", "representation": "species", "width": 1},
        "e": {"domain": "edge", "representation": "edge_index"},
        "r": {"domain": "edge", "representation": "reverse"},
        "x": {"domain": "edge", "irreps": "2x0e+2x1o+1x2e"},
    }
    stage = {"id": "head", "transform": "orbital_head", "inputs": ["x", "z", "e", "r"], "outputs": ["s"]}
    with pytest.raises(ValueError, match=r"hold 1e.*two_centre"):
        load([stage], inputs, options={"head": {"orbitals": ["1s1p"]}})
    head = load([stage], inputs, options={"head": {"orbitals": ["1s1p"], "two_centre": True}}).transforms["head"]
    with equifuse.backend("torch"):
        blocks = head(torch.randn(8, 13), 0 * SPECIES, EDGES, REVERSE)
    assert blocks.all()
    assert_close(blocks[:, 1:, 1:], blocks[:, 1:, 1:].mT)
    with pytest.warns(UserWarning, match="cannot make .* depend on other atoms"):
        head.fit(some_blocks(8), 0 * SPECIES, EDGES, REVERSE)
    assert o3.OrbitalHead("0e", ["2s2p1d"], onsite=True, two_centre=True).shift.shape == (1, 9)


def test_blocks_with_spin_are_hermitian_keep_time_reversal_and_turn_as_spinors():
    orbitals = o3.Orbitals(SHELLS, spin=True)
    head = o3.OrbitalHead(orbitals.irreps, orbitals)
    with equifuse.backend("torch"):
        blocks = torch.view_as_complex(head(torch.randn(8, 64), SPECIES, EDGES, REVERSE).detach())
        assert_equivariant(head)
    flip = torch.kron(1j * PAULI[1], torch.eye(4))
    torch.testing.assert_close(blocks[REVERSE].mH, blocks, rtol=0, atol=0)
    torch.testing.assert_close(flip @ blocks.conj() @ flip.mH, blocks)
    assert blocks[4].all()
    assert not blocks[0][:, [1, 2, 3, 5, 6, 7]].any()  # The target has no p shell.
    matrix = orbitals.assemble(None, blocks, SPECIES, EDGES)
    levels = torch.linalg.eigvalsh(matrix)
    assert_close(levels[::2], levels[1::2])  # Kramers' pairs.


def test_an_atoms_spin_orbit_coupling_is_one_scalar():
    """``L = -i r × ∇`` acts on (x, y, z) as ``-i ε``. It splits a p shell into j = 1/2 and j = 3/2."""
    momentum = -1j * torch.linalg.cross(torch.eye(3)[:, None], torch.eye(3)[None]).permute(2, 0, 1).contiguous()
    coupling = sum(torch.kron(spin / 2, orbit) for spin, orbit in zip(PAULI, momentum, strict=True))
    assert torch.linalg.eigvalsh(coupling).tolist() == pytest.approx([-1] * 2 + [0.5] * 4)
    orbitals = o3.Orbitals(["p"], spin=True)
    x = orbitals.to_irreps(coupling)
    assert (x.abs() > 1e-12).nonzero().tolist() == [[1]]
    assert (str(orbitals.couplings[1].ir), orbitals.couplings[1].acts_on_spin) == ("0e", True)

    head, atom = o3.OrbitalHead(orbitals.irreps, orbitals, onsite=True), torch.tensor([0])
    head.fit(0.3 * coupling[None], atom)
    assert_close(head(torch.randn(1, 36), atom)[0], torch.view_as_real(0.3 * coupling))
    with pytest.warns(UserWarning, match="break time reversal"):
        head.fit(torch.kron(PAULI[2], torch.eye(3))[None], atom)


def test_irreps_span_all_blocks_that_keep_time_reversal():
    orbitals, parts = o3.Orbitals(["1s1p1d"], spin=True), torch.randn(4, 9, 9)
    blocks = sum(torch.kron(unit, part) for unit, part in zip([TWO, *(1j * PAULI)], parts, strict=True))
    x = orbitals.to_irreps(blocks)
    assert x.shape == (orbitals.irreps.dim,) == (4 * 81,)
    torch.testing.assert_close(orbitals.to_blocks(x), blocks)
