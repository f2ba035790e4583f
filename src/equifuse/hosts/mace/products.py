"""MACE's product basis, with the paths that the module's own ``U`` tensors hold: checkpoints differ in them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from equifuse.hosts import Adapter, Equation, adapts, attempt, plain, species_of
from equifuse.hosts.buffers import read, required, unchanged
from equifuse.hosts.mace.examples import example_graph
from equifuse.o3.contraction import Composition, contract
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps
from equifuse.o3.polynomials import Polynomial, spanning
from equifuse.tracing import features as tracing
from equifuse.tracing.indices import RowSpecies, Species
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

_CONTRACTION = "mace.modules.SymmetricContraction"


def contraction(module: Any, x: Features, species: Composition) -> Features:
    """A ``SymmetricContraction``."""
    terms = []
    for i, (_, ir) in enumerate(module.irreps_out):
        part = plain(module, f"contractions.{i}", "mace.modules.Contraction")
        names = ["weights_max", *(f"weights.{n}" for n in range(part.correlation - 1))]
        orders = []
        for order, name in zip(range(part.correlation, 0, -1), names, strict=True):
            shape = (_species(module), part.get_buffer(f"U_matrix_{order}").shape[-1], _channels(module))
            polynomials = required(_polynomials(module, i, order), f"U_matrix_{order}")
            orders.append(contract(x, ir, polynomials, parameter(part, name, shape), species))
        terms.append(sum(orders[1:], orders[0]))
    return Features.concat(terms)


def product_basis(block: Any, x: Features, skip: Features | None, species: Composition) -> Features:
    """An ``EquivariantProductBasisBlock``."""
    species = None if getattr(block, "use_agnostic_product", False) else species
    y = trace(block.linear, contraction(plain(block, "symmetric_contractions", _CONTRACTION), x, species))
    return y + skip if block.use_sc and skip is not None else y


def _channels(module: Any) -> int:
    return module.contractions[0].weights_max.shape[2]


def _species(module: Any) -> int:
    return module.contractions[0].weights_max.shape[0]


def _polynomials(module: Any, output: int, order: int) -> tuple[Polynomial, ...] | None:
    def interpret(paths: Tensor) -> tuple[Polynomial, ...]:
        dims = [ir.dim for _, ir in module.irreps_in]
        shape = (module.irreps_out[output].ir.dim, *[sum(dims)] * order, paths.shape[-1])
        if paths.squeeze().shape != tuple(n for n in shape if n != 1):
            raise ValueError(f"its U_matrix_{order} has the shape {tuple(paths.shape)}, not {shape}")
        # Left in, the rounding of a table that was once float32 would make many more polynomials.
        noise = 1e-6 if torch.equal(paths, paths.float().to(paths.dtype)) else 1e-13
        return spanning(paths.reshape(shape).movedim(-1, 0).double().numpy(), dims, noise)

    return read(module, f"contractions.{output}.U_matrix_{order}", interpret)


def _unchanged_paths(module: Any) -> list[Callable[[], bool]]:
    orders = [(i, n + 1) for i, part in enumerate(module.contractions) for n in range(part.correlation)]
    return [unchanged(partial(_polynomials, module, *each)) for each in orders]


def by_channel(irreps: Irreps) -> Layout:
    """The layout of MACE's ``(nodes, channels, components)`` tensors, once their last two axes are swapped."""
    if len({mul for mul, _ in irreps}) != 1:
        raise ValueError(f"its terms {irreps} differ in their multiplicities")
    return Layout(irreps, ir_mul=True)


def _inputs(module: Any, x: Tensor, node_attrs: Tensor | None) -> tuple[Any, ...]:
    """The features, then either the fractions or the index of the species. A fused interaction's need no copy."""
    flat = x.transpose(1, 2).flatten(1) if x.ndim == 3 and x.shape[1] == _channels(module) else None
    if node_attrs is None or node_attrs.shape[1:] != (_species(module),) or (index := species_of(node_attrs)) is None:
        return flat, node_attrs, None
    return flat, None, index


def _layouts(module: Any) -> dict[str, tracing.Layout]:
    count = _species(module)
    fractions, index = ScalarLayout(count, optional=True), Species(count, optional=True)
    return {"x": by_channel(module.irreps_in), "fractions": fractions, "index": index}


def _example(module: Any, random: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    node_attrs, _ = example_graph(random, _species(module))
    return random(len(node_attrs), _channels(module), module.irreps_in.dim // _channels(module)), node_attrs


@adapts(_CONTRACTION)
class SymmetricContraction(Adapter):
    ranks = (1, 1, 0)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        result = attempt(self, *_inputs(self, x, y))
        return super().forward(x, y) if result is None else result

    def equation(self) -> Equation:
        def equation(x: Features, fractions: Scalars | None, index: RowSpecies | None) -> Features:
            return contraction(self, replace(x, ir_mul=False), index or fractions)

        return Equation(equation, _layouts(self))

    def assumptions(self) -> list[Callable[[], bool]]:
        return _unchanged_paths(self)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        return _example(self, random)


@adapts("mace.modules.EquivariantProductBasisBlock")
class EquivariantProductBasisBlock(Adapter):
    ranks = (1, 1, 0, 1)

    def forward(self, node_feats: Tensor, sc: Tensor | None, node_attrs: Tensor) -> Tensor:
        result = None
        if isinstance(module := self.symmetric_contractions, SymmetricContraction):
            species = None if getattr(self, "use_agnostic_product", False) else node_attrs
            result = attempt(self, *_inputs(module, node_feats, species), sc if self.use_sc else None)
        return super().forward(node_feats, sc, node_attrs) if result is None else result

    def equation(self) -> Equation:
        if getattr(self, "cueq_config", None) is not None:
            raise ValueError("it is set up for cuEquivariance")
        module = plain(self, "symmetric_contractions", _CONTRACTION)

        def equation(
            x: Features, fractions: Scalars | None, index: RowSpecies | None, skip: Features | None
        ) -> Features:
            return product_basis(self, replace(x, ir_mul=False), skip, index or fractions)

        return Equation(equation, _layouts(module) | {"sc": Layout(module.irreps_out, optional=True)})

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        x, node_attrs = _example(self.symmetric_contractions, random)
        return x, random(len(x), self.symmetric_contractions.irreps_out.dim), node_attrs
