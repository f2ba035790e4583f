"""The layers of message passing in plain PyTorch and e3nn, with the constructors and state dicts of their namesakes."""

import math

import torch
from e3nn.o3 import SphericalHarmonics
from torch import nn

__all__ = ["SphericalHarmonics"]


class Basis(nn.Module):
    def __init__(self, numbers, cutoff, trainable):
        super().__init__()
        self.cutoff = cutoff
        self.weight = nn.Parameter(numbers) if trainable else numbers


class BesselBasis(Basis):
    def __init__(self, count, cutoff, trainable=False):
        super().__init__(torch.arange(1, count + 1) * math.pi / cutoff, cutoff, trainable)

    def forward(self, r):
        return math.sqrt(2 / self.cutoff) * torch.sin(self.weight * r) / r


class GaussianBasis(Basis):
    def __init__(self, count, cutoff, trainable=False):
        super().__init__(torch.linspace(0, cutoff, count), cutoff, trainable)

    def forward(self, r):
        return torch.exp(-0.5 * ((r - self.weight) * (len(self.weight) - 1) / self.cutoff) ** 2)


class Cutoff(nn.Module):
    def __init__(self, cutoff, option=None):
        super().__init__()
        self.cutoff, self.option = cutoff, option

    def forward(self, r):
        return torch.where(r < self.cutoff, self.inside(r), 0)


class PolynomialCutoff(Cutoff):
    def inside(self, r):
        x, p = r / self.cutoff, self.option
        return 1 - (p + 1) * (p + 2) / 2 * x**p + p * (p + 2) * x ** (p + 1) - p * (p + 1) / 2 * x ** (p + 2)


class CosineCutoff(Cutoff):
    def inside(self, r):
        return (1 + torch.cos(math.pi * r / self.cutoff)) / 2


class XPLORCutoff(Cutoff):
    def inside(self, r):
        square, end, start = r**2, self.cutoff**2, self.option**2
        return torch.where(
            r < self.option, 1, (end - square) ** 2 * (end + 2 * square - 3 * start) / (end - start) ** 3
        )
