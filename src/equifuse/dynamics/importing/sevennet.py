"""SevenNet as a potential."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing.affine import Affine
from equifuse.dynamics.importing.gated import GatedLayer
from equifuse.dynamics.importing.imported import Imported
from equifuse.dynamics.importing.reading import Neighbourhood, by_species, choose_head, expect, one_hot
from equifuse.dynamics.importing.registry import imports
from equifuse.hosts import is_a
from equifuse.hosts.sevenn import embedding
from equifuse.o3.features import Features
from equifuse.o3.irreps import as_irreps
from equifuse.structures import Graph
from equifuse.tracing.indices import Edges, RowSpecies, stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace

_ONCE = {
    *("edge_embedding", "onehot_idx_to_onehot", "one_hot_modality", "onehot_to_feature_x", "readout_FCN"),
    *("reduce_input_to_hidden", "reduce_hidden_to_energy", "rescale_atomic_energy", "reduce_total_enegy"),
    "force_output",
}
_IN_EACH_LAYER = {
    *("self_connection_intro", "self_interaction_1", "convolution", "self_interaction_2", "self_connection_outro"),
    "equivariant_gate",
}


@imports("sevenn.nn.AtomGraphSequential")
class SevenNet(Imported):
    """SevenNet's vectors lead from an edge's target. ``types`` holds its own number for each of our species."""

    model: Any

    def __init__(self, model: Any, head: str | None) -> None:
        for name, module in model.named_children():
            if name not in _ONCE and name.partition("_")[2] not in _IN_EACH_LAYER:
                raise UnsupportedModelError(f"its part {name} is a {type(module).__name__}")
            if is_a(module, "sevenn.nn.OnehotEmbedding"):
                module.register_forward_hook(_in_float64)
        model.set_is_batch_data(False)
        modalities = sorted(model.modal_map or (), key=lambda name: model.modal_map[name])
        modality = choose_head("modalities", head, modalities)
        types = torch.tensor([int(number) for number in model.type_map.values()])
        shifts = _rescaled(model, 0.0, types, modality)
        super().__init__(map(int, model.type_map), float(model.cutoff), shifts)
        vars(self)["model"] = model  # It is no submodule, since the equation reads only some of its parts.
        self.modality, self.types, self.type_count = modality, types, model.onehot_idx_to_onehot.num_classes
        self.scales = by_species(_rescaled(model, 1.0, types, modality) - shifts)

        self.edge_embedding = expect(model, "edge_embedding", "sevenn.nn.EdgeEmbedding")
        one_hots = torch.eye(self.type_count, dtype=torch.float64)[types]
        self.embedding = by_species(self._linear("onehot_to_feature_x")(one_hots))
        depth = sum(name.endswith("_convolution") for name, _ in model.named_children())
        self.layers: Any = nn.ModuleList(map(self._layer, range(depth)))
        self.readout: Any
        if hasattr(model, "readout_FCN"):
            self.readout = expect(model, "readout_FCN", "sevenn.nn.FCN_e3nn").fcn
        else:
            first, second = self._linear("reduce_input_to_hidden"), self._linear("reduce_hidden_to_energy")
            self.readout = Affine.shared(lambda x: second(first(x)), self.layers[-1].irreps_out, "1x0e")

    def _linear(self, name: str) -> Callable[[Tensor], Tensor]:
        """A linear layer, which may also read the modality."""
        module = expect(self.model, name, "sevenn.nn.IrrepsLinear")
        if module.num_modalities <= 1:
            return module.linear
        return lambda x: module.linear(torch.cat([x, one_hot(self.modality, module.num_modalities, len(x))], dim=1))

    def _layer(self, t: int) -> GatedLayer:
        model = self.model
        convolution = expect(model, f"{t}_convolution", "sevenn.nn.IrrepsConvolution")
        radial = expect(model, f"{t}_convolution.weight_nn", "e3nn.nn.FullyConnectedNet")
        product = expect(model, f"{t}_convolution.convolution", "e3nn.o3.TensorProduct")
        gate = expect(model, f"{t}_equivariant_gate", "sevenn.nn.EquivariantGate").gate
        first, second = self._linear(f"{t}_self_interaction_1"), self._linear(f"{t}_self_interaction_2")
        up = Affine.shared(first, product.irreps_in1, product.irreps_in1)
        down = Affine.shared(lambda x: second(x / convolution.denominator), product.irreps_out, gate.irreps_in)
        return GatedLayer(up, radial, product, down, self._skip(f"{t}_self_connection_intro"), gate)

    def _skip(self, name: str) -> Affine | None:
        if not hasattr(self.model, name):
            return None
        if is_a(module := getattr(self.model, name), "sevenn.nn.SelfConnectionLinearIntro"):
            return Affine.linear(module.linear)
        full = expect(self.model, name, "sevenn.nn.SelfConnectionIntro").fc_tensor_product

        def skip(x: Tensor, species: int) -> Tensor:
            return full(x, one_hot(int(self.types[species]), self.type_count, len(x)))

        return Affine(skip, full.irreps_in1, full.irreps_out, len(self.types))

    def trace(self, species: RowSpecies, vectors: Features, edges: Edges) -> Scalars:
        # A model without parity reads the same numbers as an even vector.
        outwards = Features(as_irreps(str(self.edge_embedding.spherical.irreps_in)), (-vectors).blocks)
        _, basis, harmonics = embedding(self.edge_embedding, outwards)
        around = Neighbourhood(species, edges, stored(harmonics), basis)
        x = Features.of(trace(self.embedding, species))
        for layer in self.layers:
            x = layer.of(x, around)
        energy = self.readout.of(x).scalars() if isinstance(self.readout, Affine) else trace(self.readout, x.scalars())
        return energy * trace(self.scales, species)

    def reference(self, graph: Graph) -> Tensor:
        data = {
            "x": self.types[graph.species],
            "edge_vec": graph.vectors,
            "edge_index": graph.edges,
            "modal_type": torch.tensor(self.modality),
        }
        for name, module in self.model.named_children():
            if name != "force_output":
                data = module(data)
        return data["atomic_energy"][:, 0]


def _rescaled(model: Any, energy: float, types: Tensor, modality: int) -> Tensor:
    """What the scale and shift of each type make of this energy."""
    module = model.rescale_atomic_energy
    data = {
        module.key_input: torch.full((len(types), 1), energy, dtype=torch.float64),
        "atom_type": types,
        "modal_type": torch.tensor(modality),
    }
    return module(data)[module.key_output][:, 0]


def _in_float64(module: Any, inputs: Any, data: dict[str, Tensor]) -> None:
    for key in filter(None, (module.key_output, module.key_additional_output)):
        data[key] = data[key].double()
