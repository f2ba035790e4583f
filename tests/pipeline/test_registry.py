"""Users' factories, installed packages, and our factories inside a host."""

import dataclasses
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from equifuse import o3
from equifuse.o3 import EquivariantGLU
from equifuse.pipeline import (
    FeatureSpec,
    MultivectorSpec,
    RecipeError,
    global_irreps,
    load,
    register_o3_transforms,
    register_transform,
)
from equifuse.pipeline.transforms import registry
from tests.pipeline.recipes import IRREPS, LAYOUT, recipe, stage

pytestmark = pytest.mark.usefixtures("interpreted")

STAGE = """\
- id: mlp_1
  transform: equivariant_glu
  inputs: [aggregated_1]
  outputs: [mixed_1]
  options: {irreps_out: 32x0e+16x1o+16x1e+8x2e+8x2o+8x3o+8x3e+4x4e}
"""
INPUTS = {"aggregated_1": FeatureSpec("node", irreps="32x0e+32x1o+32x2e+32x3o+32x4e")}


@pytest.fixture
def users_glu():
    @register_transform("equivariant_glu")
    def _equivariant_glu(options, inputs, mapper):
        (features,) = inputs
        module = EquivariantGLU(global_irreps(features), **options)
        return module, [replace(features, irreps=str(module.irreps_out), width=None)]

    return _equivariant_glu


def test_a_factory_and_a_stage_written_for_mandala(users_glu, write):
    pipeline, x = load(write(STAGE), inputs=INPUTS), torch.randn(3, 800)
    assert registry.transforms()["equivariant_glu"] is users_glu
    assert_close(pipeline(aggregated_1=x), {"mixed_1": pipeline.transforms["mlp_1"](x)})
    assert global_irreps(pipeline.specs["mixed_1"], "node").dim == 356
    assert pipeline.programs == [("mlp_1",)]
    with pytest.raises(ValueError, match=r"already registered by .*_equivariant_glu"):
        register_transform("equivariant_glu")(lambda options, inputs, mapper: None)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("irreps_out", "irreps_ot", "unexpected keyword argument 'irreps_ot'"),
        ("[aggregated_1]", "[aggregated_1, aggregated_1]", "failed on 2 inputs"),
        ("4x4e", "1x400e", "The limit is 12"),
        ("4x4e", "4x4e, hidden: 1000000000", "The limit is 100,000,000 parameters"),
    ],
)
def test_a_factorys_failure_has_a_place(old, new, cause, users_glu, write):
    with pytest.raises(RecipeError, match=rf"recipe.yaml:\d: stage 'mlp_1'.*{cause}"):
        load(write(STAGE.replace(old, new)), INPUTS)


class Pool(nn.Module):
    def forward(self, x, index):
        return {"pooled": x.new_zeros(2, 9).index_add(0, index, x), "same": x}


def test_any_module_runs_between_programs():
    calls = []

    @register_transform("pool")
    def pool(options, inputs, mapper):
        calls.append((options, mapper))
        return Pool(), [replace(inputs[0], domain="graph"), inputs[0]]

    stages = stage("a", "rms_norm", "x"), stage("p", "pool", "a i", "g n", k=[1]), stage("y", "rms_norm", "g")
    pipeline = load(recipe(*stages, x=IRREPS, i={"domain": "node", "representation": "index"}), mapper="orbitals")
    x, index, norm = torch.randn(3, 9), torch.tensor([0, 1, 1]), o3.RMSNorm(LAYOUT)
    a = norm(x)
    assert_close(pipeline(x=x, i=index), {"n": a, "y": norm(torch.stack([a[0], a[1] + a[2]]))})
    assert calls == [({"k": [1]}, "orbitals")]
    assert pipeline.programs == [("a",), ("y",)]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda spec: nn.Identity(), "A factory returns"),
        (lambda spec: (nn.Identity(), spec), "A factory returns"),
        (lambda spec: (abs, [spec]), "A factory returns"),
        (lambda spec: (o3.Linear(LAYOUT, "9x0e"), [spec]), "promises that 'y' holds"),
        (lambda spec: (o3.Linear("9x0e", LAYOUT), [spec]), "expects features to hold 9x0e"),
    ],
)
def test_a_faulty_factory_is_refused_at_load(result, cause):
    register_transform("faulty")(lambda options, inputs, mapper: result(inputs[0]))
    with pytest.raises(RecipeError, match=cause):
        load(recipe(stage("y", "faulty", "x")))


def test_the_decorator_needs_a_name():
    with pytest.raises(TypeError, match="needs a name"):
        register_transform(lambda options, inputs, mapper: None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entries):
        (tmp_path / "kit-1.0.dist-info").mkdir()
        (tmp_path / "kit-1.0.dist-info" / "METADATA").write_text("Name: kit\nVersion: 1.0\n")
        (tmp_path / "kit-1.0.dist-info" / "entry_points.txt").write_text(f"[equifuse.transforms]\n{entries}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry._load_entry_points.cache_clear()

    return install


def test_entry_points_name_a_factory_or_a_module(install, write):
    factory = "def same(options, inputs, mapper):\n    import torch\n    return torch.nn.Identity(), inputs\n"
    write(factory, "kit_plain.py")
    write(f"from equifuse.pipeline import *\n@register_transform('second')\n{factory}", "kit_decorated.py")
    install("first = kit_plain:same\nmodule = kit_decorated\nsecond = kit_decorated:same")
    assert len(load(recipe(stage("a", "first", "x"), stage("b", "second", "a"))).transforms) == 2


def test_a_broken_entry_point_is_named(install):
    install("first = kit_that_is_gone:same")
    with pytest.raises(ImportError, match="first = kit_that_is_gone:same"):
        load(recipe(stage("a", "rms_norm", "x")))


@dataclasses.dataclass(frozen=True)
class HostSpec:
    domain: str
    representation: str = "scalar"
    irreps: str | None = None
    frame: str = "global"
    width: int | None = None
    support: str | None = None
    basis: str = "xyz"


def test_our_factories_inside_a_host():
    host = {}
    names = register_o3_transforms(lambda name: lambda factory: host.setdefault(name, factory), "fused_")
    assert names == list(host)
    assert {"fused_e3mlp", "fused_add"} <= host.keys()
    assert "fused_geo_mlp" not in host
    spec = HostSpec("edge", irreps="4x0e", width=4, support="output", basis="yzx")
    for name, factory in host.items():
        count = 2 if name in ("fused_add", "fused_concat") else 1
        module, (output,) = factory({}, [spec] * count, None)
        assert (type(output), output.domain, output.support, output.basis) == (HostSpec, "edge", "output", "yzx")
        assert module(*torch.randn(count, 3, 4)).shape == (3, global_irreps(output).dim)
    with pytest.raises(ValueError, match="Did you mean 'layers'"):
        host["fused_e3mlp"]({"layer": 1}, [spec], None)


@pytest.mark.parametrize(
    "spec",
    [
        FeatureSpec("edge", irreps="0e"),
        FeatureSpec("node", irreps="0e", frame="bond"),
        FeatureSpec("node", "channel_irreps", "0e"),
        FeatureSpec("node", width=3),
        MultivectorSpec("node", 1),
    ],
)
def test_global_irreps_refuses(spec):
    with pytest.raises(ValueError, match="Expected"):
        global_irreps(spec, "node")
