"""Calls survive a hardened process, another version of PyTorch, and any number of models."""

import gc
import subprocess
import sys
import weakref
from collections import deque

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import equifuse
from equifuse import o3
from equifuse.program import registry
from equifuse.runtime import binding

CHECK = """
import warnings, torch, equifuse
from tests.runtime.blocks import Gated, results
block, x = Gated(), torch.randn(6, 4)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        torch.testing.assert_close(results(block, block, x), results(block.plain, block, x))
print(len([w for w in caught if "equifuse" in str(w.message)]), equifuse.explain(block, x))
"""


def after(setup):
    return subprocess.run([sys.executable, "-c", setup + CHECK], capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.platform != "linux", reason="It asks Linux to deny the memory.")
def test_without_executable_memory():
    done = after("import ctypes, sys, torch\nif ctypes.CDLL(None).prctl(65, 1, 0, 0, 0): sys.exit(77)")  # PR_SET_MDWE
    if done.returncode == 77:
        pytest.skip("This kernel cannot deny it.")
    assert done.stdout.startswith("1 Gated: torch back end, since this process may not allocate exec"), done.stderr


def test_without_any_private_name_of_pytorch():
    setup = """
import pkgutil, torch, unittest.mock
with unittest.mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
    import equifuse.modes
"""
    done = after(setup)
    assert done.stdout.startswith("0 Gated: torch back end, since this version of PyTorch lacks"), done.stderr


def test_programs_and_kernels_go_with_their_models_unless_a_graph_names_them(monkeypatch):
    monkeypatch.setattr(registry, "_RECENT", deque(maxlen=1))
    programs = []
    for width in (41, 42, 43, 44):
        layer, x = o3.Linear(f"{width}x0e", "1x0e"), torch.randn(2, width)
        layer(x).sum().backward()
        programs.append(weakref.ref(equifuse.explain(layer, x).programs[0].program))
        if width == 42:
            graph, recorded = make_fx(layer.requires_grad_(False))(x), (x, layer(x))
    del layer
    gc.collect()
    assert [program() is not None for program in programs] == [False, True, False, True]
    assert_close(graph(recorded[0]), recorded[1])


WRONG = {
    "width": lambda x, w: [x[:, :3], w],
    "weight": lambda x, w: [x, w[None]],
    "dtype": lambda x, w: [x, w.half()],
    "device": lambda x, w: [x, w.to("meta")],
    "integers": lambda x, w: [x.int(), w.int()],
    "absent": lambda x, w: [x, None],
    "nested": lambda x, w: [torch.nested.nested_tensor(list(x), layout=torch.jagged), w],
    "fewer": lambda x, w: [x],
    "more": lambda x, w: [x, w, w],
}


@pytest.mark.parametrize("spoil", WRONG.values(), ids=WRONG)
def test_no_wrong_tensor_is_bound(spoil):
    layer, x = o3.Linear("4x0e", "2x0e"), torch.randn(5, 4)
    key = registry.register(equifuse.explain(layer, x).programs[0].program)
    assert binding.bind(key, [x, layer.weight]).is_direct
    assert binding.recall(key, [x, layer.weight]).is_direct
    assert binding.recall(key, spoil(x, layer.weight)) is None
    with pytest.raises(ValueError, match="An equifuse program"):
        binding.bind(key, spoil(x, layer.weight))


@pytest.mark.parametrize("spoil", [lambda w: w[:3].clone(), torch.Tensor.double], ids=["shape", "dtype"])
def test_a_saved_tensor_that_was_replaced_is_refused(spoil):
    layer, x = o3.Linear("4x0e", "2x0e"), torch.randn(5, 4, requires_grad=True)
    layer(x).sum().backward()
    y = layer(x)
    layer.weight.data = spoil(layer.weight.data)
    with pytest.raises(ValueError, match="replaced since"):
        y.sum().backward()


def test_the_row_counts_that_a_program_remembers_are_bounded():
    layer = o3.Linear("4x0e", "2x0e")
    key = registry.register(equifuse.explain(layer, torch.ones(4)).programs[0].program)
    for rows in range(600):
        assert layer(torch.ones(rows, 4)).shape == (rows, 2)
    assert 0 < len(key.bindings) < 300
