"""Functions of tensors that go between whole copies and one number per copy."""

from __future__ import annotations

from functools import lru_cache

from torch import Tensor

from equifuse.modes import constant_when_compiled
from equifuse.o3.features import SIZES, Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.program.value import fill
from equifuse.runtime.call import call
from equifuse.tracing.options import check_choice
from equifuse.tracing.rules import Equation, Traceable
from equifuse.tracing.scalars import ScalarLayout


def copy_invariants(x: Tensor, irreps: IrrepsLike, invariants: str = "norm") -> Tensor:
    """``ι(x)``, of shape ``(..., irreps.num_irreps)``: a ``0e`` as it is, a ``0o`` squared, any other copy's norm.

    The norm has no epsilon. Its derivatives of every order are 0 at an all-zero copy, and at one that is shorter than
    2e-4 of its row. With ``invariants="smooth"`` it is replaced by ``√(1 + |v|²) − 1``.
    """
    kind = SIZES.index(check_choice("invariants", invariants, SIZES))
    return call(_INVARIANTS, (x,), (kind, *_numbers(irreps)))


def expand_per_copy(values: Tensor, irreps: IrrepsLike) -> Tensor:
    """``y[..., (u, m)] = values[..., u]``: one number per copy, repeated over that copy's components."""
    return call(_EXPAND, (values,), _numbers(irreps))


class CopyInvariants(Traceable):
    """One equation for each kind and layout, all remembered by one module that ``torch.compile`` can name."""

    def equation(self, *part: int) -> Equation:
        return Equation(lambda x: x.invariants(SIZES[part[0]]), {"x": Layout(_irreps(part[1:]))})


class ExpandPerCopy(Traceable):
    def equation(self, *part: int) -> Equation:
        irreps = _irreps(part)
        ones = Features(irreps, tuple(fill(1.0, mul, ir.dim) for mul, ir in irreps))
        return Equation(ones.scale_copies, {"values": ScalarLayout(irreps.num_irreps)})


_INVARIANTS, _EXPAND = CopyInvariants(), ExpandPerCopy()


def _numbers(irreps: IrrepsLike) -> tuple[int, ...]:
    """A layout as plain integers, also under ``torch.compile``.

    That needs two routes. The compiler cannot read an ``Irrep`` that was made outside the compiled code, and it passes
    one that was made inside to a constant function as empty.
    """
    return _constant_numbers(irreps) or _flattened(() if irreps is None else irreps)


@constant_when_compiled
def _constant_numbers(irreps: IrrepsLike) -> tuple[int, ...]:
    return _parsed(irreps) if isinstance(irreps, str) else _flattened(as_irreps(irreps))


@lru_cache(maxsize=256)  # Parsing takes longer than a small call.
def _parsed(irreps: str) -> tuple[int, ...]:
    return _flattened(Irreps(irreps))


def _flattened(irreps: Irreps) -> tuple[int, ...]:
    """``mul, l, p`` of each term, end to end."""
    return tuple([n for mul, ir in irreps for n in (mul, ir.l, ir.p)])


def _irreps(numbers: tuple[int, ...]) -> Irreps:
    return Irreps([(numbers[i], numbers[i + 1 : i + 3]) for i in range(0, len(numbers), 3)])
