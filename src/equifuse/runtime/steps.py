"""The steps of a tape that are no programs, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equifuse import modes
from equifuse.program.builtin import Builtin
from equifuse.runtime import jets
from equifuse.runtime.attention import attention


def _column(index: Tensor, end: int | None) -> Tensor:
    """An index, or one end of an edge index, as kernels read it."""
    return (index if end is None else index[end]).long().contiguous()


def _blank(like: Tensor, index: Tensor, is_target: bool) -> Tensor:
    """No numbers, for each row of a tensor or for each row that an index names."""
    count: Any = index.shape[0]
    if is_target:
        count = nn.functional.pad(index + 1, (0, 1)).max()
        if not torch.jit.is_tracing():  # Its trace would keep a Python number for ever.
            count = count.item()
            modes.promise(count >= 0)
    return torch.empty((count, 0), dtype=like.dtype if like.is_floating_point() else None, device=like.device)


def _lookup(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index)


def _numbers(like: Tensor, *numbers: float) -> Tensor:
    return like.new_tensor(numbers)


def _pair(first: Tensor, second: Tensor, firsts: int, seconds: int) -> Tensor:
    """The number of each ordered pair of species. One out of range gives -1, so as not to pass for another pair."""
    valid = (first >= 0) & (first < firsts) & (second >= 0) & (second < seconds)
    return torch.where(valid, first * seconds + second, -1)


def own_reverse(reverse: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """1 for an edge that is its own reverse, and 0 for any other. Where ``reverse`` is wrong, an error or -1."""
    own = torch.arange(reverse.shape[0], device=reverse.device)
    # Together these imply that the reverse's target is the edge's source.
    valid = (reverse.index_select(0, reverse) == own) & (sources.index_select(0, reverse) == targets)
    if modes.is_plain([valid]) and not valid.is_meta and not valid.all():
        edge = int(valid.int().argmin())
        raise ValueError(
            f"reverse must pair each edge with the one that runs back, but it gives {int(reverse[edge])} for edge "
            f"{edge}. In a batch, add each graph's first edge to its reverse, as equifuse.Graph.join does."
        )
    return torch.where(valid, (reverse == own).long(), -1)


def _largest(x: Tensor, index: Tensor, counter: Tensor) -> Tensor:
    """The largest ``x`` that the index sends to each row. A softmax subtracts it, and needs no derivative of it."""
    x = x.detach()
    start = x.new_zeros((counter.shape[0], x.shape[1]))
    return start.scatter_reduce(0, index[:, None].expand_as(x), x, "amax", include_self=False)


def _dropout(like: Tensor, rank: int, width: int, probability: float) -> Tensor:
    """The mask that PyTorch's own dropout would draw, so that a seeded run keeps its numbers."""
    shape, kept = (*like.shape[: like.ndim - rank], width), 1 - probability
    if kept and modes.is_plain([like]) and like.is_cpu and like.is_floating_point():
        return like.new_empty(size=shape).bernoulli_(kept).div_(kept)  # The same draws, without the other passes.
    return nn.functional.dropout(like.new_ones(shape), probability)


def _spline_piece(keys: Tensor, *rest: Any) -> Tensor:
    """The piece of a spline in which each row's key lies. For none, -1, or an error that ``refusal`` words.

    ``rest`` is ``table, spans, starts, refusal``, and without ``table`` all rows take table 0. Table ``t`` has the
    rising bounds ``starts[spans[t, 0] : spans[t, 1]]``. Piece ``p`` reaches from ``starts[p]`` to ``starts[p + 1]``.
    """
    *tables, spans, starts, refusal = rest
    keys, spans, starts = keys.detach()[..., 0], spans.detach().long(), starts.detach()
    table = tables[0] if tables else spans.new_zeros(1)
    is_known = (table >= 0) & (table < len(spans))
    first, stop = spans[table.clamp(0, len(spans) - 1)].unbind(-1)
    if tables:  # A binary search in every row at once.
        found = first - 1
        for digit in reversed(range(len(starts).bit_length())):
            farther = found + 2**digit
            is_reached = (farther < stop) & (starts[farther.clamp(max=len(starts) - 1)] <= keys)
            found = torch.where(is_reached, farther, found)
    else:
        places = torch.arange(len(starts), device=starts.device)
        bounds = starts.masked_fill(places < first, -torch.inf).masked_fill(places >= stop, torch.inf)
        found = torch.bucketize(keys.contiguous(), bounds, right=True) - 1
    found = torch.where(is_known & (found >= first) & (found < stop - 1), found, -1).view_as(keys)
    if refusal and modes.is_plain([found]) and not found.is_meta and len(wrong := keys[found < 0]):
        raise ValueError(f"{refusal}, but got {wrong[0]:g}.")
    return found


STEPS: dict[Builtin, Callable[..., Any]] = {
    Builtin.COLUMN: _column,
    Builtin.LOOKUP: _lookup,
    Builtin.PAIR: _pair,
    Builtin.REVERSE: own_reverse,
    Builtin.SPLINE_PIECE: _spline_piece,
    Builtin.BLANK: _blank,
    Builtin.LARGEST: _largest,
    Builtin.DROPOUT: _dropout,
    Builtin.NUMBERS: _numbers,
    Builtin.ATTENTION: attention,
    **jets.STEPS,
}
