"""Fusion never bypasses a child that is hooked, wrapped or replaced."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module

import equifuse
from tests.suite.support import assert_close, build, derivatives, every_case, oracle, present, sample, some_cases
from tests.wrapper import Wrapper


def layers(module):
    """The descendants that hold weights of their own, each of which a call must use."""
    return [
        (name, child)
        for name, child in module.named_modules()
        if name and any(weight.numel() for weight in child.parameters(recurse=False))
    ]


def doubled(_, arguments, result):
    return tuple(y if y is None else 2 * y for y in result) if isinstance(result, tuple) else 2 * result


@some_cases
def test_a_global_hook_sees_every_layer(case, backend):
    module, inputs, seen = build(case, backend), sample(case, backend), []
    expected = derivatives(module, inputs)
    with torch_module.register_module_forward_hook(lambda child, *_: seen.append(child)):
        assert_close(derivatives(module, inputs), expected)
    assert set(seen) >= {module, *(child for _, child in layers(module))}
    seen.clear()
    module(*inputs)
    assert not seen


@every_case
def test_a_layer_hooked_or_wrapped_after_the_first_call_runs(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    if not layers(module):
        pytest.skip("It has no children with weights.")
    expected, (name, child) = module(*inputs), layers(module)[-1]

    with child.register_forward_hook(doubled):
        assert not all(a.allclose(b) for a, b in zip(present(module(*inputs)), present(expected), strict=True))
    module.set_submodule(name, wrapper := Wrapper(child))
    assert_close(module(*inputs), expected)
    assert wrapper.calls == 1


@some_cases
def test_a_hook_on_any_child_before_the_first_call_acts_as_in_the_oracle(case):
    place = torch.empty(0)
    original, inputs = build(case, place), sample(case, place)
    reference = oracle(case, original)
    theirs = dict(reference.named_modules())
    for name, child in list(original.named_modules())[1:]:
        # e3nn's generated code is called only by e3nn.
        if name in theirs and "_compiled_main" not in name and not isinstance(child, nn.ModuleDict | nn.ModuleList):
            module = copy.deepcopy(original)
            module.get_submodule(name).register_forward_hook(doubled)
            with theirs[name].register_forward_hook(doubled), equifuse.backend("torch"):
                assert_close(module(*inputs), reference(*inputs))
