"""NequIP as a potential."""

from __future__ import annotations

from typing import Any

from torch import nn

from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing.affine import Affine
from equifuse.dynamics.importing.allegro import Allegro
from equifuse.dynamics.importing.framework import Dense, Framework, sequence_of
from equifuse.dynamics.importing.gated import GatedLayer
from equifuse.dynamics.importing.reading import Neighbourhood, by_species, expect, read_harmonics
from equifuse.dynamics.importing.registry import imports
from equifuse.hosts.nequip import basis, layers_of, norm_of
from equifuse.o3.features import Features
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace


@imports("nequip.nn.GraphModel", "nequip.nn.CompileGraphModel")
def _either(model: Any, head: str | None) -> Framework:
    """Both architectures come wrapped in the same class."""
    kind = Allegro if hasattr(sequence_of(model), "allegro") else NequIP
    return kind(model, head)


class NequIP(Framework):
    def __init__(self, model: Any, head: str | None) -> None:
        layers = [name for name, _ in sequence_of(model).named_children() if name.endswith("_convnet")]
        others = ["type_embed", "spharm", "bessel_encode", "factor", "per_atom_energy_readout"]
        super().__init__(model, head, [*layers, *others])
        model = self.sequence
        types = expect(model, "type_embed", "nequip.nn.NodeTypeEmbed")
        if getattr(types, "do_categorical_graph_field_embed", False):
            raise UnsupportedModelError("its part type_embed reads more than the atoms' elements")
        self.embedding = by_species(types.embed_module.weight)
        self.harmonics = read_harmonics(model, "spharm.sh")
        self.bessel = expect(model, "bessel_encode", "nequip.nn.BesselEdgeLengthEncoding")
        self.factor = float(expect(model, "factor", "nequip.nn.ApplyFactor").factor)
        self.layers: Any = nn.ModuleList(self._layer(name) for name in layers)
        self.readout = Dense(expect(model, "per_atom_energy_readout", "nequip.nn.ScalarMLP"), "mlp_module")

    def _layer(self, name: str) -> GatedLayer:
        model, attributes = self.sequence, self.embedding.weight
        layer = expect(model, name, "nequip.nn.ConvNetLayer")
        block = expect(model, f"{name}.conv", "nequip.nn.InteractionBlock")
        product = expect(model, f"{name}.conv.tp_scatter", "nequip.nn.TensorProductScatter").tp
        norms = self.norms(norm_of(block), getattr(block, "scatter_norm_factor", None))
        count, skip = len(self.numbers), None
        irreps = block.linear_1.irreps_in, block.linear_1.irreps_out
        up = Affine(lambda x, z: block.linear_1(x) * norms[z], *irreps, count if len(norms.unique()) > 1 else 1)
        down = Affine.shared(block.linear_2, product.irreps_out, block.linear_2.irreps_out)
        if block.sc is not None:
            irreps = block.sc.irreps_in1, block.sc.irreps_out
            skip = Affine(lambda x, z: block.sc(x, attributes[z].expand(len(x), -1)), *irreps, count)
        return GatedLayer(up, layers_of(block, "edge_mlp"), product, down, skip, layer.equivariant_nonlin, layer.resnet)

    def learnt(self, around: Neighbourhood) -> Scalars:
        around = around._replace(basis=basis(self.bessel, around.basis)[0] * self.factor)
        x = Features.of(trace(self.embedding, around.species))
        for layer in self.layers:
            x = layer.of(x, around)
        return self.readout.of(x.scalars())
