"""The steps of a tape that follow from a batch of jets: an attention's scope, and the places of tokens.

With ``count`` tokens, each jet's rows are its tokens and then its particles, and the jets come in order. ``jets`` is a
tensor with one row for each jet. The last settings name kinds of rows, which only a script needs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equifuse.program.builtin import Builtin
from equifuse.runtime.scope import Scope


def _sizes(batch: Tensor, jets: Tensor) -> Tensor:
    """The number of particles in each jet. An entry of the batch that is out of range raises."""
    return batch.new_zeros(jets.shape[0]).index_add(0, batch, torch.ones_like(batch))


def _numbering(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], device=rows.device)


def _token_rows(particles: Tensor, jets: Tensor, count: int, _: str) -> Tensor:
    """No numbers, for each particle and each token."""
    return particles.new_empty((particles.shape[0] + count * jets.shape[0], 0))


def _token_batch(batch: Tensor, jets: Tensor, count: int, _: str) -> Tensor:
    """The jet of each row, once the tokens are added."""
    length = batch.shape[0] + count * jets.shape[0]
    return torch.repeat_interleave(_sizes(batch, jets) + count, output_size=length)


def _particle_places(batch: Tensor, jets: Tensor, count: int, _: str) -> Tensor:
    """The row of each particle, once the tokens are added."""
    # Each key is different, so that the particles of a jet keep their order under any way of sorting.
    order = (batch * batch.shape[0] + _numbering(batch)).argsort()
    return order.argsort() + count * (batch + 1)


def _token_places(batch: Tensor, jets: Tensor, count: int, _: str, token: int) -> Tensor:
    """The row of one token of each jet."""
    sizes = _sizes(batch, jets) + count
    return sizes.cumsum(0) - sizes + token


STEPS: dict[Builtin, Callable[..., Any]] = {
    Builtin.SCOPE: lambda queries, keys, _: Scope(batch=(queries, keys)),
    Builtin.NUMBERING: _numbering,
    Builtin.TOKEN_ROWS: _token_rows,
    Builtin.TOKEN_BATCH: _token_batch,
    Builtin.PARTICLE_PLACES: _particle_places,
    Builtin.TOKEN_PLACES: _token_places,
}
