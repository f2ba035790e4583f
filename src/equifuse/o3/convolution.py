"""The channel-wise convolution over a graph's edges, with its radial network."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike, Selection, as_irreps, chooser
from equifuse.o3.products.layers import TensorProduct
from equifuse.tracing.dense import dense
from equifuse.tracing.indices import EdgeIndex, Edges
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import trace

_SILU_GAIN = 1.68  # It gives SiLU a unit mean square on normal inputs.


class Convolution(Block):
    """``y_i[p, u] = Σ_{j → i} w_p,u(radial) (x_j[u] ⊗ harmonics)_p``, for each path ``p`` to an irrep in ``keep``.

    It is called as ``layer(x, harmonics, radial, edge_index)``. The weights ``w`` come from a network with SiLU and no
    biases, so a message vanishes where ``radial`` does. No edge's message ever reaches memory. The result has
    one term for each path, sorted by irrep: see ``irreps_out``, and follow it with a :class:`Linear`.

    Args:
        irreps_edge: the layout of ``harmonics``, with one copy in each term.
        keep: the irreps to compute, such as ``"0e+1o+2e"``, or a test such as ``lambda ir: ir.l <= 2``.
        radial: the width of ``radial``, then those of the hidden layers.
    """

    def __init__(self, irreps_in: IrrepsLike, irreps_edge: IrrepsLike, keep: Selection, radial: Sequence[int]) -> None:
        irreps_in, irreps_edge = as_irreps(irreps_in), as_irreps(irreps_edge)
        if not isinstance(radial, Sequence) or not radial:
            raise TypeError(f"radial lists the radial network's widths, such as [8, 64, 64], but got {radial!r}.")
        widths = [check_count("A width in radial", width) for width in radial]
        if any(mul != 1 for mul, _ in irreps_edge):
            raise ValueError(f"irreps_edge has one copy in each term, as harmonics do, but got {irreps_edge}.")
        super().__init__(
            x=Layout(irreps_in),
            harmonics=Layout(irreps_edge, rows="edges"),
            radial=ScalarLayout(widths[0], rows="edges"),
            edge_index=EdgeIndex(),
        )
        is_kept = chooser(keep)
        paths = sorted(
            (ir, i, j)
            for i, (_, first) in enumerate(irreps_in)
            for j, (_, second) in enumerate(irreps_edge)
            for ir in filter(is_kept, first * second)
        )
        self.irreps_in, self.irreps_out = irreps_in, Irreps([(irreps_in[i].mul, ir) for ir, i, _ in paths])
        instructions = [(i, j, k, "uvu", True) for k, (_, i, j) in enumerate(paths)]
        self.hidden = nn.Sequential()
        for before, after in pairwise(widths):
            self.hidden.append(dense(before, after, bias=False))
            self.hidden.append(nn.SiLU())
        self.weights = dense(widths[-1], self.irreps_out.num_irreps, bias=False)
        self.product = TensorProduct(irreps_in, irreps_edge, self.irreps_out, instructions, shared_weights=False)
        self.reset_parameters()
        freeze_empty(self)

    def reset_parameters(self) -> None:
        """Radial inputs of unit variance give weights of about unit variance."""
        for i, layer in enumerate([x for x in self.modules() if isinstance(x, nn.Linear)]):
            nn.init.normal_(layer.weight, std=(_SILU_GAIN if i else 1) / layer.in_features**0.5)

    def trace(self, x: Features, harmonics: Features, radial: Scalars, edge_index: Edges) -> Features:
        hidden = trace(self.hidden, radial)
        weights = trace(self.weights, hidden, like=ScalarLayout(self.irreps_out.num_irreps))
        messages = trace(self.product, edge_index.source.gather(x), harmonics, weights, like=Layout(self.irreps_out))
        return edge_index.target.sum(messages)

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out}"
