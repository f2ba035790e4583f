"""Checks the entries of a call's indices, and names the input that is out of range. Back ends know no names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse import modes
from equifuse.runtime import choice
from equifuse.tracing.tape import Expected, Tape


def check_unless_kernels_do(tape: Tape, inputs: Sequence[Any]) -> None:
    """Check before a call whose indices go to PyTorch's operators. On a GPU, a wrong one would end the process."""
    indices = _indices(tape, inputs)
    if indices and modes.is_plain(indices):
        backend, _ = choice.choose(indices)
        if not choice.load(backend).READS_INDICES:
            check(tape, inputs)


def check(tape: Tape, inputs: Sequence[Any]) -> None:
    """Raise if an index is out of range. All of them together make a GPU wait once."""
    entries = [(expected, x) for expected, x in zip(tape.inputs, inputs, strict=False) if expected]
    counts = {e.rows: x.shape[len(e.ends)] for e, x in entries if e.per_row and x.ndim}
    indices = [(e, x) for e, x in entries if e.into is not None and _is_readable(x)]
    if len({x.device for _, x in indices}) != 1:  # Several devices get an error of their own.
        return
    extremes = torch.stack([extreme for _, x in indices for extreme in x.aminmax()]).view(-1, 2).tolist()
    for (expected, _), (least, most) in zip(indices, extremes, strict=True):
        count = expected.into if isinstance(expected.into, int) else counts.get(str(expected.into))
        if least < 0:
            raise _refusal(tape.owner, expected, count, least) from None
        if count is not None and most >= count:
            raise _refusal(tape.owner, expected, count, most) from None


def may_be_wrong(tape: Tape, inputs: Sequence[Any]) -> bool:
    """Whether an index is out of range, or has entries that cannot be read now."""
    if any(x.numel() and not _is_readable(x) for x in _indices(tape, inputs)):
        return True
    try:
        check(tape, inputs)
    except IndexError:
        return True
    return False


def _indices(tape: Tape, inputs: Sequence[Any]) -> list[Tensor]:
    return [x for expected, x in zip(tape.inputs, inputs, strict=False) if expected and expected.into is not None]


def _is_readable(index: Tensor) -> bool:
    """Whether an index has entries that Python may look at now."""
    if type(index) is not Tensor or index.is_meta or modes.is_wrapped(index) or not index.numel():
        return False
    return not (index.is_cuda and torch.cuda.is_current_stream_capturing())


def _refusal(owner: str, expected: Expected, count: int | None, entry: int) -> IndexError:
    what = "species" if isinstance(expected.into, int) else expected.into
    rows = what if count is None else f"{count} {what}"
    return IndexError(f"{owner} expects {expected.name} to number {rows} from 0, but it holds {entry}.")
