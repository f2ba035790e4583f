"""Functions of tensors that go between whole copies and one number per copy."""

from __future__ import annotations

from functools import lru_cache

from torch import Tensor

from equifuse.block import Block
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike
from equifuse.program.value import fill
from equifuse.runtime.call import constant_when_compiled
from equifuse.runtime.features import ScalarLayout, Scalars


def copy_invariants(x: Tensor, irreps: IrrepsLike, invariants: str = "norm") -> Tensor:
    """``ι(x)``, of shape ``(..., irreps.num_irreps)``: a ``0e`` as it is, a ``0o`` squared, any other copy's norm.

    The norm has no epsilon. At an all-zero copy it and its derivatives of every order are 0. With
    ``invariants="smooth"`` it is replaced by ``√(1 + |v|²) − 1``.
    """
    return _block(CopyInvariants, irreps, invariants)(x)


def expand_per_copy(values: Tensor, irreps: IrrepsLike) -> Tensor:
    """``y[..., (u, m)] = values[..., u]``: one number per copy, repeated over that copy's components."""
    return _block(ExpandPerCopy, irreps)(values)


class CopyInvariants(Block):
    def __init__(self, irreps: IrrepsLike, kind: str = "norm") -> None:
        super().__init__(x=Layout(irreps))
        self.irreps_in = Irreps(irreps)
        self.irreps_out = Irreps([(self.irreps_in.num_irreps, "0e")])
        self.kind = kind

    def trace(self, x: Features) -> Scalars:
        return x.invariants(self.kind)


class ExpandPerCopy(Block):
    def __init__(self, irreps: Irreps) -> None:
        super().__init__(values=ScalarLayout(irreps.num_irreps))
        self.irreps = irreps

    def trace(self, values: Scalars) -> Features:
        return Features(self.irreps, tuple(fill(1.0, mul, ir.dim) for mul, ir in self.irreps)).scale_copies(values)


@constant_when_compiled
def _block(kind: type, irreps: IrrepsLike, *options: str) -> Block:
    return _cached(kind, irreps if isinstance(irreps, str | Irreps) else Irreps(irreps), *options)


@lru_cache(maxsize=256)
def _cached(kind: type, irreps: str | Irreps, *options: str) -> Block:
    return kind(Irreps(irreps), *options)
