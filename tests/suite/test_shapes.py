"""Any leading axes and any strides work, and a tensor that does not fit is named in an error."""

import math
import re

import pytest
import torch
from torch import nn

from equifuse import o3
from tests.suite.support import (
    assert_close,
    build,
    derivatives,
    every_case,
    every_pointwise_case,
    is_real,
    normal,
    on_reals,
    on_rows,
    present,
    sample,
    trainable,
    unforced,
)


@every_pointwise_case
def test_any_leading_axes(case, backend):
    """A row's results do not depend on its neighbours, and parameters' gradients are sums over rows."""
    module, inputs = build(case, backend), sample(case, backend, (40,))
    whole, named = present(module(*inputs)), trainable(module, inputs)
    for leading in [(0,), (1,), (31,), (33,), (), (2, 1, 3), (2, 0)]:
        rows = math.prod(leading)

        def cut(x, leading=leading, rows=rows):
            return x[:rows].reshape((*leading, *x.shape[1:]))

        few = on_rows(case, cut, inputs)
        part = present(module(*few))
        assert_close(part, [cut(y) for y in whole])
        got = torch.autograd.grad(sum(y.square().sum() for y in part), list(trainable(module, few).values()))
        loss = sum(cut(y).square().sum() for y in whole)
        expected = torch.autograd.grad(loss, list(named.values()), retain_graph=True)
        has_rows = [f"input {i}" for i in range(len(inputs)) if i not in case.shared]
        assert_close(got, [cut(g) if name in has_rows else g for name, g in zip(named, expected, strict=True)])


def transposed(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def spaced(x):
    return torch.stack([x, x * math.nan], -1)[..., 0]


def padded_and_unaligned(x):
    return nn.functional.pad(x, (1, 2), value=math.nan)[..., 1:-2]


def negated_lazily(x):
    return torch._neg_view(-x)


@every_case
def test_any_strides_of_inputs_cotangents_and_parameters(case, backend):
    module, inputs = build(case, backend), sample(case, backend, (2, 3))

    def results(inputs, arrange):
        outputs = present(module(*inputs))
        cotangents = [arrange(normal("g", y.shape, y)) for y in outputs]
        return [*outputs, *torch.autograd.grad(outputs, list(trainable(module, inputs).values()), cotangents)]

    expected = results(inputs, torch.clone)
    for arrange in (transposed, spaced, padded_and_unaligned, negated_lazily):
        for weight in module.parameters():
            weight.data = arrange(weight.data).resolve_neg()
        assert_close(results(on_reals(arrange, inputs), arrange), expected)

    def expanded(x):
        return x[:1, :1].expand_as(x)

    repeated = on_rows(case, expanded, inputs)
    dense = on_rows(case, torch.Tensor.contiguous, repeated)
    assert_close(results(repeated, expanded), results(dense, lambda g: expanded(g).contiguous()))


@every_case
def test_changing_a_result_in_place_harms_nothing(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    expected = derivatives(module, inputs, call=lambda *x: [y * 2 for y in present(module(*x))])
    assert_close(derivatives(module, inputs, call=lambda *x: [y.mul_(2) for y in present(module(*x))]), expected)
    assert_close(inputs, sample(case, backend), 0)


# These decide what else is expected, or broadcast.
FREE_AXES = {
    ("lorentz.equi_linear", "coeffs", -3),
    ("lorentz.equi_linear", "coeffs", -2),
    ("lorentz.geometric_product", "x", -2),
    ("lorentz.geometric_product", "y", -2),
}


@every_case
def test_an_input_that_does_not_fit_is_named(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    module(*inputs)
    for i, (name, layout) in enumerate(case.layouts_of(module).items()):
        if i >= len(inputs) or not is_real(x := inputs[i]):
            continue

        def attempt(wrong, i=i):
            module(*inputs[:i], wrong, *inputs[i + 1 :])

        for axis, length in enumerate(layout.shape, -len(layout.shape)):
            is_free = length is None or (case.name, name, axis) in FREE_AXES
            for other in () if is_free else {1, length + 1} - {length}:
                shape = list(x.shape)
                shape[axis] = other
                with pytest.raises(ValueError, match=f"expects {name} of shape .*got {re.escape(str(tuple(shape)))}"):
                    attempt(x.new_zeros(shape))
        with pytest.raises(TypeError, match=f"expects {name} to be float.*int64"):
            attempt(x.long())
        with pytest.raises(TypeError, match=f"expects {name} to be a tensor, but got ndarray"):
            attempt(x.detach().cpu().numpy())
        with pytest.raises(TypeError, match=f"expects {name} to be a dense tensor"):
            attempt(x.detach().to_sparse())
        if len(trainable(module, inputs)) > 1:
            with pytest.raises(TypeError, match=f"{name} .*one dtype.*float32"):
                attempt(x.float())
            with unforced(), pytest.raises(ValueError, match=f"{name} .*one device.*meta"):
                attempt(x.to("meta"))


@every_case
def test_a_parameter_that_does_not_fit_is_named(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    for first_call, (name, weight) in enumerate(trainable(module, ()).items()):
        name, good = name.removeprefix("transforms."), weight.data
        if not first_call:
            weight.data = good.new_zeros(good.numel() + 1)
            with pytest.raises(ValueError, match=f"{name} of shape"):
                module(*inputs)
        weight.data = good[..., 1:]
        with pytest.raises(ValueError, match=f"{name} of shape {re.escape(str(tuple(good.shape)))}, but got"):
            module(*inputs)
        weight.data = good.float()
        with pytest.raises(TypeError, match=f"{name} to have one dtype"):
            module(*inputs)
        weight.data = good


def test_a_parameter_changed_before_backward_is_refused(backend):
    layer = o3.Linear("2x0e+2x1o", "3x0e+3x1o").to(backend.device)
    x = torch.ones(4, 8, device=backend.device, requires_grad=True)
    with torch.autocast(x.device.type):  # Here the torch back end too runs a derived program.
        loss = layer(x).sum()
    layer.weight.data = layer.weight.data[:1]
    with pytest.raises(ValueError, match=r"\(12,\).*\(1,\)"):
        loss.backward()
