"""`equifuse run` against each trainer's stock command, on a few tiny crystals."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from equifuse.cli import app
from references.structures import alloy, crystal
from tests.dynamics import hosts
from tests.dynamics.hosts import cases

MACE = """--name m --train_file ../data.xyz --valid_fraction 0.25 --energy_key energy --forces_key forces --E0s average
--hidden_irreps 4x0e+4x1o --max_ell 1 --correlation 2 --r_max 3 --batch_size 3 --valid_batch_size 1
--max_num_epochs 2 --device cpu --seed 1 --plot False"""

SEVENN = {
    "model": {"chemical_species": "Auto", "cutoff": 3.0, "channel": 4, "lmax": 1, "num_convolution_layer": 2},
    "train": {
        "epoch": 2,
        "per_epoch": 1,
        "device": "cpu",
        "optimizer": "sgd",
        "optim_param": {"lr": 0.1},
        "scheduler_param": {"gamma": 0.9},
    },
    "data": {"load_trainset_path": ["../data.xyz"], "load_validset_path": ["../data.xyz"], "batch_size": 2},
}

TYPES = ["Mg", "O"]
LOSS = {"_target_": "nequip.train.EnergyForceLoss"}
NEQUIP = {
    "run": ["train"],
    "data": {
        "_target_": "nequip.data.datamodule.ASEDataModule",
        "seed": 1,
        "split_dataset": {"file_path": "../data.xyz", "train": 3, "val": 1},
        "transforms": [
            {"_target_": "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", "model_type_names": TYPES},
            {"_target_": "nequip.data.transforms.NeighborListTransform", "r_max": 3.0},
        ],
        **{
            f"{part}_dataloader": {"_target_": "torch.utils.data.DataLoader", "batch_size": 2}
            for part in ("train", "val")
        },
    },
    "trainer": {"_target_": "lightning.Trainer", "max_epochs": 2, "accelerator": "cpu", "logger": False},
    "training_module": {
        "_target_": "nequip.train.EMALightningModule",
        "loss": LOSS,
        "val_metrics": LOSS,
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1},
        "model": {
            "_target_": "nequip.model.NequIPGNNModel",
            **{"seed": 1, "model_dtype": "float64", "type_names": TYPES, "r_max": 3.0, "avg_num_neighbors": 12.0},
            **{"num_layers": 2, "num_features": 4, "radial_mlp_width": 8},
        },
    },
}

# The library, the arguments, the configuration, the checkpoint, and the key of its weights.
TRAINERS = {
    "mace_run_train": ("mace", MACE.split(), {}, "checkpoints/*.pt", "model"),
    "sevenn": ("sevenn", ["config.yaml"], SEVENN, "checkpoint_2.pth", "model_state_dict"),
    "nequip-train": ("nequip", ["-cp", "{folder}", "hydra.run.dir=log"], NEQUIP, "checkpoints/*.ckpt", "state_dict"),
}


def write_data(path):
    import ase.io
    from ase.calculators.morse import MorsePotential

    crystals = [crystal(1) for _ in range(4)]
    for seed, atoms in enumerate(crystals):
        atoms.rattle(0.05, seed=seed)
        atoms.calc = MorsePotential(epsilon=0.1, r0=2.1)
        atoms.get_forces()
    ase.io.write(path, crystals)


@pytest.mark.parametrize("command", TRAINERS)
def test_a_trainer_writes_the_stock_files(command, tmp_path):
    library, arguments, config, checkpoint, key = TRAINERS[command]
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    write_data(tmp_path / "data.xyz")
    starts = {"stock": [Path(sysconfig.get_path("scripts"), command)], "ours": ["-m", "equifuse", "run", command]}
    files, weights = {}, {}
    for name, start in starts.items():
        (folder := tmp_path / name).mkdir()
        (folder / "config.yaml").write_text(json.dumps(config))  # JSON is YAML too.
        line = [sys.executable, *start, *(word.format(folder=folder) for word in arguments)]
        done = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-3000:]
        files[name] = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        weights[name] = torch.load(next(folder.glob(checkpoint)), weights_only=False)[key]

    assert "equifuse: fused" in done.stderr
    assert "equifuse: left" not in done.stderr
    assert files["ours"] == files["stock"]
    tensors = [{key: x for key, x in each.items() if torch.is_tensor(x)} for each in weights.values()]
    torch.testing.assert_close(*tensors, rtol=1e-4, atol=1e-5)
    for path in files["ours"]:
        written = (folder / path).read_bytes()
        assert b"equifuse.hosts" not in written
        assert b"_equifuse" not in written


SCRIPT = """
import sys, torch
from beside import HOST, FILE
from tests.dynamics import hosts
from references.structures import alloy

if HOST == "mace":  # Building a fresh one would run it, and so accelerate a second model.
    import mace

    calculator = hosts.stock_calculator(HOST, torch.load(FILE, weights_only=False), "float64")
else:
    calculator = hosts.stock(HOST)
torch.save(torch.tensor(hosts.results(calculator, alloy(1))["forces"]), sys.argv[1])
"""


@pytest.mark.parametrize("name", cases("mace", "sevenn", "nequip"))
def test_any_script_runs_with_its_model_accelerated(name, tmp_path):
    (tmp_path / "beside.py").write_text(f"HOST, FILE = {name!r}, {str(tmp_path / 'saved.model')!r}")
    if name == "mace":
        torch.save(hosts.model(name), tmp_path / "saved.model")
    # Another package may have taken the name `tests`.
    root = Path(__file__).parents[2]
    start = f"import sys, types; sys.path.append({str(root)!r}); sys.modules['tests'] = types.ModuleType('tests')\n"
    start += f"sys.modules['tests'].__path__ = [{str(root / 'tests')!r}]; import equifuse.o3\n"
    (tmp_path / "script.py").write_text(start + SCRIPT)
    line = [sys.executable, "-m", "equifuse", "run", tmp_path / "script.py", tmp_path / "forces.pt"]
    done = subprocess.run(line, env=os.environ | {"EQUIFUSE_BACKEND": "torch"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stderr.count("equifuse: fused") == 1
    expected = hosts.results(hosts.stock(name), alloy(1))["forces"]
    torch.testing.assert_close(torch.load(tmp_path / "forces.pt"), torch.tensor(expected), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train.py", "neither a Python script nor"),
        (sys.executable, "not written in Python"),
        ("nequip-compile", "file"),
    ],
)
def test_what_cannot_be_run_is_refused(command, message):
    result = CliRunner().invoke(app, ["run", command, "--epochs", "2"])
    assert result.exit_code == 1
    assert message in " ".join(result.output.split())
