"""The equations of PyTorch's own point-wise modules, so that blocks can be built from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from equifuse.program import functions
from equifuse.program.activations import ACTIVATIONS, Activation, leaky_relu
from equifuse.program.value import mix
from equifuse.tracing.features import Features
from equifuse.tracing.indices import RowSpecies
from equifuse.tracing.rules import RULES, Equation, equation_of, rule
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import dropout_mask, parameter, trace


def _softplus(module: nn.Softplus) -> Activation:
    beta, threshold = module.beta, module.threshold
    return Activation(
        "softplus", lambda x: functions.where(x * beta - threshold, x, functions.softplus(x * beta) * (1 / beta))
    )


_ACTIVATIONS: dict[type, Callable[[Any], Activation]] = {
    nn.SiLU: lambda _: ACTIVATIONS["silu"],
    nn.ReLU: lambda _: ACTIVATIONS["relu"],
    nn.Tanh: lambda _: ACTIVATIONS["tanh"],
    nn.Sigmoid: lambda _: ACTIVATIONS["sigmoid"],
    nn.Softsign: lambda _: ACTIVATIONS["softsign"],
    nn.LeakyReLU: lambda module: leaky_relu(module.negative_slope),
    nn.GELU: lambda module: ACTIVATIONS["gelu_tanh" if module.approximate == "tanh" else "gelu"],
    nn.Softplus: _softplus,
}


def activation_of(module: object) -> Activation | None:
    """The function of one of PyTorch's activation modules, or ``None`` for anything else."""
    return _ACTIVATIONS[type(module)](module) if type(module) in _ACTIVATIONS else None


@rule(*_ACTIVATIONS)
def _activate(module: nn.Module, x: Features) -> Features:
    return x.apply(_ACTIVATIONS[type(module)](module))


@rule(nn.Identity)
def _identity(module: nn.Identity, x: Features) -> Features:
    return x


@rule(nn.Linear)
def _dense(module: nn.Linear, x: Features) -> Scalars:
    x = x.invariants_for(module)
    if len(x) != module.in_features:
        raise ValueError(f"nn.Linear expects {module.in_features} scalar channels, but got {len(x)}.")
    y = Scalars(mix(parameter(module, "weight", (module.out_features, module.in_features)).T, x.value))
    return y if module.bias is None else y + parameter(module, "bias", (module.out_features,))


@rule(nn.Dropout)
def _dropout(module: nn.Dropout, x: Features) -> Scalars:
    x = x.invariants_for(module)
    return x * dropout_mask(module.p, len(x)) if module.training and module.p else x


def _layer_norm(module: nn.LayerNorm) -> Equation | None:
    def through(x: Features) -> Scalars:
        shape, scalars = tuple(module.normalized_shape), x.invariants_for(module)
        if (len(scalars),) != shape:
            raise ValueError(f"nn.LayerNorm expects {shape[0]} scalar channels, but got {len(scalars)}.")
        y = scalars.normalized(module.eps)
        y = y if module.weight is None else y * parameter(module, "weight", shape)
        return y if module.bias is None else y + parameter(module, "bias", shape)

    return Equation(through) if len(module.normalized_shape) == 1 else None


def _embedding(module: nn.Embedding) -> Equation | None:
    def through(species: RowSpecies) -> Scalars:
        if not isinstance(species, RowSpecies):
            raise TypeError("nn.Embedding reads an input whose layout is equifuse.Species(count).")
        if module.num_embeddings < species.count:
            raise ValueError(f"nn.Embedding has {module.num_embeddings} rows, but reads {species.layout}.")
        weight = parameter(module, "weight", (module.num_embeddings, module.embedding_dim))
        return Scalars.of(species.choose(weight[: species.count]))

    # These options change the weight or its gradient, so such an embedding is called.
    special = module.padding_idx is not None or module.max_norm is not None
    return None if special or module.scale_grad_by_freq or module.sparse else Equation(through)


def _sequence(module: nn.Sequential) -> Equation | None:
    def through(x: Features) -> Features:
        for member in module:
            x = trace(member, x)
        return x

    # The width after an unknown member is unknown too, so such a sequence is called whole.
    return Equation(through) if all(map(equation_of, module)) else None


RULES.update({nn.LayerNorm: _layer_norm, nn.Embedding: _embedding, nn.Sequential: _sequence})
