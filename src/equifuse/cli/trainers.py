"""Runs a host's own training command, with each of its models accelerated at the model's first call."""

from __future__ import annotations

import pkgutil
import runpy
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import equifuse

# For each command, a class that all its models are or lie inside. NequIP's own may come from a package file.
TRAINERS = {
    "mace_run_train": "mace.modules.MACE",
    "sevenn": "sevenn.nn.sequential.AtomGraphSequential",
    "nequip-train": "nequip.train.NequIPLightningModule",
}


def find_script(command: str) -> str:
    if command not in TRAINERS:
        raise ValueError(f"Unknown trainer {command!r}. The choices are {', '.join(TRAINERS)}.")
    if (script := shutil.which(command, path=sysconfig.get_path("scripts"))) is None:
        raise ValueError(f"{command} is not installed beside equifuse, in {sysconfig.get_path('scripts')}.")
    return script


def run_trainer(command: str, script: str, arguments: Sequence[str]) -> None:
    kind = pkgutil.resolve_name(TRAINERS[command])
    call = kind.__call__
    seen: WeakSet[Any] = WeakSet()

    def accelerating(model: Any, *inputs: Any, **named: Any) -> Any:
        if model not in seen:
            seen.add(model)
            report = equifuse.accelerate(model)
            print(f"equifuse: fused {len(report.fused)} modules of {report.model}.", file=sys.stderr)
            for entry in report.skipped:
                print(f"equifuse: left {entry.name} alone, since {entry.reason}.", file=sys.stderr)
        return call(model, *inputs, **named)

    kind.__call__ = accelerating
    warnings.filterwarnings("ignore", "TorchScript restored")  # The trainers script copies.
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
