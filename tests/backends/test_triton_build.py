"""Kernels built for an H100 with no GPU: they fit its shared memory and registers, and their PTX is right."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("triton")

from benchmarks.cases import at_sizes
from equifuse.backends.triton import tuning
from tests.backends.emulator import SHARED_BYTES


def check_builds(jobs, request):
    """Each job is ``layer@size:precision:order``. Two processes share them."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def build(share):
        command = [sys.executable, "-m", "tests.backends.triton_build", *share]
        return subprocess.check_output(command, cwd=request.config.rootpath, env=environment, text=True)

    with ThreadPoolExecutor(2) as pool:
        reports = [json.loads(line) for text in pool.map(build, (jobs[::2], jobs[1::2])) for line in text.splitlines()]
    assert reports
    assert [x for x in reports if x["spilled"] or x["atomics"]] == []
    assert [x for x in reports if x["shared"] * tuning.BLOCKS_PER_SM > SHARED_BYTES] == []
    assert {x["precision"] for x in reports if x["tf32"]} == {x["precision"] for x in reports} & {"tf32"}


def test_headline_layers(request):
    jobs = ["glu@reference:float32:1", "geomlp@tagging:float32:0", "glu@wide:bfloat16:0", "equilinear@tagging:tf32:1"]
    check_builds([*jobs, "linear@reference:float64:1"], request)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", ["reference", "wide", "deep", "tagging", "amplitude"])
def test_every_layer_to_second_order(size, request):
    check_builds([f"{case.name}:float32:2" for case in at_sizes([size])], request)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["float64", "tf32", "float16", "bfloat16"])
def test_other_precisions_to_second_order(precision, request):
    check_builds([f"{name}:{precision}:2" for name in ("geomlp@tagging", "glu@reference", "glu@wide")], request)


def emulate(request, tmp_path, *options):
    """Triton either compiles or interprets in one process, so these tests get another."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--emulate", "--backends", "triton", *options]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, cwd=request.config.rootpath, env=environment, check=True)


def test_launches_in_the_emulator(request, tmp_path):
    files = [f"tests/backends/test_{name}.py" for name in ("emulator", "triton_launches", "triton")]
    emulate(request, tmp_path, *files, "-k", "emulator or launches or layers_to_second_order and o3")


@pytest.mark.exhaustive
def test_results_in_the_emulator(request, tmp_path):
    # NVIDIA's own sine and cosine use local memory, which is not emulated. The interpreter tests them.
    functions = "whole_range and not [sin- and not [cos-"
    chosen = f"every_tile or ({functions}) or half_precision or padding_rows or long_sums or geometric_product"
    emulate(request, tmp_path, "tests/backends/test_triton.py", "-k", f"{chosen} or order[3] or rows[8]")
