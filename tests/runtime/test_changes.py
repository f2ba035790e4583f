"""A change anywhere in a module tree shows in the next call, eager or compiled."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import prune
from torch.testing import assert_close

import equifuse
from equifuse import o3, parameter, trace
from tests.runtime.blocks import CHANGES, Gated, Wrapper, results

every_change = pytest.mark.parametrize("change", CHANGES)


def differ(before, after):
    return len(before) != len(after) or not all(map(torch.allclose, before[:2], after[:2]))


@every_change
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "nested"])
def test_a_change_before_or_after_the_first_call(change, nested, backend):
    x = torch.randn(6, 4, device=backend.device)
    for called_first in (True, False):
        first, block = Gated(), Gated(dropout=0.5)
        model = (equifuse.Sequential(first, equifuse.Sequential(block)) if nested else block).eval().to(x.device)

        def plain(x, first=first, block=block):
            return block.plain(first.plain(x) if nested else x)

        before = results(model if called_first else plain, model, x)
        CHANGES[change](block)
        after = results(model.to(x.device), model, x)
        assert_close(after, results(plain, model, x))
        assert differ(before, after)


@pytest.mark.parametrize("change", [name for name in CHANGES if "backward" not in name])
def test_a_change_after_compiling(change):
    torch.compiler.reset()
    block, x = Gated(dropout=0.5), torch.randn(6, 4)
    model = nn.Sequential(equifuse.Sequential(block)).eval()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    before = results(compiled, model, x)
    CHANGES[change](block)
    after = results(compiled, model, x)
    assert_close(after, results(block.plain, model, x))
    assert differ(before, after)


@pytest.mark.parametrize("change", ["backward hook", "backward pre-hook"])
def test_a_backward_hook_after_compiling_breaks_the_graph_and_runs(change):
    torch.compiler.reset()
    block, x = Gated(), torch.randn(6, 4)
    compiled = torch.compile(block, backend="eager")
    compiled(x)
    CHANGES[change](block)
    assert_close(results(compiled, block, x), results(block.plain, block, x))


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_run_once_and_fusion_returns_when_they_go(kind, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    block, x, seen = Gated(), torch.randn(6, 4, requires_grad=True), []
    model = equifuse.Sequential(Gated(), block)
    for register in (getattr(block, f"register_{kind}"), getattr(torch_module, f"register_module_{kind}")):
        model(x)
        with register(lambda module, *_: seen.append(module)):
            model(x).sum().backward()
        assert seen.count(block) == 1
        seen.clear()
        assert len(equifuse.explain(model, x).programs) == 1


def test_pruning_sets_the_weight_anew_at_each_call():
    block, x = Gated(), torch.randn(6, 4)
    prune.l1_unstructured(block.value, "weight", 0.5)
    for _ in range(2):
        block.value.weight_orig.data += 1
        assert_close(results(block, block, x), results(block.plain, block, x))


def test_a_shallow_copy_follows_its_own_attributes():
    block, x = Gated(), torch.randn(6, 4)
    block(x)
    other = copy.copy(block)
    other.scale = 3.0
    for module in (other, block):
        assert_close(module(x), module.plain(x))


def test_a_subclass_that_overrides_forward_is_called():
    class Shifted(Gated):
        def forward(self, x):
            return super().forward(x) + 1

    first, second, x = Gated(), Shifted(), torch.randn(6, 4)
    assert_close(equifuse.Sequential(first, second)(x), second.plain(first.plain(x)) + 1)


def test_a_hooked_child_gets_part_of_a_parameter():
    class External(equifuse.Block):
        def __init__(self):
            super().__init__(x=o3.Layout("2x1o"))
            self.linear = o3.Linear("2x1o", "2x1o", internal_weights=False, shared_weights=True)
            self.weights = nn.Parameter(torch.randn(3, 4))

        def trace(self, x):
            return trace(self.linear, x, parameter(self, "weights")[1])

    block, x, seen = External(), torch.randn(5, 6), []
    fused = results(block, block, x)
    block.linear.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    assert_close(results(block, block, x), fused)
    assert_close(seen, [block.weights[1]])


def test_a_called_child_need_not_keep_its_width_nor_merely_wrap():
    class Pooled(Wrapper):
        def forward(self, x):
            return x * self.inner(x[:, :2])

    block, x = Gated(), torch.randn(6, 4)
    for block.value in (Wrapper(nn.Linear(4, 1)), Pooled(nn.Linear(2, 1))):
        assert_close(results(block, block, x), results(block.plain, block, x))


def test_a_child_whose_result_does_not_fit_is_named():
    block = Gated()
    block.gate.register_forward_hook(lambda _, x, y: y[:, :1])
    with pytest.raises(ValueError, match=r"the result of gate of shape \(6, 4\).* got \(6, 1\)"):
        block(torch.randn(6, 4))
