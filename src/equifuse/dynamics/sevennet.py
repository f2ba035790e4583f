"""SevenNet as one equation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.dynamics.affine import Affine, embedding, linear, one_hot, shared
from equifuse.dynamics.gated import GatedLayer
from equifuse.dynamics.neighbours import Pairs
from equifuse.dynamics.potential import Graph, Potential
from equifuse.dynamics.reading import UnsupportedModelError, choose, expect, path_sizes, read_harmonics, split_last
from equifuse.dynamics.tables import Radial
from equifuse.hosts import is_a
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


class SevenNet(Potential):
    def __init__(self, model: Any, head: str | None) -> None:
        super().__init__()
        vars(self)["model"] = model
        for name, module in model.named_children():
            if name not in _ONCE and name.partition("_")[2] not in _IN_EACH_LAYER:
                raise UnsupportedModelError(f"its part {name} is a {type(module).__name__}")
            if is_a(module, "sevenn.nn.OnehotEmbedding"):
                module.register_forward_hook(_in_float64)
        model.set_is_batch_data(False)
        modalities = sorted(model.modal_map or (), key=lambda name: model.modal_map[name])
        self.modality = choose("modalities", head, modalities)
        self.cutoff, count = float(model.cutoff), model.onehot_idx_to_onehot.num_classes
        numbers = {int(species): int(number) for number, species in model.type_map.items()}
        self.numbers = [numbers.get(species, -1) for species in range(count)]
        edges = expect(model, "edge_embedding", "sevenn.nn.EdgeEmbedding")
        self.harmonics = read_harmonics(model, "edge_embedding.spherical.sph")
        self.embedding = embedding(self._linear("onehot_to_feature_x")(torch.eye(count, dtype=torch.float64)))

        depth = sum(name.endswith("_convolution") for name, _ in model.named_children())
        self.layers: Any = nn.ModuleList(self._layer(t, count) for t in range(depth))
        networks = [getattr(model, f"{t}_convolution").weight_nn for t in range(depth)]
        bodies, groups = zip(
            *(
                split_last(list(network), network.hs[0], path_sizes(layer.product))
                for network, layer in zip(networks, self.layers, strict=True)
            ),
            strict=True,
        )

        def hidden(lengths: Tensor, senders: Tensor, receivers: Tensor) -> list[Tensor]:
            basis = edges.basis_function(lengths[:, 0]) * edges.cutoff_function(lengths)
            return [body(basis) for body in bodies]

        breaks = [edges.cutoff_function.r_on] if hasattr(edges.cutoff_function, "r_on") else []
        self.radial = Radial(hidden, groups, breaks=lambda *_: breaks)

        self.readout: Any
        if hasattr(model, "readout_FCN"):
            self.readout = expect(model, "readout_FCN", "sevenn.nn.FCN_e3nn").fcn
        else:
            first, second = self._linear("reduce_input_to_hidden"), self._linear("reduce_hidden_to_energy")
            self.readout = shared(lambda x: second(first(x)), self.layers[-1].irreps_out, "1x0e")
        self.offsets = self._rescaled(0.0, count)
        self.scales = embedding((self._rescaled(1.0, count) - self.offsets)[:, None])

    def _linear(self, name: str) -> Callable[[Tensor], Tensor]:
        """A linear layer, which may also read the modality."""
        module = expect(self.model, name, "sevenn.nn.IrrepsLinear")
        if module.num_modalities <= 1:
            return module.linear
        return lambda x: module.linear(torch.cat([x, one_hot(self.modality, module.num_modalities, len(x))], dim=1))

    def _layer(self, t: int, count: int) -> GatedLayer:
        model = self.model
        convolution = expect(model, f"{t}_convolution", "sevenn.nn.IrrepsConvolution")
        product = expect(model, f"{t}_convolution.convolution", "e3nn.o3.TensorProduct")
        gate = expect(model, f"{t}_equivariant_gate", "sevenn.nn.EquivariantGate").gate
        first, second = self._linear(f"{t}_self_interaction_1"), self._linear(f"{t}_self_interaction_2")
        up = shared(first, product.irreps_in1, product.irreps_in1)
        down = shared(lambda x: second(x / convolution.denominator), product.irreps_out, gate.irreps_in)
        name, skip = f"{t}_self_connection_intro", None
        if is_a(getattr(model, name, None), "sevenn.nn.SelfConnectionLinearIntro"):
            skip = linear(getattr(model, name).linear)
        elif hasattr(model, name):
            full = expect(model, name, "sevenn.nn.SelfConnectionIntro").fc_tensor_product
            skip = Affine(lambda x, z: full(x, one_hot(z, count, len(x))), full.irreps_in1, full.irreps_out, count)
        return GatedLayer(up, product, down, skip, gate)

    def _rescaled(self, energy: float, count: int) -> Tensor:
        module = self.model.rescale_atomic_energy
        data = {
            module.key_input: torch.full((count, 1), energy, dtype=torch.float64),
            "atom_type": torch.arange(count),
            "modal_type": torch.tensor(self.modality),
        }
        return module(data)[module.key_output][:, 0]

    def energies(self, graph: Graph) -> Scalars:
        x = self.embedding.of(None, graph.species)
        for group, layer in enumerate(self.layers):
            x = layer.of(x, graph, group)
        energy = self.readout.of(x).scalars() if isinstance(self.readout, Affine) else trace(self.readout, x.scalars())
        return energy * self.scales.of(None, graph.species).scalars()

    def reference(self, positions: Tensor, species: Tensor, pairs: Pairs) -> Tensor:
        data = {
            "x": species,
            "edge_vec": pairs.vectors,
            "edge_index": torch.stack([pairs.receivers, pairs.senders]),
            "modal_type": torch.tensor(self.modality),
        }
        for name, module in self.model.named_children():
            if name != "force_output":
                data = module(data)
        return data["atomic_energy"][:, 0]


def _in_float64(module: Any, inputs: Any, data: dict[str, Tensor]) -> None:
    for key in filter(None, (module.key_output, module.key_additional_output)):
        data[key] = data[key].double()
