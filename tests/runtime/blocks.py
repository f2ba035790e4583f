"""Small blocks on invariants, each beside the same equation in plain PyTorch."""

import torch
from torch import nn

import equifuse
from equifuse import ScalarLayout, parameter, trace


class Gated(equifuse.Block):
    def __init__(self, width=4, dropout=0.0):
        super().__init__(x=ScalarLayout(width))
        self.value = nn.Linear(width, width)
        self.gate = nn.Sequential(nn.Linear(width, 3), nn.SiLU(), nn.Dropout(dropout), nn.Linear(3, width))
        self.scale, self.shifts = 0.5, [0.25]
        self.register_parameter("gain", None)

    def trace(self, x):
        y = trace(self.value, x) * trace(self.gate, x, like=x.layout) * self.scale + sum(self.shifts)
        return y if self.gain is None else y * parameter(self, "gain")

    def plain(self, x):
        y = self.value(x) * self.gate(x) * self.scale + sum(self.shifts)
        return y if self.gain is None else y * self.gain


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return 3 * self.inner(*inputs)


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


class Squared(nn.Module):
    def forward(self, weight):
        return weight * weight


def results(function, module, x):
    """The output and all gradients, with a fixed dropout mask."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = function(x)
    return [y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()], materialize_grads=True)]


# Each changes what a Gated computes, or its gradients.
CHANGES = {
    "mode": lambda m: m.train(),
    "attribute": lambda m: setattr(m, "scale", 2.0),
    "attribute in place": lambda m: m.shifts.append(1.0),
    "child's mode": lambda m: m.gate[2].train(),
    "new parameter": lambda m: setattr(m, "gain", nn.Parameter(torch.full((4,), 2.0))),
    "removed parameter": lambda m: setattr(m.value, "bias", None),
    "replaced": lambda m: m.gate.__setitem__(1, nn.Tanh()),
    "replaced by an unknown module": lambda m: m.gate.__setitem__(1, nn.Mish()),
    "replaced by a subclass": lambda m: setattr(m, "value", Negated(4, 4)),
    "class": lambda m: setattr(m.value, "__class__", Negated),
    "wrapped": lambda m: m.gate.__setitem__(0, Wrapper(m.gate[0])),
    "appended": lambda m: m.gate.append(nn.Sigmoid()),
    "deleted": lambda m: m.gate.__delitem__(1),
    "patched forward": lambda m: setattr(m.gate[1], "forward", torch.sin),
    "parametrized": lambda m: nn.utils.parametrize.register_parametrization(m.value, "weight", Squared()),
    "forward hook": lambda m: m.gate[0].register_forward_hook(lambda _, x, y: 2 * y),
    "forward pre-hook": lambda m: m.gate.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda m: m.gate[1].register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "backward pre-hook": lambda m: m.value.register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
}
