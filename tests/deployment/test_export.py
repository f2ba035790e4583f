"""Exported models, linked by the C compiler, give what Python gives."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

import equifuse
from equifuse import lorentz, o3, pipeline, trace
from equifuse.backends.cpu import levels
from equifuse.cli import app
from tests.deployment.linking import BAD_ARGUMENT, BAD_INDEX, OK, WRONG_PROCESSOR, Linked
from tests.lorentz.compare import moved

RECIPE = """
inputs:
  "x */ int evil; /* ??/": {domain: node, irreps: 3x0e+2x1o}
  X_int_evil: {domain: edge, irreps: 2x1o}
stages:
  - {id: a, transform: irrep_linear, inputs: ["x */ int evil; /* ??/"], outputs: [int], options: {irreps_out: 2x1o}}
  - {id: b, transform: irrep_dropout, inputs: [X_int_evil], outputs: ["é\\\\"], options: {p: 0.5}}
outputs: [int, "é\\\\"]
"""


def linked(model, path, *example, **options):
    return Linked(equifuse.export(model, path, *example, **{"target": "native", **options}))


def blank(x):
    return torch.full_like(x, torch.nan)


@pytest.mark.parametrize("target", [None, "sse2"])
def test_blocks_for_any_number_of_rows(tmp_path, target):
    model = moved(equifuse.Sequential(o3.Linear("64x0e+2x1o", "64x0e+3x1o"), o3.RMSNorm("64x0e+3x1o")))
    run = linked(model, tmp_path / "model", target=target)
    for rows in (0, 1, 3, 33, 500):
        with equifuse.backend("torch"):
            expected = model(x := torch.randn(rows, 70))
        y = blank(expected)
        assert run(n_rows=rows, in_features=x, out_features=y) == OK
        assert_close(y, expected)
    assert run(n_rows=0, in_features=None, out_features=None) == OK
    for rows, given in ((-1, x), (2**31, x), (1, None)):
        assert run(n_rows=rows, in_features=given, out_features=y) == BAD_ARGUMENT


def test_the_wrong_processor_is_a_status(tmp_path, monkeypatch):
    level = levels.LEVELS["avx2"]
    reserved = level.bits[0] | 1 << 16  # No processor sets this bit of cpuid.
    monkeypatch.setitem(levels.LEVELS, "avx2", level._replace(bits=(reserved, *level.bits[1:])))
    run = linked(o3.Linear("1x0e", "1x0e"), tmp_path / "model", target="avx2")
    assert run(n_rows=1, in_features=torch.ones(1), out_features=torch.ones(1)) == WRONG_PROCESSOR


def test_arm_code_is_built(tmp_path):
    code = equifuse.export(o3.Linear("2x1o", "1x1o"), tmp_path / "model", target="neon").object.read_bytes()
    assert int.from_bytes(code[18:20], "little") == 183  # The ELF machine AArch64.


def test_a_conditional_transformer_from_several_threads(tmp_path):
    model = moved(lorentz.ConditionalLGATrSlim(1, 2, 3, 1, 2, 3, 2, 1, 4, num_heads=1)).double()
    run = linked(model, tmp_path / "model")
    jets, partons = torch.tensor([0, 70, 70, 75, 90]), torch.tensor([0, 2, 3, 3, 7])
    x, y, s, t = (torch.randn(shape, dtype=torch.float64) for shape in [(90, 2, 4), (7, 3, 4), (90, 3), (7, 2)])
    with equifuse.backend("torch"):
        expected = model(x, y, s, t, {"offsets": jets}, {"offsets": (jets, partons)})

    def call(offsets=jets):
        results = tuple(map(blank, expected))
        counts = {"n_particles": 90, "n_condition": 7, "n_jets": 4}
        inputs = {"in_vectors": x, "in_vectors_cond": y, "in_scalars": s, "in_scalars_cond": t}
        outputs = {"out_vectors": results[0], "out_scalars": results[1]}
        return run(**counts, **inputs, offsets_particles=offsets, offsets_condition=partons, **outputs), results

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, [jets] * 32)), [(OK, expected)] * 32)
    for wrong in ([0, 70, 60, 75, 90], [0, 70, 70, 75, 91], [1, 70, 70, 75, 90]):
        assert call(torch.tensor(wrong))[0] == BAD_INDEX
    assert call(None)[0] == BAD_ARGUMENT


def test_a_stock_attention_with_shared_keys(tmp_path):
    lgatr = pytest.importorskip("lgatr")
    config = lgatr.SelfAttentionConfig(in_mv_channels=2, out_mv_channels=1, num_heads=2, multi_query=True)
    model, x = lgatr.layers.SelfAttention(config, lgatr.PrimitivesConfig()), torch.randn(2, 5, 2, 16)
    expected, _ = model(x)
    run, offsets, y = linked(model, tmp_path / "model"), torch.tensor([0, 5, 10]), blank(expected)
    assert run(n_particles=10, n_jets=2, in_multivectors=x, offsets_particles=offsets, out_multivectors=y) == OK
    assert_close(y, expected)


class Potential(equifuse.Block):
    """With every step that a graph has: species, their pairs, a softmax, and sums into nodes and graphs."""

    def __init__(self):
        layouts = {"species": equifuse.Species(3), "edges": equifuse.EdgeIndex(), "batch": equifuse.Batch()}
        super().__init__(positions=o3.Layout("1o"), **layouts)
        self.bonds, self.mixes = nn.Parameter(torch.randn(9, 4)), nn.Parameter(torch.randn(3, 4, 2))
        self.basis = o3.BesselBasis(4, 3.0)

    def trace(self, positions, species, edges, batch):
        vectors = edges.target.gather(positions) - edges.source.gather(positions)
        pair = edges.source.gather(species).pair(edges.target.gather(species))
        radial = trace(self.basis, vectors.norms()) * pair.choose(equifuse.parameter(self, "bonds"))
        x = edges.target.sum(radial * edges.target.softmax(radial))
        x = (x @ species.choose(equifuse.parameter(self, "mixes"))).apply("silu")
        return batch.sum((x * edges.target.sum(vectors).norms()).sum())


def test_energies_and_forces_from_a_neighbour_list(tmp_path):
    model = Potential().double()
    run = linked(model, tmp_path / "model", gradients=["positions"])
    positions = torch.randn(40, 3, dtype=torch.float64, requires_grad=True)
    species, edges, batch = torch.randint(3, (40,)), torch.randint(39, (2, 300)), torch.arange(40) // 14
    with equifuse.backend("torch"):
        energies = model(positions, species, edges, batch)
        (slopes,) = torch.autograd.grad(energies.sum(), positions)
    named = {"n_nodes": 40, "n_edges": 300, "n_graphs": 3, "in_positions": positions, "in_species": species}
    named |= {"in_edges_source": edges[0], "in_edges_target": edges[1], "in_batch": batch}
    named |= {"out_scalars": blank(energies), "gradient_positions": blank(slopes)}
    assert run(**named) == OK
    assert_close((named["out_scalars"], named["gradient_positions"]), (energies, slopes))
    for name in ("in_species", "in_edges_source", "in_edges_target", "in_batch"):
        for wrong in (-1, 40):
            assert run(**named | {name: named[name].index_fill(0, torch.tensor(7), wrong)}) == BAD_INDEX
    assert run(**named | {"n_edges": 0}) == OK
    assert not named["gradient_positions"].any()


def test_a_recipe_from_the_command_line_keeps_its_names_as_text(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPE, encoding="utf-8")
    model = pipeline.load(recipe).eval()
    torch.save(model.state_dict(), weights := tmp_path / "weights.pt")
    command = ["export", str(recipe), str(weights), str(tmp_path / "model"), "--target", "native", "--json"]
    report = json.loads(CliRunner().invoke(app, command).stdout)
    run = Linked(equifuse.deployment.Exported(Path(report["object"]), Path(report["header"])))
    x, edges = torch.randn(5, 9), torch.randn(8, 6)
    expected = list(model(x, edges).values())
    results = list(map(blank, expected))
    assert run(**dict(zip(run.names, [5, 8, x, edges, *results], strict=True))) == OK
    assert_close(results, expected)
    state = model.state_dict()
    for saved, cause in [({"model": state}, "lacks"), (state | {"epoch": 1}, "has epoch"), (model, "a whole model")]:
        torch.save(saved, weights)
        message = json.loads(CliRunner().invoke(app, command).stdout)["errors"][0]["message"]
        assert all(part in message for part in ("weights.pt", cause, "state_dict()"))
    torch.save({name: x.new_zeros(7, 7) for name, x in state.items()}, weights)
    message = json.loads(CliRunner().invoke(app, command).stdout)["errors"][0]["message"]
    assert "weights.pt does not fit the recipe" in message
    assert "shape (7, 7)" in message
    assert "\n" not in message


def hooked():
    model = o3.EquivariantGLU("2x0e", "2x0e")
    model.value.register_forward_hook(lambda *_: None)
    return model


def replaced():
    model = lorentz.LGATrSlim(1, 1, 1, 1, 1, 1, 4, num_heads=1)
    model.blocks[0].mlp.layers[1].linear_s = nn.Sequential(nn.Linear(8, 4), nn.Hardtanh())
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (hooked, {}, "its part value is hooked"),
        (replaced, {}, r"its part blocks\.0\.mlp\.layers\.1\.linear_s .* has no equation"),
        (lambda: equifuse.Sequential(o3.Linear("2x0e", "2x0e"), nn.Flatten()), {}, r"its part 1 \(Flatten\)"),
        (lambda: nn.Sequential(o3.Linear("2x0e", "2x0e")), {}, "such as its part 0"),
        (lambda: o3.Dropout("2x0e", 0.5), {}, "dropout in training mode"),
        (lorentz.EquiLayerNorm, {}, "any number of channels in multivectors"),
        (lambda: o3.Linear("2x0e", "2x0e"), {"example_inputs": torch.ones(3)}, r"expects features of shape \(..., 2\)"),
        (lambda: o3.Linear("2x0e", "2x0e"), {"gradients": ["y"]}, "no input 'y' to differentiate"),
        (lambda: o3.Linear("2x0e", "2x0e"), {"target": "avx"}, "Unknown target"),
    ],
)
def test_refusals_name_the_part(tmp_path, build, options, message):
    with pytest.raises(ValueError, match=message):
        equifuse.export(build(), tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


def test_a_name_must_be_fit_for_c(tmp_path):
    with pytest.raises(ValueError, match="names a C function"):
        equifuse.export(o3.Linear("2x0e", "2x0e"), tmp_path / "model(){}.o")
