"""The force fields, built by their own code, behind one interface. Each imports its library when it is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from references.hosts import mace as maces
from references.hosts.sevennet import SEVENNET_0
from references.hosts.sevennet import calculator as sevennet_calculator
from references.precision import host_dtype


class Field(NamedTuple):
    """``predict(model, graph(atoms))`` gives the energy, forces and stress, of this model or of a copy."""

    model: nn.Module
    graph: Callable[[Any], dict[str, Any]]
    predict: Callable[[nn.Module, dict[str, Any]], list[Tensor]]


def training_step(field: Field, model: nn.Module, graph: dict[str, Any]) -> list[Tensor]:
    """The forces, and the weights' gradients of a loss on all that a model in training mode predicts."""
    energy, forces, stress = field.predict(model, graph)
    loss = energy.sum() / len(forces) + forces.square().mean() + stress.square().sum()
    weights = [x for x in model.parameters() if x.requires_grad and x.numel()]
    return [forces, *torch.autograd.grad(loss, weights, materialize_grads=True)]


def mace(dtype: torch.dtype, **options: Any) -> Field:
    """Medium."""
    model = maces.model(**options).to(dtype)

    def predict(model: nn.Module, graph: dict[str, Any]) -> list[Tensor]:
        result = model(graph | {"positions": graph["positions"].detach()}, model.training, compute_stress=True)
        return [result[key] for key in ("energy", "forces", "stress")]

    return Field(model, lambda atoms: maces.graph(model, atoms), predict)


def sevennet(dtype: torch.dtype, folder: str = SEVENNET_0, modal: str | None = None) -> Field:
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph

    calculator = sevennet_calculator(folder, modal=modal)
    model = calculator.model.to(dtype)
    if dtype != torch.float32:  # SevenNet writes its one-hot species in float32.
        model.onehot_idx_to_onehot.register_forward_hook(lambda _, inputs, data: _cast(data, dtype))

    def graph(atoms: Any) -> dict[str, Any]:
        data = AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(atoms, calculator.cutoff))
        return _cast(data.to_dict(), dtype) | ({"data_modality": modal} if modal else {})

    def predict(model: nn.Module, graph: dict[str, Any]) -> list[Tensor]:
        result = model(AtomGraphData(**graph | {"edge_vec": graph["edge_vec"].detach()}))
        return [result[key] for key in ("inferred_total_energy", "inferred_force", "inferred_stress")]

    return Field(model, graph, predict)


def _cast(data: Any, dtype: torch.dtype) -> Any:
    for key, x in list(data.items()):
        if isinstance(x, Tensor) and x.is_floating_point():
            data[key] = x.to(dtype)
    return data


def nequip(dtype: torch.dtype, **options: Any) -> Field:
    """Preset M."""
    from nequip.model import PresetNequIPGNNModel

    return _of_nequips_framework(PresetNequIPGNNModel, dtype, **{"preset": "M"} | options)


def allegro(dtype: torch.dtype, **options: Any) -> Field:
    from allegro.model import AllegroModel

    sizes = {"l_max": 2, "num_layers": 2, "num_scalar_features": 64, "num_tensor_features": 32}
    embedding = {"radial_chemical_embed": {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}}
    return _of_nequips_framework(AllegroModel, dtype, **sizes | embedding | options)


def _of_nequips_framework(
    builder: Callable[..., nn.Module], dtype: torch.dtype, type_names: Sequence[str] = ("Mg", "O"), **options: Any
) -> Field:
    import e3nn
    from nequip.data import compute_neighborlist_, from_ase
    from nequip.utils.global_state import set_global_state

    options = {"seed": 0, "r_max": 5.0, "avg_num_neighbors": 56.0} | options
    defaults = e3nn.get_optimization_defaults()
    with host_dtype(torch.float64):
        set_global_state()
        e3nn.set_optimization_defaults(jit_mode="eager")  # NequIP sets this only once in a process.
        try:
            model = builder(model_dtype=str(dtype).removeprefix("torch."), type_names=list(type_names), **options)
        finally:
            e3nn.set_optimization_defaults(**defaults)

    def graph(atoms: Any) -> dict[str, Any]:
        with host_dtype(torch.float64):
            data = compute_neighborlist_(from_ase(atoms), r_max=options["r_max"])
        return data | {"atom_types": torch.tensor([type_names.index(symbol) for symbol in atoms.symbols])}

    def predict(model: nn.Module, graph: dict[str, Any]) -> list[Tensor]:
        result = model(dict(graph))
        return [result[key].to(dtype) for key in ("total_energy", "forces", "stress")]

    return Field(model, graph, predict)
