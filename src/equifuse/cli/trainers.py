"""Runs another library's command or script, and accelerates each force field in it at that model's first call."""

from __future__ import annotations

import runpy
import shutil
import sys
import sysconfig
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import equifuse

# Every model of these libraries is, or lies inside, one of these classes.
MODELS = {
    "mace.modules.MACE",
    "sevenn.nn.AtomGraphSequential",
    "nequip.train.NequIPLightningModule",
    "nequip.nn.GraphModel",
    "fairchem.core.eSCNMDBackbone",
}


def find_script(command: str) -> str:
    """The file of a Python script, or of a command that a package has installed beside equifuse."""
    if Path(command).name == "nequip-compile":
        raise ValueError("nequip-compile would write equifuse's kernels into its file. Run it without equifuse run.")
    folder = sysconfig.get_path("scripts")
    script = command if Path(command).is_file() else shutil.which(command, path=folder)
    if script is None:
        raise ValueError(f"{command} is neither a Python script nor a command installed beside equifuse, in {folder}.")
    with open(script, "rb") as file:
        text_at_start = file.read(512).partition(b"\0")[0]
    is_python = script.endswith(".py") or zipfile.is_zipfile(script) or b"python" in text_at_start
    if not is_python:
        raise ValueError(f"{command} is not written in Python. For a script, write equifuse run script.py.")
    return script


def run_script(script: str, arguments: Sequence[str]) -> None:
    """Run a script as Python would. Model classes are changed as they are defined, so we import none of them."""
    from torch import nn

    from equifuse.hosts.classes import names_of

    seen: WeakSet[nn.Module] = WeakSet()

    def on_definition(kind: Any, **options: Any) -> None:
        super(nn.Module, kind).__init_subclass__(**options)
        if MODELS.isdisjoint(names_of(kind)):
            return
        call = kind.__call__

        def accelerating(model: nn.Module, *inputs: Any, **named: Any) -> Any:
            if model not in seen:
                seen.update(model.modules())
                _accelerate(model)
            return call(model, *inputs, **named)

        kind.__call__ = accelerating

    nn.Module.__init_subclass__ = classmethod(on_definition)  # type: ignore[assignment, method-assign]
    warnings.filterwarnings("ignore", "TorchScript restored")  # The trainers script copies.
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")


def _accelerate(model: Any) -> None:
    report = equifuse.accelerate(model)
    print(f"equifuse: fused {len(report.fused)} modules of {report.model}.", file=sys.stderr)
    for entry in report.skipped:
        print(f"equifuse: left {entry.name} alone, since {entry.reason}.", file=sys.stderr)
