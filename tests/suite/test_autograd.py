"""Backward passes are right for whatever is asked, and pay only for that."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from equifuse.program import registry
from tests.suite.support import (
    assert_close,
    build,
    derivatives,
    every_case,
    every_pointwise_case,
    gradients,
    leaves,
    present,
    project,
    sample,
    some_cases,
    trainable,
)


def loss_of(module, inputs):
    return project({f"output {i}": y for i, y in enumerate(present(module(*inputs)))})


@some_cases
def test_some_tensors_frozen_and_backward_twice(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    named = trainable(module, inputs)
    expected = gradients(loss_of(module, inputs), named)
    for names in {tuple(named)[::2], tuple(named)[1::2]} - {()}:
        for name, x in named.items():
            x.requires_grad_(name in names).grad = None
        loss = loss_of(module, inputs)
        loss.backward(retain_graph=True)
        loss.backward()
        got = {name: x.grad for name, x in named.items() if x.grad is not None}
        assert_close(got, {name: 2 * expected[name] for name in names})


@some_cases
def test_an_unused_output(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    named, (*others, last) = trainable(module, inputs), present(module(*inputs))
    expected = gradients(last.square().sum() + sum(0 * y.sum() for y in others), named, retain_graph=True)
    assert_close(gradients(last.square().sum(), named), expected)


@some_cases
def test_gradcheck_and_gradgradcheck(case, backend):
    module, inputs = build(case, backend), sample(case, backend, (2,))

    def function(*_):  # The checks change these very tensors in place.
        return tuple(y for y in present(module(*inputs)) if y.numel())

    tensors = [x for x in trainable(module, inputs).values() if x.numel()]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_undefined_grad=False)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, check_undefined_grad=False)


@every_case
def test_first_call_under_inference_mode(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    with torch.inference_mode():
        first = module(*inputs)
    assert_close(first, module(*inputs), 0)
    assert_close(derivatives(module, inputs, 2), derivatives(build(case, backend), inputs, 2), 0)


@every_case
def test_checkpointing_with_dropout(case, backend):
    module, inputs = build(case, backend).train(), sample(case, backend)
    named, found = trainable(module, inputs), []

    def flat(*x):  # The reentrant kind sees no tensors inside a dict.
        return tuple(present(module(*x)))

    for reentrant in (None, False, True):
        torch.manual_seed(1)
        call = module if reentrant is None else lambda *x, r=reentrant: checkpoint(flat, *x, use_reentrant=r)
        loss_of(call, inputs).backward()
        found.append({name: x.grad for name, x in named.items()})
        for x in named.values():
            x.grad = None
    assert_close(found[1], found[0])
    assert_close(found[2], found[0])


@pytest.fixture
def kernels(backend):
    if backend.name == "torch":
        pytest.skip("PyTorch differentiates the torch back end's operators itself.")
    return backend


@every_pointwise_case
def test_only_inputs_and_parameters_are_saved(case, kernels):
    module, inputs = build(case, kernels), sample(case, kernels)
    y = present(module(*inputs))[0]
    node = y.grad_fn
    while not hasattr(node, "saved_tensors"):  # A function may reshape its result.
        ((node, _),) = node.next_functions
    # Not the weights that are computed from parameters.
    saved = [x for x in present(node.saved_tensors) if x.is_leaf or x.ndim > 1]
    assert {x.data_ptr() for x in saved} <= {x.data_ptr() for x in present([inputs, module.state_dict()])}


@every_case
def test_forces_compute_no_weight_gradient(case, kernels, monkeypatch):
    module, inputs = build(case, kernels), sample(case, kernels)
    loss, found, backward = loss_of(module, inputs), [], registry.backward
    monkeypatch.setattr(registry, "backward", lambda *call: found.append(backward(*call)) or found[-1])
    torch.autograd.grad(loss, inputs[0])
    assert found
    assert all(y.per_row for derivative in found if derivative for y in derivative.key.program.results)


@some_cases
def test_opcheck(case, kernels):
    module, inputs, calls = build(case, kernels), sample(case, kernels), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        module(*inputs)
    programs = [args for operator, args in calls if operator.namespace == "equifuse"]
    assert len(programs) == 1 or (programs and case.is_graph)
    for key, name, tensors in programs:
        torch.library.opcheck(torch.ops.equifuse.run.default, (key, name, leaves(tensors)))


@every_case
@pytest.mark.parametrize("training", [False, True], ids=["evaluation", "training"])
def test_every_trainable_parameter_gets_a_gradient(case, backend, training):
    """DistributedDataParallel waits for each, even for one that no output depends on."""
    module = build(case, backend).train(training).requires_grad_()
    loss_of(module, sample(case, backend)).backward()
    assert [name for name, x in module.named_parameters() if x.requires_grad and x.grad is None] == []
