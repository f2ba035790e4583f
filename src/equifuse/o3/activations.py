"""Activations of scalar terms, each rescaled to unit mean square as e3nn does it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from equifuse.block import Block
from equifuse.o3.features import Features, Layout, irrep_after
from equifuse.o3.irreps import Irreps
from equifuse.program.activations import Activation
from equifuse.tracing.activations import ActivationLike, as_module, traced
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.rules import is_fusable
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import watch

Activations = Sequence[ActivationLike | None]


def activate_terms(x: Features, irreps: Irreps, activations: Sequence[Activation | None]) -> Features:
    """Apply each term's own activation to it. ``None`` leaves a term as it is."""
    terms = x.split(*([term] for term in irreps))
    return Features.concat([y if act is None else y.apply(act) for y, act in zip(terms, activations, strict=True)])


class TermActivations(Block):
    """``⊕ c φ(x)``, with one activation for each term of scalars."""

    def __init__(self, role: str, irreps: Irreps, activations: Activations) -> None:
        super().__init__(x=Layout(irreps))
        if any(ir.l for _, ir in irreps):
            raise SymmetryError(f"Elementwise functions apply to scalars only, but irreps_{role} is {irreps}.")
        if isinstance(activations, str) or not isinstance(activations, Sequence) or len(activations) != len(irreps):
            raise ValueError(f"act_{role} must list one activation for each term of {irreps}, but got {activations!r}.")
        acts = [None if given is None else Normalized(as_module(given)) for given in activations]
        self.acts = nn.ModuleList(acts)  # type: ignore[arg-type]
        self.irreps_in = irreps
        self.irreps_out = Irreps(
            [
                (mul, ir if act is None else irrep_after(ir, str(act.f), act.parity))
                for (mul, ir), act in zip(irreps, acts, strict=True)
            ]
        )

    def trace(self, x: Features) -> Features:
        watch(self.acts)
        return activate_terms(x, self.irreps_in, [None if act is None else _equation(act) for act in self.acts])


class Normalized(Block):
    """``cst · f(x)``, of unit mean square on normal inputs."""

    def __init__(self, f: nn.Module) -> None:
        super().__init__(x=ScalarLayout())
        self.f = f
        self.cst, self.parity = _measure(f)

    def activation(self) -> Activation:
        return rescaled(traced(self.f, self.parity), self.cst)

    def trace(self, x: Scalars) -> Scalars:
        return x.apply(self.activation())


def _equation(module: nn.Module) -> Activation:
    if type(module) is Normalized and is_fusable(module):
        watch(module)
        return module.activation()
    return traced(module, getattr(module, "parity", 0))


def rescaled(activation: Activation, factor: float) -> Activation:
    return Activation(activation.name, lambda x: activation(x) * factor, activation.parity)


def _measure(module: nn.Module) -> tuple[float, int]:
    """The factor that gives an activation unit mean square on normal inputs, and its parity.

    The factor is e3nn's: it is in no checkpoint, so it must come from the very same sample. An integral would differ
    in the third digit.
    """
    probe = copy.deepcopy(module).to("cpu", torch.float64)
    x = torch.linspace(0, 10, 256, dtype=torch.float64, device="cpu")
    with torch.no_grad():
        mean_square = probe(_sample().clone()).pow(2).mean()
        right, left = probe(x.clone()), probe(-x)
    if not 0 < mean_square < torch.inf:
        raise ValueError(f"An activation must have a finite, positive mean square, but {module} has {mean_square}.")
    factor = mean_square.pow(-0.5).item()
    parity = 0
    if factor * (right - left).abs().max() < 1e-5:
        parity = 1
    elif factor * (right + left).abs().max() < 1e-5:
        parity = -1
    if abs(factor - 1) < 1e-4:
        factor = 1.0
    return factor, parity


@cache
def _sample() -> Tensor:
    return torch.randn(1_000_000, generator=torch.Generator("cpu").manual_seed(0), dtype=torch.float64, device="cpu")
