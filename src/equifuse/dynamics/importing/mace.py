"""MACE as a potential."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing.affine import Affine
from equifuse.dynamics.importing.imported import Imported
from equifuse.dynamics.importing.reading import Neighbourhood, by_species, choose_head, expect, one_hot, read_harmonics
from equifuse.dynamics.importing.registry import imports
from equifuse.hosts import is_a
from equifuse.hosts.e3nn import term_activations
from equifuse.hosts.mace.interactions import through_gate
from equifuse.hosts.mace.products import contraction
from equifuse.hosts.mace.radial import embedding, repulsion
from equifuse.o3.features import Features
from equifuse.o3.radial import radial_network
from equifuse.potential import Info
from equifuse.structures import Graph
from equifuse.tracing.indices import Edges, RowSpecies, stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace

_PLAIN = [f"mace.modules.RealAgnostic{kind}InteractionBlock" for kind in ("", "Density")]
_RESIDUAL = [f"mace.modules.RealAgnostic{kind}ResidualInteractionBlock" for kind in ("", "Density")]
_OLDEST = "0.3.7"
_GATE = "mace.modules.GatedEquivariantBlock"
_READOUTS = [f"mace.modules.{kind}ReadoutBlock" for kind in ("Linear", "NonLinear", "NonLinearBias")]
# The key in ``atoms.info`` from which MACE's calculator takes a feature, and the value that it assumes without one.
_KNOWN_FEATURES = {"total_charge": ("charge", 0), "total_spin": ("spin", 1)}


def _layers(block: nn.Module, name: str) -> nn.ModuleList:
    network = expect(block, name, "e3nn.nn.FullyConnectedNet", "mace.modules.RadialMLP")
    return nn.ModuleList(getattr(network, "net", network))


class _Interaction(nn.Module):
    """``down(Σ_sources up(x) ⊗ harmonics · radial(basis)) / (density + 1)``, and a skip connection."""

    def __init__(self, block: Any, count: int) -> None:
        super().__init__()
        self.up, self.product = Affine.linear(block.linear_up), expect(block, "conv_tp", "e3nn.o3.TensorProduct")
        self.radial = _layers(block, "conv_tp_weights")
        self.density = _layers(block, "density_fn") if hasattr(block, "density_fn") else None
        self.read(block, count)

    def read(self, block: Any, count: int) -> None:
        def skip(x: Tensor, species: int) -> Tensor:
            return block.skip_tp(x, one_hot(species, count, len(x)))

        factor = 1 / float(block.avg_num_neighbors) if self.density is None else 1.0
        if is_a(block, *_RESIDUAL):
            self.down = Affine.linear(block.linear, factor)
            self.skip = Affine(skip, block.skip_tp.irreps_in1, block.skip_tp.irreps_out, count)
        else:
            irreps = block.linear.irreps_in, block.skip_tp.irreps_out
            self.down = Affine(lambda x, species: skip(block.linear(x), species) * factor, *irreps, count)

    def of(self, x: Features, around: Neighbourhood, envelope: Scalars | float) -> tuple[Features, Features | None]:
        """The message and the skip connection. ``envelope`` is the cutoff function, unless the basis holds it."""
        # Between programs of their own, the derivative of a contraction does not repeat the linear maps.
        y = stored(self.down.of(self.messages(self.up.of(x), around, envelope), around.species))
        if self.density is not None:
            y = y / (self.total_density(around, envelope) + 1)
        return y, self.skip.of(x, around.species) if hasattr(self, "skip") else None

    def messages(self, x: Features, around: Neighbourhood, envelope: Scalars | float) -> Features:
        return around.convolve(self.product, x, radial_network(self.radial, around.basis) * envelope)

    def total_density(self, around: Neighbourhood, envelope: Scalars | float) -> Scalars:
        assert self.density is not None
        return around.edges.target.sum((radial_network(self.density, around.basis) ** 2).apply("tanh") * envelope)


class _NonLinearInteraction(_Interaction):
    """``out(gate(down(messages) / (β density + α) + residual(x)))``. Its radial networks read both species too."""

    def read(self, block: Any, count: int) -> None:
        self.down, self.out, self.skip = map(Affine.linear, (block.linear_1, block.linear_2, block.skip_tp))
        self.residual = Affine.linear(block.linear_res)
        self.gate = expect(block, "equivariant_nonlin", _GATE, "e3nn.nn.Gate")
        self.alpha, self.beta = float(block.alpha), float(block.beta)
        identity = torch.eye(count, dtype=torch.float64)
        self.sources = by_species(block.source_embedding(identity))
        self.targets = by_species(block.target_embedding(identity))

    def of(self, x: Features, around: Neighbourhood, envelope: Scalars | float) -> tuple[Features, Features | None]:
        ends = around.at_ends(self.sources)[0], around.at_ends(self.targets)[1]
        around = around._replace(basis=Scalars.concat([around.basis, *ends]))
        up = self.up.of(x)
        y = self.down.of(self.messages(up, around, envelope))
        y = y / (self.total_density(around, envelope) * self.beta + self.alpha) + self.residual.of(up)
        y = through_gate(self.gate, y) if is_a(self.gate, _GATE) else trace(self.gate, y)
        return stored(self.out.of(y)), self.skip.of(x)


class _AttentionInteraction(_Interaction):
    """Its radial network also reads invariants of the features at both ends."""

    def read(self, block: Any, count: int) -> None:
        self.down = Affine.linear(block.linear, 1 / float(block.avg_num_neighbors))
        self.skip, self.invariants = Affine.linear(block.skip_linear), Affine.linear(block.linear_down)

    def of(self, x: Features, around: Neighbourhood, envelope: Scalars | float) -> tuple[Features, Features | None]:
        invariants = self.invariants.of(x).scalars()
        ends = around.edges.source.gather(invariants), around.edges.target.gather(invariants)
        return super().of(x, around._replace(basis=Scalars.concat([around.basis, *ends])), envelope)


_INTERACTIONS = {
    **dict.fromkeys(_PLAIN + _RESIDUAL, _Interaction),
    "mace.modules.RealAgnosticResidualNonLinearInteractionBlock": _NonLinearInteraction,
    "mace.modules.RealAgnosticAttResidualInteractionBlock": _AttentionInteraction,
}


class _Readout(nn.Module):
    """One head of a readout: linear maps with an activation between each two."""

    def __init__(self, block: Any, head: int) -> None:
        super().__init__()
        names = ("linear", "linear_1", "linear_mid", "linear_2")
        *inner, last = [getattr(block, name) for name in names if hasattr(block, name)]
        heads = getattr(block, "num_heads", 1)

        def masked(x: Tensor) -> Tensor:
            return x * (torch.arange(x.shape[1]) // (x.shape[1] // heads) == head) if heads > 1 else x

        self.inner = nn.ModuleList(map(Affine.linear, inner[:1]))
        if len(inner) > 1:
            self.inner.append(Affine.shared(lambda x: inner[1](masked(x)), inner[1].irreps_in, inner[1].irreps_out))
        self.activation = block.non_linearity if inner else None
        self.last = Affine.shared(lambda x: last(masked(x))[:, head : head + 1], last.irreps_in, "1x0e")

    def of(self, x: Features) -> Scalars:
        layer: Any
        for layer in self.inner:
            x = term_activations(self, "activation")(layer.of(x))
        return self.last.of(x).scalars()


@imports("mace.modules.MACE", "mace.modules.ScaleShiftMACE")
class Mace(Imported):
    """Any MACE, for one of its heads.

    Args:
        info_keys: as in MACE's calculator, the key in ``atoms.info`` of each feature that the model embeds.
    """

    def __init__(self, model: Any, head: str | None, info_keys: Mapping[str, str] | None = None) -> None:
        if TorchVersion(import_module("mace").__version__) < _OLDEST:
            raise UnsupportedModelError(f"the installed MACE is older than {_OLDEST}. A later one opens the same files")
        self.inputs_by_feature = _structure_inputs(model, info_keys or {})
        heads = list(getattr(model, "heads", None) or [])
        default = next((name for name in heads if name.lower() == "default"), None)
        number = choose_head("heads", default if head is None else head, heads)
        count = len(model.atomic_numbers)
        identity = torch.eye(count, dtype=torch.float64)
        shift, unit = 0.0, 1.0  # What the energies 0 and 1 become.
        if hasattr(model, "scale_shift"):
            shift, unit = model.scale_shift(torch.tensor([0.0, 1.0], dtype=torch.float64), torch.tensor(number))
        constants = model.atomic_energies_fn(identity)[:, number] + shift
        super().__init__(
            model.atomic_numbers.tolist(), float(model.r_max), constants, **dict(self.inputs_by_feature.values())
        )
        vars(self)["model"] = model  # It is no submodule, since the equation reads only some of its parts.
        self.head, self.scale = number, float(unit - shift)

        self.harmonics = read_harmonics(model, "spherical_harmonics")
        self.embedding = by_species(model.node_embedding(identity))
        self._read_joint_embedding(model)
        self._read_radial(model)
        self.interactions: Any = nn.ModuleList()
        self.contractions: Any = nn.ModuleList()
        self.mixes: Any = nn.ModuleList()
        for i in range(len(model.interactions)):
            block = expect(model, f"interactions.{i}", *_INTERACTIONS)
            kind = next(kind for name, kind in _INTERACTIONS.items() if is_a(block, name))
            self.interactions.append(kind(block, count))
            product = expect(model, f"products.{i}", "mace.modules.EquivariantProductBasisBlock")
            self.contractions.append(expect(product, "symmetric_contractions", "mace.modules.SymmetricContraction"))
            self.mixes.append(Affine.linear(product.linear))
        readouts = [expect(model, f"readouts.{i}", *_READOUTS) for i in range(len(model.readouts))]
        self.readouts: Any = nn.ModuleList(_Readout(block, number) for block in readouts)

    def _read_joint_embedding(self, model: Any) -> None:
        self.joint: Any = None
        self.joint_readout = None
        if self.inputs_by_feature:
            self.joint = expect(model, "joint_embedding", "mace.modules.GenericJointEmbedding")
            if hasattr(model, "embedding_readout"):
                self.joint_readout = _Readout(expect(model, "embedding_readout", *_READOUTS), self.head)

    def input_names(self) -> list[str]:
        return ["species", "vectors", "edges", *(name for name, _ in self.inputs_by_feature.values())]

    def _read_radial(self, model: Any) -> None:
        self.radial_embedding = expect(model, "radial_embedding", "mace.modules.RadialEmbeddingBlock")
        transform = getattr(self.radial_embedding, "distance_transform", None)
        self.radii = None if transform is None else by_species(transform.covalent_radii[model.atomic_numbers])
        self.repulsion = None
        if hasattr(model, "pair_repulsion"):
            self.repulsion = expect(model, "pair_repulsion_fn", "mace.modules.ZBLBasis")
            self.charges = by_species(model.atomic_numbers)
            self.repulsion_radii = by_species(self.repulsion.covalent_radii[model.atomic_numbers])

    def trace(self, species: RowSpecies, vectors: Features, edges: Edges, *info: RowSpecies | Scalars) -> Scalars:
        lengths = vectors.norms()
        around = Neighbourhood(species, edges, stored(self.harmonics(vectors)), lengths)
        radii = None if self.radii is None else _total(around.at_ends(self.radii))
        basis, envelope = embedding(self.radial_embedding, lengths, radii)
        around = around._replace(basis=basis)

        x = Features.of(trace(self.embedding, species))
        if info:
            embedders = [self.joint.embedders[feature] for feature in self.inputs_by_feature]
            x += trace(self.joint.project, Scalars.concat(list(map(trace, embedders, info))))
        unscaled = 0.0 if self.joint_readout is None else self.joint_readout.of(x)
        layers = []
        for i, interaction in enumerate(self.interactions):
            y, skip = interaction.of(x, around, 1.0 if envelope is None else envelope)
            product = vars(self)["model"].products[i]
            chooser = None if getattr(product, "use_agnostic_product", False) else species
            x = self.mixes[i].of(stored(contraction(self.contractions[i], y, chooser)))
            if skip is not None and product.use_sc:
                x = x + skip
            layers.append(x)
        terms = [readout.of(x) for readout, x in zip(self.readouts, layers[-len(self.readouts) :], strict=True)]
        if self.repulsion is not None:
            radii = _total(around.at_ends(self.repulsion_radii))
            terms.append(edges.target.sum(repulsion(self.repulsion, lengths, around.at_ends(self.charges), radii)))
        return sum(terms[1:], terms[0]) * self.scale + unscaled

    def reference(self, graph: Graph) -> Tensor:
        shifts = torch.zeros_like(graph.vectors)
        data = {
            "positions": graph.positions,
            "node_attrs": nn.functional.one_hot(graph.species, len(self.numbers)).double(),
            "edge_index": graph.edges,
            "shifts": shifts,
            "unit_shifts": shifts,
            "cell": graph.cells[0],
            "batch": graph.batch,
            "ptr": torch.tensor([0, len(graph.species)]),
            "head": torch.tensor([self.head]),
        }
        for feature, (name, entry) in self.inputs_by_feature.items():
            value = entry.decode(graph.info[f"{name}, encoded"].item())
            data[feature] = torch.tensor([value], dtype=torch.float64)
        # MACE leaves the energy of the embedding out of the atoms' energies.
        return vars(self)["model"](data, compute_force=False)["energy" if self.joint_readout else "node_energy"]


def _structure_inputs(model: Any, info_keys: Mapping[str, str]) -> dict[str, tuple[str, Info]]:
    """For each feature that the model embeds, such as ``total_charge``, the name and description of its input."""
    specs = model.joint_embedding.specs if hasattr(model, "joint_embedding") else {}
    inputs = {}
    for feature, spec in specs.items():
        if spec["per"] != "graph" or spec.get("in_dim", 1) != 1:
            raise UnsupportedModelError(f"it embeds {feature}, which is not one number for the whole structure")
        name, default = _KNOWN_FEATURES.get(feature, (feature, None))
        key = info_keys.get(feature, name if feature in _KNOWN_FEATURES else spec.get("key", name))
        choices = None
        if spec["type"] == "categorical":
            choices = range(-spec.get("offset", 0), spec["num_classes"] - spec.get("offset", 0))
        inputs[feature] = name, Info(default if choices is None or default in choices else None, choices, key)
    return inputs


def _total(ends: tuple[Scalars, Scalars]) -> Scalars:
    return ends[0] + ends[1]
