"""A recipe with the key ``potential`` is a force field."""

import json
import pickle

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import equifuse
from equifuse.cli import app
from equifuse.cli.inspection import check
from equifuse.pipeline import RecipeError, load
from equifuse.pipeline.loader import load_with_lines
from references.on_e3nn.recipes import OnE3nn
from references.precision import default_dtype
from tests.pipeline.recipes import POTENTIAL, stage

ase = pytest.importorskip("ase")
pytestmark = pytest.mark.usefixtures("interpreted")


def water(**info):
    return ase.Atoms("OH2", [[0, 0, 0], [0.9, 0.1, 0], [-0.3, 0.9, 0.2]], info=info)


def test_the_example_has_the_energy_and_forces_of_its_stages_on_e3nn():
    with default_dtype(torch.float64):
        pipeline, potential, *_ = load_with_lines(POTENTIAL)
        peer = OnE3nn(pipeline)
    assert isinstance(potential, equifuse.Potential)
    assert (potential.elements, potential.cutoff) == (["H", "O"], 5.0)
    graph, positions = potential.graph(water()), torch.tensor(water().positions, requires_grad=True)
    vectors = positions[graph.edges[1]] - positions[graph.edges[0]]
    energy = peer(species=graph.species, vectors=vectors, edges=graph.edges)["energy"].sum()
    twin = load(POTENTIAL).double()
    twin.load_state_dict(potential.state_dict())
    for model in (potential, twin, pickle.loads(pickle.dumps(potential))):
        result = model(graph)
        assert_close(
            (result.energy[0], result.forces), (energy, -torch.autograd.grad(energy, positions, retain_graph=True)[0])
        )


def test_constant_energies_and_info():
    header = {
        "elements": ["H", 8],
        "cutoff": 3,
        "energies": {"1": -13.6, "O": -2041.3},
        "info": {"charge": {"default": 0, "choices": [-1, 0, 1]}, "heat": {"key": "temperature"}},
    }
    stages = [stage("q", "embedding", "charge", width=1), stage("energy", "add", "q heat")]
    potential = load({"potential": header, "stages": stages})
    result = potential(potential.graph(water(charge=1, temperature=0.5)))
    own = potential.transforms["q"].weight[2].double() + 0.5
    assert_close(result.energy, 3 * own - 2 * 13.6 - 2041.3, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", invariants: smooth", "", r'transforms\.layer_1_glu \(EquivariantGLU\).*invariants="smooth"'),
        ("irreps_out: 1x0e", "irreps_out: 2x0e", "one output.*but got 2x0e on node"),
        ("[H, O]", "[H, Oo]", "Oo"),
        ("&cutoff 5.0", "&cutoff -5", "cutoff should be greater than 0"),
        ("[H, O]", "[H, O]\n  energies: {H: -1}", "no entry for O"),
        ("[H, O]", "[H, O]\n  info: {species: null}", "species"),
        ("blocks:", "inputs: {x: {domain: node, irreps: 0e}}\nblocks:", "Remove the key inputs"),
    ],
)
def test_mistakes(write, old, new, message):
    with pytest.raises(RecipeError, match=rf"recipe\.yaml:\d+: .*{message}"):
        load(write(POTENTIAL.read_text(encoding="utf-8").replace(old, new)))


def test_check():
    report = check(POTENTIAL, None, 1e-10)
    assert not report["warnings"]  # Though no stage reads batch or reverse.
    assert (report["errors"], report["crystal_error"] < 1e-3) == ([], True), json.dumps(report["errors"])


@pytest.mark.exhaustive
def test_export_gives_a_whole_step(tmp_path):
    torch.save(load(POTENTIAL).state_dict(), weights := tmp_path / "weights.pt")
    with equifuse.backend(None):
        command = ["export", str(POTENTIAL), str(weights), str(tmp_path / "water"), "--target", "native"]
        assert CliRunner().invoke(app, command).exit_code == 0
    assert "equifuse_field" in (tmp_path / "water.h").read_text()
