"""The emulator stops at faults that are planted in kernels. It needs ``--emulate``; ``test_triton_build`` runs it."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from tests.backends.emulator.memory import FaultError


@pytest.fixture(autouse=True)
def emulated(pytestconfig, triton_device):
    if not pytestconfig.getoption("emulate"):
        pytest.skip("It needs --emulate.")


@triton.jit
def reverse(x, scratch, y, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(scratch + i, tl.load(x + i))
    if BARRIER:
        tl.debug_barrier()
    tl.store(y + i, tl.load(scratch + 127 - i))


def test_races_and_stray_accesses():
    x, scratch, y = torch.randn(3, 128)
    reverse[(1,)](x, scratch, y, True)
    assert torch.equal(y, x.flip(0))
    with pytest.raises(FaultError, match="threads race on global"):
        reverse[(1,)](x, scratch, y, False)
    with pytest.raises(FaultError, match="blocks race"):
        reverse[(2,)](x, scratch, y, True)
    with pytest.raises(FaultError, match="out of bounds"):
        reverse[(1,)](x, scratch, y[:-1], True)


@triton.jit
def transpose(x, y):
    i = 64 * tl.arange(0, 64)[:, None] + tl.arange(0, 64)[None, :]
    tl.store(y + i, tl.trans(tl.load(x + i)))


def test_a_barrier_taken_out_of_compiled_code():
    x, y = torch.randn(2, 64, 64)
    code = transpose[(1,)](x, y).run.functions["transpose"].code
    assert torch.equal(y, x.T)
    code[:] = [step._replace(opcode="bar.warp.sync") if step.name == "bar" else step for step in code]
    with pytest.raises(FaultError, match="threads race on shared"):
        transpose[(1,)](x, y)


@triton.jit
def copy(x, y):
    i = tl.max_contiguous(tl.multiple_of(1 + tl.arange(0, 512), 16), 512)
    tl.store(y + i, tl.load(x + i))


def test_a_false_promise_of_alignment():
    with pytest.raises(FaultError, match="not aligned"):
        copy[(1,)](torch.zeros(513), torch.zeros(513))
