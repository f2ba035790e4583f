"""Fusion never bypasses a child that is hooked, wrapped or replaced."""

import pytest
from torch.nn.modules import module as torch_module

from tests.suite.support import assert_close, build, derivatives, every_case, present, sample, some_cases
from tests.wrapper import Wrapper


def layers(module):
    """The descendants that hold weights of their own, each of which a call must use."""
    return [
        (name, child)
        for name, child in module.named_modules()
        if name and any(weight.numel() for weight in child.parameters(recurse=False))
    ]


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

    def doubled(_, arguments, result):
        return tuple(y if y is None else 2 * y for y in result) if isinstance(result, tuple) else 2 * result

    with child.register_forward_hook(doubled):
        assert not all(a.allclose(b) for a, b in zip(present(module(*inputs)), present(expected), strict=True))
    module.set_submodule(name, wrapper := Wrapper(child))
    assert_close(module(*inputs), expected)
    assert wrapper.calls == 1
