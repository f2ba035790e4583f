"""Finds out whose model a file or an object is, and reads a private float64 copy of it."""

from __future__ import annotations

import copy
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from equifuse.dynamics.allegro import Allegro
from equifuse.dynamics.mace import Mace
from equifuse.dynamics.nequip import NequIP, sequence_of
from equifuse.dynamics.potential import Potential
from equifuse.dynamics.reading import HeadError, UnsupportedModelError
from equifuse.dynamics.sevennet import SevenNet
from equifuse.hosts import is_a
from equifuse.hosts.convert import restore

Model = nn.Module | str | os.PathLike[str]


@contextmanager
def calling_host() -> Iterator[None]:
    """TorchScript would take seconds to optimise e3nn's code for the few calls that it gets."""
    with torch.jit.optimized_execution(False), torch.inference_mode(False), torch.enable_grad():
        yield


def copied(model: nn.Module) -> nn.Module:
    """e3nn's modules may hold TorchScript functions, which cannot be copied, and need not be."""
    attributes = (x for module in model.modules() for x in vars(module).values())
    return copy.deepcopy(model, {id(x): x for x in attributes if isinstance(x, torch.jit.ScriptFunction)})


def read(model: Model, head: str | None) -> Potential:
    if isinstance(model, nn.Module):
        model = copied(model)
    elif isinstance(model, str | os.PathLike):
        model = _load(Path(model))
    else:
        raise TypeError(f"The model must be a file or a torch.nn.Module, but got {type(model).__name__}.")
    restore(model)
    model.to("cpu", torch.float64).eval().requires_grad_(False)
    if is_a(model, "mace.modules.MACE", "mace.modules.ScaleShiftMACE"):
        kind: Any = Mace
    elif is_a(model, "sevenn.nn.AtomGraphSequential"):
        kind = SevenNet
    elif is_a(model, "nequip.nn.GraphModel", "nequip.nn.CompileGraphModel"):
        kind = Allegro if hasattr(sequence_of(model), "allegro") else NequIP
    else:
        raise UnsupportedModelError(f"it is a {type(model).__name__}, not a MACE, SevenNet, NequIP or Allegro model")
    try:
        return kind(model, head)
    except (HeadError, UnsupportedModelError):
        raise
    except (AttributeError, LookupError, ValueError) as error:  # A part is not as its constructor left it.
        raise UnsupportedModelError(str(error)) from error


def _load(path: Path) -> nn.Module:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a model that PyTorch saved.")
    if path.name.endswith((".nequip.zip", ".ckpt")):
        return _load_nequip(path)
    if any(name.startswith("mace.") for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)):
        import_module("mace")  # Before e3nn 0.4.4, which only loads after it.
    saved = torch.load(path, map_location="cpu", weights_only=False)
    if isinstance(saved, dict) and {"config", "model_state_dict"} <= saved.keys():
        return import_module("sevenn.checkpoint").SevenNetCheckpoint(path).build_model()
    if not isinstance(saved, nn.Module):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a whole model or a checkpoint of SevenNet's.")
    return saved


def _load_nequip(path: Path) -> Any:
    dtype = torch.get_default_dtype()
    try:
        import_module("nequip.utils.global_state").set_global_state()
        return import_module("nequip.model.saved_models.load_utils").load_saved_model(str(path.resolve()))
    finally:
        torch.set_default_dtype(dtype)
