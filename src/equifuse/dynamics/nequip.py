"""NequIP as one equation, and what Allegro shares with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from ase.data import atomic_numbers
from torch import Tensor, nn

from equifuse.dynamics.affine import Affine, embedding, shared
from equifuse.dynamics.gated import GatedLayer
from equifuse.dynamics.neighbours import Pairs
from equifuse.dynamics.potential import Graph, Potential
from equifuse.dynamics.reading import UnsupportedModelError, choose, expect, path_sizes, read_harmonics, split_last
from equifuse.dynamics.tables import ONE_NUMBER, Group, Radial
from equifuse.hosts import is_a, known
from equifuse.hosts.nequip import layers_of
from equifuse.tracing.scalars import Scalars


class Dense(nn.Module):
    """A child that is a network of invariants. A linear map ``then`` is multiplied into its last layer."""

    def __init__(self, parent: Any, name: str, then: Callable[[Tensor], Tensor] = lambda y: y) -> None:
        super().__init__()
        self.maps: Any = nn.ModuleList()
        *hidden, last = layers_of(parent, name)
        width = parent.get_submodule(name).dims[0]
        layer: Any
        for layer in [*hidden[::2], lambda x: then(last(x))]:
            inputs, width = width, layer(torch.zeros(1, width, dtype=torch.float64)).shape[1]
            self.maps.append(shared(layer, f"{inputs}x0e", f"{width}x0e"))
        self.activations = [known(layer) for layer in hidden[1::2]]

    def of(self, x: Scalars) -> Scalars:
        for layer, activation in zip(self.maps, [*self.activations, "identity"], strict=True):
            x = layer.of(x).scalars().apply(activation)
        return x


def sequence_of(model: nn.Module) -> Any:
    """The modules that compute the energy."""
    for module in model.modules():
        if is_a(module, "nequip.nn.SequentialGraphNetwork"):
            return module
    raise UnsupportedModelError("it holds no SequentialGraphNetwork")


class Framework(Potential):
    """A model of NequIP's framework: ``scale · learnt + shift + pair potential``. A subclass reads the learnt part."""

    def __init__(self, model: Any, head: str | None, parts: Sequence[str]) -> None:
        super().__init__()
        choose("heads", head, [])
        vars(self)["model"] = sequence = sequence_of(model)
        common = ("edge_norm", "per_type_energy_scale_shift", "cutoff", "pair_potential", "total_energy_sum")
        for name, module in sequence.named_children():
            if name not in (*parts, *common):
                raise UnsupportedModelError(f"its part {name} is a {type(module).__name__}")
        for module in model.modules():
            for name in {"_output_dtype", "model_dtype"} & vars(module).keys():
                setattr(module, name, torch.float64)
        names = model.metadata["type_names"].split()
        if strangers := [name for name in names if name not in atomic_numbers]:
            raise UnsupportedModelError(f"its type names {strangers} are not chemical symbols")
        self.cutoff, self.numbers = float(model.metadata["r_max"]), [atomic_numbers[name] for name in names]
        self.types = torch.arange(len(names))
        self.offsets = self._rescaled(0.0)
        self.scales = embedding((self._rescaled(1.0) - self.offsets)[:, None])
        self.repels = hasattr(sequence, "pair_potential")

    def _rescaled(self, energy: float) -> Tensor:
        module = self.model.per_type_energy_scale_shift
        data = {module.field: torch.full((len(self.types), 1), energy, dtype=torch.float64), "atom_types": self.types}
        return module(data)[module.out_field][:, 0]

    def set_radial(
        self, names: Sequence[str], hidden: Callable[[Tensor], list[Tensor]], groups: Sequence[Group], by_pair: bool
    ) -> None:
        """The modules of these ``names`` embed an edge, and ``hidden`` takes it from there."""
        model = self.model
        names = ["edge_norm", *names, *(name for name in ("cutoff", "pair_potential") if hasattr(model, name))]
        reach = (1 / model.edge_norm._rmax_recip).expand(len(self.types) ** 2).view(len(self.types), -1)

        def functions(lengths: Tensor, senders: Tensor, receivers: Tensor) -> list[Tensor]:
            # Each edge has two atoms of its own, so that a sum into receivers is the edge's term.
            data = {
                "edge_vectors": nn.functional.pad(lengths, (0, 2)),
                "edge_lengths": lengths,
                "edge_index": torch.arange(2 * len(lengths)).view(2, -1),
                "atom_types": torch.cat([receivers, senders]),
                "pos": lengths.new_zeros(2 * len(lengths), 3),
            }
            for name in names:
                data = getattr(model, name)(data)
            return hidden(data["edge_embedding"]) + ([data["atomic_energy"][: len(lengths)]] if self.repels else [])

        by_pair = by_pair or self.repels or bool(reach.unique().numel() > 1)
        self.radial = Radial(
            functions,
            [*groups, *[ONE_NUMBER] * self.repels],
            "ordered" if by_pair else "none",
            lambda sender, receiver: [float(reach[receiver, sender])],
        )

    def learnt(self, graph: Graph) -> Scalars:
        raise NotImplementedError

    def energies(self, graph: Graph) -> Scalars:
        energy = self.learnt(graph) * self.scales.of(None, graph.species).scalars()
        return energy + graph.total(len(graph.radial) - 1) if self.repels else energy

    def reference(self, positions: Tensor, species: Tensor, pairs: Pairs) -> Tensor:
        data = {"pos": positions, "atom_types": species, "edge_index": torch.stack([pairs.receivers, pairs.senders])}
        return self.model(data)["atomic_energy"][:, 0]

    def norms(self, module: Any) -> Tensor:
        """Each species' factor for its number of neighbours."""
        return module.norm_const.expand(len(self.types), 1)


class NequIP(Framework):
    def __init__(self, model: Any, head: str | None) -> None:
        layers = [name for name, _ in sequence_of(model).named_children() if name.endswith("_convnet")]
        embeds = ["bessel_encode", "factor"]
        super().__init__(model, head, ["type_embed", "spharm", *embeds, *layers, "per_atom_energy_readout"])
        model = self.model
        types = expect(model, "type_embed", "nequip.nn.NodeTypeEmbed")
        if getattr(types, "do_categorical_graph_field_embed", False):
            raise UnsupportedModelError("its part type_embed reads more than the atoms' elements")
        self.attributes = types.embed_module(self.types)
        self.embedding = embedding(self.attributes)
        self.harmonics = read_harmonics(model, "spharm.sh")
        self.layers: Any = nn.ModuleList(self._layer(name) for name in layers)
        self.readout = Dense(expect(model, "per_atom_energy_readout", "nequip.nn.ScalarMLP"), "mlp_module")
        bodies, groups = [], []
        for name, layer in zip(layers, self.layers, strict=True):
            block = getattr(model, name).conv
            body, group = split_last(layers_of(block, "edge_mlp"), block.edge_mlp.dims[0], path_sizes(layer.product))
            bodies.append(body)
            groups.append(group)
        self.set_radial(embeds, lambda basis: [body(basis) for body in bodies], groups, by_pair=False)

    def _layer(self, name: str) -> GatedLayer:
        model = self.model
        layer = expect(model, name, "nequip.nn.ConvNetLayer")
        block = expect(model, f"{name}.conv", "nequip.nn.InteractionBlock")
        product = expect(model, f"{name}.conv.tp_scatter", "nequip.nn.TensorProductScatter").tp
        norms, count, skip = self.norms(block.avg_num_neighbors_norm), len(self.types), None
        irreps = block.linear_1.irreps_in, block.linear_1.irreps_out
        up = Affine(lambda x, z: block.linear_1(x) * norms[z], *irreps, count if len(norms.unique()) > 1 else 1)
        down = shared(block.linear_2, product.irreps_out, block.linear_2.irreps_out)
        if block.sc is not None:
            irreps = block.sc.irreps_in1, block.sc.irreps_out
            skip = Affine(lambda x, z: block.sc(x, self.attributes[z].expand(len(x), -1)), *irreps, count)
        return GatedLayer(up, product, down, skip, layer.equivariant_nonlin, layer.resnet)

    def learnt(self, graph: Graph) -> Scalars:
        x = self.embedding.of(None, graph.species)
        for group, layer in enumerate(self.layers):
            x = layer.of(x, graph, group)
        return self.readout.of(x.scalars())
