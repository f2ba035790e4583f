"""fairchem's UMA and eSEN as a potential."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML
from torch import Tensor, nn

from equifuse import o3
from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing.imported import Imported
from equifuse.dynamics.importing.reading import by_species, choose_head, expect
from equifuse.dynamics.importing.registry import imports
from equifuse.hosts import fairchem, is_a
from equifuse.hosts.fairchem import EXPERTS, UMA
from equifuse.o3.radial import gaussian, polynomial_cutoff
from equifuse.potential import Info, InfoValue
from equifuse.program import value as v
from equifuse.structures import Graph
from equifuse.tracing.indices import Edges, Pointer, RowSpecies
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter, trace

AtomRefs = Mapping[str, Any] | str | os.PathLike[str] | None

_UNIT = "fairchem.core.units.mlip_unit."
_WRAPPERS = UMA + "DatasetSpecificSingleHeadWrapper", UMA + "DatasetSpecificMoEWrapper"
_HEADS = UMA + "MLP_EFS_Head", UMA + "MLP_Energy_Head", UMA + "Linear_Energy_Head"
_CHARGES, _SPINS = range(-100, 101), range(101)
_DENSEST = 0.2  # Atoms per Å³, a little above diamond.


@imports(_UNIT + "MLIPInferenceCheckpoint")
def _from_checkpoint(checkpoint: Any, head: str | None, atom_refs: AtomRefs = None) -> Uma:
    """As in fairchem, the weights are the moving averages. They keep their dtype, since the experts are large."""
    stored = next(x.dtype for x in checkpoint.ema_state_dict.values() if x.is_floating_point())
    previous = torch.get_default_dtype()
    torch.set_default_dtype(stored)
    try:
        averaged, _ = import_module(_UNIT + "utils").load_inference_model(
            None, use_ema=True, preloaded_checkpoint=checkpoint
        )
        averaged.module.setup_tasks(checkpoint.tasks_config)
    finally:
        torch.set_default_dtype(previous)
    return Uma(averaged.module, head, atom_refs)


@imports(_UNIT + "MLIPPredictUnit")
def _from_predictor(unit: Any, head: str | None, atom_refs: AtomRefs = None) -> Uma:
    return Uma(unit.model.module.cpu(), head, atom_refs or unit.atom_refs)


class _Layer(nn.Module):
    """A copy of one block without its experts, and the matrices that they give for the present structure."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        experts = [layer.weights for layer in fairchem.linear_maps(block.edge_wise) if is_a(layer, EXPERTS)]
        if len(experts) < sum(is_a(module, EXPERTS) for module in block.modules()):
            raise UnsupportedModelError("it has experts outside its SO(2) convolutions")
        self.block = copy.deepcopy(block, {id(weights): nn.Parameter(weights.new_empty(0)) for weights in experts})
        shares = block.edge_wise.so2_conv_2.fc_m0.bias.new_zeros(1, len(experts[0]) if experts else 1)
        (matrices,) = fairchem.matrices_of(block.edge_wise, shares)
        self.matrices = nn.ParameterList(matrix.clone() for matrix in matrices)

    def mix_experts(self, block: Any, shares: Tensor) -> None:
        (matrices,) = fairchem.matrices_of(block.edge_wise, shares)
        for own, matrix in zip(self.matrices, matrices, strict=True):
            own.copy_(matrix)

    def of(
        self, x: o3.Features, state: Scalars, frame: o3.Frame, edges: Edges, radial: Scalars, envelope: Scalars
    ) -> o3.Features:
        block, matrices = self.block, [parameter(self.matrices, str(i)) for i in range(len(self.matrices))]
        normed = fairchem.norm(block.norm_1, x).add_bias(state)
        message = fairchem.message(block.edge_wise, frame, normed, edges, radial, matrices)
        x += edges.target.sum(frame.leave(message * envelope, x.irreps))
        return x + fairchem.feed_forward(block.atom_wise, fairchem.norm(block.norm_2, x))


@imports("fairchem.core.models.HydraModel", "fairchem.core.models.HydraModelV2")
class Uma(Imported):
    """A model with an ``eSCNMDBackbone``, for one of its tasks.

    Args:
        atom_refs: the energies of lone atoms: fairchem's ``iso_atom_elem_refs.yaml``, or what it holds.
    """

    def __init__(self, model: Any, head: str | None, atom_refs: AtomRefs = None) -> None:
        backbone = expect(
            model.eval().requires_grad_(False), "backbone", UMA + "eSCNMDBackbone", UMA + "eSCNMDMoeBackbone"
        )
        _refuse_other_functions(backbone)
        dataset, task = _energy_task(model, head)
        references = getattr(task.element_references, "element_references", torch.zeros(119))
        numbers = range(1, min(backbone.max_num_elements, len(references), 119))

        ranges = [range(backbone.charge_channel_start, backbone.charge_channel_end)]
        ranges.append(range(backbone.spin_channel_start, backbone.spin_channel_end))
        self.balanced, self.shift = ranges, float(task.normalizer.mean)
        self.sums_over_structure = any(ranges) or self.shift != 0
        charge, spin = Info(0, _CHARGES), Info(1 if dataset == "omol" else 0, _SPINS)
        super().__init__(numbers, backbone.cutoff, references[numbers].tolist(), charge=charge, spin=spin)
        vars(self).update(model=model, task=task)  # Not as children, so that they keep their dtype.
        self.dataset, self.scale = dataset, float(task.normalizer.rmsd)
        self.needs_composition = getattr(backbone, "num_experts", 0) > 0
        self.lone_atoms = _lone_atoms(atom_refs, dataset)

        self.irreps = fairchem.irreps_of(backbone.sphere_channels, backbone.lmax)
        self.embedding, self.sources, self.targets = (
            by_species(table.weight[numbers])
            for table in (backbone.sphere_embedding, backbone.source_embedding, backbone.target_embedding)
        )
        charges, spins = torch.tensor(_CHARGES), torch.tensor(_SPINS)
        self.charges, self.spins = (
            by_species(backbone.charge_embedding(charges)),
            by_species(backbone.spin_embedding(spins)),
        )
        self.charge_totals, self.spin_totals = by_species(charges[:, None]), by_species(spins[:, None] - 1)
        own = backbone.dataset_embedding([dataset])[0] if backbone.use_dataset_embedding else torch.empty(0)
        self.register_buffer("dataset_embedding", own)

        self.mix = copy.deepcopy(backbone.mix_csd)
        self.basis = copy.deepcopy(expect(backbone, "distance_expansion", UMA + "GaussianSmearing"))
        self.exponent = expect(backbone, "envelope", UMA + "PolynomialEnvelope").p
        self.first = copy.deepcopy(expect(backbone, "edge_degree_embedding", UMA + "EdgeDegreeEmbedding"))
        blocks = (expect(backbone, f"blocks.{i}", UMA + "eSCNMD_Block") for i in range(backbone.num_layers))
        self.layers: Any = nn.ModuleList(map(_Layer, blocks))
        self.norm, self.readout = copy.deepcopy(backbone.norm), _readout(model, dataset, task.name)

    def input_names(self) -> list[str]:
        names = super().input_names()
        return names if self.sums_over_structure else names[:-1]

    def trace(
        self,
        species: RowSpecies,
        vectors: o3.Features,
        edges: Edges,
        charge: RowSpecies,
        spin: RowSpecies,
        batch: Pointer | None = None,
    ) -> Scalars:
        lengths = vectors.norms()
        frame = o3.Frame(-vectors, reflections=False)  # The host's vectors lead to the source.
        envelope = polynomial_cutoff(lengths / self.cutoff, self.exponent)
        ends = trace(self.sources, edges.source.gather(species)), trace(self.targets, edges.target.gather(species))
        radial = Scalars.concat([gaussian(lengths, parameter(self.basis, "offset"), self.basis.coeff), *ends])

        embeddings = (
            trace(self.charges, charge),
            trace(self.spins, spin),
            Scalars.of(parameter(self, "dataset_embedding")),
        )
        state = trace(self.mix, Scalars.concat(embeddings)).apply("silu")
        first = fairchem.first_message(self.first, frame, radial)
        x = edges.target.sum(frame.leave(first * envelope, self.irreps)).add_bias(
            trace(self.embedding, species) + state
        )

        totals = trace(self.charge_totals, charge), trace(self.spin_totals, spin)
        for layer in self.layers:
            x = layer.of(x, state, frame, edges, radial, envelope)
            for channels, total in zip(self.balanced, totals, strict=True):
                if channels and batch is not None:
                    x = _balanced(x, channels, total, batch)
        energies = trace(self.readout, fairchem.norm(self.norm, x).scalars()) * self.scale
        return energies + self.shift / _atom_count(batch) if self.shift and batch is not None else energies

    def prepare(self, counts: Tensor, info: Mapping[str, InfoValue]) -> None:
        """Mix the experts, with the shares that the host's router gives to this composition, charge and spin."""
        if not self.needs_composition:
            return
        backbone = vars(self)["model"].backbone
        numbers = torch.tensor(self.numbers).repeat_interleave(counts)
        state = backbone.csd_embedding(torch.tensor([info["charge"]]), torch.tensor([info["spin"]]), [self.dataset])
        backbone.set_MOLE_coefficients(numbers, torch.zeros_like(numbers), state)
        for layer, block in zip(self.layers, backbone.blocks, strict=False):
            layer.mix_experts(block, backbone.global_mole_tensors.expert_mixing_coefficients)

    def lone_energy(self, number: int, info: Mapping[str, InfoValue]) -> float | None:
        """As in fairchem, the energy of a lone atom is looked up, unless the model was trained on such atoms."""
        if getattr(self.model, "supports_single_atoms", False):
            return None
        if self.lone_atoms is None:
            raise ValueError(
                "This model was not trained on lone atoms. Pass fairchem's table of their energies, as "
                'atom_refs="iso_atom_elem_refs.yaml".'
            )
        energy = self.lone_atoms.get(number)
        if isinstance(energy, Mapping):
            energy = energy.get(info["charge"])
        if energy is None:
            raise ValueError(
                f"atom_refs has no {self.dataset} energy for element {number} with charge {info['charge']}."
            )
        return float(energy)

    def reference(self, graph: Graph) -> Tensor:
        model: Any = self.model
        task: Any = self.task
        dtype, backbone = model.backbone.mix_csd.weight.dtype, model.backbone
        atoms = graph.atoms(0)
        atoms.info = self.info_of({})
        data = import_module("fairchem.core.datasets.atomic_data").AtomicData.from_ase(
            atoms, task_name=self.dataset, r_data_keys=list(atoms.info), target_dtype=dtype
        )
        data.pos, data.edge_index = graph.positions.to(dtype), graph.edges
        data.cell_offsets = data.pos.new_zeros(graph.edges.shape[1], 3)
        backbone.otf_graph = False
        backbone.regress_config.forces = backbone.regress_config.stress = backbone.regress_config.hessian = False
        energy = model(data)[task.name]["energy"]
        return energy * self.scale + self.shift + self.constants[graph.species].sum()


def _balanced(x: o3.Features, channels: range, total: Scalars, batch: Pointer) -> o3.Features:
    """Shift each of these scalar channels on all atoms alike, so that its sum over the structure is ``total``."""
    scalars = x.scalars()
    sums = batch.gather(batch.sum(scalars[channels.start : channels.stop]))
    shifts = (total - sums) / _atom_count(batch)
    return x.add_bias(Scalars(v.put([(channels, shifts.value)], len(scalars))))


def _atom_count(batch: Pointer) -> Scalars:
    return batch.gather(batch.sum(Scalars(v.fill(1))))


def _refuse_other_functions(backbone: Any) -> None:
    """Refuse a model whose forces are not the gradient of an energy of all pairs within the cutoff."""
    config = backbone.regress_config
    if (config.direct_forces and config.forces) or (config.direct_stress and config.stress):
        raise UnsupportedModelError("it predicts forces or stress directly. Use a conserving model")
    if getattr(backbone, "_merged_composition", None) is not None:
        raise UnsupportedModelError("fairchem has merged its experts for one composition. Pass the checkpoint's file")
    if backbone.max_neighbors < _DENSEST * 4 / 3 * math.pi * backbone.cutoff**3:
        raise UnsupportedModelError(f"it keeps only the nearest {backbone.max_neighbors} neighbours of each atom")


def _energy_task(model: Any, head: str | None) -> tuple[str, Any]:
    """The name of the chosen data set, which fairchem's calculator calls a task, and the record of its energy."""
    if not model.tasks:
        raise UnsupportedModelError("it has no tasks, which hold its normalisers. Pass the inference checkpoint")
    names = list(model.dataset_to_tasks)
    dataset = names[choose_head("tasks", head, names)]
    tasks = {task.property: task for task in model.dataset_to_tasks[dataset]}
    if "energy" not in tasks:
        raise UnsupportedModelError(f"its task {dataset} has no energy")
    scale = float(tasks["energy"].normalizer.rmsd)
    for name in tasks.keys() & {"forces", "stress"}:
        normalizer = tasks[name].normalizer
        if not math.isclose(normalizer.rmsd, scale, rel_tol=1e-6) or normalizer.mean:
            raise UnsupportedModelError(
                f"its {name} and its energy are normalised differently, so they do not conserve"
            )
    return dataset, tasks["energy"]


def _readout(model: Any, dataset: str, output: str) -> nn.Module:
    """A copy of the network that gives this output from an atom's invariants."""
    prefix: str | None
    for name, head in model.output_heads.items():
        if is_a(head, *_WRAPPERS):
            prefix, inner = dataset, head.head
        else:
            prefix, inner = getattr(head, "prefix", None), head
        if getattr(model, "pass_through_head_outputs", False):
            name = f"{prefix}_energy" if prefix else "energy"
        if name != output or not is_a(inner, *_HEADS) or dataset not in getattr(head, "dataset_names", [dataset]):
            continue
        if inner.reduce != "sum":
            raise UnsupportedModelError(f"its head reduces the atoms' energies by {inner.reduce!r}, and not by a sum")
        layers: Any = inner.energy_block if isinstance(inner.energy_block, nn.Sequential) else [inner.energy_block]
        if is_a(head, UMA + "DatasetSpecificMoEWrapper"):
            shares = torch.eye(len(head.dataset_names), dtype=layers[0].bias.dtype)[head.dataset_name_to_exp[dataset]]
            return nn.Sequential(*(_dense(x, shares) if is_a(x, EXPERTS) else copy.deepcopy(x) for x in layers))
        return nn.Sequential(*copy.deepcopy(layers))
    raise UnsupportedModelError(f"none of its heads is a known one that gives {output}")


def _dense(experts: Any, shares: Tensor) -> nn.Linear:
    layer = nn.Linear(experts.in_features, experts.out_features)
    layer.weight.data, layer.bias.data = fairchem.weights_of(experts, shares[None])[0], experts.bias.clone()
    return layer


def _lone_atoms(atom_refs: AtomRefs, dataset: str) -> dict[int, Any] | None:
    """By atomic number, an energy or a mapping from charges to energies."""
    if not atom_refs:
        return None
    tables = atom_refs if isinstance(atom_refs, Mapping) else YAML(typ="safe").load(Path(atom_refs).read_text())
    if not isinstance(tables, Mapping):
        raise TypeError(f"atom_refs must map tasks to the energies of lone atoms, but holds a {type(tables).__name__}.")
    table = tables.get(f"{dataset}_elem_refs", tables.get(dataset, {}))
    return dict(table) if isinstance(table, Mapping) else dict(enumerate(table))
