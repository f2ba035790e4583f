"""e3nn's layers, with the numbers that the live module computes with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any

import torch
from torch import Tensor

from equifuse import modes
from equifuse.hosts.adapter import Adapter, adapts, known, plain
from equifuse.hosts.calls import run
from equifuse.o3.activations import activate_terms, rescaled
from equifuse.o3.clebsch_gordan import Degrees
from equifuse.o3.features import Features, Layout
from equifuse.o3.gate import gate
from equifuse.o3.harmonics import spherical_harmonics
from equifuse.o3.linear import linear, linear_layouts
from equifuse.o3.norm_activation import norm_factors
from equifuse.o3.products.paths import MODES, degrees_of, product_layouts, tensor_product
from equifuse.o3.products.signs import SignReader, Signs, reads_table
from equifuse.o3.weights import Weights
from equifuse.program.activations import Activation
from equifuse.program.functions import root_floor
from equifuse.program.value import mix
from equifuse.tracing.guard import memo_of
from equifuse.tracing.rules import Equation
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace


def _check_paths(instructions: Sequence[Any], **irreps: Sized) -> None:
    """Raise if a path names a term that is not there. Each keyword is the field of a path that counts those terms."""
    for field, terms in irreps.items():
        if any(getattr(ins, field) >= len(terms) for ins in instructions):
            raise ValueError("its irreps were changed, and no longer have the terms that its instructions name")


@adapts("e3nn.o3.Linear")
class Linear(Adapter):
    ranks = (1, 1, 1)

    def forward(self, features: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return run(self, super().forward, features, weight, bias)

    def equation(self) -> Equation:
        # e3nn keeps neither option, but they show in the shape of the weights, be those its own or passed in.
        if self.weight.ndim > 1:
            raise ValueError("it has the options f_in and f_out")
        if not self.weight_numel:
            raise ValueError("it has no weights")
        _check_paths(self.instructions, i_in=self.irreps_in, i_out=self.irreps_out)
        layouts = linear_layouts(self.irreps_in, self.instructions, self.shared_weights, self.internal_weights)
        return Equation(partial(linear, self), layouts)


class _Product(Adapter):
    ranks: tuple[int, ...] = (1, 1, 1)
    broadcasts = True

    def forward(self, x: Tensor, y: Tensor, weight: Any = None) -> Tensor:
        return run(self, super().forward, x, y, weight)

    def equation(self) -> Equation:
        if unknown := {ins.connection_mode for ins in self.instructions} - MODES.keys():
            raise ValueError(f"its connection mode {min(unknown)} is unknown")
        known = _sign_source(self)()
        signs: list[Any] = [1.0 if degrees is None else known.get(degrees) for degrees in _tables_read(self)]
        if None in signs:
            raise ValueError("its Clebsch–Gordan tables are missing, are not e3nn's, or hold no data")

        def equation(x: Features, y: Features, weight: Weights = None) -> Features:
            return tensor_product(self, x, y, weight, signs)

        layouts = product_layouts(
            self.irreps_in1, self.irreps_in2, self.instructions, self.shared_weights, self.internal_weights
        )
        return Equation(equation, layouts)

    def assumptions(self) -> list[Callable[[], bool]]:
        current = _sign_source(self)
        signs = current()
        return [lambda: current() == signs] if any(_tables_read(self)) else []


def _tables_read(product: Any) -> list[Degrees | None]:
    """For each path, the degrees of the saved table that e3nn computes it from, if it does."""
    _check_paths(product.instructions, i_in1=product.irreps_in1, i_in2=product.irreps_in2, i_out=product.irreps_out)
    tables = []
    for ins in product.instructions:
        degrees = degrees_of(ins, product.irreps_in1, product.irreps_in2, product.irreps_out)
        reads = reads_table(ins, degrees) if product._specialized_code else 0 not in ins.path_shape
        tables.append(degrees if reads else None)
    return tables


def _sign_source(product: Any) -> Callable[[], Signs]:
    """A function that gives the signs of the saved tables as they then are, or none if those are missing or empty."""
    memo: Any = memo_of(product)
    reader, children = memo.setdefault("signs", SignReader(_tables_read(product))), product._modules

    def current() -> Signs:
        try:
            tables = reader.tables(children["_compiled_main_left_right"]._buffers)
        except KeyError:  # With `compile_left_right=False`, e3nn saves none.
            return {}
        is_plain = all(type(x) is Tensor and not modes.is_wrapped(x) for x in tables)
        return reader.signs(tables) if is_plain else {}

    return current


@adapts("e3nn.o3.TensorProduct")
class TensorProduct(_Product):
    pass


@adapts("e3nn.o3.FullyConnectedTensorProduct")
class FullyConnectedTensorProduct(_Product):
    pass


@adapts("e3nn.o3.ElementwiseTensorProduct")
class ElementwiseTensorProduct(_Product):
    pass


@adapts("e3nn.o3.FullTensorProduct")
class FullTensorProduct(_Product):
    pass


@adapts("e3nn.o3.TensorSquare")
class TensorSquare(_Product):
    ranks = (1, 1)

    def forward(self, x: Tensor, weight: Any = None) -> Tensor:  # type: ignore[override]
        return run(self, super(_Product, self).forward, x, weight)

    def equation(self) -> Equation:
        product, layouts = super().equation()
        assert layouts is not None
        return Equation(lambda x, weight: product(x, x, weight), {name: layouts[name] for name in ("x", "weight")})


class _Unary(Adapter):
    def forward(self, features: Tensor) -> Tensor:
        return run(self, super().forward, features)


def _normalized(parent: Any, name: str) -> Activation:
    """The activation of a ``normalize2mom``, whose constant is in no checkpoint."""
    module = plain(parent, name, "e3nn.math.normalize2mom")
    return rescaled(known(module.f), 1.0 if module._is_id else module.cst)


def term_activations(parent: Any, name: str) -> partial[Features]:
    module = plain(parent, name, "e3nn.nn.Activation")
    if [act for *_, act in getattr(module, "paths", [(act,) for act in module.acts])] != list(module.acts):
        raise ValueError(f"e3nn does not call the activations that {name}.acts lists")
    acts = [None if act is None else _normalized(parent, f"{name}.acts.{i}") for i, act in enumerate(module.acts)]
    return partial(activate_terms, irreps=module.irreps_in, activations=acts)


@adapts("e3nn.nn.Gate")
class Gate(_Unary):
    def equation(self) -> Equation:
        plain(self, "sc.cut", "e3nn.nn.Extract")
        scalars, gates, gated = plain(self, "sc", "e3nn.nn._gate._Sortcut").irreps_outs
        act_scalars, act_gates = term_activations(self, "act_scalars"), term_activations(self, "act_gates")

        def equation(x: Features) -> Features:
            y = gate(x, scalars, act_scalars, gates, act_gates, gated, partial(trace, self.mul))
            return y.regroup(self.irreps_out)

        return Equation(equation, {"features": Layout(self.irreps_in)})


@adapts("e3nn.nn.NormActivation")
class NormActivation(_Unary):
    def equation(self) -> Equation:
        norm, activation = plain(self, "norm", "e3nn.o3.Norm"), known(self.scalar_nonlinearity)
        if norm.squared != (self._eps_squared > 0):
            raise ValueError("its epsilon does not fit its norm")
        single = torch.finfo(torch.float32)
        if 0 < self._eps_squared <= root_floor(single.tiny, single.eps):
            raise ValueError("its epsilon is so small that a fused norm of that size counts as zero")

        def equation(x: Features) -> Features:
            copies = self.irreps_in.num_irreps
            squares = trace(norm.tp, x, x, like=Layout(norm.irreps_out)).scalars()
            bias = parameter(self, "biases", (copies,)) if self.bias else None
            factors = norm_factors(squares, activation, self.normalize, math.sqrt(self._eps_squared) or None, bias)
            return trace(self.scalar_multiplier, factors, x, like=x.layout).regroup(self.irreps_out)

        return Equation(equation, {"features": Layout(self.irreps_in)})


@adapts("e3nn.o3.SphericalHarmonics")
class SphericalHarmonics(Adapter):
    def forward(self, x: Tensor) -> Tensor:
        return run(self, super().forward, x)

    def equation(self) -> Equation:
        def equation(x: Features) -> Features:
            return spherical_harmonics(x, self.irreps_out, self.normalize, self.normalization)

        return Equation(equation, {"x": Layout(self.irreps_in)})


@adapts("e3nn.nn._fc._Layer")
class _Layer(Adapter):
    """``y = √var_out φ(W x / √(h_in var_in))``, one layer of a ``FullyConnectedNet``."""

    def forward(self, x: Tensor) -> Tensor:
        return run(self, super().forward, x)

    def equation(self) -> Equation:
        activation = "identity" if self.act is None else _normalized(self, "act")

        def equation(x: Scalars) -> Scalars:
            y = Scalars(mix(parameter(self, "weight", (self.h_in, self.h_out)), x.value))
            return (y * (max(self.h_in, 1) * self.var_in) ** -0.5).apply(activation) * self.var_out**0.5

        return Equation(equation, {"x": ScalarLayout(self.h_in)})


@adapts("e3nn.nn.FullyConnectedNet")
class FullyConnectedNet(Adapter):
    def forward(self, input: Tensor) -> Tensor:
        return run(self, super().forward, input)

    def equation(self) -> Equation:
        def equation(x: Scalars) -> Scalars:
            for name in self._modules:
                x = trace(self.get_submodule(name), x)
            return x

        return Equation(equation, {"input": ScalarLayout(self.hs[0])})
