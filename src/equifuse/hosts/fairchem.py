"""The layers of fairchem's eSEN and UMA. The importer for the calculator uses the same equations.

The host holds features as ``(rows, (lmax + 1)², channels)``. Flattened, that is the order ``ir_mul``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.hosts import Adapter, Equation, adapts, attempt, is_a, known, plain
from equifuse.o3.degree_norm import centred, normalized_together
from equifuse.o3.features import Features, Layout
from equifuse.o3.grid import grid_network
from equifuse.o3.irreps import EVEN, Irreps
from equifuse.o3.radial import radial_network
from equifuse.o3.so2.frame import INVARIANT, ComplexMatrix, Frame, FrameFeatures, GivenFrame, Order
from equifuse.o3.so2.gated import OrderMap, gated_message
from equifuse.program import value as v
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.features import SharedLayout
from equifuse.tracing.indices import EdgeIndex, Edges, Index, Pointer
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

UMA = "fairchem.core.models.uma."
EXPERTS = UMA + "MOLE"
_LINEAR, _SEQUENCE, _CONVOLUTION = "torch.nn.Linear", "torch.nn.Sequential", UMA + "SO2_Convolution"
_RMS_NORM = UMA + "EquivariantRMSNormArraySphericalHarmonicsV2"
_NORM_BY_DEGREE = UMA + "EquivariantLayerNormArray"
_NORM_OF_SCALARS_APART = UMA + "EquivariantLayerNormArraySphericalHarmonics"
_SPECTRAL, _GRID = UMA + "SpectralAtomwise", UMA + "GridAtomwise"


def irreps_of(channels: int, lmax: int) -> Irreps:
    return Irreps([(channels, ir) for _, ir in Irreps.spherical_harmonics(lmax)])


# Equations on nodes


def norm(module: Any, x: Features) -> Features:
    """Any of the three norms that ``norm_type`` names."""
    plain(module, "", _RMS_NORM, _NORM_BY_DEGREE, _NORM_OF_SCALARS_APART)
    if not (module.affine and module.normalization == "component" and getattr(module, "std_balance_degrees", True)):
        raise ValueError("its norm has other options than the backbone gives it")
    weight = parameter(module, "affine_weight")
    gains = weight.reshape(weight.size)
    if is_a(module, _NORM_OF_SCALARS_APART):
        others = normalized_together(x.select(lambda ir: ir.l > 0), module.eps) * gains
        return Features.concat([trace(module.norm_l0, x.scalars()), others])
    if getattr(module, "centering", True):
        x = centred(x)
    if is_a(module, _RMS_NORM):
        y = normalized_together(x, module.eps) * gains
    else:
        y = Features.concat([normalized_together(x.select([ir]), module.eps) for _, ir in x.irreps]) * gains
    return y if module.affine_bias is None else y.add_bias(parameter(module, "affine_bias"))


def feed_forward(module: Any, x: Features) -> Features:
    """Either of the two that ``ff_type`` names."""
    if is_a(plain(module, "", _SPECTRAL, _GRID), _GRID):
        return _grid_feed_forward(module, x)
    _check_gate(module)
    gates = trace(module.scalar_mlp, x.scalars()).apply("sigmoid")
    y = _linear(plain(module, "so3_linear_1", UMA + "SO3_Linear"), x)
    y = Features.concat([y.scalars().apply("silu"), y.select(lambda ir: ir != EVEN) * gates])
    return _linear(plain(module, "so3_linear_2", UMA + "SO3_Linear"), y)


def _grid_feed_forward(module: Any, x: Features) -> Features:
    network, grid = plain(module, "grid_mlp", _SEQUENCE), module.SO3_grid["lmax_lmax"]
    layers = [plain(network, str(i), _LINEAR) for i in range(0, len(network), 2)]
    (activation,) = {known(member) for member in network[1::2]}
    if any(layer.bias is not None for layer in layers):
        raise ValueError("its network on the grid has a bias")
    matrices = [parameter(layer, "weight").T for layer in layers]
    return grid_network(x, (grid.lat_resolution, grid.long_resolution), matrices, activation)


def _linear(module: Any, x: Features) -> Features:
    weight = parameter(module, "weight", (module.lmax + 1, module.out_features, module.in_features))
    y = Features.from_terms([(ir, v.mix(weight[ir.l].T, block)) for ir, block in x.terms])
    return y.add_bias(parameter(module, "bias", (module.out_features,)))


def _check_gate(module: Any) -> None:
    if getattr(module, "act_type", "gate") != "gate":
        raise ValueError(f"its act_type is {module.act_type!r}, whose result depends on a random turn about each edge")
    gate = plain(module, "act", UMA + "GateActivation")
    if (known(gate.scalar_act).name, known(gate.gate_act).name) != ("silu", "sigmoid"):
        raise ValueError("its gate has other activations than SiLU and the sigmoid")


# Equations on edges


def first_message(module: Any, frame: Frame, radial: Scalars) -> FrameFeatures:
    """What an edge gives to the ``EdgeDegreeEmbedding``."""
    return FrameFeatures(frame, {INVARIANT: (_radial(module, radial) / module.rescale_factor).value})


def message(
    module: Any, frame: Frame, x: Features, edges: Edges, radial: Scalars, matrices: Sequence[View]
) -> FrameFeatures:
    """An ``Edgewise`` block's message. ``matrices`` are views of what :func:`matrices_of` gives for one structure."""
    _check_gate(module)
    linear_maps(module)
    ends = zip(edges.source.gather(x).terms, edges.target.gather(x).terms, strict=True)
    both = Features.from_terms([term for pair in ends for term in pair])
    orders = module.mmax + 1
    first, second = _order_map(module.so2_conv_1, matrices[:orders]), _order_map(module.so2_conv_2, matrices[orders:])
    hidden = irreps_of(module.hidden_channels, module.lmax)
    return gated_message(frame.enter(both), _radial(module.so2_conv_1, radial), first, hidden, second)


def linear_maps(module: Any) -> list[Any]:
    """An ``Edgewise`` block's linear map of each order, for its first convolution and then for its second."""
    maps = []
    for name in ("so2_conv_1", "so2_conv_2"):
        convolution = plain(module, name, _CONVOLUTION)
        maps.append(plain(convolution, "fc_m0", _LINEAR, EXPERTS))
        for m in range(module.mmax):
            maps.append(plain(plain(convolution, f"so2_m_conv.{m}", UMA + "SO2_m_Conv"), "fc", _LINEAR, EXPERTS))
    return maps


def weights_of(layer: Any, shares: Tensor) -> Tensor:
    """A linear map's matrix for each structure, given the ``shares`` of its experts as ``(structures, experts)``."""
    if is_a(layer, EXPERTS):
        return torch.tensordot(shares, layer.weights, dims=1)
    return layer.weight.expand(len(shares), -1, -1)


def matrices_of(module: Any, shares: Tensor) -> list[list[Tensor]]:
    """For each structure, the matrices of :func:`linear_maps`. A complex one is its three parts."""
    stacks = []
    for position, layer in enumerate(linear_maps(module)):
        weights = weights_of(layer, shares)
        if position % (module.mmax + 1):
            real, imaginary = weights.chunk(2, dim=1)
            # The host lists a pair's components the other way round, which conjugates the matrix.
            stacks.append(ComplexMatrix.parts(real, -imaginary).unbind(1))
        else:
            stacks.append(weights.unbind())
    return [list(matrices) for matrices in zip(*stacks, strict=True)]


def _order_map(convolution: Any, matrices: Sequence[View]) -> OrderMap:
    by_order: dict[Order, View | ComplexMatrix] = {INVARIANT: matrices[0].T}
    for m, parts in enumerate(matrices[1:], start=1):
        by_order[Order(m)] = ComplexMatrix(parts[0].T, parts[1].T, parts[2].T)
    return OrderMap(by_order, parameter(convolution.fc_m0, "bias"))


def _radial(module: Any, x: Scalars) -> Scalars:
    return radial_network(plain(plain(module, "rad_func", UMA + "RadialMLP"), "net", _SEQUENCE), x)


# The host's Wigner matrices


def _rows_by_order(lmax: int, mmax: int) -> list[tuple[int, int]]:
    """The degree and order of each row of the host's Wigner matrices."""
    orders = [0, *(signed for m in range(1, mmax + 1) for signed in (m, -m))]
    return [(degree, m) for m in orders for degree in range(abs(m), lmax + 1)]


def _blocks(entries: Scalars, lmax: int, mmax: int, inverse: bool) -> list[Value]:
    """The block of each degree in a flattened Wigner matrix, or in the transpose of an inverse one."""
    rows = {key: row for row, key in enumerate(_rows_by_order(lmax, mmax))}

    def entry(degree: int, m: int, component: int) -> Value:
        if abs(m) > mmax:
            return v.zeros(1, 1)
        row, column = rows[degree, m], degree**2 + component
        return entries[column * len(rows) + row if inverse else row * (lmax + 1) ** 2 + column].value

    return [v.stack([entry(n, m, k) for m in range(-n, n + 1) for k in range(2 * n + 1)]) for n in range(lmax + 1)]


def _wigner_layout(module: Any) -> ScalarLayout:
    return ScalarLayout(len(_rows_by_order(module.lmax, module.mmax)) * (module.lmax + 1) ** 2, rows="edges")


def _example_wigner(module: Any, edges: int, random: Callable[..., Tensor]) -> Tensor:
    """Random matrices that, like Wigner's, join no two degrees. No gradient is wanted for their zeros."""
    rows = torch.tensor([degree for degree, _ in _rows_by_order(module.lmax, module.mmax)])
    columns = torch.arange((module.lmax + 1) ** 2).sqrt().long()
    return random(edges, len(rows), len(columns)).detach() * (rows[:, None] == columns)


# Adapters


def _equation(function: Callable[..., Features], channels: int, lmax: int, **others: Any) -> Equation:
    """An equation whose first input and whose result lie in the host's order."""

    def equation(x: Features, *inputs: Any) -> Features:
        return replace(function(replace(x, ir_mul=False), *inputs), ir_mul=True)

    return Equation(equation, {"x": Layout(irreps_of(channels, lmax), ir_mul=True), **others})


class _OnNodes(Adapter):
    def _forward(self, stock: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        fits = x.shape[1:] == ((self.lmax + 1) ** 2, self._channels())
        y = attempt(self, x.flatten(1)) if fits else None
        return stock(x) if y is None else y.view(x.shape)

    def _channels(self) -> int:
        return self.num_channels if hasattr(self, "num_channels") else self.sphere_channels

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        return (random(5, (self.lmax + 1) ** 2, self._channels()),)


@adapts(_RMS_NORM, _NORM_BY_DEGREE, _NORM_OF_SCALARS_APART)
class Norm(_OnNodes):
    def forward(self, node_input: Tensor) -> Tensor:
        return self._forward(super().forward, node_input)

    def equation(self) -> Equation:
        return _equation(partial(norm, self), self.num_channels, self.lmax)


@adapts(_SPECTRAL, _GRID)
class FeedForward(_OnNodes):
    def forward(self, x: Tensor) -> Tensor:
        return self._forward(super().forward, x)

    def equation(self) -> Equation:
        return _equation(partial(feed_forward, self), self.sphere_channels, self.lmax)


@adapts(UMA + "EdgeDegreeEmbedding")
class EdgeDegreeEmbedding(Adapter):
    ranks = (1, 1, 0, 1)

    def forward_chunk(self, x: Tensor, x_edge: Tensor, scatter_target: Tensor, wigner_inv_envelope: Tensor) -> Tensor:
        y = attempt(self, x.flatten(1), x_edge, scatter_target, wigner_inv_envelope.flatten(1))
        if y is None:
            return super().forward_chunk(x, x_edge, scatter_target, wigner_inv_envelope)  # type: ignore[misc]
        return y.view(x.shape)

    def equation(self) -> Equation:
        def equation(x: Features, radial: Scalars, target: Pointer, inverse: Scalars) -> Features:
            frame = GivenFrame([], _blocks(inverse, self.lmax, self.mmax, inverse=True))
            return x + target.sum(frame.leave(first_message(self, frame, radial), x.irreps))

        layouts = {
            "x_edge": ScalarLayout(self.rad_func.net[0].in_features, rows="edges"),
            "scatter_target": Index(rows="edges", into="nodes"),
            "wigner_inv_envelope": _wigner_layout(self),
        }
        return _equation(equation, self.sphere_channels, self.lmax, **layouts)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        x, radial, target, _ = super().example(random)
        return x.view(len(x), -1, self.sphere_channels), radial, target, _example_wigner(self, len(radial), random).mT


@adapts(UMA + "Edgewise")
class Edgewise(Adapter):
    """The host still draws the frames, splits the edges into chunks, and exchanges atoms between processes."""

    @property
    def ranks(self) -> tuple[int, ...]:  # type: ignore[override]
        return (1, 1, 0, 1, 1, 0, *([2] + [3] * self.mmax) * 2)

    def forward_chunk(
        self,
        x_full: Tensor,
        x_original_shape: int,
        x_edge: Tensor,
        edge_index: Tensor,
        wigner: Tensor,
        wigner_inv_envelope: Tensor,
        scatter_target: Tensor | None = None,
        ac_mole_start_idx: int = 0,
    ) -> Tensor:
        edges = x_edge, edge_index, wigner, wigner_inv_envelope, scatter_target
        y = None
        if len(x_full) == x_original_shape and scatter_target is not None:
            y = self._messages(x_full.flatten(1), *edges, ac_mole_start_idx)
        if y is None:
            return super().forward_chunk(x_full, x_original_shape, *edges, ac_mole_start_idx)  # type: ignore[misc]
        return y.view(x_full.shape)

    def _messages(
        self, x: Tensor, radial: Tensor, edges: Tensor, wigner: Tensor, inverse: Tensor, target: Any, start: int
    ) -> Tensor | None:
        """The sums of the messages. With experts, each structure has its own matrices and so its own call."""
        try:
            experts = [layer.global_mole_tensors for layer in linear_maps(self) if is_a(layer, EXPERTS)]
        except ValueError:  # A child is hooked, or of another class.
            return None
        wigner, inverse = wigner.flatten(1), inverse.flatten(1)
        if not experts:
            return attempt(self, x, radial, edges, wigner, inverse, target, *matrices_of(self, x.new_ones(1, 1))[0])

        bounds = nn.functional.pad(experts[0].mole_sizes.cumsum(0), (1, 0)) - start
        sizes = [stop - first for first, stop in pairwise(bounds.clamp(0, len(radial)).tolist())]
        present = [structure for structure, size in enumerate(sizes) if size]
        sizes = [sizes[structure] for structure in present]
        if not present or sum(sizes) != len(radial):
            return None
        structures: Iterator[Any] = zip(
            *(tensor.split(sizes) for tensor in (radial, edges.T, wigner, inverse, target)),
            matrices_of(self, experts[0].expert_mixing_coefficients[present]),
            strict=True,
        )
        sums, rows = [], []
        for radial, pairs, wigner, inverse, target, matrices in structures:
            first, last = map(int, torch.cat([pairs.flatten(), target]).aminmax())
            y = attempt(self, x[first : last + 1], radial, pairs.T - first, wigner, inverse, target - first, *matrices)
            if y is None:
                return None
            sums.append(y)
            rows.append(torch.arange(first, last + 1, device=x.device))
        return torch.zeros_like(x).index_add(0, torch.cat(rows), torch.cat(sums))

    def equation(self) -> Equation:
        def equation(
            x: Features, radial: Scalars, edges: Edges, wigner: Scalars, inverse: Scalars, target: Pointer, *views: View
        ) -> Features:
            blocks = partial(_blocks, lmax=self.lmax, mmax=self.mmax)
            frame = GivenFrame(blocks(wigner, inverse=False), blocks(inverse, inverse=True))
            return target.sum(frame.leave(message(self, frame, x, edges, radial, views), x.irreps))

        _check_gate(self)
        layouts: dict[str, Any] = {
            "x_edge": ScalarLayout(self.so2_conv_1.edge_channels_list[0], rows="edges"),
            "edge_index": EdgeIndex(),
            "wigner": _wigner_layout(self),
            "wigner_inv_envelope": _wigner_layout(self),
            "scatter_target": Index(rows="edges", into="nodes"),
        }
        for position, layer in enumerate(linear_maps(self)):
            is_complex = position % (self.mmax + 1)
            outputs = (3, layer.out_features // 2) if is_complex else (layer.out_features,)
            layouts[f"matrix {position}"] = SharedLayout((*outputs, layer.in_features))
        return _equation(equation, self.sphere_channels, self.lmax, **layouts)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        x, radial, edges, *_ = super().example(random)
        experts = [layer for layer in linear_maps(self) if is_a(layer, EXPERTS)]
        if experts:  # This is the check's own copy, but it shares the record of the latest batch with the original.
            shares, sizes = random(2, experts[0].num_experts).detach(), torch.tensor([2, len(radial) - 2])
            batch = type(experts[0].global_mole_tensors)(shares, sizes)
            for layer in experts:
                layer.global_mole_tensors = batch
        wigner, inverse = _example_wigner(self, len(radial), random), _example_wigner(self, len(radial), random).mT
        return x.view(len(x), -1, self.sphere_channels), radial, edges, wigner, inverse, len(x), edges[1]
