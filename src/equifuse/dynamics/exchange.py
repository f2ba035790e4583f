"""Fetches the features of other MPI ranks' atoms before each layer, and sends their gradients back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Exchange(nn.Module):
    """From the rows of this rank's atoms, to those rows followed by one for each foreign atom that it sees."""

    def __init__(self, world: Any) -> None:
        super().__init__()
        self.world = world
        self.tags: np.ndarray | None = None
        self.own = 0

    def update(self, tags: np.ndarray, own: int) -> None:
        """Take the IDs of this rank's ``own`` atoms, then of its ghosts. All ranks must call it together.

        Afterwards ``rows`` holds the result's row for each of them. An atom's periodic images share its row.
        """
        same = self.tags is not None and own == self.own and np.array_equal(tags, self.tags)
        if not self.world.allreduce(int(not same)):
            return
        self.tags, self.own = tags.copy(), own
        foreign = np.setdiff1d(tags[own:], tags[:own])
        wanted = self._by_rank(foreign, self._owners(tags[:own], foreign))
        asked = self.world.alltoall(wanted)
        self.received, self.sent = (np.array([len(part) for part in parts]) for parts in (wanted, asked))
        self.shared = torch.from_numpy(_positions(np.concatenate(asked), tags[:own]))
        self.rows = torch.from_numpy(_positions(tags, np.concatenate([tags[:own], *wanted])))

    def _owners(self, own: np.ndarray, foreign: np.ndarray) -> np.ndarray:
        """Rank ``ID mod size`` keeps the register of an atom, so that no rank ever holds all IDs."""
        size = self.world.size
        registered = self.world.alltoall(self._by_rank(own, own % size))
        tags, ranks = np.concatenate(registered), np.repeat(np.arange(size), [len(part) for part in registered])
        questions = self._by_rank(foreign, foreign % size)
        answers = self.world.alltoall([ranks[_positions(part, tags)] for part in self.world.alltoall(questions)])
        return np.concatenate(answers)[_positions(foreign, np.concatenate(questions))]

    def _by_rank(self, tags: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(ranks, kind="stable")
        return np.split(tags[order], np.searchsorted(ranks[order], np.arange(1, self.world.size)))

    def swap(self, rows: Tensor, sent: np.ndarray, received: np.ndarray) -> Tensor:
        width = rows.shape[1]
        result = rows.new_empty(int(received.sum()), width)
        self.world.Alltoallv([rows.contiguous().numpy(), sent * width], [result.numpy(), received * width])
        return result

    def forward(self, x: Tensor, senders: Tensor) -> Tensor:
        """Only a child that takes an index may return other rows than it got."""
        return _Fetch.apply(x, self)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return torch.cat([x, exchange.swap(x[exchange.shared], exchange.sent, exchange.received)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        exchange = ctx.exchange
        returned = exchange.swap(gradient[exchange.own :], exchange.received, exchange.sent)
        return gradient[: exchange.own].index_add(0, exchange.shared, returned), None


def _positions(tags: np.ndarray, among: np.ndarray) -> np.ndarray:
    order = np.argsort(among)
    return order[np.searchsorted(among, tags, sorter=order)]
