"""DeePTB's trained silicon model, which comes in its wheel."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

import ase.io
from ase import Atoms
from torch import Tensor, nn


def import_deeptb() -> ModuleType:
    """Import DeePTB without torch_scatter, which has to be compiled for each PyTorch, and which SLEM never calls."""
    unused = sys.modules.setdefault("torch_scatter", ModuleType("torch_scatter"))
    vars(unused).setdefault("scatter", None)
    vars(unused).setdefault("scatter_mean", None)
    import_module("dptb.nn")
    return import_module("dptb")


def trained_slem(atoms: Atoms | None = None) -> tuple[nn.Module, Callable[[nn.Module], tuple[Tensor, Tensor]]]:
    """The model, and a function that gives its Hamiltonian's entries on the atoms: by default its own cell of 64."""
    dptb = import_deeptb()
    folder = Path(dptb.__file__).parent / "tests" / "data" / "e3_band"
    model = dptb.nn.build_model(checkpoint=str(folder / "ref_model" / "nnenv.ep1474.pth"))
    structure = dptb.data.AtomicData.from_ase(atoms or ase.io.read(folder / "data" / "Si64.vasp"), r_max=7.4)
    data = model.idp(dptb.data.AtomicData.to_AtomicDataDict(structure))

    def predict(model: nn.Module) -> tuple[Tensor, Tensor]:
        results = model(dict(data))
        return results["node_features"], results["edge_features"]

    return model, predict
