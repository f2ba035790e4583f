"""A call of a converted module: it plays a tape if that is sure to do as the host would, else the host's code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from equifuse import modes
from equifuse.hosts import autocast, tapes
from equifuse.hosts.adapter import Adapter, guard_of
from equifuse.runtime import checks, choice, ranges
from equifuse.runtime.call import Shapes, derived, known_tape
from equifuse.runtime.play import play
from equifuse.tracing.guard import memo_of
from equifuse.tracing.opaque import OpaqueInput
from equifuse.tracing.tape import Tape

_WITNESSES: dict[int, set[nn.Module]] = {}


@contextmanager
def witnessing() -> Iterator[set[nn.Module]]:
    """The converted modules that meanwhile run their programs, and not their host's code."""
    played: set[nn.Module] = set()
    _WITNESSES[id(played)] = played
    try:
        yield played
    finally:
        del _WITNESSES[id(played)]


def run(module: Adapter, stock: Callable[..., Any], *inputs: Any) -> Any:
    """A call of a converted module. ``stock`` is the host's ``forward``."""
    result = attempt(module, *inputs, are_arguments=True)
    return stock(*inputs) if result is None else result


def attempt(module: Adapter, *inputs: Any, are_arguments: bool = False) -> Any:
    """For a ``forward`` that unpacks its arguments: the equation's result, or ``None`` if the host's code must run.

    If the inputs ``are_arguments`` of the host's ``forward``, the module also stays fused under autocast.
    """
    if module.draws and not module.training:  # The host hands its inputs back, where a program would copy them.
        return None
    if not _is_autocast(inputs[0]):
        result = _played(module, inputs)
    else:
        result = _played_in_float32(module, inputs) if are_arguments else None
    if not is_dynamo_compiling() and _WITNESSES and result is not None:
        for witness in list(_WITNESSES.values()):
            witness.add(module)
    return result


def runs_kernels(x: Tensor) -> bool:
    """Whether a call on this tensor gets generated code, or a forced back end. Else the host's code is as good."""
    backend, _ = choice.choose([x])
    return choice.thread.forced is not None or choice.generates_code(backend)


def _is_autocast(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return False
    return torch.is_autocast_enabled("cpu") if x.is_cpu else modes.is_autocast(x.device.type)  # The first is quicker.


def _played(module: Adapter, inputs: Sequence[Any]) -> Any:
    """The equation's result, or ``None`` if the host's code must run."""
    tape = None if is_dynamo_compiling() else _likely_tape(module, inputs)
    tape = tape or _tape_for(module, inputs)
    if not tape:
        return None
    try:
        # A host's layer saves copies of its inputs, so that its users may write `h += layer(h)`.
        return play(module, tape, inputs, copies=True)
    except (TypeError, ValueError):
        if _tape_for(module, inputs):  # Then no tensor is at fault.
            raise
    except IndexError:
        if not ranges.may_be_wrong(tape, inputs):  # The host counts a negative index from the end, or raises itself.
            raise
    return None


def _played_in_float32(module: Adapter, inputs: Sequence[Any]) -> Any:
    """The same under autocast. The results get the dtypes that the host's code would give."""
    wide = autocast.widened(inputs)
    tape = _tape_for(module, wide)
    if not tape or any([x is not None and x.into is not None for x in tape.inputs]):  # noqa: C419
        return None
    device = inputs[0].device
    given = tuple([x.dtype if isinstance(x, Tensor) else None for x in inputs])
    narrow = torch.get_autocast_dtype(device.type)
    dtypes = derived(_host_dtypes, module, _shapes(module, inputs), given, device, narrow)
    if dtypes is None:
        return None
    result = play(module, tape, wide, copies=True)
    return autocast.narrowed(result, dtypes) if dtypes else result


def _host_dtypes(module: Adapter, shapes: Shapes, *call: Any) -> autocast.Dtypes:
    """What :func:`autocast.host_dtypes` finds, remembered until the module changes."""
    memo, tape = memo_of(module), tapes.traced(module, shapes).tape
    if (dtypes := memo.recall((shapes, call), module)) is None:
        dtypes = autocast.host_dtypes(module, tape, *call) if tape else ()
        memo.remember((shapes, call), guard_of(module), dtypes)
    return dtypes


def _shapes(module: Adapter, inputs: Sequence[Any]) -> Shapes:
    return tuple([checks.trailing_shape("", "", rank, x) for rank, x in zip(module.ranks, inputs, strict=True)])


def _likely_tape(module: Adapter, inputs: Sequence[Any]) -> Tape | None:
    """An earlier call's tape, for a plain call on the CPU.

    Only the rows are checked here, since playing a tape would broadcast them. It raises for any other misfit.
    """
    first = inputs[0]
    if type(first) is not Tensor or not first.is_cpu or not modes.is_quiet():
        return None
    tape = known_tape(module, inputs)
    if tape is None or len(inputs) == 1 or tape.is_graph:
        return tape
    return tape if checks.rows_agree(tape, inputs, module.broadcasts) else None


def _tape_for(module: Adapter, inputs: Sequence[Any]) -> Tape | None:
    """The tape that computes this call. There is none where the host would promote, broadcast, cast or raise."""
    floats = [x for x in inputs if isinstance(x, Tensor) and x.dtype in checks.FLOATS]
    if not floats or not all(isinstance(x, OpaqueInput | None) or checks.is_dense(x) for x in inputs):
        return None
    # Exporting lgatr's own code would leave fake tensors in its caches, which fused calls have not filled.
    if not (runs_kernels(floats[0]) or modes.is_exporting()):
        return None
    shapes, dtype, device = _shapes(module, inputs), floats[0].dtype, floats[0].device
    tape = derived(tapes.tape_in, module, shapes, dtype, device)
    fits = (
        tape is not None
        and checks.all_fit(tape.inputs, inputs)
        and checks.need_no_conversion(tape, inputs, dtype, device)
        and checks.rows_agree(tape, inputs, module.broadcasts)
    )
    if not fits:
        return None
    if modes.is_plain(floats):
        tapes.offer_again(module, shapes, tape)
    return tape
