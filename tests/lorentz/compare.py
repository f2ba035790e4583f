"""Comparing a layer with its oracle."""

import torch


def close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def inputs(mv_channels, s_channels, rows=(5,)):
    return torch.randn(*rows, mv_channels, 16), torch.randn(*rows, s_channels) if s_channels else None


@torch.no_grad()
def moved(module):
    for weight in module.parameters():
        weight += 0.2 * torch.randn_like(weight)
    return module


def derivatives(function, tensors, parameters=()):
    """The outputs, the gradients of a nonlinear loss, and the gradients of a nonlinear function of those."""
    tensors = [None if x is None else x.clone().requires_grad_() for x in tensors]
    leaves = [x for x in (*tensors, *parameters) if x is not None and x.numel()]
    outputs = function(*tensors)
    results = [outputs if isinstance(outputs, tuple) else (outputs,)]
    for _ in range(2):
        loss = sum((1 + (y - 0.3) ** 2).log().mean() for y in results[-1] if y is not None and y.numel())
        results.append(torch.autograd.grad(loss, leaves, create_graph=len(results) == 1, materialize_grads=True))
    return results


def assert_same_layer(ours, oracle, tensors):
    """State dicts load strictly both ways, and on the same weights everything agrees to second order."""
    ours.load_state_dict(moved(oracle).state_dict(), strict=True)
    oracle.load_state_dict(ours.state_dict(), strict=True)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in oracle.named_parameters()]
    close(*(derivatives(module, tensors, module.parameters()) for module in (ours, oracle)))
