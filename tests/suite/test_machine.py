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
from equifuse.program import registry
from tests.suite.support import CASES, assert_close, build, derivatives, every_case, present, sample, some_cases


@pytest.fixture
def on_host(backend):
    if backend.name == "triton" or backend.device != "cpu":
        pytest.skip("These are about PyTorch's CPU threads, forks and host memory.")
    previous = torch.get_num_threads()
    yield backend
    torch.set_num_threads(previous)


@every_case
def test_several_threads_in_one_layer_from_its_first_call(case, backend):
    module, batches = build(case, backend), [sample(case, backend, (rows,)) for rows in (3, 70, 40, 17)]

    def work(inputs):
        with forced(backend.name):
            return derivatives(module, inputs)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, batches))
    for inputs, result in zip(batches, results, strict=True):
        assert_close(result, derivatives(module, inputs))


@some_cases
def test_the_thread_count_may_change_between_calls(case, on_host):
    module, inputs = build(case, on_host), sample(case, on_host, (3000,))
    expected = derivatives(module, inputs)
    for threads in (1, 3, 2, 7):
        torch.set_num_threads(threads)
        assert_close(derivatives(module, inputs), expected)


@pytest.mark.filterwarnings("ignore:This .* (multi-threaded|worker processes)")
@some_cases
def test_forked_workers_use_old_kernels_and_build_new_ones(case, on_host):
    torch.set_num_threads(2)
    used, inputs = build(case, on_host), sample(case, on_host, (3000,))
    fresh, x = o3.Linear("8x0e+4x1o", "5x0e+3x1o"), torch.randn(3000, 20)
    used(*inputs)

    @torch.no_grad()
    def featurize(_):
        return present([used(*inputs), fresh(x)])

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    for result in list(DataLoader([0, 1], batch_size=None, collate_fn=featurize, **options)):
        assert_close(result, featurize(None), 1e-5)


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, id=x.name, marks=[] if x.name == "o3.Linear" else pytest.mark.exhaustive) for x in CASES],
)
def test_changing_row_counts_build_nothing_and_leak_nothing(case, on_host):
    module, batches = build(case, on_host), [sample(case, on_host, (rows,)) for rows in range(101)]

    def memory_after(calls, backward_every):
        for call in range(calls):
            outputs = module(*batches[call * 7 % 101])
            if call % backward_every == 0:
                present(outputs)[0].sum().backward()
        del outputs
        sys._clear_type_cache()  # It keeps up to 4,096 of the names that PyTorch's C++ looks up.
        gc.collect()  # It also empties Python's free lists.
        return tracemalloc.get_traced_memory()[0]

    present(module(*batches[-1]))[0].sum().backward()  # Building kernels is slow while memory is traced.
    tracemalloc.start()
    try:
        memory_after(303, 1)  # Every bounded cache has turned over by now.
        programs = set(registry._KEYS)
        before = tracemalloc.get_traced_memory()[0]  # With that set, which is large after many other tests.
        after = memory_after(10_000 if (case.name, on_host.name) == ("o3.Linear", "cpu") else 505, 20)
    finally:
        tracemalloc.stop()
    assert set(registry._KEYS) <= programs
    assert after - before < 16_000


def test_importing_builds_nothing_and_loads_no_heavy_library(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIFUSE_CACHE", str(tmp_path))
    code = """
import sys, equifuse
equifuse.Block, equifuse.Sequential, equifuse.backend, equifuse.explain, equifuse.lorentz, equifuse.testing
print(*{"e3nn", "triton", "llvmlite", "torch._dynamo"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
    assert not list(tmp_path.iterdir())
