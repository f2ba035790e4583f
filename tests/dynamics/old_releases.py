"""Programs that run with an older release of a host first on the path."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest


def run(host, version, folder):
    """Let that release write its models into the folder. ``make test-hosts`` installs it inside its environment."""
    if not (release := Path(sys.prefix, "old", f"{host}-{version}")).is_dir():
        pytest.skip(f"The older {host} is not installed")
    path = os.pathsep.join([str(release), os.environ.get("PYTHONPATH", "")])
    program = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](sys.argv[3])"
    command = [sys.executable, "-c", program, __file__, f"write_{host}", folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def write_mace(folder):
    """A model, its release's own results on a crystal, and ours beside that release or why there are none."""
    import torch

    import equifuse.o3

    torch.set_default_dtype(torch.float64)
    import numpy as np
    from ase.build import bulk
    from e3nn.o3 import Irreps
    from mace import data, modules, tools

    from equifuse.ase import UnsupportedModelError
    from equifuse.dynamics import load

    torch.manual_seed(0)
    model = modules.ScaleShiftMACE(
        atomic_inter_scale=1.3,
        atomic_inter_shift=0.2,
        r_max=4.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=2,
        atomic_numbers=[8, 12],
        hidden_irreps=Irreps("4x0e+4x1o"),
        MLP_irreps=Irreps("8x0e"),
        correlation=2,
        atomic_energies=np.array([-1.0, -2.0]),
        avg_num_neighbors=0.5,
        gate=torch.nn.functional.silu,
    )
    torch.save(model, f"{folder}/mace.model")
    atoms = bulk("MgO", "rocksalt", a=4.2)
    atoms.rattle(0.2, seed=0)
    graph = data.AtomicData.from_config(data.config_from_atoms(atoms), tools.AtomicNumberTable([8, 12]), 4.0)
    own = model(tools.torch_geometric.Batch.from_data_list([graph]).to_dict())
    try:
        with equifuse.backend("torch"):
            ours = (potential := load(model))(potential.graph(atoms))
    except UnsupportedModelError as error:
        ours = str(error)
    torch.save((atoms, own["energy"], own["forces"], ours), f"{folder}/results.pt")


def write_nequip(folder):
    """Packages of NequIP and Allegro, by the steps of ``nequip-package build``, which itself needs a checkpoint."""
    import torch.package
    import yaml
    from nequip.utils.global_state import set_global_state

    set_global_state()
    from allegro.model import AllegroModel
    from nequip.model import NequIPGNNModel
    from nequip.scripts import package

    symbols = ["H", "O", "Mg"]
    shared = {
        "seed": 0,
        "model_dtype": "float64",
        "r_max": 4.0,
        "type_names": symbols,
        "l_max": 1,
        "avg_num_neighbors": 7.0,
        "per_type_energy_scales": dict(zip(symbols, [1.0, 2.0, 3.0], strict=True)),
        "per_type_energy_shifts": dict(zip(symbols, [-1.0, -2.0, -3.0], strict=True)),
        "pair_potential": {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": symbols},
    }
    embedding = {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}
    splines = {"_target_": "allegro.nn.TwoBodySplineScalarEmbed", "num_splines": 6, "spline_span": 4}
    allegro = partial(AllegroModel, **shared, num_scalar_features=8, num_tensor_features=4)
    models = {
        "nequip": NequIPGNNModel(**shared, num_layers=2, num_features=4, radial_mlp_width=8, parity=False),
        "allegro": allegro(radial_chemical_embed=embedding),
        "splines": allegro(radial_chemical_embed=splines),
    }
    metadata = {
        "versions": package.get_current_code_versions(),
        "available_models": ["eager"],
        "package_version_id": package._CURRENT_NEQUIP_PACKAGE_VERSION,
        "atom_types": dict(enumerate(symbols)),
    }
    for name, model in models.items():
        with torch.package.PackageExporter(f"{folder}/{name}.nequip.zip") as exporter:
            exporter.mock([f"{module}.**" for module in package._MOCK_MODULES])
            exporter.extern([f"{module}.**" for module in package._EXTERNAL_MODULES])
            exporter.intern([f"{module}.**" for module in package._INTERNAL_MODULES])
            exporter.save_text("model", "package_metadata.txt", yaml.dump(metadata))
            exporter.save_pickle("model", "eager_model.pkl", torch.nn.ModuleDict({"sole_model": model}))
