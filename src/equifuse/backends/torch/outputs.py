"""The calls that make a program's outputs from its bundles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from equifuse.backends.strips import Accumulation, Strip
from equifuse.backends.torch import rows, species
from equifuse.backends.torch.bundles import LEADING, Place, gather
from equifuse.backends.torch.graph import ZERO, Node, Operand
from equifuse.backends.torch.indexing import positions_of, put, reshaped
from equifuse.backends.torch.tables import combine
from equifuse.program.program import Argument
from equifuse.program.view import View


def per_row(y: Argument, written: Mapping[int, Place]) -> Node:
    """A per-row output. ``written`` holds the strip that starts at each column."""
    if not written:
        return Node(_zeros, LEADING, y.shape, ZERO)
    # Where a row is a list of alike parts, such as attention heads, each part is written as if it were a row.
    blocks = y.blocks or ()
    parts = y.shape[0] if len(y.shape) > 1 else 1
    if blocks != blocks[: len(blocks) // parts] * parts:
        parts = 1
    spans: list[rows.Span] = []
    bundles: list[Operand] = []
    for span, columns in rows.spans_of(blocks[: len(blocks) // parts]):
        places = [written[start + column] for start in range(0, y.size, y.size // parts) for column in columns]
        if parts > 1:
            spans.append(span)
            bundles.append(Node(_parts_as_rows, gather(places).with_rows(), parts))
            continue
        runs = [places]
        if not span.interleaved:  # The strips of each bundle can be written apart, which saves joining them.
            runs = [list(run) for _, run in groupby(places, lambda place: place.bundle)]
        for run in runs:
            spans.append(span._replace(dim=len(run)))
            bundles.append(gather(run).with_rows())
    # If some lie as rows already and the others are scalars, one concatenation does: 1.1× for a narrow linear map.
    matrices = [
        Node(torch.squeeze, x, 0) if span.dim == 1 else rows.viewed_columns(x, span.interleaved)
        for x, span in zip(bundles, spans, strict=True)
    ]
    if all(matrices) and any(span.dim > 1 for span in spans):
        return Node(rows.concatenated, LEADING, y.shape, *matrices)
    return Node(rows.joined, LEADING, y.shape, tuple(spans), *bundles)


def shared(y: Argument, accumulations: Sequence[Accumulation], places: Mapping[Strip, Place]) -> Node:
    """A shared output, such as a weight gradient: the sum of these accumulations."""
    parts, chosen = [], []
    for each in accumulations:
        coefficients, *factors = zip(*each.terms, strict=True)
        a, b = (gather([places[x] for x in strips]).with_rows() for strips in factors)
        if (choice := each.matrix.choice) is not None:
            sums = Node(species.outer, combine([(coefficients, a)]), b, species.blocks_of(choice), choice.options)
            chosen.append((species.all_options(each.matrix), sums))
            continue
        products = Node(torch.bmm, Node(torch.transpose, a, 1, 2), b)
        terms = combine([(coefficients, products)])
        parts.append((positions_of(each.matrix), reshaped(Node(torch.sum, terms, 0), (-1,))))
    total = Node(rows.packed, reshaped(put(parts, 0, y.size), y.shape)) if parts else Node(_zeros, (), y.shape, ZERO)
    for view, sums in chosen:
        total = Node(_add_to_view, total, view, sums)
    return total


def _add_to_view(total: Tensor, view: View, terms: Tensor) -> Tensor:
    """Add terms to a view of a tensor. Its positions are computed on the device, since there can be millions."""
    positions = torch.full((), view.offset, device=total.device)
    for length, stride in zip(view.shape, view.strides, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(length, device=total.device) * stride
    return total.reshape(-1).index_add(0, positions.reshape(-1), terms.reshape(-1)).reshape(total.shape)


def _zeros(leading: rows.Shape, shape: rows.Shape, like: Tensor) -> Tensor:
    return like.new_zeros((*leading, *shape))


def _parts_as_rows(x: Tensor, parts: int) -> Tensor:
    dim, copies = x.shape[0] // parts, x.shape[2]
    return x.reshape(parts, dim, -1, copies).permute(1, 2, 0, 3).reshape(dim, -1, copies)
