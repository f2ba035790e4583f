"""Nequix, read from its ``.nqx`` file without JAX: one line of JSON, then NumPy arrays one after another."""

from __future__ import annotations

import io
import json
from collections import deque
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equifuse import o3
from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing.registry import opens
from equifuse.o3.degree_norm import normalized_together
from equifuse.o3.irreps import EVEN
from equifuse.potential import Potential
from equifuse.tracing.indices import Edges, RowSpecies
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter, trace

_EPS = 1e-12  # Of the host's norm.


class _Arrays(deque[np.ndarray]):
    """The file's arrays, which are taken in the order of the host's attributes."""

    def take(self, *shape: int) -> Tensor:
        if not self or self[0].shape != shape:
            found = f"has one of shape {self[0].shape}" if self else "ends"
            raise UnsupportedModelError(f"its settings call for an array of shape {shape} where the file {found}")
        return torch.from_numpy(self.popleft().astype(np.float64))

    def linear(self, source: o3.Irreps, target: o3.Irreps, species: int | None = None) -> nn.Module:
        """A linear map, whose matrices the host keeps as one array for each irrep."""
        shapes = [(source.count(ir), mul) for mul, ir in target if ir in source]
        if species is None:
            matrices = [self.take(*shape) for shape in shapes]
            layer: Any = o3.Linear(source, target)
        else:
            matrices = [self.take(species, *shape).transpose(0, 1) * species**0.5 for shape in shapes]
            layer = o3.SpeciesLinear(source, target, species)
        layer.weight.data = torch.cat([matrix.flatten() for matrix in matrices])
        return layer


class _Layer(nn.Module):
    """``gate(norm(down(Σ up(x) ⊗ harmonics) / √neighbours + skip(x)))``."""

    def __init__(self, settings: Mapping[str, Any], arrays: _Arrays, source: o3.Irreps, target: o3.Irreps) -> None:
        super().__init__()
        harmonics = o3.Irreps.spherical_harmonics(settings["lmax"])
        widths = [settings["radial_basis_size"], *[settings["radial_mlp_size"]] * settings["radial_mlp_layers"]]
        radial = [arrays.take(*shape) for shape in pairwise(widths)]
        self.convolution = o3.Convolution(source, harmonics, [ir for _, ir in target], widths)
        messages = self.convolution.irreps_out
        radial.append(arrays.take(widths[-1], messages.num_irreps) / settings["avg_n_neighbors"] ** 0.5)
        dense = [layer for layer in self.convolution.modules() if isinstance(layer, nn.Linear)]
        for layer, matrix in zip(dense, radial, strict=True):
            layer.weight.data = matrix.T.contiguous()

        self.scalars = target.count(EVEN)
        gated = o3.Irreps([(target.num_irreps, EVEN), *target[1:]])  # The last scalars are the gates.
        self.up, self.down = arrays.linear(source, source), arrays.linear(messages, gated)
        self.skip = arrays.linear(source, gated, len(settings["atomic_numbers"]) if settings["index_weights"] else None)
        self.gains = nn.Parameter(torch.cat([arrays.take(mul) for mul, _ in gated])) if settings["layer_norm"] else None

    def applied(
        self, x: o3.Features, species: RowSpecies, harmonics: o3.Features, radial: Scalars, edges: Edges
    ) -> o3.Features:
        skip = trace(self.skip, x, species) if isinstance(self.skip, o3.SpeciesLinear) else trace(self.skip, x)
        y = trace(self.down, trace(self.convolution, trace(self.up, x), harmonics, radial, edges)) + skip
        if self.gains is not None:
            shares = [mul / ir.dim / len(y.irreps) for mul, ir in y.irreps]
            y = normalized_together(y, _EPS, shares) * parameter(self, "gains")
        activated = y.scalars().apply("silu") * _silu_gain()
        return o3.Features.concat(
            [activated[: self.scalars], y.select(lambda ir: ir.l > 0) * activated[self.scalars :]]
        )


class Nequix(Potential):
    """A NequIP with a norm in each layer. It is an ordinary potential, so it can also be trained further."""

    def __init__(self, settings: Mapping[str, Any], arrays: list[np.ndarray]) -> None:
        remaining, count = _Arrays(arrays), len(settings["atomic_numbers"])
        energies = remaining.take(count) + settings["shift"]
        super().__init__(sorted(settings["atomic_numbers"]), settings["cutoff"], energies.tolist())
        hidden = o3.Irreps(settings["hidden_irreps"])
        if [ir for _, ir in hidden] != [ir for _, ir in o3.Irreps.spherical_harmonics(len(hidden) - 1)]:
            raise UnsupportedModelError(f"its hidden_irreps are {hidden}, and not one term for each of 0e, 1o, 2e, ...")
        self.scale = float(settings["scale"])
        self.one_hot = nn.Embedding.from_pretrained(torch.eye(count))
        self.harmonics = o3.SphericalHarmonics(list(range(settings["lmax"] + 1)), True, "component")
        self.basis = o3.BesselBasis(settings["radial_basis_size"], self.cutoff)
        self.envelope = o3.PolynomialCutoff(self.cutoff, settings["radial_polynomial_p"])
        self.layers: Any = nn.ModuleList()
        source = o3.Irreps([(count, EVEN)])
        for position in range(settings["n_layers"]):
            target = hidden[:1] if position == settings["n_layers"] - 1 else hidden
            self.layers.append(_Layer(settings, remaining, source, target))
            source = target
        self.readout = remaining.linear(source, o3.Irreps("0e"))
        if remaining:
            raise UnsupportedModelError(f"its file has {len(remaining)} more arrays than its settings call for")
        self.double()

    def trace(self, species: RowSpecies, vectors: o3.Features, edges: Edges) -> Scalars:
        lengths = vectors.norms()
        harmonics = trace(self.harmonics, -vectors)  # The host's vectors lead to the source.
        radial = trace(self.basis, lengths) * trace(self.envelope, lengths) * (2 / self.cutoff) ** 0.5
        x = o3.Features.of(trace(self.one_hot, species))
        for layer in self.layers:
            x = layer.applied(x, species, harmonics, radial, edges)
        return trace(self.readout, x).scalars() * self.scale


@opens(".nqx")
def _open(path: Path) -> Nequix:
    first_line, _, rest = path.read_bytes().partition(b"\n")
    stream, arrays = io.BytesIO(rest), []
    try:
        settings = json.loads(first_line)
        while rest[stream.tell() : stream.tell() + 8].strip():  # Published files end with a line break.
            arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path.name} is not a whole model of Nequix's: {error}") from error
    try:
        with torch.random.fork_rng([]):  # The layers draw initial weights.
            return Nequix(settings, arrays)
    except KeyError as error:
        raise UnsupportedModelError(f"its settings lack {error}") from error


@cache
def _silu_gain() -> float:
    """What gives SiLU a unit mean square, on the quantiles of the normal distribution that the host takes."""
    count = 1_000_001
    quantiles = torch.special.ndtri(torch.arange(1, count + 1, dtype=torch.float64, device="cpu") / (count + 1))
    return float(nn.functional.silu(quantiles).square().mean() ** -0.5)
