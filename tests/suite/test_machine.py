"""Threads, forks and long runs."""

import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from equifuse import backend as forced
from equifuse import o3
from equifuse.runtime.registry import PROGRAMS
from tests.suite.support import assert_close, build, derivatives, every_case, sample

IRREPS = "8x0e+4x1o+2x2e"


@pytest.fixture
def on_host(backend):
    if backend.name == "triton" or backend.device != "cpu":
        pytest.skip("Neither a GPU nor Triton's interpreter serves threads and forks this way.")
    previous = torch.get_num_threads()
    yield backend
    torch.set_num_threads(previous)


@every_case
def test_several_threads_in_one_layer_from_its_first_call(case, on_host):
    module, batches = build(case, on_host), [sample(case, on_host, (rows,)) for rows in (3, 70, 200, 17)]

    def work(inputs):
        with forced(on_host.name):
            return derivatives(module, inputs)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, batches))
    for inputs, result in zip(batches, results, strict=True):
        assert_close(result, derivatives(module, inputs))


def test_the_thread_count_may_change_between_calls(on_host):
    layer, x = o3.EquivariantGLU(IRREPS).double(), torch.randn(3000, 30, dtype=torch.float64, requires_grad=True)
    expected = derivatives(layer, [x])
    for threads in (1, 3, 2, 7):
        torch.set_num_threads(threads)
        assert_close(derivatives(layer, [x]), expected)


@pytest.mark.filterwarnings("ignore:This .* (multi-threaded|worker processes)")
def test_forked_workers_use_old_kernels_and_build_new_ones(on_host):
    torch.set_num_threads(2)
    used, fresh = o3.EquivariantGLU(IRREPS), o3.Linear(IRREPS, "5x0e+3x2e")
    batches = list(torch.randn(2, 3000, 30))
    used(batches[0])

    @torch.no_grad()
    def featurize(x):
        return fresh(used(x))

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    results = list(DataLoader(batches, batch_size=None, collate_fn=featurize, **options))
    assert_close(results, list(map(featurize, batches)), 1e-5)


def test_changing_row_counts_build_nothing_and_leak_nothing(on_host):
    layer, x = o3.Linear("2x0e+1x1o", "1x0e+2x1o"), torch.randn(700, 5)

    def calls(count):
        for call in range(count):
            y = layer(x[: call * 7 % 701])
            if call % 20 == 0:
                y.sum().backward()
        gc.collect(1)

    calls(701)
    programs = len(PROGRAMS)
    tracemalloc.start()
    try:
        calls(10_000 if on_host.name == "cpu" else 2_000)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(PROGRAMS) == programs
    assert kept < 16_000


def test_importing_builds_nothing_and_loads_no_heavy_library(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIFUSE_CACHE", str(tmp_path))
    code = """
import sys, equifuse
equifuse.Block, equifuse.Sequential, equifuse.backend, equifuse.explain, equifuse.lorentz, equifuse.testing
print(*{"e3nn", "triton", "llvmlite", "torch._dynamo"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
    assert not list(tmp_path.iterdir())
