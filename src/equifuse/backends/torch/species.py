"""Matrices that an index chooses, as one batched product for all species.

Rows are dealt into equal blocks, each of one species, and the last block of a species is filled up with zeros. So a
matrix is copied once for each block, not for each row. No shape depends on the index's entries.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse.backends.torch.bundles import ARGUMENTS
from equifuse.backends.torch.graph import Input, Node
from equifuse.backends.torch.indexing import reshaped
from equifuse.program.view import Choice, View

_BLOCK = 32  # Rows in a block, in a graph that must serve every number of rows.


class Blocks(NamedTuple):
    """How the rows are dealt into blocks of ``size`` rows."""

    size: int
    places: Tensor  # For each row, its place among the rows of all blocks.
    cells: tuple[Tensor, Tensor]  # The same, as a block and a row in it.
    species: Tensor  # Of each block.


def all_options(view: View) -> View:
    """A chosen view for every species, along a new first axis."""
    assert view.choice is not None
    _, options, stride = view.choice
    return replace(view, shape=(options, *view.shape), strides=(stride, *view.strides), choice=None)


def index_of(choice: Choice) -> Node:
    return reshaped(Input(ARGUMENTS + choice.argument), (-1,))


def blocks_of(choice: Choice) -> Node:
    return Node(_deal, index_of(choice), choice.options)


def mix(x: Tensor, matrices: Tensor, blocks: Blocks) -> Tensor:
    """A bundle times each row's own matrix, from those of all species."""
    y = torch.bmm(_in_blocks(x, blocks), matrices.index_select(0, blocks.species))
    y = y.unflatten(1, (blocks.size, x.shape[0]))
    if not isinstance(y.shape[0], int):  # torch 2.10 cannot export the flattening of any number of blocks.
        return y[blocks.cells].transpose(0, 1)
    return y.flatten(0, 1).index_select(0, blocks.places).transpose(0, 1)


def outer(a: Tensor, b: Tensor, blocks: Blocks, count: int) -> Tensor:
    """``Σ aᵀ b`` over the strips and the rows of each species."""
    sums = torch.bmm(_in_blocks(a, blocks).mT, _in_blocks(b, blocks))
    return sums.new_zeros((count, *sums.shape[1:])).index_add(0, blocks.species, sums)


def _deal(species: Tensor, count: int) -> Blocks:
    """Deal rows of ``count`` species into blocks."""
    rows = species.shape[0]
    if isinstance(rows, int):
        # Larger blocks mean fewer copies of the matrices, but more rows of zeros.
        average = rows // count
        size = max(min(math.isqrt(16 * average), average), 1)
        blocks = min(rows // size + count, rows)
    else:
        size, blocks = _BLOCK, rows // _BLOCK + count
    members = species.new_zeros(count).index_add(0, species, torch.ones_like(species))
    empty_places = (size - members % size) % size
    skipped = empty_places.cumsum(0) - empty_places
    in_order, order = species.sort()
    sorted_places = torch.arange(rows, device=species.device) + skipped.index_select(0, in_order)
    places = species.scatter(0, order, sorted_places)
    block = places // size
    return Blocks(size, places, (block, places % size), species.new_zeros(blocks).scatter(0, block, species))


def _in_blocks(x: Tensor, blocks: Blocks) -> Tensor:
    """A bundle as one matrix for each block, with zeros in the rows that are empty."""
    dim, _, copies = x.shape
    count = blocks.species.shape[0]
    padded = x.new_zeros((count, blocks.size, dim, copies)).index_put(blocks.cells, x.transpose(0, 1))
    return padded.reshape(count, blocks.size * dim, copies)
