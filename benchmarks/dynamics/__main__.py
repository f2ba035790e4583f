"""``python -m benchmarks.dynamics``"""

import argparse
import os
import warnings
from importlib import import_module

_FAMILIES = "UMA-S, MACE-OMOL and Nequix"

# For each function, its module and then the headings of its section.
RUNS = {
    "symmetrix": ("peers", "Dynamics", "Steps of dynamics beside Symmetrix-XL"),
    "node": ("peers", "Dynamics on a whole node, projected"),
    "small": ("steps", "Dynamics", "Steps of a small cell"),
    "sevennet": ("steps", "Dynamics", "Steps of dynamics with SevenNet-0"),
    "drift": ("steps", "Dynamics", "Conservation of energy"),
    "uma": ("families", _FAMILIES, "UMA-S: forces"),
    "uma_training": ("families", _FAMILIES, "UMA-S: training with `accelerate`"),
    "omol": ("families", _FAMILIES, "MACE-OMOL: forces"),
    "nequix": ("families", _FAMILIES, "Nequix: forces"),
    "hessian": ("hessian", "Dynamics", "A Hessian"),
    "potential": ("potentials", "Dynamics", "A user's potential in the calculator"),
    "screening": ("potentials", "Dynamics", "Screening new compositions"),
    "resources": ("resources", "Dynamics", "Memory and start-up of the calculator"),
    "lammps": ("ranks", "LAMMPS", "Steps, ranks and start-up"),
    "capacity": ("ranks", "LAMMPS", "LAMMPS's memory"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamics")
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)  # Before PyTorch and Symmetrix are imported.
    if options.name == "node":  # A thread that spins while it waits would count the wait as work.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="0", OPENBLAS_NUM_THREADS="1")
    warnings.simplefilter("ignore")

    import torch

    from benchmarks.report import Report
    from references.pages import BUILD, DOCS

    torch.set_num_threads(options.threads)  # By itself, PyTorch takes no more than there are cores.
    module, *headings = RUNS[options.name]
    run = getattr(import_module(f"benchmarks.dynamics.{module}"), options.name)
    run(Report(options.name, DOCS / "force-fields.md", tuple(headings), BUILD, torch.device("cpu")))
