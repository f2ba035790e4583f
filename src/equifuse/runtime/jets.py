"""The steps of a tape that follow from a batch of jets: an attention's scope, and the places of tokens.

With ``count`` tokens, each jet's rows are its tokens and then its particles, and the jets come in order. ``jets`` is a
tensor with one row for each jet. The last settings name kinds of rows, which only a script needs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equifuse.runtime.scope import Scope


def _sizes(batch: Tensor, jets: Tensor) -> Tensor:
    """The number of particles in each jet. An entry of the batch that is out of range raises."""
    return batch.new_zeros(jets.shape[0]).index_add(0, batch, torch.ones_like(batch))


def _numbering(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], device=rows.device)


def _token_rows(particles: Tensor, jets: Tensor, count: int, _: str) -> Tensor:
    return particles.new_empty((particles.shape[0] + count * jets.shape[0], 0))


def _token_batch(batch: Tensor, jets: Tensor, count: int, _: str) -> Tensor:
    length = batch.shape[0] + count * jets.shape[0]
    return torch.repeat_interleave(_sizes(batch, jets) + count, output_size=length)


def _particle_places(batch: Tensor, jets: Tensor, count: int, _: str) -> Tensor:
    # Each key is different, so that the particles of a jet keep their order under any way of sorting.
    order = (batch * batch.shape[0] + _numbering(batch)).argsort()
    return order.argsort() + count * (batch + 1)


def _token_places(batch: Tensor, jets: Tensor, count: int, _: str, token: int) -> Tensor:
    sizes = _sizes(batch, jets) + count
    return sizes.cumsum(0) - sizes + token


STEPS: dict[str, Callable[..., Any]] = {
    "scope": lambda queries, keys, _: Scope(batch=(queries, keys)),
    "numbering": _numbering,
    "token rows": _token_rows,
    "token batch": _token_batch,
    "particle places": _particle_places,
    "token places": _token_places,
}
