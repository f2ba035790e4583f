"""Between a matrix of rows, which holds its blocks end to end and copy after copy, and blocks ``(dim, rows, copies)``.

A block is either a view of the rows, or *packed*: transposed into memory of its own, with the copies innermost. An
operation on blocks of different layouts is several times slower, so a gradient is given the layout of its value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equifuse.backends.torch.indexing import flatten, packed
from equifuse.backends.watcher import Watcher, watcher_of


class Form(NamedTuple):
    copies: int
    dim: int
    outer: int | None = None  # The outermost axis in memory, if the block is packed.


def matrix(x: Tensor, rows: int, size: int) -> Tensor:
    return x.reshape(rows, size)


def block(columns: Tensor, copies: int, dim: int, outer: int | None = None) -> Tensor:
    """The block that these columns hold."""
    if dim == 1:
        return columns.unsqueeze(0)
    x = columns.reshape(columns.shape[0], copies, dim)
    if outer == 1:
        return packed(x.transpose(1, 2)).transpose(0, 1)
    return x.permute(2, 0, 1) if outer is None else packed(x.permute(2, 0, 1))


def columns(x: Tensor) -> Tensor:
    """The inverse of :func:`block`."""
    return x.squeeze(0) if x.shape[0] == 1 else flatten(x.permute(1, 2, 0), 1)


def stacked(x: Tensor, outer: int) -> Tensor:
    """A matrix with a column for each copy. For a block that is packed with this axis outermost, it is a view."""
    return flatten(x.transpose(0, 1) if outer else x, 0)


def unstacked(x: Tensor, outer: int, dim: int, rows: int) -> Tensor:
    """The inverse of :func:`stacked`."""
    return x.reshape(rows, dim, x.shape[1]).transpose(0, 1) if outer else x.reshape(dim, rows, x.shape[1])


def split(rows: Tensor, forms: Sequence[Form]) -> tuple[Tensor, ...]:
    """The blocks of a matrix, when only autograd watches. Their gradients go straight to their columns."""
    return _Split.apply(forms, rows) if rows.requires_grad else _blocks(rows, forms)


def join(blocks: Sequence[Tensor], is_spare: bool = False) -> Tensor:
    """A contiguous matrix of one or more blocks. It shares no memory with them, unless a lone one ``is_spare``."""
    watcher = watcher_of(blocks)
    if watcher is Watcher.AUTOGRAD and any(_outer(x) is not None for x in blocks):
        return _Join.apply(*blocks)
    if len(blocks) == 1:
        x = blocks[0].permute(1, 2, 0)
        return flatten(x.contiguous() if is_spare else packed(x), 1)
    return _written(blocks) if watcher is Watcher.NOBODY else torch.cat([columns(x) for x in blocks], 1)


def _outer(x: Tensor) -> int | None:
    components, rows, copies = x.stride()
    return int(rows > components) if x.shape[0] > 1 and components > copies else None


def _blocks(rows: Tensor, forms: Sequence[Form]) -> tuple[Tensor, ...]:
    pieces = rows.split_with_sizes([form.copies * form.dim for form in forms], 1) if len(forms) > 1 else (rows,)
    return tuple(block(piece, *form) for piece, form in zip(pieces, forms, strict=True))


def _written(blocks: Sequence[Tensor]) -> Tensor:
    forms = [Form(x.shape[2], x.shape[0]) for x in blocks]
    rows = blocks[0].new_empty(blocks[0].shape[1], sum(form.copies * form.dim for form in forms))
    for target, x in zip(_blocks(rows, forms), blocks, strict=True):
        target.copy_(x)
    return rows


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forms: Sequence[Form], rows: Tensor) -> tuple[Tensor, ...]:
        return _blocks(rows, forms)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, Tensor]:
        return None, join(cotangents)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *blocks: Tensor) -> Tensor:
        ctx.forms = [Form(x.shape[2], x.shape[0], _outer(x)) for x in blocks]
        return _written(blocks)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        return _blocks(cotangent, ctx.forms)
