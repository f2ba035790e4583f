"""The base class of force fields: from atoms to their energies, with forces and stress derived."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from equifuse import o3
from equifuse.block import Block
from equifuse.structures import Graph
from equifuse.structures.elements import Element, atomic_number, atomic_numbers_of, symbols_of
from equifuse.structures.graph import Names
from equifuse.tracing.features import Features, Layout
from equifuse.tracing.indices import Batch, EdgeIndex, Index, Species
from equifuse.tracing.options import check_positive
from equifuse.tracing.rules import Equation
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.state import current

if TYPE_CHECKING:
    from ase import Atoms

InfoValue = float | str

CLOSEST = 1e-6  # Å. Atoms that are closer coincide.

_ALWAYS = ["species", "vectors", "edges"]


@dataclass(frozen=True)
class Info:
    """An input that belongs to a whole structure, such as its charge. ASE supplies it from ``atoms.info``.

    In ``trace`` every atom has it: as one scalar, or with ``choices`` as the index that an ``nn.Embedding`` reads.

    Args:
        default: the value of a structure that gives none. Without a default, every structure must give one.
        choices: the only values allowed, such as ``range(-2, 3)`` or ``["pbe", "r2scan"]``.
        key: its name in ``atoms.info``, if that is not the input's own name.
    """

    default: InfoValue | None = None
    choices: Sequence[InfoValue] | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        if self.choices is not None:
            object.__setattr__(self, "choices", tuple(self.choices))
            if not self.choices or len(set(self.choices)) < len(self.choices):
                raise ValueError(f"The choices must be one or more, each named once, but got {self.choices}.")
        if self.default is not None:
            self.encode(self.default)

    @property
    def layout(self) -> Layout:
        """The layout in which ``trace`` gets this input."""
        return ScalarLayout(1) if self.choices is None else Species(len(self.choices))

    def encode(self, value: object) -> float:
        """The number that the network reads: the value itself, or its position among the choices."""
        name = self.key or "The value"
        if hasattr(value, "item") and hasattr(value, "shape") and math.prod(value.shape) == 1:
            value = value.item()
        if self.choices is None:
            if not isinstance(value, Real) or not math.isfinite(value):
                raise ValueError(f"{name} must be one finite number, but got {value!r}.")
            return float(value)
        if not isinstance(value, Real | str) or value not in self.choices:
            shown = self.choices if len(self.choices) <= 8 else (*self.choices[:3], "...", self.choices[-1])
            raise ValueError(f"{name} must be one of {', '.join(map(str, shown))}, but got {value!r}.")
        return self.choices.index(value)

    def decode(self, number: float) -> InfoValue:
        """The value that :meth:`encode` turns into this number."""
        return number if self.choices is None else self.choices[int(number)]


class Prediction(NamedTuple):
    """What a potential gives for a batch of structures, in eV and Å.

    Attributes:
        energy: ``(structures,)``, in float64.
        energies: ``(atoms,)``, in float64.
        forces: ``(atoms, 3)``.
        stress: ``(structures, 3, 3)``, with ASE's sign. It is zero for a cell that has no volume.
    """

    energy: Tensor
    energies: Tensor
    forces: Tensor
    stress: Tensor


class Potential(Block):
    """A force field. Write ``trace(species, vectors, edges)``, which gives each atom's energy in eV.

    ``vectors`` lead from each edge's source to its target, in Å, and every pair of neighbours has an edge in both
    directions. After those three, ``trace`` may name its :class:`Info` inputs, ``batch`` and ``reverse``.

    ``potential(graph)`` gives a :class:`Prediction` to train on, and ``equifuse.ase.Calculator(potential)`` runs it.

    Args:
        elements: symbols or atomic numbers. An atom's species is its element's position here.
        cutoff: in Å. A pair's contribution must fall smoothly to zero at this distance.
        energies: a constant energy for each element, as a dictionary or in the order of ``elements``. These are added
            in float64, and are part of the state dict.
        info: the inputs for a whole structure, by name.
    """

    #: Whether steps that make forces jump are refused: plain norms of features, and pairs that count at the cutoff.
    must_be_smooth = True
    #: Whether the weights that :meth:`prepare` writes hold for that one composition only.
    needs_composition = False

    def __init__(
        self,
        elements: Iterable[Element],
        cutoff: float,
        energies: Mapping[Element, float] | Iterable[float] | None = None,
        **info: Info,
    ) -> None:
        numbers = atomic_numbers_of(elements)
        offered: dict[str, Layout] = {
            "species": Species(len(numbers)),
            "vectors": o3.Layout("1o", rows="edges"),
            "edges": EdgeIndex(),
            "batch": Batch(),
            "reverse": Index(rows="edges", into="edges"),
        }
        for name, entry in info.items():
            if not isinstance(entry, Info) or name in offered:
                raise TypeError(f"Declare a structure's input as charge=equifuse.Info(...), but got {name}={entry!r}.")
            offered[name] = entry.layout
        names = self.input_names()
        if names[:3] != _ALWAYS or not set(info) <= set(names) <= set(offered):
            raise TypeError(
                f"{type(self).__name__}.trace must take {', '.join([*_ALWAYS, *info])}, and may also take batch and "
                f"reverse, but it takes {', '.join(names)}."
            )
        super().__init__(**{name: offered[name] for name in names})
        self.numbers = numbers
        self.cutoff = check_positive("cutoff", cutoff)
        self.info = {name: replace(entry, key=entry.key or name) for name, entry in info.items()}
        self.constants = _constants(energies, numbers)  # Not a buffer, which `.float()` would round.

    def input_names(self) -> list[str]:
        """The inputs of ``trace``, in order. Override this if its signature does not name them."""
        return list(inspect.signature(self.trace).parameters)

    @property
    def elements(self) -> list[str]:
        """The symbols of the elements, in the order of the species."""
        return symbols_of(self.numbers)

    def prepare(self, counts: Tensor, info: Mapping[str, InfoValue]) -> None:
        """Override this to compute weights only once they are needed, by writing to buffers in place.

        ``counts`` holds a structure's number of atoms of each species, and ``info`` its inputs. It is called at least
        whenever a structure has a new element or new info, and with ``needs_composition``, for every new composition.
        """

    def lone_energy(self, number: int, info: Mapping[str, InfoValue]) -> float | None:
        """The energy of a single atom outside a periodic cell, or ``None`` to let the network compute it.

        Override this in a model that looks such energies up. Only the calculator calls it.
        """
        return None

    def graph(self, structures: Atoms | Iterable[Atoms], *, info: Names = (), arrays: Names = ()) -> Graph:
        """The :class:`Graph` that this potential reads. ``info`` and ``arrays`` name labels to keep in it."""
        from ase import Atoms

        structures = [structures] if isinstance(structures, Atoms) else list(structures)
        weights = (x for x in chain(self.parameters(), self.buffers()) if x.is_floating_point())
        dtype = next(weights, torch.empty(0)).dtype
        graph = Graph.of(structures, self.numbers, self.cutoff, info=info, arrays=arrays, dtype=dtype)
        _refuse_coincident(graph)
        values = [self.info_of(atoms.info) for atoms in structures]
        for name, entry in self.info.items():
            numbers = [entry.encode(value[name]) for value in values]
            graph.info[_encoded(name)] = torch.tensor(numbers, dtype=torch.float64)
        return graph

    def info_of(self, given: Mapping[str, Any]) -> dict[str, InfoValue]:
        """The value of each :class:`Info` input, from a structure's ``atoms.info``."""
        values = {}
        for name, entry in self.info.items():
            value = given.get(str(entry.key), entry.default)
            if value is None:
                raise ValueError(f"This model needs atoms.info[{entry.key!r}], and the structure has none.")
            values[name] = entry.decode(entry.encode(value))
        return values

    def inputs(self, graph: Graph) -> list[Tensor]:
        """The tensors that ``trace`` reads, in its order."""
        if graph.elements != self.numbers:
            raise ValueError(f"The graph's elements are {symbols_of(graph.elements)}, not {self.elements}.")
        if graph.onsite or graph.cutoff != self.cutoff:
            found = "several cutoffs" if graph.cutoff is None else f"a cutoff of {graph.cutoff} Å"
            raise ValueError(
                f"{type(self).__name__} reads the pairs of atoms within {self.cutoff} Å, but this graph has "
                f"{'onsite edges' if graph.onsite else found}. Build it with potential.graph(structures)."
            )
        tensors = []
        for name in self.layouts:
            if name not in self.info:
                tensors.append(getattr(graph, name))
            elif _encoded(name) not in graph.info:
                raise ValueError(f"This graph lacks the input {name}. Build it with potential.graph(structures).")
            elif self.info[name].choices is None:
                tensors.append(graph.info[_encoded(name)][graph.batch, None].to(graph.vectors.dtype))
            else:
                tensors.append(graph.info[_encoded(name)][graph.batch].long())
        return tensors

    def forward(self, /, *inputs: Graph | Tensor, **named: Tensor) -> Prediction | Tensor:
        """Give a :class:`Prediction` for a graph. Called with the tensors of ``trace`` instead, give its result."""
        if len(inputs) == 1 and not named:
            return self._predict(inputs[0])
        return super().forward(*inputs, **named)

    def _predict(self, graph: Graph | Tensor) -> Prediction:
        if not isinstance(graph, Graph):
            raise TypeError(f"A potential takes potential.graph(structures), but got {type(graph).__name__}.")
        is_training = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            tensors = [x.clone() if x.is_inference() else x for x in self.inputs(graph)]  # Autograd cannot save those.
            species, vectors, *others = tensors
            self._prepare_for(graph)
            if not vectors.requires_grad:
                vectors = vectors.detach().requires_grad_()
            own = super().forward(species, vectors, *others)[:, 0]
            (gradient,) = torch.autograd.grad(own.sum(), vectors, create_graph=is_training, materialize_grads=True)

        energies = own.double() + self.constants.to(own.device)[species]
        energy = energies.new_zeros(len(graph)).index_add(0, graph.batch, energies)
        sources, targets = graph.edges
        forces = gradient.new_zeros(len(species), 3).index_add(0, sources, gradient).index_add(0, targets, -gradient)
        by_pair = (vectors[:, :, None] * gradient[:, None]).double()
        virial = by_pair.new_zeros(len(graph), 3, 3).index_add(0, graph.batch[targets], by_pair)
        volume = graph.cells.det().abs()
        per_volume = torch.where(volume > 0, 1 / volume, 0)[:, None, None]
        stress = (virial + virial.mT) / 2 * per_volume
        return Prediction(energy, energies, forces, stress.to(forces.dtype))

    def _prepare_for(self, graph: Graph) -> None:
        if type(self).prepare is Potential.prepare:
            return
        if self.needs_composition and len(graph) > 1:
            raise ValueError(
                f"{type(self).__name__}'s weights follow the composition: give it one structure at a time."
            )
        info = {name: entry.decode(graph.info[_encoded(name)][0].item()) for name, entry in self.info.items()}
        with torch.no_grad():
            self.prepare(graph.species.bincount(minlength=len(self.numbers)), info)

    def equation(self, *part: int) -> Equation:
        def energies(*inputs: Any) -> Scalars:
            result = self.trace(*inputs)
            scalars = result.as_scalars() if isinstance(result, Features) else None
            if scalars is None or len(scalars) != 1:
                got = result.layout if isinstance(result, Features) else type(result).__name__
                raise TypeError(f"{type(self).__name__}.trace must give one scalar for each atom, but gave {got}.")
            if (rows := current().rows_of(result)) not in (None, "nodes"):
                raise TypeError(
                    f"{type(self).__name__}.trace must give each atom's energy, but gave values on {rows}. Sum those "
                    "on edges with edges.target.sum(...), and leave the sum over a structure to the potential."
                )
            return result

        return Equation(energies, self.layouts)

    def get_extra_state(self) -> Tensor:
        """The atomic numbers in one row, and their constant energies in a second."""
        return torch.stack([self.constants.new_tensor(self.numbers), self.constants])

    def set_extra_state(self, state: Tensor) -> None:
        numbers, energies = state.tolist()
        if (saved := tuple(map(round, numbers))) != self.numbers:  # An average of state dicts is not quite whole.
            raise ValueError(
                f"This state dict is for the elements {symbols_of(saved)}, in that order, but {type(self).__name__} "
                f"has {self.elements}. To take the weights all the same, drop its _extra_state and pass strict=False."
            )
        self.constants = _constants(energies, self.numbers)

    def extra_repr(self) -> str:
        return f"{' '.join(self.elements)}, cutoff={self.cutoff}"


def _refuse_coincident(graph: Graph) -> None:
    (edges,) = torch.where(graph.vectors.norm(dim=1) < CLOSEST)
    if len(edges):
        pair = graph.edges[:, edges[0]]
        structure = graph.batch[pair[0]]
        first, second = (pair - (graph.batch < structure).sum()).tolist()
        raise ValueError(f"Atoms {first} and {second} of structure {int(structure)} are at the same place.")


def _encoded(name: str) -> str:
    """The entry of a graph's ``info`` that holds an input as the network reads it."""
    return f"{name}, encoded"


def _constants(energies: Mapping[Element, float] | Iterable[float] | None, numbers: tuple[int, ...]) -> Tensor:
    if energies is None:
        energies = [0.0] * len(numbers)
    elif isinstance(energies, Mapping):
        given = {atomic_number(element): energy for element, energy in energies.items()}
        if missing := [number for number in numbers if number not in given]:
            raise ValueError(f"energies has no entry for {', '.join(symbols_of(missing))}.")
        energies = [given[number] for number in numbers]
    values = [float(energy) for energy in energies]
    if len(values) != len(numbers) or not all(map(math.isfinite, values)):
        raise ValueError(f"energies must hold a finite number for each of {symbols_of(numbers)}, but got {values}.")
    return torch.tensor(values, dtype=torch.float64, device="cpu")
