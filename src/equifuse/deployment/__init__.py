"""Writes a model's inference as an object file and a C header, which need neither Python nor libtorch."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from equifuse.backends.cpu import objects
from equifuse.backends.cpu.levels import levels_for
from equifuse.backends.cpu.objects import Exported
from equifuse.deployment.header import header
from equifuse.deployment.interface import Interface
from equifuse.deployment.models import traced
from equifuse.hosts.convert import accelerated
from equifuse.runtime.scripts import NoScriptError


class ExportError(ValueError):
    """A model has a part that cannot run without Python. The message names it."""


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Tensor | tuple[Tensor | None, ...] | None = None,
    *,
    target: str | None = None,
    outputs: Sequence[str] | None = None,
    gradients: Sequence[str] = (),
    gradient_of: str | None = None,
) -> Exported:
    """Write ``<path>.o``, with the model's present weights, and ``<path>.h``, which declares ``<name>_run``.

    Args:
        model: a block, an ``equifuse.Sequential`` of blocks, a recipe's pipeline, or a module that ``accelerate``
            can fuse whole, such as a network of lgatr's.
        path: without a suffix. Its last part is the ``name``, so it must be a valid name in C.
        example_inputs: a tuple of the model's inputs, or its only input. Needed only if the model takes any number
            of channels, or to say which optional inputs are given. Its numbers of rows do not matter.
        target: ``"sse2"``, ``"avx2"``, ``"avx512"``, ``"neon"`` or ``"native"``, or several between commas, of
            which the object runs the best that the processor has. On x86-64 the default is ``"avx2,avx512"``.
        outputs: a name for each result that has channels. By default a name says what the result holds.
        gradients: names of inputs. The function also gives the gradient of an output's sum with respect to each.
        gradient_of: the name of that output. By default it is the first.
    """
    if not isinstance(model, nn.Module):
        hint = " Use calculator.export(path, atoms)." if hasattr(model, "calculate") else ""
        raise TypeError(f"export expects a torch.nn.Module, but got {type(model).__name__}.{hint}")
    files, levels = Exported.at(path), levels_for(target)
    if gradient_of is not None and not gradients:
        raise ValueError("gradient_of names an output to differentiate, so gradients must name at least one input.")
    try:
        with torch.no_grad(), accelerated(model):
            whole = traced(model, example_inputs, [outputs] if isinstance(outputs, str) else outputs)
            interface = Interface(whole, [gradients] if isinstance(gradients, str) else gradients, gradient_of)
    except NoScriptError as error:
        raise ExportError(f"{type(model).__name__} cannot be exported, since {error}.") from None
    code = objects.build(interface.script, interface.weights, f"{files.name}_run", levels, interface.dtype.itemsize)
    targets = ",".join(level.name for level in levels)
    files.write(code, header(interface, files.name, type(model).__name__, targets))
    return files
