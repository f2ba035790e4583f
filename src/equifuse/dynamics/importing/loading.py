"""From a file or a loaded model to a private potential in float64."""

from __future__ import annotations

import copy
import os
import tempfile
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from equifuse.dynamics.errors import HeadError, UnsupportedModelError
from equifuse.dynamics.importing.imported import Imported, calling_host
from equifuse.dynamics.importing.reading import choose_head
from equifuse.dynamics.importing.registry import importer_of, opener_of
from equifuse.dynamics.importing.units import Rescaled
from equifuse.hosts.convert import restore
from equifuse.hosts.survey import adapt
from equifuse.potential import Potential


def load(
    model: Any,
    head: str | None = None,
    *,
    energy_units_to_eV: float = 1.0,
    length_units_to_A: float = 1.0,
    **options: Any,
) -> Potential:
    """A model of any library that has an importer, as a potential in float64 that shares nothing with it.

    Args:
        model: a file, a loaded model or a :class:`equifuse.Potential`. A file is unpickled, which can run code.
        head: the head, modality or task of a model that has several.
        energy_units_to_eV: the model's unit of energy, in eV.
        length_units_to_A: the model's unit of length, in Å.
        options: whatever else that model's importer takes.
    """
    # Building a model draws weights. The caller's random numbers must not notice.
    with calling_host(), torch.random.fork_rng(devices=[]):
        model = _opened(Path(model)) if isinstance(model, str | os.PathLike) else copied(model)
        if isinstance(model, nn.Module):
            restore(model)
            model.to("cpu", torch.float64).eval().requires_grad_(False)
        if isinstance(model, Potential):
            choose_head("heads", head, [])
            if options:
                raise TypeError(f"This model takes no option {min(options)}.")
            potential = model
        else:
            potential = _imported(model, head, options)
        adapt(potential)
    if energy_units_to_eV == length_units_to_A == 1:
        return potential
    return Rescaled(potential, energy_units_to_eV, length_units_to_A)


class Source:
    """A model as it was given: a file's name and bytes, or a copy. It pickles, and later changes do not reach it."""

    def __init__(self, model: Any) -> None:
        self.name, self.contents, self.model = "", b"", None
        if isinstance(model, str | os.PathLike):
            self.name, self.contents = Path(model).name, _existing(Path(model)).read_bytes()
        else:
            with calling_host():
                self.model = copied(model)

    def load(self, **options: Any) -> Potential:
        """As :func:`load`."""
        if self.model is not None:
            return load(self.model, **options)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, self.name)
            path.write_bytes(self.contents)
            return load(path, **options)


def copied(model: Any) -> Any:
    """A deep copy. e3nn's modules may hold TorchScript functions, which cannot be copied, and need not be."""
    if not isinstance(model, nn.Module):
        if importer_of(model) is None:
            raise TypeError(f"The model must be a file or a torch.nn.Module, but got {type(model).__name__}.")
        return copy.deepcopy(model)
    attributes = (x for module in model.modules() for x in vars(module).values())
    return copy.deepcopy(model, {id(x): x for x in attributes if isinstance(x, torch.jit.ScriptFunction)})


def _imported(model: Any, head: str | None, options: dict[str, Any]) -> Potential:
    if (importer := importer_of(model)) is None:
        raise UnsupportedModelError(f"it is a {type(model).__name__}, which is no Potential and has no importer")
    try:
        potential = importer(model, head, **options).to("cpu", torch.float64).eval().requires_grad_(False)
        if isinstance(potential, Imported):
            potential.check()
    except (HeadError, UnsupportedModelError):
        raise
    except (AttributeError, LookupError, ValueError) as error:  # A part is not as its constructor left it.
        raise UnsupportedModelError(str(error).rstrip(".")) from error
    return potential


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    return path


def _opened(path: Path) -> Any:
    if (opener := opener_of(_existing(path))) is not None:
        return opener(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path.name} is not a model that PyTorch saved.")
    saved = _unpickled(path)
    if isinstance(saved, dict) and {"config", "model_state_dict"} <= saved.keys():
        return import_module("sevenn.checkpoint").SevenNetCheckpoint(path).build_model()
    if not isinstance(saved, nn.Module) and importer_of(saved) is None:
        raise ValueError(
            f"{path.name} holds a {type(saved).__name__}, not a whole model. If that is a state dict, load it into its "
            "model and pass the model."
        )
    return saved


def _unpickled(path: Path) -> Any:
    try:
        if any(name.startswith("mace.") for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            import_module("mace")  # Before e3nn 0.4.4, which only loads after it.
        return torch.load(path, map_location="cpu", weights_only=False)
    except (ModuleNotFoundError, AttributeError) as error:
        raise ImportError(
            f"{path.name} needs code that Python cannot find: {error}. Install the library that made the model. "
            "A class of your own must be in a module on PYTHONPATH, and not in the script that saved it."
        ) from error
