"""The oracle of every test here is the host's own, untouched module."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import equifuse


def perturbed(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def twins(stock):
    """A model with its weights off their initial values, an accelerated copy, and the report on that."""
    ours = copy.deepcopy(perturbed(stock))
    return stock, ours, equifuse.accelerate(ours)


def derivatives(model, inputs, order=1, **options):
    """The outputs, then the gradients for inputs and parameters, then those of the inputs' squared gradients."""
    torch.manual_seed(1)  # The same dropout masks and cotangents on both sides.
    inputs = [x if x is None else x.clone().requires_grad_() for x in inputs]
    rows = [x for x in inputs if x is not None]
    leaves = rows + [x for x in model.parameters() if x.requires_grad]
    results = tree_leaves(model(*inputs, **options))
    loss = sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in results if y is not None and order)
    for remaining in reversed(range(order)):
        gradients = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, materialize_grads=True)
        results += gradients
        loss = sum(g.square().sum() for g in gradients[: len(rows)])
    return results


def assert_close(got, expected, tolerance):
    assert [y is None for y in got] == [y is None for y in expected]
    for x, y in zip(got, expected, strict=True):
        if y is not None:
            size = max(y.detach().abs().max().item(), 1.0) if y.numel() else 1.0
            torch.testing.assert_close(x, y, rtol=0, atol=tolerance * size)


def assert_same(stock, ours, inputs, programs=1, order=1, tolerance=1e-10, **options):
    """Equal results, from this many fused programs."""
    assert_close(derivatives(ours, inputs, order, **options), derivatives(stock, inputs, order, **options), tolerance)
    assert [call.backend for call in equifuse.explain(ours, *inputs, **options).programs] == ["cpu"] * programs


def loss_curve(model, loss, steps=12):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    curve = []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss(model)).backward()
        optimizer.step()
        curve.append(value.item())
    return torch.tensor(curve, dtype=torch.float64)


def assert_same_training(stock, ours, loss, tolerance):
    expected = loss_curve(stock, loss)
    assert expected[-1] < 0.95 * expected[0]
    torch.testing.assert_close(loss_curve(ours, loss), expected, rtol=tolerance, atol=0)
