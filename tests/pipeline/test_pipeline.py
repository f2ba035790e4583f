"""A pipeline computes what its stages compute in Python, and behaves like any module."""

import copy
import inspect
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import lorentz, o3
from equifuse.pipeline import FeatureSpec, MultivectorSpec, RecipeError, load
from equifuse.pipeline.transforms.factory import BUILT_IN
from tests.pipeline.recipes import IRREPS, LAYOUT, MULTIVECTORS, recipe, sample, stage

pytestmark = pytest.mark.usefixtures("interpreted")

OUT, GROUP = "2x0e+1x1o+1x1e", lorentz.PrimitivesConfig()
NO_BIVECTOR = lorentz.PrimitivesConfig(bivector=False)
BY_HAND = {
    "equivariant_glu": ({"irreps_out": OUT, "bilinear": True}, lambda: o3.EquivariantGLU(LAYOUT, OUT, bilinear=True)),
    "glu_feed_forward": ({"invariants": "smooth"}, lambda: o3.GLUFeedForward(LAYOUT, invariants="smooth")),
    "e3mlp": ({"irreps_out": OUT, "layers": 3}, lambda: o3.E3MLP(LAYOUT, None, OUT, layers=3)),
    "irrep_linear": ({"biases": [True, False]}, lambda: o3.Linear(LAYOUT, LAYOUT, biases=True)),
    "rms_norm": ({"eps": 0.5}, lambda: o3.RMSNorm(LAYOUT, 0.5)),
    "degree_norm": ({"centre": False}, lambda: o3.DegreeNorm(LAYOUT, centre=False)),
    "irrep_dropout": ({"p": 0.5}, lambda: o3.Dropout(LAYOUT, 0.5)),
    "equi_linear": ({"out_s_channels": 0}, lambda: lorentz.EquiLinear(2, 2, GROUP, 3, 0)),
    "multivector_glu": ({"out_mv_channels": 1, "hidden": 4}, lambda: lorentz.EquivariantGLU(2, 1, GROUP, 3, 3, 4)),
    "geo_mlp": ({"bivector": False}, lambda: lorentz.GeoMLP(lorentz.MLPConfig(2, 3), NO_BIVECTOR)),
    "equi_layer_norm": ({"gain": 2}, lambda: lorentz.EquiLayerNorm(2, 3, gain=2.0)),
}


def residual():
    stages = stage("a", "irrep_linear", "x"), stage("b", "rms_norm", "a"), stage("y", "add", "x b")
    return load(recipe(*stages))


def by_hand(pipeline, x):
    return x + pipeline.transforms["b"](pipeline.transforms["a"](x))


@pytest.mark.parametrize("name", BY_HAND)
def test_transform_is_its_layer(name):
    options, build = BY_HAND[name]
    spec = IRREPS if BUILT_IN[name].takes_irreps else MULTIVECTORS
    torch.manual_seed(1)
    pipeline = load(recipe(stage("y", name, "x", **options), x=spec))
    torch.manual_seed(1)
    layer = build()
    assert_close(dict(pipeline.state_dict()), {f"transforms.y.{key}": x for key, x in layer.state_dict().items()})
    x = sample(pipeline.specs["x"])
    for _ in range(2):  # The second call takes the short way.
        torch.manual_seed(2)
        expected = layer(*x) if isinstance(x, tuple) else layer(x)
        torch.manual_seed(2)
        assert_close(pipeline(x=x), {"y": expected})


@pytest.mark.parametrize("name", [name for name in BY_HAND if name not in ("irrep_linear", "geo_mlp")])
def test_options_are_all_the_layers_own_arguments(name):
    wired = {"irreps", "irreps_in", "primitives", "options", "mv_channel_dim"}
    wired |= {"in_mv_channels", "in_s_channels", "mv_channels", "s_channels"}
    arguments = inspect.signature(type(BY_HAND[name][1]())).parameters
    assert arguments.keys() - wired <= BUILT_IN[name].options.model_fields.keys()


def test_specs_and_default_outputs():
    stages = stage("a", "irrep_linear", "x", irreps_out=OUT), stage("b", "concat", "a x"), stage("c", "rms_norm", "a")
    pipeline = load(recipe(*stages, x={**IRREPS, "support": "inner", "width": 9}, spare=IRREPS))
    assert pipeline.specs["b"] == FeatureSpec("node", irreps=f"{OUT}+{LAYOUT}", support="inner")
    assert list(pipeline(x=torch.randn(2, 9))) == ["b", "c"]


def test_outputs_may_repeat_a_slot_or_be_an_input():
    pipeline = load(recipe(stage("a", "rms_norm", "x"), outputs={"p": "a", "q": "a", "r": "x"}))
    x = torch.randn(2, 9)
    for _ in range(2):
        assert_close(pipeline(x), {"p": pipeline.transforms["a"](x), "q": pipeline.transforms["a"](x), "r": x})


def test_multivectors_join():
    stages = stage("sum", "add", "x x"), stage("y", "concat", "bare sum")
    pipeline = load(recipe(*stages, x=MULTIVECTORS, bare={"domain": "particle", "mv_channels": 1}))
    (x, s), bare = sample(pipeline.specs["x"]), torch.randn(5, 1, 16)
    assert pipeline.specs["y"] == MultivectorSpec("particle", 3, 3)
    assert_close(pipeline(x=(x, s), bare=bare), {"y": (torch.cat([bare, 2 * x], -2), 2 * s)})


def test_the_group_comes_from_the_wiring():
    pipeline = load(recipe(stage("y", "geo_mlp", "x"), x={**MULTIVECTORS, "subgroup": False}))
    assert not pipeline.transforms["y"].primitives.subgroup


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (IRREPS, {**IRREPS, "domain": "edge"}, "one domain"),
        (IRREPS, {**IRREPS, "support": "inner"}, "one domain and support"),
        (IRREPS, {**IRREPS, "irreps": "3x0e+2x1e"}, "equal layouts"),
        (IRREPS, {**MULTIVECTORS, "domain": "node"}, "one symmetry group"),
        (MULTIVECTORS, {**MULTIVECTORS, "subgroup": False}, "one symmetry group"),
        (MULTIVECTORS, {**MULTIVECTORS, "s_channels": 1}, "equal layouts"),
    ],
)
def test_sums_of_unlike_slots_are_refused(first, second, cause):
    with pytest.raises(RecipeError, match=cause):
        load(recipe(stage("y", "add", "a b"), a=first, b=second))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("domain", ["edge", "node"])
def test_unconnected_inputs_keep_their_own_rows(domain, rows):
    stages = stage("a", "rms_norm", "x"), stage("e", "rms_norm", "z"), stage("b", "irrep_linear", "a")
    pipeline = load(recipe(*stages, x=IRREPS, z={**IRREPS, "domain": domain}))
    outputs = pipeline(x=torch.randn(7, 9), z=torch.randn(rows, 9))
    assert (outputs["b"].shape, outputs["e"].shape) == ((7, 9), (rows, 9))
    assert pipeline.programs == [("a", "b"), ("e",)]


def test_only_the_stage_that_joins_slots_broadcasts():
    pipeline = load(
        recipe(stage("a", "rms_norm", "z"), stage("y", "add", "a x"), outputs=["a", "y"], x=IRREPS, z=IRREPS)
    )
    x, z = torch.randn(7, 9), torch.randn(1, 9)
    a = pipeline.transforms["a"](z)
    assert_close(pipeline(x=x, z=z), {"a": a, "y": a + x})
    assert len(equifuse.explain(pipeline, x=x, z=x).programs) == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_equal_their_stages_called_in_turn(seed):
    rng, rows, stages = random.Random(seed), {"x": 4, "z": 4, "e": 1}, []
    for i in range(7):
        first = rng.choice(list(rows))
        second = rng.choice([slot for slot in rows if rows[slot] == rows[first]])
        transform = rng.choice(["add", "irrep_linear", "rms_norm"])
        stages.append(stage(f"s{i}", transform, f"{first} {second}" if transform == "add" else first))
        rows[f"s{i}"] = rows[first]
    wanted = rng.sample(list(rows)[3:], 3)
    pipeline = load(recipe(*stages, outputs=wanted, x=IRREPS, z=IRREPS, e={**IRREPS, "domain": "edge"})).double()
    for name in rng.sample(list(pipeline.transforms), seed % 3):
        pipeline.transforms[name].register_forward_hook(lambda module, inputs, y: 2 * y)
    inputs = {slot: torch.randn(rows[slot], 9, dtype=torch.float64) for slot in "xze"}
    slots = dict(inputs)
    for entry in stages:
        slots[entry["id"]] = pipeline.transforms[entry["id"]](*(slots[slot] for slot in entry["inputs"]))
    assert_close(pipeline(**inputs), {slot: slots[slot] for slot in wanted})


def test_one_kernel_and_its_gradients():
    pipeline, x = residual(), torch.randn(33, 9, requires_grad=True)
    leaves = [x, *pipeline.parameters()]
    expected = torch.autograd.grad(by_hand(pipeline, x).square().sum(), leaves)
    with equifuse.backend("cpu"):
        assert [program.kernels for program in equifuse.explain(pipeline, x=x).programs] == [1]
        assert_close(torch.autograd.grad(pipeline(x=x)["y"].square().sum(), leaves), expected, atol=1e-3, rtol=1e-4)


def test_hooks_and_replacements_after_the_first_call():
    pipeline, x = residual(), torch.randn(5, 9)
    before = pipeline(x=x)
    handle = pipeline.transforms["a"].register_forward_hook(lambda module, inputs, y: -y)
    assert_close(pipeline(x=x), {"y": 2 * x - before["y"]})
    assert pipeline.programs == [("b", "y")]
    handle.remove()
    assert_close(pipeline(x=x), before)
    for replacement in (o3.EquivariantGLU(LAYOUT), nn.Identity(), nn.Sequential(o3.RMSNorm(LAYOUT))):
        pipeline.transforms["a"] = replacement
        assert_close(pipeline(x=x), {"y": by_hand(pipeline, x)})
    pipeline.transforms["y"].forward = lambda first, second: first
    assert_close(pipeline(x=x), {"y": x})
    pipeline.transforms = nn.ModuleDict(residual().transforms.items())
    assert_close(pipeline(x=x), {"y": by_hand(pipeline, x)})


def test_a_replacement_must_keep_the_contract():
    pipeline = residual()
    pipeline.transforms["b"] = o3.Linear(LAYOUT, "9x0e")
    with pytest.raises(ValueError, match=r"'b' promises that 'b' holds 3x0e.2x1o, but it gives 9x0e"):
        pipeline(x=torch.randn(5, 9))
    pipeline.transforms["b"] = nn.Linear(9, 8)
    with pytest.raises(ValueError, match=r"stage 'b'.*\(\.\.\., 9\).*\(5, 8\)"):
        pipeline(x=torch.randn(5, 9))


def test_eval_turns_dropout_off():
    pipeline, x = load(recipe(stage("y", "irrep_dropout", "x", p=0.5))), torch.randn(50, 9)
    assert not torch.equal(pipeline(x=x)["y"], x)
    assert torch.equal(pipeline.eval()(x=x)["y"], x)


def test_wrong_calls():
    pipeline, x = residual(), torch.randn(5, 9)
    pipeline(x=x)
    for inputs, named, cause in [
        ((), {}, "needs the input 'x'"),
        ((), {"X": x}, "Did you mean 'x'"),
        ((x,), {"x": x}, "both by position and by name"),
        ((x, x), {}, "got 2 by position"),
        ((), {"x": [1.0]}, "to be a tensor"),
    ]:
        with pytest.raises(TypeError, match=cause):
            pipeline(*inputs, **named)
    with pytest.raises(ValueError, match=r"'x' of shape \(\.\.\., 9\)"):
        pipeline(x=x[:, 1:])


def test_copies_and_saves():
    pipeline, x, file = residual(), torch.randn(5, 9), io.BytesIO()
    expected = pipeline(x=x)
    torch.save(pipeline.state_dict(), file)
    with torch.device("meta"):
        fresh = residual()
    fresh.to_empty(device="cpu").load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [fresh, copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))]
    pipeline.transforms["a"].weight.data.zero_()
    for other in copies:
        assert_close(other(x=x), expected)
        assert other.specs == pipeline.specs


@pytest.mark.parametrize("chosen", ["torch", "cpu"])
def test_compiles_to_one_graph(chosen):
    stages = stage("a", "irrep_linear", "x"), stage("y", "add", "a z"), stage("q", "add", "p p")
    pipeline = load(recipe(*stages, x=IRREPS, z=IRREPS, p=MULTIVECTORS))
    pipeline.transforms["a"].register_forward_hook(lambda module, inputs, y: -y)
    torch.compiler.reset()
    compiled = torch.compile(pipeline, fullgraph=True, dynamic=True, backend="aot_eager")
    with equifuse.backend(chosen):
        for rows, stance in ((5, "default"), (7, "fail_on_recompile")):
            inputs = {slot: sample(pipeline.specs[slot], rows) for slot in "xzp"}
            with torch.compiler.set_stance(stance):
                got, expected = compiled(**inputs), pipeline(**inputs)
            assert_close(got, expected)
            assert_close(*(torch.autograd.grad(y["y"].sum(), list(pipeline.parameters())) for y in (got, expected)))


def test_a_compiled_chain_sees_a_replacement():
    pipeline, x = residual(), torch.randn(5, 9)
    compiled = torch.compile(pipeline, fullgraph=True, backend="eager")
    for _ in range(2):
        assert_close(compiled(x=x), {"y": by_hand(pipeline, x)})
        pipeline.transforms["a"] = o3.RMSNorm(LAYOUT)


def test_exports():
    pipeline, x = residual(), torch.randn(5, 9)
    assert_close(torch.export.export(pipeline, (), {"x": x}).module()(x=x), pipeline(x=x))
