"""``python -m benchmarks.dynamics``"""

import argparse
import os
import warnings
from importlib import import_module

RUNS = {
    "symmetrix": "peers",
    "node": "peers",
    "small": "steps",
    "sevennet": "steps",
    "drift": "steps",
    **dict.fromkeys(["uma", "uma_training", "omol", "nequix"], "families"),
    "hessian": "hessian",
    "potential": "potentials",
    "screening": "potentials",
    "resources": "resources",
    "lammps": "ranks",
    "capacity": "ranks",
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

    from benchmarks import report
    from references import pages

    torch.set_num_threads(options.threads)  # By itself, PyTorch takes no more than there are cores.
    page = report.Report("dynamics", pages.DOCS, pages.BUILD, torch.device("cpu"), "Molecular dynamics")
    getattr(import_module(f"benchmarks.dynamics.{RUNS[options.name]}"), options.name)(page)
