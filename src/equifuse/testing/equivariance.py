"""The comparison of ``f(g x)`` with ``g f(x)``."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.lorentz import lab
from equifuse.testing.groups import GroupElement, elements, normal
from equifuse.testing.kinds import Descriptions, Kind, declared_inputs, declared_outputs, declares_subgroup, kinds_of

Tensors = dict[int | str, Any]  # By position or by name.

_STEP = 0.3  # How far parameters move, relative to their root mean square.


def equivariance_error(
    function: Callable[..., Any],
    inputs: Descriptions = None,
    outputs: Descriptions = None,
    *,
    subgroup: bool | None = None,
    perturb: bool = False,
    rows: int = 8,
    seed: int = 0,
) -> float:
    """Measure how far a module or function is from equivariant.

    The result is ``max |f(g x) − g f(x)| / max |g f(x)|``, the worst over the outputs and over random elements ``g``.

    The inputs are unit normal and float64, or random indices, and a module is copied and converted. So are the
    modules that a plain function names, if it needs that. For irreps, ``g`` includes reflections; for multivectors and
    four-vectors, boosts. A result that is not finite gives infinity.

    What a block reads from ``lorentz.lab`` is transformed too, so the error is that of any other broken symmetry.

    Args:
        inputs: how the arguments transform, if the module does not say. One tensor is described by irreps
            (``"4x0e+2x1o"``), ``(channels, 16)`` for multivectors, ``(channels, 4)`` for four-vectors, a number of
            invariant channels, a layout, or ``None`` if it is absent. Several are a list, or a dict for keywords.
        outputs: the same for the results. A dict describes a dict of results.
        subgroup: ``False`` adds parity and time reversal to the Lorentz group. By default the module's
            ``primitives`` or layouts decide, and else it is ``True``.
        perturb: first move the copy's parameters at random, as training would.
        seed: decides every draw, dropout masks included. PyTorch's own generator is left as it was.
    """
    return _worst(function, inputs, outputs, subgroup, perturb, rows, seed)[0]


def assert_equivariant(
    function: Callable[..., Any],
    inputs: Descriptions = None,
    outputs: Descriptions = None,
    *,
    tolerance: float = 1e-9,
    subgroup: bool | None = None,
    perturb: bool = True,
    rows: int = 8,
    seed: int = 0,
) -> None:
    """Raise ``AssertionError`` if :func:`equivariance_error`, with the parameters moved, is over ``tolerance``."""
    error, where = _worst(function, inputs, outputs, subgroup, perturb, rows, seed)
    if not error <= tolerance:
        raise AssertionError(f"Not equivariant: {where} is off by {error:.3g} of its size, over {tolerance:g}.")


def _worst(
    function: Any, inputs: Any, outputs: Any, subgroup: bool | None, perturb: bool, rows: int, seed: int
) -> tuple[float, str]:
    if rows < 1:
        raise ValueError(f"A measurement needs at least one row, but got rows={rows}.")
    generator, device = torch.Generator().manual_seed(seed), torch.device("cpu")
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).double()
        device = next((x.device for x in chain(function.parameters(), function.buffers())), device)
        for weight in function.parameters() if perturb else ():
            size = float(weight.detach().square().mean().sqrt().nan_to_num()) or 1.0
            weight.data = weight.data + _STEP * size * normal(generator, *weight.shape).to(device)

    def evaluate(arguments: Tensors) -> Tensors:
        moved: dict[Any, Any] = {key: x if x is None else x.to(device, copy=True) for key, x in arguments.items()}
        with _seeded(seed, device):
            if any(isinstance(key, str) for key in moved):
                return _by_key(function(**moved))
            return _by_key(function(*moved.values()))

    inputs = declared_inputs(function) if inputs is None else inputs
    kinds_in = kinds_of(inputs)
    present = [kind for kind in kinds_in.values() if kind]
    if not any(kind.irreps is not None or kind.is_lorentz for kind in present):
        raise ValueError(f"No group acts on the inputs {inputs!r}. Describe one by irreps, or as (channels, 16 or 4).")
    x = {key: kind and kind.drawn(generator, rows) for key, kind in kinds_in.items()}
    try:
        y = evaluate(x)
    except (TypeError, RuntimeError):  # The function may have handed its float64 inputs to a module in float32.
        if (converted := _with_modules_in_float64(function)) is None:
            raise
        function = converted
        y = evaluate(x)
    kinds_out = kinds_of(declared_outputs(function, present, y) if outputs is None else outputs)
    _check_results(y, kinds_out)
    errors = []
    for element in elements(generator, declares_subgroup(function, inputs) if subgroup is None else subgroup):
        with lab.transformed(element.lorentz.tolist()):
            got = evaluate(_transformed(x, kinds_in, element))
        expected = _transformed(y, kinds_out, element)
        action = _describe(element, present)
        errors += [(_error(got[key], expected[key]), f"output {key!r} under {action}") for key in y if kinds_out[key]]
    return max(errors, key=lambda entry: entry[0])


def _with_modules_in_float64(function: Any) -> FunctionType | None:
    """A plain function that has float64 copies of the modules that it names, or ``None`` if it names none."""
    if not isinstance(function, FunctionType):
        return None
    named = inspect.getclosurevars(function)
    modules = {name: x for name, x in {**named.globals, **named.nonlocals}.items() if isinstance(x, nn.Module)}
    if not modules:
        return None
    copies = {name: module.double() for name, module in copy.deepcopy(modules).items()}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(copies[name]) if name in copies else cell for name, cell in cells)
    return FunctionType(function.__code__, function.__globals__ | copies, None, function.__defaults__, closure)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's generators while the context lasts, so that every evaluation draws the same dropout masks."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def _by_key(result: Any) -> Tensors:
    items = result.items() if isinstance(result, Mapping) else enumerate(_as_sequence(result))
    return {key: y.detach().cpu() if isinstance(y, Tensor) else y for key, y in items}


def _as_sequence(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else [result]


def _check_results(results: Tensors, kinds: Mapping[int | str, Kind | None]) -> None:
    if results.keys() != kinds.keys() or not any(kinds.values()):
        raise ValueError(f"Expected tensors as the outputs {list(kinds)}, but got the outputs {list(results)}.")
    for key, y in results.items():
        expected = kind.shape if (kind := kinds[key]) else None
        shape = tuple(y.shape) if isinstance(y, Tensor) else y
        if (shape[-len(expected) :] if expected and isinstance(y, Tensor) else shape) != expected:
            raise ValueError(f"Expected output {key!r} to end in the shape {expected}, but got {shape}.")


def _transformed(tensors: Tensors, kinds: Mapping[int | str, Kind | None], element: GroupElement) -> Tensors:
    return {key: kind and kind.transformed(tensors[key], element) for key, kind in kinds.items()}


def _error(got: Tensor, expected: Tensor) -> float:
    if not (got.isfinite().all() and expected.isfinite().all()):
        return math.inf
    if torch.equal(got.double(), expected):
        return 0.0
    return float((got - expected).abs().max() / expected.abs().max())


def _describe(element: GroupElement, kinds: list[Kind]) -> str:
    actions = []
    if any(kind.irreps is not None for kind in kinds):
        actions.append("a rotation with reflection" if element.reflects else "a rotation")
    if any(kind.is_lorentz for kind in kinds):
        actions.append("a boost and rotation" + element.inversion)
    return " and ".join(actions)
