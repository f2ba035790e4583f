"""Between a matrix of rows and the tensors of bundles.

A bundle is either a view of the rows, or *packed*: transposed into memory of its own, with the copies innermost, as a
matrix product needs them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equifuse.backends.torch.graph import Node, Operand

Shape = tuple[int, ...]

# From this many copies for each strip on, a bundle is packed row by row: 1.3× for wide layers.
_WIDE = 16


class Span(NamedTuple):
    """Consecutive columns that hold ``dim`` strips: copy after copy if ``interleaved``, else strip after strip."""

    copies: int
    dim: int
    interleaved: bool
    packed: bool = False

    @property
    def size(self) -> int:
        return self.copies * self.dim


def spans_of(blocks: Iterable[tuple[int, int]]) -> Iterator[tuple[Span, range]]:
    """Each span of a row, and the first column of each of its strips. Blocks that lie as ``ir_mul`` make one span."""
    start = 0
    for (copies, dim), run in groupby(block for block in blocks if block[0]):
        count = len(list(run))
        if dim > 1:
            for _ in range(count):
                yield Span(copies, dim, interleaved=True), range(start, start + dim)
                start += copies * dim
        else:
            yield Span(copies, count, interleaved=False), range(start, start + copies * count, copies)
            start += copies * count


def bundle_in(columns: Tensor, span: Span) -> Tensor:
    """The ``(strips, rows, copies)`` tensor of a span, from its ``(rows, columns)`` matrix."""
    if span.dim == 1:
        return columns.unsqueeze(0)
    if not span.interleaved:
        return columns.reshape(-1, span.dim, span.copies).transpose(0, 1)
    x = columns.reshape(-1, span.copies, span.dim)
    if span.packed and span.copies >= _WIDE * span.dim:
        return packed(x.transpose(1, 2)).transpose(0, 1)
    return packed(x.permute(2, 0, 1)) if span.packed else x.permute(2, 0, 1)


def columns_of(x: Tensor, interleaved: bool) -> Tensor:
    """The inverse of :func:`bundle_in`."""
    dim, _, copies = x.shape
    return x.squeeze(0) if dim == 1 else x.permute((1, 2, 0) if interleaved else (1, 0, 2)).reshape(-1, dim * copies)


def viewed_columns(x: Operand, interleaved: bool) -> Operand | None:
    """The columns that a bundle came from, if :func:`columns_of` would only find them again."""
    if isinstance(x, Node) and x.function is bundle_in and x.operands[1].interleaved == interleaved:
        return x.operands[0]
    return None


def packed(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def joined(leading: Shape, shape: Shape, spans: Sequence[Span], *bundles: Tensor) -> Tensor:
    """An output, in new memory that nothing saves for the backward pass."""
    matrices = [columns_of(x, span.interleaved) for x, span in zip(bundles, spans, strict=True)]
    return concatenated(leading, shape, *matrices)


def concatenated(leading: Shape, shape: Shape, *matrices: Tensor) -> Tensor:
    return torch.cat(matrices, 1).reshape((*leading, *shape))


def empty(leading: Shape, shape: Shape, spans: Sequence[Span], like: Tensor) -> tuple[Tensor, ...]:
    """An output to fill, and then its bundles."""
    y = like.new_empty((*leading, *shape))
    return y, *_bundles_in(y, spans)


def _bundles_in(y: Tensor, spans: Sequence[Span]) -> tuple[Tensor, ...]:
    sizes = [span.size for span in spans]
    return tuple(map(bundle_in, y.reshape(-1, sum(sizes)).split_with_sizes(sizes, 1), spans))


class Joined(torch.autograd.Function):
    """:func:`joined` in one pass, where each gradient gets the layout of its value: 1.4× for training a GLU."""

    @staticmethod
    def forward(ctx: Any, leading: Shape, shape: Shape, spans: Sequence[Span], *bundles: Tensor) -> Tensor:
        ctx.spans = [span._replace(packed=x.stride(0) > x.stride(2)) for span, x in zip(spans, bundles, strict=True)]
        y, *targets = empty(leading, shape, spans, bundles[0])
        for target, x in zip(targets, bundles, strict=True):
            target.copy_(x)
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_bundles_in(cotangent, ctx.spans)
