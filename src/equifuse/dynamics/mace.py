"""MACE as one equation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.dynamics.affine import Affine, embedding, linear, one_hot, shared
from equifuse.dynamics.neighbours import Pairs
from equifuse.dynamics.potential import Graph, Potential
from equifuse.dynamics.reading import UnsupportedModelError, choose, expect, path_sizes, read_harmonics, split_last
from equifuse.dynamics.tables import ONE_NUMBER, Radial
from equifuse.hosts import is_a
from equifuse.hosts.e3nn import term_activations
from equifuse.hosts.mace.interactions import through_gate
from equifuse.hosts.mace.products import contraction
from equifuse.o3.features import Features
from equifuse.tracing.indices import stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace

_PLAIN = [f"mace.modules.RealAgnostic{kind}InteractionBlock" for kind in ("", "Density")]
_RESIDUAL = [f"mace.modules.RealAgnostic{kind}ResidualInteractionBlock" for kind in ("", "Density")]
_NON_LINEAR = "mace.modules.RealAgnosticResidualNonLinearInteractionBlock"
_GATE = "mace.modules.GatedEquivariantBlock"
_READOUTS = [f"mace.modules.{kind}ReadoutBlock" for kind in ("Linear", "NonLinear", "NonLinearBias")]


class _Interaction(nn.Module):
    """``down(Σ_senders up(x) ⊗ harmonics) / (density + 1)``, and a skip. Its radial groups start at ``first``."""

    block: Any

    def __init__(self, block: Any, count: int, first: int) -> None:
        super().__init__()
        self.first, self.has_density = first, hasattr(block, "density_fn")
        self.up, self.product = linear(block.linear_up), expect(block, "conv_tp", "e3nn.o3.TensorProduct")
        network = block.conv_tp_weights
        self.hidden, group = split_last(list(getattr(network, "net", network)), network.hs[0], path_sizes(self.product))
        self.groups = [group, ONE_NUMBER] if self.has_density else [group]
        self.read(block, count)
        vars(self)["block"] = block

    def read(self, block: Any, count: int) -> None:
        def by_species(x: Tensor, species: int) -> Tensor:
            return block.skip_tp(x, one_hot(species, count, len(x)))

        factor = 1.0 if self.has_density else 1 / float(block.avg_num_neighbors)
        if is_a(block, *_RESIDUAL):
            self.down = linear(block.linear, factor)
            self.skip = Affine(by_species, block.skip_tp.irreps_in1, block.skip_tp.irreps_out, count)
        else:
            irreps = block.linear.irreps_in, block.skip_tp.irreps_out
            self.down = Affine(lambda x, species: by_species(block.linear(x), species) * factor, *irreps, count)

    def radial(self, basis: Tensor, cutoff: Tensor | None, senders: Tensor, receivers: Tensor) -> list[Tensor]:
        hidden = [self.hidden(basis)]
        if self.has_density:
            hidden.append(self.block.density_fn(basis).square().tanh())
        return hidden if cutoff is None else [h * cutoff for h in hidden]

    def of(self, x: Features, graph: Graph) -> tuple[Features, Features | None]:
        y = self.down.of(graph.convolve(self.product, self.up.of(x), self.first), graph.species)
        if self.has_density:
            y = y / (graph.total(self.first + 1) + 1)
        return y, self.skip.of(x, graph.species) if hasattr(self, "skip") else None


class _NonLinearInteraction(_Interaction):
    """``out(gate(down(Σ_senders up(x) ⊗ harmonics) / (β density + α) + residual(x)))``."""

    def read(self, block: Any, count: int) -> None:
        self.down, self.out, self.skip = linear(block.linear_1), linear(block.linear_2), linear(block.skip_tp)
        self.residual, self.gate = linear(block.linear_res), expect(block, "equivariant_nonlin", _GATE, "e3nn.nn.Gate")
        self.alpha, self.beta = float(block.alpha), float(block.beta)
        identity = torch.eye(count, dtype=torch.float64)
        self.ends = block.source_embedding(identity), block.target_embedding(identity)

    def radial(self, basis: Tensor, cutoff: Tensor | None, senders: Tensor, receivers: Tensor) -> list[Tensor]:
        basis = torch.cat([basis, self.ends[0][senders], self.ends[1][receivers]], dim=1)
        return super().radial(basis, cutoff, senders, receivers)

    def of(self, x: Features, graph: Graph) -> tuple[Features, Features | None]:
        up = self.up.of(x)
        y = self.down.of(graph.convolve(self.product, up, self.first))
        y = y / (graph.total(self.first + 1) * self.beta + self.alpha) + self.residual.of(up)
        y = through_gate(self.gate, y) if is_a(self.gate, _GATE) else trace(self.gate, y)
        return self.out.of(y), self.skip.of(x)


class _Readout(nn.Module):
    """One head of a readout: linear maps with an activation between each two."""

    def __init__(self, block: Any, head: int) -> None:
        super().__init__()
        names = ("linear", "linear_1", "linear_mid", "linear_2")
        *inner, last = [getattr(block, name) for name in names if hasattr(block, name)]
        heads = getattr(block, "num_heads", 1)

        def masked(x: Tensor) -> Tensor:
            return x * (torch.arange(x.shape[1]) // (x.shape[1] // heads) == head) if heads > 1 else x

        self.inner = nn.ModuleList(map(linear, inner[:1]))
        if len(inner) > 1:
            self.inner.append(shared(lambda x: inner[1](masked(x)), inner[1].irreps_in, inner[1].irreps_out))
        self.activation: Any = block.non_linearity if inner else None
        self.last = shared(lambda x: last(masked(x))[:, head : head + 1], last.irreps_in, "1x0e")

    def of(self, x: Features) -> Scalars:
        layer: Any
        for layer in self.inner:
            x = self._activate(layer.of(x))
        return self.last.of(x).scalars()

    def _activate(self, x: Features) -> Features:
        try:
            activation = term_activations(self, "activation")
        except ValueError:  # It is unknown or hooked, so it is called.
            return trace(self.activation, x)
        return activation(x)


class Mace(Potential):
    def __init__(self, model: Any, head: str | None) -> None:
        super().__init__()
        vars(self)["model"] = model
        if hasattr(model, "joint_embedding"):
            raise UnsupportedModelError("its part joint_embedding reads more than the atoms' elements")
        self.head = choose("heads", head, list(getattr(model, "heads", None) or []))
        self.cutoff, self.numbers = float(model.r_max), model.atomic_numbers.tolist()
        count = len(self.numbers)
        self.identity = torch.eye(count, dtype=torch.float64)
        self.offsets, self.scale = model.atomic_energies_fn(self.identity)[:, self.head], 1.0
        if hasattr(model, "scale_shift"):
            shift, unit = model.scale_shift(torch.tensor([0.0, 1.0], dtype=torch.float64), torch.tensor(self.head))
            self.offsets, self.scale = self.offsets + shift, float(unit - shift)
        self.harmonics = read_harmonics(model, "spherical_harmonics", sign=-1.0)
        self.embedding = embedding(model.node_embedding(self.identity))

        self.interactions: Any = nn.ModuleList()
        self.contractions: Any = nn.ModuleList()
        self.mixes: Any = nn.ModuleList()
        groups: list[Any] = []
        for i in range(len(model.interactions)):
            block = expect(model, f"interactions.{i}", *_PLAIN, *_RESIDUAL, _NON_LINEAR)
            kind = _NonLinearInteraction if is_a(block, _NON_LINEAR) else _Interaction
            layer = kind(block, count, len(groups))
            self.interactions.append(layer)
            groups += layer.groups
            product = expect(model, f"products.{i}", "mace.modules.EquivariantProductBasisBlock")
            self.contractions.append(expect(product, "symmetric_contractions", "mace.modules.SymmetricContraction"))
            self.mixes.append(linear(product.linear))
        readouts = [expect(model, f"readouts.{i}", *_READOUTS) for i in range(len(model.readouts))]
        self.readouts: Any = nn.ModuleList(_Readout(block, self.head) for block in readouts)

        self.repels = hasattr(model, "pair_repulsion")
        pairs: Any = "unordered" if self.repels or hasattr(model.radial_embedding, "distance_transform") else "none"
        if any(isinstance(layer, _NonLinearInteraction) for layer in self.interactions):
            pairs = "ordered"
        self.radial = Radial(self._hidden, groups + [ONE_NUMBER] * self.repels, pairs, self._breaks)

    def _hidden(self, lengths: Tensor, senders: Tensor, receivers: Tensor) -> list[Tensor]:
        model = self.model
        # The edges of a graph that has one atom of each species.
        edges = torch.stack([senders, receivers])
        basis, cutoff = model.radial_embedding(lengths, self.identity, edges, model.atomic_numbers)
        hidden = [h for layer in self.interactions for h in layer.radial(basis, cutoff, senders, receivers)]
        if self.repels:  # It sums into receivers, so each edge gets an atom of its own, after those.
            count, own = len(self.numbers), torch.arange(len(lengths))
            species = self.identity.byte()[torch.cat([torch.arange(count), receivers])]
            energies = model.pair_repulsion_fn(
                lengths, species, torch.stack([senders, count + own]), model.atomic_numbers
            )
            hidden.append(energies[count:, None])
        return hidden

    def _breaks(self, sender: int, receiver: int) -> Sequence[float]:
        if not self.repels:
            return ()
        radii = self.model.pair_repulsion_fn.covalent_radii
        return [float(radii[self.numbers[sender]] + radii[self.numbers[receiver]])]

    def energies(self, graph: Graph) -> Scalars:
        x = self.embedding.of(None, graph.species)
        layers = []
        for i, interaction in enumerate(self.interactions):
            y, skip = interaction.of(x, graph)
            # Between programs of their own, the derivative of a contraction does not repeat the linear maps.
            species = None if getattr(self.model.products[i], "use_agnostic_product", False) else graph.species
            x = self.mixes[i].of(stored(contraction(self.contractions[i], stored(y), species)))
            if skip is not None and self.model.products[i].use_sc:
                x = x + skip
            layers.append(x)
        terms = [readout.of(x) for readout, x in zip(self.readouts, layers[-len(self.readouts) :], strict=True)]
        if self.repels:
            terms.append(graph.total(len(graph.radial) - 1))
        return sum(terms[1:], terms[0]) * self.scale

    def reference(self, positions: Tensor, species: Tensor, pairs: Pairs) -> Tensor:
        shifts = torch.zeros_like(pairs.vectors)
        data = {
            "positions": positions,
            "node_attrs": self.identity[species],
            "edge_index": torch.stack([pairs.senders, pairs.receivers]),
            "shifts": shifts,
            "unit_shifts": shifts,
            "cell": positions.new_zeros(3, 3),
            "batch": torch.zeros_like(species),
            "ptr": torch.tensor([0, len(species)]),
            "head": torch.tensor([self.head]),
        }
        return self.model(data, compute_force=False)["node_energy"]
