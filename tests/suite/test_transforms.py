"""``torch.func`` and batched gradients agree with plain calls on the chosen back end."""

import torch
from torch import func
from torch.autograd import forward_ad

from tests.suite.support import (
    assert_close,
    build,
    derivatives,
    every_case,
    every_pointwise_case,
    normal,
    present,
    sample,
    some_cases,
)


def of_first_input(module, inputs):
    return lambda x: torch.cat([y.flatten() for y in present(module(x, *inputs[1:]))])


@every_pointwise_case
def test_vmap_over_rows_and_over_weights(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    weights = {name: torch.stack([w, 2 * w]) for name, w in module.named_parameters()}

    def with_weights(chosen):
        return present(func.functional_call(module, chosen, tuple(inputs)))

    axes = tuple(None if x is None or i in case.shared else 0 for i, x in enumerate(inputs))
    by_row = func.vmap(lambda *x: present(module(*x)), axes)(*inputs)
    ensemble = func.vmap(with_weights)(weights) if weights else []
    assert_close(by_row, module(*inputs))
    for member in range(2 * bool(weights)):
        assert_close([y[member] for y in ensemble], with_weights({name: w[member] for name, w in weights.items()}))


@every_case
def test_functional_call(case, backend):
    module, inputs, other = build(case, backend), sample(case, backend), build(case, backend)
    before = module(*inputs)
    for weight in other.parameters():
        weight.data *= 2
    weights = dict(other.named_parameters())
    got = derivatives(other, inputs, call=lambda *x: func.functional_call(module, weights, x))
    assert_close(got, derivatives(other, inputs), 0)
    assert_close(module(*inputs), before, 0)


@some_cases
def test_jacobians_and_hessians(case, backend):
    inputs = sample(case, backend, (1,))
    function, x = of_first_input(build(case, backend), inputs), inputs[0]
    y, v = function(x), normal("v", x.shape, x)
    u = normal("u", y.shape, y)
    (pulled,) = torch.autograd.grad(y, x, u, retain_graph=True)
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    (curved,) = torch.autograd.grad(slope, x, v, retain_graph=True)
    (batched,) = torch.autograd.grad(y, x, torch.eye(len(y)).to(y), is_grads_batched=True)
    assert_close(torch.tensordot(u, batched, 1), pulled)
    pushed = torch.tensordot(batched, v, x.ndim)
    assert_close(func.jacrev(function)(x), batched)
    assert_close(func.jacfwd(function)(x), batched)
    assert_close(func.jvp(function, (x,), (v,))[1], pushed)
    assert_close(torch.tensordot(func.hessian(lambda x: function(x).square().sum())(x), v, x.ndim), curved)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(function(forward_ad.make_dual(x, v))).tangent, pushed)
