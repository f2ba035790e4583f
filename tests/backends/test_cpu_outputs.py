"""Large outputs reuse memory, but never while anything can still see it."""

import io

import pytest
import torch

from equifuse import o3
from equifuse.backends.cpu import outputs

MB = 1 << 20


@pytest.fixture(autouse=True)
def fresh_pool(monkeypatch):
    monkeypatch.setattr(outputs, "_idle", {})


def empty(size):
    return outputs.empty((size // 4,), torch.float32)


def idle_bytes():
    return sum(block.size for block in outputs._idle.values())


@pytest.mark.parametrize(
    "hold",
    [lambda y: y[5:], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.to_dlpack],
    ids=["view", "detached", "array", "storage", "dlpack"],
)
def test_memory_is_reused_only_after_its_last_holder(hold):
    y = empty(2 * MB)
    address, holder = y.data_ptr(), hold(y)
    del y
    other = empty(2 * MB)
    assert other.data_ptr() != address
    del holder
    assert empty(2 * MB).data_ptr() == address


def test_a_saved_output_holds_nothing_of_the_one_before():
    empty(3 * MB).fill_(7)
    file = io.BytesIO()
    torch.save(empty(2 * MB).zero_(), file)
    assert file.tell() < 2 * MB + 4096


def test_idle_memory_is_bounded(monkeypatch):
    for size in range(MB, 9 * MB, MB // 8):
        empty(size)
    assert idle_bytes() < 10 * MB
    monkeypatch.setattr(outputs, "IDLE_LIMIT", 20 * MB)
    held = [empty(4 * MB) for _ in range(10)]
    held.clear()
    assert 15 * MB < idle_bytes() <= 20 * MB
    empty(30 * MB)  # It cannot be kept, and must not drive the others out.
    assert 15 * MB < idle_bytes() <= 20 * MB


def test_large_outputs_are_ordinary_to_autograd():
    layer, x = o3.Linear("64x0e", "64x0e").double(), torch.randn(4096, 64, dtype=torch.float64, requires_grad=True)
    matrix = layer.weight.detach().view(64, 64) / 8
    for _ in range(2):
        layer(x).mul_(2).square_().sum().backward()
    torch.testing.assert_close(x.grad, 16 * x.detach() @ matrix @ matrix.T)
    assert idle_bytes() > 0
