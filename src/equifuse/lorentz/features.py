"""Symbolic multivectors: the steps that an equation may take without breaking Lorentz symmetry."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from equifuse.lorentz.algebra import DUAL, GRADES, PRODUCT, SQUARES
from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing import features
from equifuse.tracing.features import Features, SymmetryError, refuse_array
from equifuse.tracing.options import check_count, check_flag
from equifuse.tracing.scalars import Scalars

Factor = Scalars | View | float


@dataclass(frozen=True)
class Layout(features.Layout):
    """``(..., channels, 16)`` multivectors. With ``channels=None`` the input decides how many.

    ``subgroup=False`` holds the block and its children to the full Lorentz group, so steps that only the
    connected group SO⁺(1,3) allows are refused.
    """

    channels: int | None = None
    subgroup: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        check_flag("subgroup", self.subgroup)
        if self.channels is not None:
            object.__setattr__(self, "channels", check_count("channels", self.channels, least=0))

    @property
    def shape(self) -> tuple[int | None, int]:
        return self.channels, 16

    @property
    def argument(self) -> Argument:
        assert self.channels is not None
        return Argument((self.channels, 16), ((self.channels, 16),))

    def read(self, position: int) -> Multivectors:
        return Multivectors(_by_grade(*self.argument.read(position)), self.subgroup)

    def accept(self, features: object) -> Multivectors | None:
        if not isinstance(features, Multivectors) or self.channels not in (None, len(features)):
            return None
        return replace(features, subgroup=self.subgroup and features.subgroup)

    def closed(self, shape: tuple[int, ...]) -> Layout:
        return replace(self, channels=shape[0]) if self.channels is None else self

    def loosened(self) -> Layout:
        return replace(self, subgroup=True)

    def check_beside(self, other: features.Layout) -> None:
        if isinstance(other, Layout) and other.subgroup != self.subgroup:
            raise SymmetryError("A block has one group, but its multivector layouts differ in subgroup. Set it on all.")

    def __str__(self) -> str:
        return "multivector channels" if self.channels is None else f"{self.channels} multivector channels"


@dataclass(frozen=True, eq=False)
class Multivectors(Features):
    """The multivector channels of one particle or jet, as a block's ``trace`` gets them.

    Below, ``⟨x⟩_k`` is the grade-k part of ``x``, and ``I`` the unit pseudoscalar.

    ``x * y`` is the geometric product, channel by channel. ``x * s`` and ``x / s`` scale whole channels by a number,
    by scalars or by a one-axis parameter. In products, a single channel or scalar broadcasts.
    """

    grades: tuple[Value, ...]
    subgroup: bool = True

    @classmethod
    def concat(cls, parts: Sequence[Multivectors]) -> Multivectors:
        """The channels of one or more multivectors, one after another."""
        grades = tuple(v.concat([x.grades[k] for x in parts]) for k in range(5))
        return cls(grades, all(x.subgroup for x in parts))

    @property
    def layout(self) -> Layout:
        return Layout(len(self), subgroup=self.subgroup)

    @property
    def values(self) -> tuple[Value]:
        return (v.stack(self.grades),)

    def returned_to(self, inputs: Sequence[Any]) -> Multivectors:
        """This result of a child, in the group of the inputs that its caller gave it.

        A child's ``subgroup=False`` restricts only the child's own steps, while the caller's still holds afterwards.
        """
        return replace(self, subgroup=all(x.subgroup for x in inputs if isinstance(x, Multivectors)))

    def __len__(self) -> int:
        return self.grades[0].copies

    def __getitem__(self, key: int | slice) -> Multivectors:
        if not isinstance(key, int | slice):
            raise SymmetryError(
                f"Multivectors are indexed by channel only, since boosts mix their components, but got {key!r}. "
                "Use .grade(k) or .scalar."
            )
        chosen = range(len(self))[key]
        return self._with(v.take(x, [chosen] if isinstance(chosen, int) else chosen) for x in self.grades)

    def split(self, sizes: Sequence[int]) -> list[Multivectors]:
        """Consecutive runs of channels."""
        if sum(sizes) != len(self):
            raise ValueError(f"Cannot split {self.layout} into runs of {list(sizes)}.")
        return [self[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def grade(self, *kept: int) -> Multivectors:
        """``Σ ⟨x⟩_k`` over the grades given."""
        kept = tuple(map(_grade, kept))
        return self._with(x * float(k in kept) for k, x in enumerate(self.grades))

    def reverse(self) -> Multivectors:
        """Reverse the order of the vectors in every blade, which negates grades 2 and 3."""
        return self._with(x * (-1) ** (k * (k - 1) // 2) for k, x in enumerate(self.grades))

    def dual(self) -> Multivectors:
        """``x I``. Only for the connected group."""
        self._need_subgroup("Multiplying by the pseudoscalar I")
        entries = [(target, 0, slot, float(sign)) for slot, (target, sign) in enumerate(DUAL)]
        return self._with(_by_grade(v.project(entries, self.values, 16)))

    def mix(self, weight: View) -> Multivectors:
        """``y_j = Σ_i Σ_k W[j,i,k] ⟨x_i⟩_k + W[j,i,5+k] ⟨x_i⟩_k I``.

        ``W`` has shape ``(out, in, 10)``; or ``(out, in, 5)``, with no second term; or ``(out, in)`` for all grades.
        """
        refuse_array(weight)
        if weight.shape[1:] not in ((len(self),), (len(self), 5), (len(self), 10)):
            raise SymmetryError(
                f"A linear map weighs whole grades, so for {self.layout} its weight has shape (out, {len(self)}), "
                f"(out, {len(self)}, 5) or (out, {len(self)}, 10), but got {weight.shape}."
            )
        if weight.shape[2:] == (10,):
            return self.mix(weight[:, :, :5]) + self.mix(weight[:, :, 5:]).dual()
        matrices = [weight[:, :, k] if weight.shape[2:] else weight for k in range(5)]
        return self._with(v.mix(matrix.T, x) for matrix, x in zip(matrices, self.grades, strict=True))

    def scale_grades(self, factors: Scalars | View) -> Multivectors:
        """``y_c = Σ_k f[c,k] ⟨x_c⟩_k``, for a ``(channels, 5)`` parameter, or scalars in the order ``5c + k``."""
        if isinstance(factors, View) and factors.shape == (len(self), 5):
            parts = [Scalars.of(factors[:, k]) for k in range(5)]
        elif isinstance(factors, Scalars) and len(factors) == 5 * len(self):
            parts = [factors[k::5] for k in range(5)]
        else:
            raise SymmetryError(
                f"The components of a grade share one factor, so {self.layout} need {5 * len(self)} scalars or a "
                f"parameter of shape ({len(self)}, 5), but got {_describe(factors)}."
            )
        return self._with(x * factor.value for x, factor in zip(self.grades, parts, strict=True))

    def add_bias(self, bias: Factor) -> Multivectors:
        """``x + b``, in slot 0 alone."""
        return self._with([self.grades[0] + self._per_channel(bias), *self.grades[1:]])

    def add_pseudoscalar(self, bias: Factor) -> Multivectors:
        """``x + b I``. Only for the connected group."""
        self._need_subgroup("Adding an invariant to the pseudoscalar slot")
        return self._with([*self.grades[:4], self.grades[4] + self._per_channel(bias)])

    @property
    def scalar(self) -> Scalars:
        """Slot 0 of each channel."""
        return Scalars(self.grades[0])

    @property
    def pseudoscalar(self) -> Scalars:
        """Slot 15 of each channel. Only for the connected group; ``square(4)`` is invariant under both."""
        self._need_subgroup("Reading the pseudoscalar slot as an invariant")
        return Scalars(self.grades[4])

    def dot(self, other: Multivectors, grade: int) -> Scalars:
        """Each channel's Minkowski product ``⟨ reverse(⟨x⟩_k) ⟨y⟩_k ⟩_0``."""
        table = [(0, i, i, float(SQUARES[slot])) for i, slot in enumerate(GRADES[_grade(grade)])]
        return Scalars(v.product(table, self.grades[grade], other.grades[grade], 1))

    def square(self, grade: int) -> Scalars:
        """Each channel's signed Minkowski square of one grade. For a four-momentum, grade 1 gives its mass squared."""
        return self.dot(self, grade)

    def __add__(self, other: Multivectors) -> Multivectors:
        if isinstance(other, int | float) and other == 0:  # As `sum` starts.
            return self
        if not isinstance(other, Multivectors):
            raise SymmetryError(
                f"Only multivectors add to multivectors, but got {_describe(other)}. A bias belongs in the scalar "
                "slot alone: use .add_bias(bias)."
            )
        if len(other) != len(self):
            raise SymmetryError(f"A sum needs equal layouts, but got {self.layout} and {other.layout}.")
        return self._with((x + y for x, y in zip(self.grades, other.grades, strict=True)), other)

    def __sub__(self, other: Multivectors) -> Multivectors:
        return self + (-other if isinstance(other, Multivectors) else other)

    def __neg__(self) -> Multivectors:
        return self * -1.0

    def __mul__(self, other: Multivectors | Factor) -> Multivectors:
        if isinstance(other, Multivectors):
            if len(self) != len(other) and 1 not in (len(self), len(other)):
                raise ValueError(f"A geometric product pairs channels, but got {self.layout} and {other.layout}.")
            return self._with(_by_grade(v.product(PRODUCT, self.values[0], other.values[0], 16)), other)
        factor = self._per_channel(other)
        return self._with(x * factor for x in self.grades)

    def __truediv__(self, other: Factor) -> Multivectors:
        divisor = self._per_channel(other)
        return self * (Scalars(functions.reciprocal(divisor)) if isinstance(divisor, Value) else 1 / divisor)

    def __rsub__(self, other: Multivectors) -> Multivectors:
        return -self + other

    # Reflected, these only ever meet an operand that is no multivector.
    __radd__ = __add__
    __rmul__ = __mul__

    def _with(self, grades: Iterable[Value], other: Multivectors | None = None) -> Multivectors:
        return Multivectors(tuple(grades), self.subgroup and (other is None or other.subgroup))

    def _per_channel(self, x: Factor) -> Value | float:
        if isinstance(x, int | float):
            return x
        if isinstance(x, Scalars) or (isinstance(x, View) and len(x.shape) <= 1):
            value = Scalars.of(x).value
            if value.copies in (1, len(self)):
                return value
        raise SymmetryError(
            f"A factor or a bias is one invariant for each of the {self.layout}, or one for all, but got "
            f"{_describe(x)}. For a factor per grade, use .scale_grades."
        )

    def _need_subgroup(self, step: str) -> None:
        if not self.subgroup:
            raise SymmetryError(
                f"{step} breaks parity and time reversal, which negate I, and these multivectors come from a Layout "
                "with subgroup=False. Build every layer that reads them with PrimitivesConfig(subgroup=False), or "
                "declare the connected group with subgroup=True."
            )


def interleave(parts: Sequence[Scalars]) -> Scalars:
    """The first number of each part, then the second of each, and so on. The parts have one length."""
    total = len(parts) * len(parts[0])
    return Scalars(v.put([(range(k, total, len(parts)), part.value) for k, part in enumerate(parts)], total))


def _by_grade(x: Value) -> tuple[Value, ...]:
    return tuple(v.components(x, slots) for slots in GRADES)


def _grade(grade: int) -> int:
    if grade not in range(5):
        raise ValueError(f"The grades are 0, 1, 2, 3 and 4, but got {grade!r}.")
    return grade


def _describe(x: object) -> str:
    refuse_array(x)
    if isinstance(x, tuple):
        return "a tuple (a Lorentz layer returns the pair of multivectors and scalars)"
    if isinstance(x, Features):
        return str(x.layout)
    return f"a parameter of shape {x.shape}" if isinstance(x, View) else f"a {type(x).__name__}"
