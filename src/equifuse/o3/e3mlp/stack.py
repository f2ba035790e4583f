"""A stack of equivariant point-wise blocks, in nine variants."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from equifuse.block import Block
from equifuse.o3.e3mlp.steps import FiLM, GateByScalars, GateInto, GateMagnitudes, Radial, Residual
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
    - ``bilinear``: ``u + λ ⊙ Linear(R(TP(Linear(u), Linear(u))))``, with a channel-wise product.
    - ``glu``: :class:`EquivariantGLU`.

    Args:
        irreps_hidden, irreps_out: by default the input's.
        activate_last: append one more block, after the last ``Linear``.
        pre_norm: put an :class:`RMSNorm` before each block.
        scalar_activation, gate_activation, norm_activation: ``f``, ``g`` and ``φ``, by name.
        biases: give ``z`` and the last ``Linear`` a bias on ``0e``.
        residual_scale: the initial value of ``λ``, which is learned per copy.
        film_hidden: the width of ``film``'s dense network.
        gate_hidden: the width of the dense networks of ``glu`` and ``gate_scalars_mlp``.
        bilinear_width: the number of channels in ``bilinear``'s product.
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
        pre_norm: bool = False,
        nonlinearity: str = "normact",
        scalar_activation: str = "silu",
        gate_activation: str = "sigmoid",
        norm_activation: str = "silu",
        biases: bool = False,
        residual_scale: float = 0.25,
        film_hidden: int = 64,
        gate_hidden: int = 32,
        bilinear_width: int = 8,
        invariants: str = "norm",
    ) -> None:
        super().__init__(x=Layout(irreps_in))
        self.irreps_in = as_irreps(irreps_in)
        self.irreps_hidden = self.irreps_in if irreps_hidden is None else as_irreps(irreps_hidden)
        self.irreps_out = self.irreps_in if irreps_out is None else as_irreps(irreps_out)
        self.variant = check_choice("variant", variant, VARIANTS)
        if not math.isfinite(residual_scale):
            raise ValueError(f"residual_scale must be finite, but got {residual_scale}.")
        recipe = _Recipe(
            check_choice("nonlinearity", nonlinearity, NONLINEARITIES),
            check_choice("scalar_activation", scalar_activation, NAMED),
            check_choice("gate_activation", gate_activation, NAMED),
            check_choice("norm_activation", norm_activation, NAMED),
            check_flag("biases", biases),
            float(residual_scale),
            check_count("film_hidden", film_hidden),
            check_count("gate_hidden", gate_hidden),
            check_count("bilinear_width", bilinear_width),
            check_choice("invariants", invariants, SIZES),
        )

        def block(source: Irreps, target: Irreps) -> Sequential:
            norm = {"norm": RMSNorm(source)} if check_flag("pre_norm", pre_norm) else {}
            return _chain(**norm, **recipe.steps(variant, source, target))

        layouts = [self.irreps_in] + [self.irreps_hidden] * (check_count("layers", layers) - 1)
        self.blocks = Sequential(*(block(*ends) for ends in pairwise(layouts)))
        self.blocks.append(Linear(layouts[-1], self.irreps_out, biases=recipe.biases))
        if check_flag("activate_last", activate_last):
            self.blocks.append(block(self.irreps_out, self.irreps_out))

    def trace(self, x: Features) -> Features:
        return trace(self.blocks, x, like=Layout(self.irreps_out))

    def extra_repr(self) -> str:
        return f"variant={self.variant}"


@dataclass(frozen=True)
class _Recipe:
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

    def steps(self, variant: str, source: Irreps, target: Irreps) -> dict[str, nn.Module]:
        """The named modules of one block."""
        if variant == "glu":
            return {"glu": EquivariantGLU(source, target, self.gate_hidden, invariants=self.invariants)}
        if variant == "bilinear" or variant.startswith("res"):
            branch = self.bilinear(target) if variant == "bilinear" else self.steps(variant[3:], target, target)
            return {"residual": Residual(source, target, _chain(**branch), self.residual_scale)}
        activation = self.activation(self.nonlinearity if variant == "basic" else variant, target)
        return {"linear": Linear(source, activation.irreps_in, biases=self.biases), "activation": activation}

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
        product = SelfProduct(irreps, irreps, self.bilinear_width)
        activation = Radial(product.irreps_out, self.phi)
        return {"product": product, "activation": activation, "linear": Linear(product.irreps_out, irreps)}


def _chain(**steps: nn.Module) -> Sequential:
    return Sequential(OrderedDict(steps))
