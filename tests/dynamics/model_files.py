"""Small models that their hosts keep as files, and those hosts' own calculators."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from ase.calculators.calculator import Calculator
from ase.stress import full_3x3_to_voigt_6_stress

from references.hosts import nequix, uma

SMALL_NEQUIX = nequix.MP_1 | {
    "atomic_numbers": [8, 1, 20, 12],  # The species follow these once they are sorted.
    "cutoff": 4.0,
    "hidden_irreps": "6x0e + 4x1o + 2x2e",
    "lmax": 2,
    "n_layers": 3,
    "radial_mlp_size": 8,
    "avg_n_neighbors": 10.0,
}
LONE_ATOMS = {"omat_elem_refs": [-0.5 * z for z in range(21)], "omol_elem_refs": {8: {0: -2041.0, -1: -2042.5}}}


@cache
def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return Path(folder)


def small_nequix(name, **settings):
    return nequix.save(_folder() / f"{name}.nqx", SMALL_NEQUIX | settings)


def small_uma(name, shape=None, mean=0.0, **options):
    return uma.save_checkpoint(_folder() / f"{name}.pt", uma.configuration(uma.TINY | (shape or {}), **options), mean)


def fairchem_calculator(path, task, dtype):
    from fairchem.core import FAIRChemCalculator
    from fairchem.core.units.mlip_unit import InferenceSettings, MLIPPredictUnit

    with torch.random.fork_rng():  # It seeds the process.
        settings = InferenceSettings(activation_checkpointing=False, base_precision_dtype=dtype)
        unit = MLIPPredictUnit(str(path), inference_settings=settings, atom_refs=LONE_ATOMS)
    return FAIRChemCalculator(unit, task)


class NequixInFloat64(Calculator):
    """Nequix's own model. Its calculator would round the positions to float32."""

    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, path):
        super().__init__()
        self.stock = nequix.calculator(path)

    def calculate(self, atoms, properties=(), system_changes=()):
        import equinox
        import jax
        import jraph
        from nequix import data

        super().calculate(atoms)
        graph = data.preprocess_graph(atoms, self.stock.atom_indices, self.stock.cutoff, False)
        graph |= {"positions": atoms.positions, "cell": atoms.cell.complete().array}
        graph = jraph.pad_with_graphs(data.dict_to_graphstuple(graph), len(atoms) + 1, int(graph["n_edge"][0]) + 1)
        with jax.enable_x64():
            energy, forces, stress = map(np.array, equinox.filter_jit(self.stock.model)(graph))
        self.results = {"energy": energy[0], "forces": forces[:-1], "stress": full_3x3_to_voigt_6_stress(stress[0])}


def nequix_calculator(path, dtype):
    return NequixInFloat64(path) if dtype == "float64" else nequix.calculator(path)
