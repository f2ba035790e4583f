"""Each command at toy size. Nothing here depends on how long anything takes."""

import json
import sys
from itertools import islice

import pytest
import torch

import equifuse
from benchmarks import channel_last, dense, floor, headline, networks, sweep, ways
from benchmarks.cli import main
from benchmarks.threads import cases as steps
from benchmarks.threads import projection
from references import timing


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE", 1e-9)
    monkeypatch.setattr(floor, "_TURNS", 100)

    def run(line, status=0):
        command, *options = line.split()
        assert main([command, *options, "--backend", "torch", "--raw", str(tmp_path)]) == status
        page = tmp_path / "layers.md"
        return json.loads((tmp_path / f"{command}.json").read_text())["records"], page.exists() and page.read_text()

    yield run
    floor.peak.cache_clear()


def test_headline_races_every_eager_peer(bench, tmp_path):
    line = "headline --cases glu@toy geomlp@toy --rows 3 --modes training --eager-only --seconds 0"
    (glu, mlp), page = bench(line)
    assert {"equifuse", "e3nn", "channel-last", "channel-last, own layout"} <= set(glu["timings"])
    assert len(mlp["timings"]) == 5
    assert not glu["absent"]
    assert "| `glu@toy` | 3 | training |" in page
    assert (tmp_path / "headline.png").exists()


def test_a_wrong_peer_fails_the_run_and_gets_no_time(bench, monkeypatch):
    right = channel_last.Linear.forward
    monkeypatch.setattr(channel_last.Linear, "forward", lambda self, x: 1.1 * right(self, x))
    (record,), _ = bench("headline --cases linear@toy --rows 3 --modes forward --eager-only", status=1)
    assert "MismatchError" in record["error"]
    assert "channel-last" in record["error"]
    assert not record["timings"]


def test_a_selection_narrows_the_plan_or_extends_it():
    def chosen(**selection):
        return [(cell.rows, cell.mode) for cell in headline.cells("cpu", ["glu"], **selection)]

    assert chosen(rows=[64]) == [(64, "forward")]
    assert chosen(modes=["forces"]) == [(4096, "forces")]
    assert chosen(rows=[64], modes=["training"]) == [(64, "training")]


def test_an_unknown_case_names_the_choices(capsys):
    with pytest.raises(SystemExit):
        main(["headline", "--cases", "gul@wide"])
    assert "glu-bilinear" in capsys.readouterr().err


def test_startup(bench):
    (record,), page = bench("startup --cases equilinear@toy --rows 3")
    assert record["empty"].keys() == record["warm"].keys() == {"construction", "first", "second"}
    assert "`equilinear@toy`" in page


@pytest.mark.parametrize("way", ["sequential", "recipe", "host"])
def test_sweep(bench, way):
    line = f"sweep --cases linear equilinear --sizes toy --rows 3 --ways {way} --count 2 --seed 5"
    records, page = bench(f"{line} --eager-only --seconds 0")
    assert {result["cell"]["case"]["kind"] for result in records["results"]} == {"linear", "equilinear"}
    assert "Seed 5" in page
    assert page.count(f", {way} |") == 2


@pytest.mark.parametrize(
    "selection",
    [
        "--cases glu --ways ir_mul --modes training",
        "--cases slim-mlp --ways exported",
        "--cases convolution --ways module --modes forces",
    ],
)
def test_sweep_through_other_layouts_and_indices(bench, selection):
    records, _ = bench(f"sweep {selection} --sizes toy --rows 40 --count 1 --seed 5 --eager-only --seconds 0")
    (result,) = records["results"]
    assert len(result["timings"]) > 1
    assert not result["absent"]


def test_a_seed_fixes_the_sample_and_the_sample_covers_the_space():
    first, again, other = (list(islice(sweep.draw(sweep.Space(), seed), n)) for seed, n in ((1, 70), (1, 3), (2, 3)))
    assert first[:3] == again != other
    assert {cell.way for cell in first} == set(ways.WAYS)
    assert {cell.rows for cell in first} == set(sweep.ROWS)
    assert len({cell.case.kind for cell in first}) == 35


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_scaling(bench):
    records, page = bench("scaling --cases equilinear@toy --rows 3 --seconds 0")
    assert {part: len(rows) for part, rows in records.items()} == {"threads": 2, "width": 2, "memory": 1, "rows": 2}
    assert "Gain on 2 threads" in page


def test_a_peer_that_cannot_run_marks_the_row_and_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(channel_last.Linear, "forward", lambda self, x: 1 / 0)
    line = "headline --cases linear@toy --rows 3 --modes forward --eager-only --seconds 0"
    (record,), page = bench(line, status=1)
    assert "ZeroDivisionError" in record["absent"]["channel-last"]
    assert "(a peer could not run)" in page


def test_a_miscompiled_peer_gets_no_time_and_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(ways, "compiled", lambda module: torch.nn.Sequential(module, torch.nn.Tanh()))
    (record,), page = bench("headline --cases linear@toy --rows 3 --modes forward --seconds 0", status=1)
    assert "MismatchError" in record["absent"]["e3nn, compiled"]
    assert "e3nn" in record["timings"]
    assert "e3nn, compiled" not in record["timings"]
    assert "(a peer could not run)" in page


def test_random_networks_agree_with_their_children_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE", 1e-9)
    page, threads = tmp_path / "networks.md", str(torch.get_num_threads())
    with equifuse.backend("torch"):
        line = "--seeds 2 7 --nodes 4 --repeats 1 --seconds 0 --threads"
        networks.main([*line.split(), threads, "--page", str(page)])
    assert page.read_text().count("×**") == 4


def test_wide_matrices_are_raced_against_pytorchs_products(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE", 1e-9)
    with equifuse.backend("torch"):
        row = dense.measure(3, 5, rows=4, seconds=0)
    assert [len(row[key].split(",")) for key in row if ": ours" in key] == [3, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' times from /proc")
def test_a_projection_runs_the_step_on_each_number_of_threads(tmp_path, monkeypatch):
    seen, before = [], torch.get_num_threads()
    monkeypatch.setitem(steps.CASES, "glu", steps.Case("A toy", lambda: lambda: seen.append(torch.get_num_threads())))
    try:
        projection.main(["--cases", "glu", "--threads", "3", "--rounds", "1", "--page", str(tmp_path / "page.md")])
    finally:
        torch.set_num_threads(before)
    assert seen == [1, 1, 3, 3]
    assert "| A toy |" in (tmp_path / "page.md").read_text()
