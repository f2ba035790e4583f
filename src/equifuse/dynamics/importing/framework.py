"""What NequIP and Allegro share: their files, their constants and scales, and their pair potential."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from ase.data import atomic_numbers
from torch import Tensor, nn

from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing.affine import Affine
from equifuse.dynamics.importing.imported import Imported
from equifuse.dynamics.importing.reading import Neighbourhood, by_species, choose_head, expect
from equifuse.dynamics.importing.registry import opens
from equifuse.hosts import is_a, known
from equifuse.hosts.nequip import envelope, layers_of
from equifuse.o3.features import Features
from equifuse.o3.radial import constants, power
from equifuse.structures import Graph
from equifuse.tracing.indices import Edges, RowSpecies, stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace

# The screening function of Ziegler, Biersack and Littmark, in ångström, as LAMMPS and NequIP round it.
_SCREENING_WEIGHTS, _SCREENING_RATES = (0.02817, 0.28022, 0.50986, 0.18175), (0.20162, 0.4029, 0.94229, 3.1998)
_SCREENING_LENGTH, _SCREENING_EXPONENT = 0.4685, 0.23
_ENVELOPE_OWNERS = "nequip.nn.BesselEdgeLengthEncoding", "nequip.nn.AddRadialCutoffToData"


@opens(".nequip.zip", ".ckpt")
def _open(path: Path) -> nn.Module:
    """NequIP builds a model only once it has reseeded and reconfigured the process. It is told that this is done."""
    loader = import_module("nequip.model.saved_models.load_utils")
    as_if_done = patch.object(import_module("nequip.utils.global_state"), "_GLOBAL_STATE_INITIALIZED", True)
    with as_if_done, patch.dict(import_module("e3nn")._OPT_DEFAULTS):  # Building also leaves e3nn's jit_mode changed.
        return loader.load_saved_model(str(path.resolve()))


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
            self.maps.append(Affine.shared(layer, f"{inputs}x0e", f"{width}x0e"))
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


class Framework(Imported):
    """A model of NequIP's framework: ``scale · learnt + shift + pair potential``. A subclass reads the learnt part.

    The framework calls an edge's target its centre, and its vectors lead from there.
    """

    sequence: Any
    harmonics: Callable[[Features], Features]

    def __init__(self, model: Any, head: str | None, parts: Sequence[str]) -> None:
        choose_head("heads", head, [])
        sequence = sequence_of(model)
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
        shifts = _rescaled(sequence, 0.0, len(names))
        super().__init__(names, float(model.metadata["r_max"]), shifts)
        vars(self)["sequence"] = sequence  # It is no submodule, since the equation reads only some of its parts.
        self.scales = by_species(_rescaled(sequence, 1.0, len(names)) - shifts)

        inverses = sequence.edge_norm._rmax_recip.flatten()
        self.inverse_cutoff = float(inverses[0]) if len(inverses.unique()) == 1 else by_species(inverses)
        self.repulsion = None
        if hasattr(sequence, "pair_potential"):
            self.repulsion = expect(sequence, "pair_potential", "nequip.nn.ZBL")
            self.charges, self.coulomb = by_species(self.repulsion.atomic_numbers), float(self.repulsion._qqr2exesquare)
            # In older releases it has no cutoff function of its own, and uses the one that an earlier part computed.
            owners = (part for part in sequence.modules() if is_a(part, *_ENVELOPE_OWNERS))
            self.envelope_owner = self.repulsion if hasattr(self.repulsion, "cutoff") else next(owners)

    def learnt(self, around: Neighbourhood) -> Scalars:
        """Each atom's energy before its scale. The basis of ``around`` is the length over the pair's cutoff."""
        raise NotImplementedError

    def trace(self, species: RowSpecies, vectors: Features, edges: Edges) -> Scalars:
        lengths, inverse = vectors.norms(), self.inverse_cutoff
        fraction = lengths * (inverse if isinstance(inverse, float) else trace(inverse, pair_of(species, edges)))
        around = Neighbourhood(species, edges, stored(self.harmonics(-vectors)), fraction)
        energy = self.learnt(around) * trace(self.scales, species)
        if self.repulsion is None:
            return energy
        first, second = around.at_ends(self.charges)
        x = (power(first, _SCREENING_EXPONENT) + power(second, _SCREENING_EXPONENT)) * lengths / _SCREENING_LENGTH
        screening = ((-x * constants(_SCREENING_RATES)).apply("exp") * constants(_SCREENING_WEIGHTS)).sum()
        repulsion = first * second / lengths * screening * envelope(self.envelope_owner, fraction) * self.coulomb
        return energy + edges.target.sum(repulsion)

    def reference(self, graph: Graph) -> Tensor:
        data = {"pos": graph.positions, "atom_types": graph.species, "edge_index": graph.edges}
        return self.sequence(data)["atomic_energy"][:, 0]

    def norms(self, module: Any, factor: float | None = None) -> Tensor:
        """Each species' factor for its number of neighbours: from a module, or in older releases from one number."""
        factors = torch.ones(1, 1, dtype=torch.float64) if module is None else module.norm_const
        return factors.expand(len(self.numbers), 1) * (factor or 1.0)


def pair_of(species: RowSpecies, edges: Edges) -> RowSpecies:
    """The framework's type of each edge: the centre's species, then the neighbour's."""
    return edges.target.gather(species).pair(edges.source.gather(species))


def _rescaled(sequence: Any, energy: float, count: int) -> Tensor:
    """What the scale and shift of each species make of this energy."""
    module = sequence.per_type_energy_scale_shift
    data = {module.field: torch.full((count, 1), energy, dtype=torch.float64), "atom_types": torch.arange(count)}
    return module(data)[module.out_field][:, 0]
