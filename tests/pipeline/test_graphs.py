"""Recipes on graphs."""

import json

import pytest
import torch

import equifuse
from equifuse import o3
from equifuse.cli.inspection import check
from equifuse.cli.timing import bench
from equifuse.pipeline import RecipeError, load
from references.on_e3nn.recipes import OnE3nn, filled
from references.precision import default_dtype
from tests.pipeline.recipes import GRAPH, GRAPH_EXAMPLES, every_graph_stage, recipe, stage
from tests.suite.support import assert_close, project


@pytest.fixture(autouse=True)
def double():
    with default_dtype(torch.float64):
        yield


def molecules():
    """Two graphs, of three atoms and of two, and an atom with no neighbour."""
    batch, positions = torch.tensor([0, 0, 0, 1, 1, 2]), torch.randn(6, 3)
    edges = ((batch[:, None] == batch) & ~torch.eye(6, dtype=torch.bool)).nonzero().T
    graph = {"species": torch.tensor([0, 1, 1, 0, 1, 0]), "edges": edges, "reverse": o3.reverse_edges(edges)}
    return graph | {"vectors": (positions[edges[1]] - positions[edges[0]]).requires_grad_(), "batch": batch}


def shaken(pipeline):
    for weight in pipeline.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return pipeline


@pytest.mark.parametrize(
    "backend",
    ["torch", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("cpu", "triton"))],
    indirect=True,
)
def test_every_stage_equals_e3nn_with_its_gradients(backend):
    pipeline, inputs = shaken(load(every_graph_stage())), molecules()
    peer = OnE3nn(pipeline)
    assert len(pipeline.programs) == 1
    expected = peer(**inputs)
    slopes = torch.autograd.grad(project(expected), [inputs["vectors"], *peer.weights])
    got = pipeline.to(backend.device)(**{name: x.to(backend.device) for name, x in inputs.items()})
    assert_close(got, expected)
    assert_close(torch.autograd.grad(project(got), [inputs["vectors"], *filled(pipeline)]), slopes)


@pytest.mark.usefixtures("interpreted")
def test_stages_give_the_same_when_each_is_called():
    pipeline, inputs = load(every_graph_stage()), molecules()
    expected, modules = pipeline(**inputs), list(pipeline.transforms.values())
    for hooked in (modules[::2], modules[1::2]):
        for module in hooked:
            module.register_forward_hook(lambda *_: None)
        assert_close(pipeline(**inputs), expected)
    assert pipeline.programs == []


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("sign", [1, -1], ids=["rotation", "reflection"])
def test_the_matrix_of_water_is_hermitian_and_turns_with_the_atoms(sign):
    pipeline, inputs = shaken(load(GRAPH_EXAMPLES["water_clusters"])), molecules()
    orbitals, turn = o3.Orbitals(["2s1p", "1s"]), torch.linalg.qr(torch.randn(3, 3)).Q
    turn *= sign * turn.det()
    del inputs["batch"]

    def matrix(vectors):
        blocks = pipeline(**inputs | {"vectors": vectors})
        return orbitals.assemble(blocks["onsite"], blocks["offsite"], inputs["species"], inputs["edges"])

    on_atoms = [torch.block_diag(torch.eye(2), turn), torch.eye(1)]
    wigner, before = torch.block_diag(*(on_atoms[kind] for kind in inputs["species"])), matrix(inputs["vectors"])
    assert torch.equal(before, before.T)
    assert_close(matrix(inputs["vectors"] @ turn.T), wigner @ before @ wigner.T, 1e-12)


def test_check_and_bench(write):
    report = check(write(json.dumps(every_graph_stage())), None, 1e-10)
    assert (report["errors"], report["warnings"]) == ([], [])
    assert [x["id"] for x in report["stages"] if x["equivariance_error"] is None] == ["x", "pair"]
    with equifuse.backend("torch"):
        assert bench(load(every_graph_stage()), 33, torch.float32, torch.device("cpu"), "training", 0.01)["seconds"] > 0


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (
            [stage("a", "embedding", "edges")],
            r"are \[species\] or \[species, edge_index\], but got \[edge_index on edge\]",
        ),
        ([stage("a", "gather", "vectors edges")], r"are \[node features, edge_index\]"),
        ([stage("a", "aggregate", "vectors edges")], "any slot on nodes"),
        ([stage("a", "rms_norm", "species")], "but got 2 species"),
        ([stage("a", "radial_basis", "vectors")], "cutoff is missing"),
        ([stage("a", "radial_basis", "vectors", cutoff=3, count=1)], "at least 2"),
        ([stage("a", "gate", "vectors")], "needs a 0e as its gate"),
        ([stage("x", "embedding", "species"), stage("a", "factored_product", "x vectors")], "one domain"),
        (
            [stage("x", "embedding", "species"), stage("a", "orbital_head", "x species", orbitals=["s"])],
            "each of the 2",
        ),
        ([stage("x", "embedding", "species"), stage("a", "orbital_head", "x species", orbitals="s")], "each species'"),
        ([stage("x", "embedding", "species"), stage("a", "orbital_head", "x species", orbitals=["s", "p"])], "hold 1o"),
    ],
)
def test_mistakes_name_their_stage(stages, message):
    with pytest.raises(RecipeError, match=f"stage 'a'.*{message}"):
        load(recipe(*stages, **GRAPH))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"domain": "node", "representation": "species"}, "needs a width"),
        ({"domain": "node", "representation": "reverse"}, "domain edge"),
    ],
)
def test_bad_index_specs(spec, message):
    with pytest.raises(RecipeError, match=message):
        load(recipe(stage("a", "embedding", "species"), species=spec))


@pytest.mark.usefixtures("interpreted")
def test_a_pair_envelope_keeps_blocks_hermitian():
    inputs = molecules()
    blocks = shaken(load(every_graph_stage()))(**inputs)["decayed"]
    assert_close(blocks[inputs["reverse"]], blocks.mT, 1e-14)


@pytest.mark.usefixtures("interpreted")
def test_attention_with_an_envelope_ignores_a_neighbour_at_the_cutoff():
    stages = [
        stage("x", "embedding", "species", width=2),
        stage("harmonics", "spherical_harmonics", "vectors", lmax=1),
        stage("radial", "radial_basis", "vectors", cutoff=3, count=2),
        stage("envelope", "envelope", "vectors", cutoff=3),
        stage("y", "attention", "harmonics x radial edges envelope", heads=2, width=2),
    ]
    pipeline, species = load(recipe(*stages, **GRAPH)), torch.tensor([0, 1, 1, 0])
    edges, vectors = torch.tensor([[1, 2, 3], [0, 0, 0]]), torch.tensor([[1, 0, 0], [0, 2, 0], [0, 0, 3 - 1e-5]])
    with_it, without = (pipeline(species=species, edges=edges[:, :n], vectors=vectors[:n]) for n in (3, 2))
    assert_close(with_it, without, 1e-8)
