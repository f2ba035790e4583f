"""The choice of back end, ``explain``, and the arguments of a call."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import ScalarLayout, explain, parameter
from tests.runtime.blocks import Gated, results


class Product(equifuse.Block):
    def __init__(self):
        super().__init__(a=ScalarLayout(), b=ScalarLayout(optional=True))
        self.register_buffer("gain", torch.tensor(2.0))

    def trace(self, a, b):
        return (a if b is None else a * b) * parameter(self, "gain").reshape(1)


def chosen(x):
    (program,) = explain(Gated().to(x.device), x).programs
    return program.backend, program.reason


def test_the_back_end_follows_the_tensors():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(6, 4)
    assert chosen(x) == ("cpu", "the tensors are on the CPU")
    assert chosen(x.to("meta")) == ("torch", "the tensors are on meta")
    assert chosen(x.as_subclass(Tagged)) == ("torch", "a tensor is a Tagged")
    assert type(Gated()(x.as_subclass(Tagged))) is Tagged


def test_forcing_nests_and_belongs_to_its_thread():
    x = torch.randn(6, 4)
    with equifuse.backend("torch"):
        with equifuse.backend(None):
            assert chosen(x)[0] == "cpu"
        assert chosen(x) == ("torch", "it is forced")
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(chosen, x).result()[0] == "cpu"
    assert chosen(x)[0] == "cpu"


def test_a_forced_back_end_that_cannot_run_raises():
    block, x = Gated(), torch.randn(6, 4)
    block(x)
    with equifuse.backend("cpu"):
        with pytest.raises(RuntimeError, match=r"cpu back end is forced.*functionalize"):
            torch.func.functionalize(block)(x)
        with pytest.raises(RuntimeError, match=r"cpu back end is forced.*meta"):
            block.to("meta")(x.to("meta"))
    with pytest.raises(ValueError, match="choices are torch, cpu, triton"), equifuse.backend("cuda"):
        pass


def test_the_environment_variable_forces_a_back_end(monkeypatch):
    monkeypatch.setenv("EQUIFUSE_BACKEND", "torch")
    code = """
import sys, torch, equifuse
equifuse.lorentz.EquiLayerNorm()(torch.ones(1, 1, 16))
print("llvmlite" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False"]


def test_explain_counts_the_cost_and_sees_through_compilation():
    block, x = Gated(), torch.randn(6, 4)
    report = explain(torch.compile(block, backend="eager"), x)
    assert (report.kernels, report.multiply_adds) == (1, 16 + 12 + 12 + 3 + 4)
    assert str(report) == (
        "Gated: cpu back end, since the tensors are on the CPU; 1 kernel; 47 multiply-adds and 32 bytes per row"
    )
    assert str(explain(nn.Tanh(), x)) == "No equifuse block ran."


def test_open_optional_named_and_broadcast_inputs(backend):
    block = Product().to(backend.device)
    for width in (3, 5, 3):
        a, b = torch.randn(2, 1, width, device=backend.device), torch.randn(4, width, device=backend.device)
        assert_close(block(a), 2 * a)
        assert_close(block(b=b, a=a), 2 * a * b)
        assert_close(block(a.double(), None), 2 * a.double())
    with pytest.raises(ValueError, match=r"broadcast, but got a of shape \(3, 3\) and b of shape \(4, 3\)"):
        block(b[:3], b)
    with pytest.raises(ValueError, match=r"expects a of shape \(..., channels\).* got None"):
        block(b=b)
    with pytest.raises(TypeError, match="takes the inputs a, b, but got 1 by position, c"):
        block(a, c=b)


def test_the_default_device_and_dtype_do_not_matter(backend):
    block, x = Gated().double().to(backend.device), torch.randn(6, 4).double().to(backend.device)
    with torch.device("meta"):
        got = results(block, block, x)
    assert_close(got, results(block.plain, block, x))


def test_a_sparse_cotangent():
    block, x, rows = Gated(), torch.randn(6, 4), torch.tensor([1, 4])
    got = results(lambda x: nn.functional.embedding(rows, block(x), sparse=True), block, x)
    assert_close(got, results(lambda x: block.plain(x)[rows], block, x))


def test_a_cotangent_that_is_zero_without_memory():
    block, x = Gated(), torch.randn(3, 4, requires_grad=True)
    leaves = [x, *block.parameters()]
    assert_close(torch.autograd.grad(block(x).sgn().sum(), leaves), [torch.zeros_like(leaf) for leaf in leaves])


def test_an_input_changed_before_backward_is_refused():
    x = torch.randn(6, 4)
    y = Gated()(x)
    x += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


def test_a_block_needs_a_layout_and_an_equation():
    with pytest.raises(TypeError, match="needs an input with rows"):
        equifuse.Block()
    with pytest.raises(TypeError, match="needs a layout for x, but got int"):
        equifuse.Block(x=4)
    with pytest.raises(NotImplementedError, match="trace method"):
        equifuse.Block(x=ScalarLayout(4))(torch.ones(4))
