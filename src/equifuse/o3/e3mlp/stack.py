"""A stack of equivariant point-wise blocks, in nine variants."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from equifuse.block import Block
from equifuse.o3.e3mlp.steps import (
    CopyNorm,
    FiLM,
    FullProduct,
    GateByScalars,
    GateInto,
    GateMagnitudes,
    Radial,
    Residual,
)
from equifuse.o3.features import SIZES, Features, Layout
from equifuse.o3.glu import EquivariantGLU
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.o3.linear import Linear
from equifuse.o3.products.self_product import SelfProduct
from equifuse.o3.rms_norm import RMSNorm
from equifuse.sequential import Sequential
from equifuse.tracing.activations import NAMED
from equifuse.tracing.options import check_choice, check_count, check_flag
from equifuse.tracing.tracer import trace

VARIANTS = (
    "basic",
    "normact",
    "gate",
    "gatemagnitudes",
    "film",
    "resnormact",
    "resgatemagnitudes",
    "bilinear",
    "glu",
)
NONLINEARITIES = ("normact", "gate_magnitudes", "gate_scalars_mlp")
PRODUCTS = ("channelwise", "full")

# The options that only some variants read.
DEFAULTS: dict[str, Any] = {
    "nonlinearity": "normact",
    "scalar_activation": "silu",
    "gate_activation": "sigmoid",
    "norm_activation": "silu",
    "residual_scale": 0.25,
    "film_hidden": 64,
    "gate_hidden": 32,
    "product": "channelwise",
    "bilinear_width": 8,
    "invariants": "norm",
}
_READ_BY = {
    "normact": ("norm_activation",),
    "gate": ("scalar_activation", "gate_activation"),
    "gatemagnitudes": ("scalar_activation", "norm_activation"),
    "gatescalarsmlp": ("scalar_activation", "gate_activation", "gate_hidden"),
    "film": ("scalar_activation", "film_hidden", "invariants"),
    "resnormact": ("norm_activation", "residual_scale"),
    "resgatemagnitudes": ("scalar_activation", "norm_activation", "residual_scale"),
    "bilinear": ("norm_activation", "residual_scale", "product", "bilinear_width"),
    "glu": ("gate_hidden", "invariants"),
}


def unread_options(variant: str, nonlinearity: str, product: str) -> dict[str, str]:
    """Each option that has no effect on this variant, with a sentence that says so."""
    read = set(_READ_BY.get(variant, ()))
    title = f"The variant {variant!r}"
    if variant == "basic":
        read = {"nonlinearity", *_READ_BY[nonlinearity.replace("_", "")]}
        title += f" with {nonlinearity!r}"
    if variant == "bilinear" and product == "full":
        read.remove("bilinear_width")
        title += " with the full product"
    listed = ", ".join(name for name in DEFAULTS if name in read)
    return {name: f"{title} never reads {name}: its own options are {listed}." for name in DEFAULTS if name not in read}


class E3MLP(Block):
    """``y = Linear(block(... block(x)))``, with ``layers − 1`` blocks of one variant.

    With ``z = Linear(x)`` and ``R(v) = φ(|v|) v / |v|``, a block is:

    - ``basic``: ``z``, then the step named by ``nonlinearity``: ``normact``, ``gate_magnitudes``, or
      ``gate_scalars_mlp`` (``f`` on ``0e``; other copies times ``g`` of a dense network of the ``0e`` values).
    - ``normact``: ``R`` on every copy of ``z``.
    - ``gate``: :class:`Gate` on ``z``, which carries one extra ``0e`` per copy with ``l > 0``.
    - ``gatemagnitudes``: ``f`` on ``0e``, tanh on ``0o``, ``R`` on the rest.
    - ``film``: ``0e → f(γz + b)``, ``0o → tanh((γ + b) z)``, the rest ``→ γ ⊙ z``, with ``γ`` and ``b`` from ``ι(z)``.
    - ``resnormact``, ``resgatemagnitudes``: ``u + λ ⊙ block(u)``; ``u`` is ``x``, or ``Linear(x)`` in a new layout.
    - ``bilinear``: ``u + λ ⊙ Linear(R(TP(Linear(u), Linear(u))))``.
    - ``glu``: :class:`EquivariantGLU`.

    An option that the variant never reads is refused. ``None`` stands for the value in ``DEFAULTS``.

    Args:
        irreps_hidden, irreps_out: by default the input's.
        activate_last: append one more block, after the last ``Linear``.
        pre_norm: put an :class:`RMSNorm` before each block. ``"copy"`` instead brings every copy to a learned length,
            before the last ``Linear`` too.
        output_scale: a fixed factor on ``z``, on both factors of ``bilinear`` and on the last ``Linear``.
        scalar_activation, gate_activation, norm_activation: ``f``, ``g`` and ``φ``, by name.
        biases: give ``z`` and the last ``Linear`` a bias on ``0e``.
        residual_scale: the initial value of ``λ``, which is learned per copy.
        film_hidden: the width of ``film``'s dense network.
        gate_hidden: the width of the dense networks of ``glu`` and ``gate_scalars_mlp``.
        product: ``bilinear``'s product: ``"channelwise"``, or ``"full"`` for all pairs of copies.
        bilinear_width: the number of channels in the channel-wise one.
        invariants: ``ι`` for ``film`` and ``glu``, ``"norm"`` or ``"smooth"``.
    """

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_hidden: IrrepsLike | None = None,
        irreps_out: IrrepsLike | None = None,
        *,
        variant: str = "film",
        layers: int = 2,
        activate_last: bool = False,
        pre_norm: bool | str = False,
        biases: bool = False,
        output_scale: float = 1.0,
        nonlinearity: str | None = None,
        scalar_activation: str | None = None,
        gate_activation: str | None = None,
        norm_activation: str | None = None,
        residual_scale: float | None = None,
        film_hidden: int | None = None,
        gate_hidden: int | None = None,
        product: str | None = None,
        bilinear_width: int | None = None,
        invariants: str | None = None,
    ) -> None:
        given = {name: x for name, x in locals().items() if name in DEFAULTS and x is not None}
        super().__init__(x=Layout(irreps_in))
        self.irreps_in = as_irreps(irreps_in)
        self.irreps_hidden = self.irreps_in if irreps_hidden is None else as_irreps(irreps_hidden)
        self.irreps_out = self.irreps_in if irreps_out is None else as_irreps(irreps_out)
        self.variant = check_choice("variant", variant, VARIANTS)
        builder = _Builder.checked(DEFAULTS | given | {"biases": biases, "output_scale": output_scale})
        for name, cause in unread_options(variant, builder.nonlinearity, builder.product).items():
            if name in given:
                raise ValueError(f"{cause} Remove it.")

        def block(source: Irreps, target: Irreps) -> Sequential:
            steps = builder.steps(variant, source, target)
            if pre_norm == "copy":
                return _chain(norm=CopyNorm(source), **steps)
            return _chain(norm=RMSNorm(source), **steps) if pre_norm else _chain(**steps)

        if pre_norm != "copy":
            check_flag("pre_norm", pre_norm)  # type: ignore[arg-type]
        layouts = [self.irreps_in] + [self.irreps_hidden] * (check_count("layers", layers) - 1)
        self.blocks = Sequential(*(block(*ends) for ends in pairwise(layouts)))
        last = builder.linear(layouts[-1], self.irreps_out)
        self.blocks.append(_chain(norm=CopyNorm(layouts[-1]), linear=last) if pre_norm == "copy" else last)
        if check_flag("activate_last", activate_last):
            self.blocks.append(block(self.irreps_out, self.irreps_out))

    def trace(self, x: Features) -> Features:
        return trace(self.blocks, x, like=Layout(self.irreps_out))

    def extra_repr(self) -> str:
        return f"variant={self.variant}"


@dataclass(frozen=True)
class _Builder:
    """Makes the layers of each block, from the checked options."""

    nonlinearity: str
    f: str
    g: str
    phi: str
    biases: bool
    residual_scale: float
    film_hidden: int
    gate_hidden: int
    bilinear_width: int
    invariants: str
    product: str
    output_scale: float

    @classmethod
    def checked(cls, options: dict[str, Any]) -> _Builder:
        def choice(name: str, choices: Collection[str]) -> str:
            return check_choice(name, options[name], choices)

        def count(name: str) -> int:
            return check_count(name, options[name])

        def number(name: str) -> float:
            if not math.isfinite(options[name]):
                raise ValueError(f"{name} must be finite, but got {options[name]}.")
            return float(options[name])

        return cls(
            nonlinearity=choice("nonlinearity", NONLINEARITIES),
            f=choice("scalar_activation", NAMED),
            g=choice("gate_activation", NAMED),
            phi=choice("norm_activation", NAMED),
            biases=check_flag("biases", options["biases"]),
            residual_scale=number("residual_scale"),
            film_hidden=count("film_hidden"),
            gate_hidden=count("gate_hidden"),
            bilinear_width=count("bilinear_width"),
            invariants=choice("invariants", SIZES),
            product=choice("product", PRODUCTS),
            output_scale=number("output_scale"),
        )

    def linear(self, source: Irreps, target: Irreps) -> Linear:
        return self.scaled(Linear(source, target, biases=self.biases))

    def scaled(self, linear: Linear) -> Linear:
        paths = linear.instructions
        linear.instructions = [path._replace(path_weight=path.path_weight * self.output_scale) for path in paths]
        return linear

    def steps(self, variant: str, source: Irreps, target: Irreps) -> dict[str, nn.Module]:
        """The named modules of one block."""
        if variant == "glu":
            return {"glu": EquivariantGLU(source, target, self.gate_hidden, invariants=self.invariants)}
        if variant == "bilinear" or variant.startswith("res"):
            if variant == "bilinear":
                branch = self.bilinear(target)
            else:
                branch = self.steps(variant.removeprefix("res"), target, target)
            return {"residual": Residual(source, target, _chain(**branch), self.residual_scale)}
        activation = self.activation(self.nonlinearity if variant == "basic" else variant, target)
        return {"linear": self.linear(source, activation.irreps_in), "activation": activation}

    def activation(self, name: str, irreps: Irreps) -> Block:
        builders: dict[str, Callable[[], Block]] = {
            "normact": lambda: Radial(irreps, self.phi),
            "gate": lambda: GateInto(irreps, self.f, self.g),
            "gatemagnitudes": lambda: GateMagnitudes(irreps, self.f, self.phi),
            "gatescalarsmlp": lambda: GateByScalars(irreps, self.f, self.g, self.gate_hidden),
            "film": lambda: FiLM(irreps, self.f, self.film_hidden, self.invariants),
        }
        return builders[name.replace("_", "")]()

    def bilinear(self, irreps: Irreps) -> dict[str, nn.Module]:
        product = FullProduct(irreps) if self.product == "full" else SelfProduct(irreps, irreps, self.bilinear_width)
        self.scaled(product.left)
        self.scaled(product.right)
        activation = Radial(product.irreps_out, self.phi)
        return {"product": product, "activation": activation, "linear": Linear(product.irreps_out, irreps)}


def _chain(**steps: nn.Module) -> Sequential:
    return Sequential(OrderedDict(steps))
