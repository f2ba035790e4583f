"""The keys and specs that MANDALA's users bring, and options that have no effect."""

from dataclasses import make_dataclass

import pytest
import torch

from equifuse.cli.catalogue import catalogue
from equifuse.cli.inspection import check
from equifuse.pipeline import FeatureSpec, RecipeError, load, register_o3_transforms, register_transform
from tests.pipeline.recipes import CLEAN, IRREPS, MULTIVECTORS, recipe, stage

pytestmark = pytest.mark.usefixtures("interpreted")
Spec = make_dataclass("Spec", ["domain", "representation", "irreps", "frame", "width", "support", "angular_basis"])


def test_a_dead_option_is_named_and_changes_nothing(write):
    path = write(CLEAN.replace("biases: false", "gate_activation: tanh"))
    with pytest.warns(UserWarning, match=r"recipe.yaml:16: stage 'mlp': .*'normact' never reads gate_activation"):
        warned = load(path)
    clean, x = load(write(CLEAN, "clean.yaml")), torch.randn(3, 10)
    clean.load_state_dict(warned.state_dict())
    assert torch.equal(warned(x)["features"], clean(x)["features"])
    assert [(x["kind"], x["line"]) for x in check(path, None, 1e-6)["warnings"]] == [("unread-option", 16)]


def test_a_disabled_stage_passes_on_its_first_input():
    stages = [
        stage("a", "rms_norm", "x"),
        stage("b", "equivariant_glu", "a", irreps_out="2e") | {"enabled": False},
        stage("c", "concat", "b x") | {"enabled": False},
        stage("d", "geo_mlp", "m") | {"enabled": False},
    ]
    pipeline = load(recipe(*stages, outputs=["a", "c", "d"], x=IRREPS, m=MULTIVECTORS))
    pair = torch.randn(4, 2, 16), torch.randn(4, 3)
    results = pipeline(torch.randn(3, 9), pair)
    torch.testing.assert_close((results["c"], results["d"]), (results["a"], pair))
    assert list(pipeline.state_dict()) == [f"transforms.a.{name}" for name in ("weight", "bias", "whole_row")]


def test_roles_categories_and_dim():
    register_transform("same", category="mlp")(lambda options, inputs, mapper: (torch.nn.Identity(), inputs))
    pipeline = load(recipe(stage("a", "rms_norm", "x"), stage("b", "same", "a") | {"role": "readout"}))
    assert [list(pipeline.stages_with_role(role)) for role in ("feature", "readout")] == [["a"], ["b"]]
    assert {x["name"]: x["category"] for x in catalogue() if x["category"]} == {"same": "mlp"}
    assert (pipeline.specs["b"].dim, FeatureSpec("edge", width=3).dim) == (9, 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"initialization": {"seed": 0}}, "initialization is not supported"),
        ({"enabled": "never"}, "true or false"),
        ({"enabled": False, "options": {"epsilon": 1}}, "Unknown option"),
        ({"enabled": False, "outputs": ["y", "z"]}, "1 output"),
        ({"role": 3}, "A role must be a name"),
    ],
)
def test_bad_stage_keys(keys, message):
    with pytest.raises(RecipeError, match=message):
        load(recipe(stage("a", "rms_norm", "x") | keys))


def test_a_hosts_specs_keep_their_fields_and_their_basis():
    host = {}
    register_o3_transforms(lambda name: lambda factory: host.setdefault(name, factory), "")
    scalars = Spec("edge", "scalar", "4x0e", "global", 4, "output", None)
    xyz, yzx = (Spec("edge", "irreps", "2x1o", "global", None, "output", basis) for basis in ("xyz", "yzx"))
    assert host["rms_norm"]({}, [scalars], None)[1] == [scalars]
    (joined,) = host["concat"]({}, [scalars, yzx], None)[1]
    assert joined == Spec("edge", "irreps", "4x0e+2x1o", "global", None, "output", "yzx")
    for name in ("add", "concat"):
        with pytest.raises(ValueError, match="one angular basis, but got xyz and yzx"):
            host[name]({}, [xyz, yzx], None)
