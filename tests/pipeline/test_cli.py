"""The command line."""

import json
import subprocess
import sys

import pytest
from torch import nn
from typer.testing import CliRunner

import equifuse
from equifuse.cli import app
from equifuse.pipeline import register_transform
from tests.pipeline.recipes import CLEAN, EXAMPLES, IRREPS, MULTIVECTORS, recipe, stage


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def data(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


@pytest.fixture
def checked(write):
    return lambda *stages, code=0, **rest: data("check", write(json.dumps(recipe(*stages, **rest))), code=code)


def findings(entries):
    return [(entry["kind"], entry["stage"] or entry["slot"], *entry.get("parts", ())) for entry in entries]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_pass(path):
    report = data("check", path)
    assert report["equivariance_error"] < 1e-12
    assert report["crystal_error"] is None if path.stem == "lorentz_mlp" else report["crystal_error"] < 1e-3
    assert all(entry["program"] is not None for entry in report["stages"])
    if path.stem != "glu":
        assert report["warnings"] == []
        return
    (warning,) = report["warnings"]
    assert (warning["parts"], warning["line"]) == (["16x1e", "8x2o", "8x3e"], 6)
    assert "144 of 356" in warning["message"]
    assert "bilinear: true" in warning["message"]


@pytest.mark.parametrize(("transform", "options"), [("rms_norm", {"per_term": True}), ("e3mlp", {"pre_norm": "copy"})])
def test_the_stage_that_follows_noise_on_crystals_is_named(checked, transform, options):
    stages = stage("a", "equivariant_glu", "x"), stage("b", transform, "a", **options), stage("c", "rms_norm", "b")
    report = checked(*stages, code=1)
    assert findings(report["errors"]) == [("follows-noise", "b")]
    assert report["crystal_error"] > 1e-2


def test_a_row_that_vanishes_entirely_is_only_warned_of(checked):
    report = checked(stage("a", "rms_norm", "x"), x={"domain": "node", "irreps": "2x1o"})
    assert findings(report["warnings"]) == [("follows-noise", "a")]


def test_costs_and_fusion(checked):
    report = checked(stage("a", "irrep_linear", "x", irreps_out="4x0e+5x1o"), stage("b", "concat", "a x"))
    first, second = report["stages"]
    assert (first["parameters"], first["multiply_adds"]) == (3 * 4 + 2 * 5, 3 * 4 + 2 * 5 * 3)
    assert second["outputs"] == [{"slot": "b", "domain": "node", "layout": "4x0e+5x1o+3x0e+2x1o"}]
    assert report["programs"] == [["a", "b"]]


def test_waste_is_followed_through_the_stages(checked):
    report = checked(
        stage("a", "irrep_linear", "x", irreps_out="1x0e+1x2e"),
        stage("b", "e3mlp", "a"),
        stage("idle", "rms_norm", "x"),
        stage("m", "equi_linear", "p", out_s_channels=0),
        outputs=["b", "m"],
        spare=IRREPS,
        p={**MULTIVECTORS, "mv_channels": 0, "subgroup": False},
        x=IRREPS,
    )
    assert findings(report["warnings"]) == [
        ("zero-output", "a", "1x2e"),
        ("zero-output", "b", "1x2e"),
        ("unread-input", "spare", "3x0e", "2x1o"),
        ("unread-input", "p", "3 scalar channels"),
        ("unread-input", "x", "2x1o"),
        ("unused-stage", "idle"),
    ]
    assert "already zero in 2e" in report["warnings"][1]["message"]


def test_zero_grades(checked):
    report = checked(stage("m", "equi_linear", "x", out_mv_channels=1), x={**MULTIVECTORS, "mv_channels": 0})
    assert findings(report["warnings"]) == [("zero-output", "m", "grade 1", "grade 2", "grade 3")]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Scale(nn.Module):
    """Equivariant until its gains move apart."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(nn.LayerNorm(9).weight.data)

    def forward(self, x):
        return self.gain * x


@pytest.mark.parametrize(
    ("module", "spec", "kind"),
    [
        (nn.ReLU, IRREPS, "not-equivariant"),
        (Scale, IRREPS, "not-equivariant"),
        (nn.Dropout, IRREPS, "not-equivariant"),
        (nn.SiLU, {**IRREPS, "irreps": "3x0o"}, "not-equivariant"),
        (lambda: Apply(lambda x: x / 0), IRREPS, "not-equivariant"),
        (lambda: Apply(lambda x, s: (x.tanh(), s)), MULTIVECTORS, "not-equivariant"),
        (lambda: Apply(lambda x, s: (x, s * x[:, :1, 15])), {**MULTIVECTORS, "subgroup": False}, "not-equivariant"),
        (lambda: Apply(lambda x, s: (x, s * x[:, :1, 15])), MULTIVECTORS, None),
        (lambda: Apply(lambda x: x[:, 1:]), IRREPS, "fails"),
        (nn.Identity, IRREPS, None),
    ],
)
def test_a_faulty_plugin_is_caught(module, spec, kind, checked):
    register_transform("mine")(lambda options, inputs, mapper: (module(), inputs))
    report = checked(stage("a", "add", "x x"), stage("y", "mine", "a"), x=spec, code=1 if kind else 0)
    assert findings(report["errors"]) == ([(kind, "y")] if kind else [])
    assert report["stages"][1]["program"] is None


def test_a_stage_that_cannot_be_measured_is_named(checked):
    register_transform("mine")(lambda options, inputs, mapper: (nn.Identity(), inputs))
    report = checked(stage("y", "mine", "x"), x={"domain": "node", "representation": "index"})
    assert findings(report["warnings"]) == [("not-measured", "y")]


PLUGIN = '''
import torch
from equifuse.pipeline import register_transform
print("loading")

@register_transform("relu")
def relu(options, inputs, mapper):
    """A [bold]rectifier."""
    return torch.nn.ReLU(), inputs
'''


def test_plugin_file_and_bare_list(write):
    path, plugin = write(json.dumps([stage("y", "relu", "x")])), write(PLUGIN, "plugin.py")
    result = run("check", path, "--plugin", plugin, "--inputs", "x: {domain: node, irreps: 1o}", code=1)
    assert f"{path}:1: error: stage 'y': Not equivariant" in result.stderr
    assert "A [bold]rectifier." in run("transforms").stdout


def test_transforms(write):
    listed = {
        entry["name"]: entry for entry in data("transforms", "--plugin", write(PLUGIN, "plugin.py"))["transforms"]
    }
    assert {"name": "hidden", "type": "integer from 1", "default": 32} in listed["equivariant_glu"]["options"]
    assert listed["relu"]["options"] is None


def test_names_are_plain_text(write):
    name = "[/red][link=x]:smile:"
    text = CLEAN.replace("id: norm", f"id: '{name}'").replace("normed", "'[bold]n'").replace("node", '"a\\e[2J"')
    output = run("check", write(text)).stdout
    assert f"fuses {name}, mlp" in output
    assert "[bold]n (a\\x1b[2J)" in output
    assert f"stage '{name}'" in run("check", write(text.replace("rms_norm", "[b]")), code=1).stderr


def test_mistakes_are_short_messages(write, tmp_path):
    path = write(CLEAN.replace("normact", "flim"))
    for command in ("check", "bench"):
        assert run(command, path, code=1).stderr.startswith(f"{path}:15: error: stage 'mlp': variant: Unknown")
    (error,) = data("check", path, code=1)["errors"]
    assert (error["file"], error["line"], error["stage"]) == (str(path), 15, "mlp")
    for arguments, cause in [
        (["check", tmp_path / "gone.yaml"], "gone.yaml: error: No such file"),
        (["check", tmp_path], "error"),
        (["check", write(CLEAN), "--plugin", "no_such_module"], "--plugin no_such_module: ModuleNotFoundError"),
        (["check", write(CLEAN), "--inputs", "x: 3"], "--inputs: The input 'x' must be a mapping"),
        (["bench", write(CLEAN), "--device", "gpu"], "--device gpu cannot be used"),
    ]:
        message = run(*arguments, code=1).stderr
        assert cause in message
        assert message.count("\n") == 1


@pytest.mark.parametrize("mode", ["forward", "training", "forces"])
def test_bench(mode, write, interpreted):
    stages = stage("a", "rms_norm", "x"), stage("b", "add", "p p")
    path = write(json.dumps(recipe(*stages, x=IRREPS, p={**MULTIVECTORS, "s_channels": 0})))
    options = ["--mode", mode, "--dtype", "float64", "--seconds", "0.01", "--rows", "3"]
    report = data("bench", path, *options, "--rows", "9")
    assert (report["mode"], report["dtype"]) == (mode, "float64")
    assert [(x["rows"], x["backends"], x["seconds"] > 0) for x in report["results"]] == [
        (rows, ["torch"], True) for rows in (3, 9)
    ]
    assert "Median" in run("bench", path, *options).stdout


def test_cache(write, tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIFUSE_CACHE", str(tmp_path))
    write("12345", "a.kernel")
    other = write("", "notes.txt")
    assert data("cache") == {"ok": True, "folder": str(tmp_path), "kernels": 1, "bytes": 5}
    assert "Removed 1" in run("cache", "--clear").stdout
    assert list(tmp_path.iterdir()) == [other]


@pytest.mark.parametrize(
    ("argument", "shown"), [("--help", "transforms"), ("--version", equifuse.__version__), ("cache", "kernels")]
)
def test_quick_commands_import_no_pytorch(argument, shown):
    command = [sys.executable, "-X", "importtime", "-m", "equifuse", argument]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert shown in done.stdout
    assert "typer" in done.stderr
    assert " torch" not in done.stderr
