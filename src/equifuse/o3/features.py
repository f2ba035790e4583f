"""Symbolic O(3) features: the vocabulary in which layers are written. Every step keeps the symmetry or is refused."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from torch import nn

from equifuse.o3.clebsch_gordan import couple, factor
from equifuse.o3.irreps import EVEN, ODD, Irrep, Irreps, IrrepsLike, Selection, as_irreps, chooser, selected
from equifuse.o3.norms import plain_norms, smooth_norms
from equifuse.program import functions as f
from equifuse.program import value as v
from equifuse.program.activations import ACTIVATIONS, Activation, activation
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing import features as tracing
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.kinks import refuse_kink
from equifuse.tracing.options import check_choice, check_count
from equifuse.tracing.scalars import Scalars

SIZES = ("norm", "smooth")  # The kinds of invariant that say how long a copy is.
_PLAIN_NORM = "takes the plain norm of learned features, which has a kink at zero"


@dataclass(frozen=True)
class Layout(tracing.Layout):
    """``(..., irreps.dim)`` in e3nn's order: term after term, each as ``(mul, 2l + 1)``.

    With ``ir_mul``, each term is ``(2l + 1, mul)`` instead. Users ask for that through :class:`IrMul`.
    """

    irreps: Irreps  # The constructor also takes anything that is `IrrepsLike`.
    ir_mul: bool = field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "irreps", as_irreps(self.irreps))

    @property
    def shape(self) -> tuple[int]:
        return (self.irreps.dim,)

    @property
    def argument(self) -> Argument:
        if self.ir_mul:
            return Argument(self.shape, tuple((mul, 1) for mul, ir in self.irreps for _ in range(ir.dim)))
        return Argument(self.shape, tuple((mul, ir.dim) for mul, ir in self.irreps))

    def read(self, position: int) -> Features:
        blocks = self.argument.read(position)
        if self.ir_mul:
            parts = iter(blocks)
            blocks = tuple(v.stack([next(parts) for _ in range(ir.dim)]) for _, ir in self.irreps)
        return Features(self.irreps, blocks, self.ir_mul)

    def accept(self, features: object) -> Features | None:
        """Features that list the same copies in the same order, however they are grouped. Scalars count as ``0e``."""
        if isinstance(features, Scalars):
            features = Features.of(features)
        if not isinstance(features, Features) or features.irreps.simplify() != self.irreps.simplify():
            return None
        if features.irreps == self.irreps and features.ir_mul == self.ir_mul:
            return features
        if (self.ir_mul or features.ir_mul) and self.irreps.dim > self.irreps.num_irreps:
            return None  # The same copies lie elsewhere in a tensor of the other order, or of other terms.
        pending = [x for x in reversed(features.blocks) if x.copies]
        blocks = []
        for mul, ir in self.irreps:
            parts, missing = [v.zeros(0, ir.dim)], mul
            while missing:
                x = pending.pop()
                if x.copies > missing:
                    x, rest = v.split(x, [missing, x.copies - missing])
                    pending.append(rest)
                parts.append(x)
                missing -= x.copies
            blocks.append(v.concat(parts))
        return Features(self.irreps, tuple(blocks), self.ir_mul)

    def __str__(self) -> str:
        terms = str(self.irreps) or "no irreps"
        return f"{terms} in the order ir_mul" if self.ir_mul else terms


@dataclass(frozen=True, eq=False)
class Features(tracing.Features):
    """The irreps features of one atom or edge, as a block's ``trace`` gets them.

    Each term holds ``mul`` copies of one irrep. Every method keeps the symmetry, or raises ``SymmetryError``.
    """

    irreps: Irreps
    blocks: tuple[Value, ...]
    ir_mul: bool = False  # The order of the tensor that they come from or go to.
    whole: Features | None = field(default=None, repr=False)  # The row that these are a part of.

    @classmethod
    def of(cls, x: Features | Scalars) -> Features:
        """Features as they are, or invariants as copies of ``0e``."""
        return cls(Irreps([(len(x), EVEN)]), x.values) if isinstance(x, Scalars) else x

    @classmethod
    def concat(cls, parts: Sequence[Features | Scalars]) -> Features:
        """The terms of all parts, one after another."""
        return cls.from_terms([term for part in parts for term in cls.of(part).terms])

    @classmethod
    def from_terms(cls, terms: Sequence[tuple[Irrep, Value]]) -> Features:
        """Build features from a value for each term. The caller vouches that each transforms as its irrep."""
        return cls(Irreps([(x.copies, ir) for ir, x in terms]), tuple(x for _, x in terms))

    @property
    def layout(self) -> Layout:
        return Layout(self.irreps, ir_mul=self.ir_mul)

    @property
    def values(self) -> tuple[Value, ...]:
        if not self.ir_mul:
            return self.blocks
        return tuple(v.components(x, [k]) for x in self.blocks for k in range(x.dim))

    @property
    def terms(self) -> list[tuple[Irrep, Value]]:
        """Each term's irrep, with its value of shape ``(mul, 2l + 1)``."""
        return [(ir, x) for (_, ir), x in zip(self.irreps, self.blocks, strict=True)]

    @property
    def row(self) -> Features:
        """These features, or the ones that ``select``, ``split`` or ``heads`` took them from."""
        return self if self.whole is None else self.whole

    def map_blocks(self, function: Callable[[Value], Value]) -> Features:
        return Features(self.irreps, tuple(map(function, self.blocks)), self.ir_mul)

    def _part(self, terms: Sequence[tuple[Irrep, Value]]) -> Features:
        return replace(Features.from_terms(terms), whole=self.row)

    def layout_after(self, module: nn.Module) -> Layout:
        members = list(module) if isinstance(module, nn.Sequential) else []
        for member in reversed([*members, module]):
            if (irreps := getattr(member, "irreps_out", None)) is not None:
                return Layout(irreps)
        return self.layout

    def check_reader(self, module: nn.Module, position: int) -> None:
        super().check_reader(module, position)
        only_input = getattr(module, "irreps_in", None) if position == 0 else None
        stated = getattr(module, f"irreps_in{position + 1}", only_input)
        if isinstance(stated, Irreps) and stated.simplify() != self.irreps.simplify():
            raise SymmetryError(f"{type(module).__name__} reads its input as {stated}, but got {self.layout}.")

    # Layouts

    def regroup(self, irreps: IrrepsLike) -> Features:
        """The same copies in the same order, grouped into other terms."""
        if (regrouped := Layout(irreps).accept(self)) is None:
            raise SymmetryError(
                f"A copy keeps its irrep, so {self.layout} cannot be read as {as_irreps(irreps)}. "
                "Use o3.Linear, or x.heads(count) for equal shares of every term."
            )
        return regrouped

    def split(self, *layouts: IrrepsLike) -> list[Features]:
        """Split the features into consecutive parts with these layouts. It undoes :meth:`concat`."""
        parts = [as_irreps(irreps) for irreps in layouts]
        blocks = iter(self.regroup([term for part in parts for term in part]).blocks)
        return [self._part([(ir, next(blocks)) for _, ir in part]) for part in parts]

    def select(self, selection: Selection) -> Features:
        """The terms of some irreps, given as ``"0e+1o"`` or as a test such as ``lambda ir: ir.l > 0``."""
        chosen = chooser(selection)
        return self._part([(ir, x) for ir, x in self.terms if chosen(ir)])

    def on(self, selection: Selection, function: Callable[[Features], Features]) -> Features:
        """Replace the selected terms by a function of them, which must keep their multiplicities."""
        before = self.select(selection)
        after = Features.of(function(before))
        if [mul for mul, _ in after.irreps] != [mul for mul, _ in before.irreps]:
            after = after.regroup(before.irreps)
        chosen, new = chooser(selection), iter(after.terms)
        return Features.from_terms([next(new) if chosen(ir) else (ir, x) for ir, x in self.terms])

    def heads(self, count: int) -> list[Features]:
        """Split the features into ``count`` heads. Each gets an equal share of every term's copies, in order."""
        if check_count("heads", count) > 1 and any(x.copies % count for x in self.blocks):
            raise ValueError(f"Each head takes an equal share of every term, but {self.layout} has no {count} shares.")
        shares = [(ir, v.split(x, [x.copies // count] * count)) for ir, x in self.terms]
        return [self._part([(ir, parts[head]) for ir, parts in shares]) for head in range(count)]

    @classmethod
    def from_heads(cls, heads: Sequence[Features | Scalars]) -> Features:
        """The inverse of :meth:`heads`."""
        first = cls.of(heads[0])
        matched = [first._matched(cls.of(x), "Heads have one layout") for x in heads]
        blocks = zip(*(head.blocks for head in matched), strict=True)
        return cls.from_terms([(ir, v.concat(parts)) for (_, ir), parts in zip(first.irreps, blocks, strict=True)])

    def __getitem__(self, key: object) -> NoReturn:
        raise SymmetryError("Rotations mix a copy's components, so features have no index. Use select or split.")

    # Invariants

    def as_scalars(self) -> Scalars | None:
        is_invariant = all(ir == EVEN for mul, ir in self.irreps if mul)
        return self.scalars() if is_invariant else None

    def scalars(self) -> Scalars:
        """The ``0e`` copies."""
        return _joined(self.select([EVEN]).blocks)

    def dot(self, other: Features, heads: int | None = None) -> Scalars:
        """The inner product of each copy with its counterpart in ``other``. With ``heads``, their sum in each head."""
        other = self._matched(other, "Inner products pair copies of the same irrep")
        if heads is not None:
            return Scalars.concat([a.dot(b).sum() for a, b in zip(self.heads(heads), other.heads(heads), strict=True)])
        return _joined([v.dot(a, b) for a, b in zip(self.blocks, other.blocks, strict=True)])

    def norms(self) -> Scalars:
        """Each copy's Euclidean norm.

        Its derivatives of every order are 0 at an all-zero copy, and at one that is shorter than 2e-4 of its row.
        A ``0e`` keeps its slope, since no symmetry of a structure makes it vanish.
        """
        remedy = 'Use x.invariants("smooth") or x.dot(x). Take the length of an edge before scaling its vector.'
        refuse_kink(self.blocks, _PLAIN_NORM, remedy)
        return _joined([f.norm(x) if ir == EVEN else plain_norms(x, self.row.blocks) for ir, x in self.terms])

    def invariants(self, kind: str = "norm") -> Scalars:
        """One invariant number for each copy.

        A ``0e`` stays as it is, and a ``0o`` is squared. Any other copy ``v`` gives ``|v|``, or ``√(1 + |v|²) − 1`` if
        ``kind`` is ``"smooth"``.
        """
        if check_choice("invariants", kind, SIZES) == "norm":
            refuse_kink([x for ir, x in self.terms if ir.l], _PLAIN_NORM, 'Pass invariants="smooth".')

        def invariant(ir: Irrep, x: Value) -> Value:
            if ir.l == 0:
                return x if ir == EVEN else x * x
            return smooth_norms(x) if kind == "smooth" else plain_norms(x, self.row.blocks)

        return _joined([invariant(ir, x) for ir, x in self.terms])

    # Equivariant steps

    def scale_copies(self, factors: Scalars | View | float) -> Features:
        """Multiply each whole copy by its own invariant number, or all copies by a single one."""
        if isinstance(factors, int | float):
            return Features(self.irreps, tuple(x * factors for x in self.blocks))
        rule = "A scale is one invariant number per copy, never per component"
        parts = _per_term(factors, self.irreps, f"{rule}, so {self.layout} takes {self.irreps.num_irreps} or 1")
        return Features(self.irreps, tuple(x * s for x, s in zip(self.blocks, parts, strict=True)))

    def scale_heads(self, factors: Scalars | View) -> Features:
        """Multiply each head by its own factor. The features are split into as many heads as there are factors."""
        numbers = _invariant(factors)
        return Features.from_heads([x * numbers[head] for head, x in enumerate(self.heads(len(numbers)))])

    def add_bias(self, bias: Scalars | View | float) -> Features:
        """Add one invariant number to each ``0e`` copy. The other copies stay as they are."""
        even = selected(self.irreps, [EVEN])
        rule = f"Constants are added to 0e only, so {self.layout} takes a bias of {even.num_irreps} or 1"
        numbers = Scalars(v.fill(bias)) if isinstance(bias, int | float) else bias
        parts = iter(_per_term(numbers, even, rule))
        return Features(self.irreps, tuple(x + next(parts) if ir == EVEN else x for ir, x in self.terms))

    def apply(self, function: str | Activation) -> Features:
        """An elementwise function: any on ``0e``; on ``0o`` an odd one, or an even one, which gives ``0e``."""
        act = activation(function)
        if act is ACTIVATIONS["identity"]:
            return self
        return Features.from_terms(
            [(irrep_after(ir, act.name, act.parity), act(x)) if x.copies else (ir, x) for ir, x in self.terms]
        )

    def couple(self, other: Features, irreps_out: IrrepsLike) -> Features:
        """The channel-wise Clebsch–Gordan product: each output term sums the pairs of terms that give its irrep.

        Such terms must have the output's multiplicity, or a single copy, which broadcasts. Independent inputs of
        unit variance give outputs of unit variance.
        """
        left = [(ir, x) for ir, x in self.terms if x.copies]
        right = [(ir, x) for ir, x in Features.of(other).terms if x.copies]
        terms = []
        for mul, ir in as_irreps(irreps_out):
            paths = [((ir1.l, ir2.l, ir.l), a, b) for ir1, a in left for ir2, b in right if ir in ir1 * ir2]
            if not paths:
                raise SymmetryError(f"{COUPLING_RULE}, so {self.layout} and {other.layout} cannot give {ir}.")
            for _, a, b in paths:
                if {a.copies, b.copies} not in ({mul}, {1, mul}):
                    raise ValueError(
                        f"A channel-wise product into {mul}x{ir} pairs {mul} copies with {mul} or 1, but got "
                        f"{a.copies} and {b.copies}. Bring them to one width with o3.Linear."
                    )
            weight = math.sqrt(ir.dim / len(paths))
            products = [couple(degrees, a, b) * factor(degrees, weight) for degrees, a, b in paths]
            terms.append((ir, v.add(*products)))
        return Features.from_terms(terms)

    def __add__(self, other: Features | Scalars | View | float) -> Features:
        if isinstance(other, int | float) and other == 0:  # As `sum` starts.
            return self
        if not isinstance(other, Features):
            if any(mul and ir != EVEN for mul, ir in self.irreps):
                raise SymmetryError(
                    f"Constants and invariants are added to 0e only, but got {self.layout}. Use add_bias."
                )
            return self.add_bias(other)
        other = self._matched(other, "Only copies of the same irrep can be added")
        return Features(self.irreps, tuple(a + b for a, b in zip(self.blocks, other.blocks, strict=True)))

    def __sub__(self, other: Features | Scalars | View | float) -> Features:
        return self + -(Scalars.of(other) if isinstance(other, View) else other)

    def __rsub__(self, other: Scalars | View | float) -> Features:
        return -self + other

    def __neg__(self) -> Features:
        return self * -1.0

    def __mul__(self, other: Scalars | View | float) -> Features:
        return self.scale_copies(other)

    def __truediv__(self, other: Scalars | View | float) -> Features:
        return self * (1 / (other if isinstance(other, int | float) else _invariant(other)))

    __radd__, __rmul__ = __add__, __mul__

    def _matched(self, other: Features, rule: str) -> Features:
        if (matched := self.layout.accept(other)) is None:
            raise SymmetryError(
                f"{rule}, but got {self.layout} and {other.layout}. Map one onto the other with o3.Linear."
            )
        return matched


COUPLING_RULE = "A product has a degree from |l1 - l2| to l1 + l2 and the product of the parities"


def irrep_after(ir: Irrep, name: str, parity: int) -> Irrep:
    """The irrep that an elementwise function of this parity makes of ``ir``."""
    if ir.l > 0:
        raise SymmetryError(
            f"Elementwise functions apply to scalars only, but got {name} on {ir}. "
            "Scale the copies by a function of their invariants instead."
        )
    if ir == ODD and parity == 0:
        raise SymmetryError(f"A function of 0o must be odd (tanh) or even (abs), but {name} is neither.")
    return EVEN if parity == 1 else ir


def _joined(values: Sequence[Value]) -> Scalars:
    return Scalars.concat([Scalars(x) for x in values])


def _invariant(x: object) -> Scalars:
    if isinstance(x, tracing.Features):
        if (scalars := x.as_scalars()) is not None:
            return scalars
        raise SymmetryError(f"Copies are scaled and shifted by invariants only, but got {x.layout}. Use couple or dot.")
    if not isinstance(x, View):
        tracing.refuse_array(x)
        raise TypeError(f"Expected invariants, a number or equifuse.parameter(...), but got {type(x).__name__}.")
    return Scalars.of(x)


def _per_term(numbers: object, irreps: Irreps, rule: str) -> list[Value]:
    """One invariant per copy, or a single one, as a value for each term."""
    if isinstance(numbers, View) and len(numbers.shape) > 1:
        raise SymmetryError(f"{rule}, but got a parameter of shape {numbers.shape}.")
    x = _invariant(numbers).value
    if x.copies == irreps.num_irreps:
        return v.split(x, [mul for mul, _ in irreps])
    if x.copies != 1:
        raise SymmetryError(f"{rule}, but got {x.copies}. For one factor per head, use scale_heads.")
    return [x] * len(irreps)
