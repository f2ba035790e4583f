"""The built-in transforms that weigh messages and collect them at their targets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from torch import nn

from equifuse import o3
from equifuse.block import Block
from equifuse.o3 import Features, Irreps, Layout
from equifuse.o3.irreps import EVEN, distinct
from equifuse.pipeline import limits
from equifuse.pipeline import options as kinds
from equifuse.pipeline.options import Channels, Count, model
from equifuse.pipeline.specs import FeatureSpec, Spec, global_irreps
from equifuse.pipeline.transforms import sizes
from equifuse.pipeline.transforms.factory import Blueprint, Options, layout_option
from equifuse.pipeline.transforms.ports import expect, graph_stage, same_rows
from equifuse.tracing.indices import EdgeIndex, Edges
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import trace


@graph_stage(model(keep=(kinds.Layout, None), hidden=(Count, 64), hidden_layers=(Channels, 2)))
def convolution(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Each source's copies times the harmonics and a network of the radial features, summed at the targets."""
    expect(inputs, ["node features", "edge features", "invariants (0e)", "edge_index"])
    same_rows(inputs[1:])
    limits.LAYERS.check(options["hidden_layers"])
    source, harmonics = map(global_irreps, inputs[:2])
    keep = distinct(layout_option(options, "keep", harmonics))
    made = []
    for mul, first in source:
        for _, second in harmonics:
            made += [(mul, ir) for ir in first * second if ir in keep]
    limits.TERMS.check(len(made))
    target = Irreps(sorted(made, key=lambda term: term[1]))
    widths = [inputs[2].dim] + [options["hidden"]] * options["hidden_layers"]
    build = partial(o3.Convolution, source, harmonics, keep, widths)
    return Blueprint(build, FeatureSpec("node", irreps=str(target)), sizes.radial_scale(target, widths))


@graph_stage(model(heads=(Count, 4), width=(Count, 64)))
def attention(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The messages at each target, averaged with weights that a softmax over its neighbours gives."""
    required = ["edge features", "node features", "invariants (0e)", "edge_index"]
    expect(inputs, required, [*required, "one invariant (1x0e)"])
    same_rows([inputs[0], *inputs[2:]])
    heads, width = options["heads"], options["width"]
    if width % heads:
        raise ValueError(f"Each head takes an equal share of width, but {width} has no {heads} shares.")
    messages, nodes, radial = *map(global_irreps, inputs[:2]), inputs[2].dim
    build = partial(Attention, messages, nodes, radial, heads, width, has_envelope=len(inputs) == 5)
    scores, keyed = Irreps([(width, EVEN)]), Irreps([(radial, EVEN)]) + messages
    size = sizes.linear(nodes, scores) + sizes.linear(keyed, scores) + sizes.linear(messages, messages) * heads
    return Blueprint(build, FeatureSpec("node", irreps=str(messages)), size)


class Attention(Block):
    """``y_i = mean_h value_h(Σ_j a_hij m_ij)``, where ``a_hi`` is a softmax over the edges ``j → i``.

    A head's score is ``query(x_i) · key(radial_ij, m_ij) / √(width / heads)``, from its share of ``width`` channels.
    Both maps read only ``0e``. With an envelope, ``a`` is in proportion to that too, so that a neighbour at the cutoff
    takes no weight from the others.
    """

    def __init__(
        self, messages: Irreps, nodes: Irreps, radial: int, heads: int, width: int, has_envelope: bool
    ) -> None:
        super().__init__(
            messages=Layout(messages, rows="edges"),
            x=Layout(nodes),
            radial=ScalarLayout(radial, rows="edges"),
            edges=EdgeIndex(),
            **({"envelope": ScalarLayout(1, rows="edges")} if has_envelope else {}),
        )
        self.irreps_out, scores = messages, Irreps([(width, EVEN)])
        self.query = o3.Linear(nodes, scores)
        self.key = o3.Linear(Irreps([(radial, EVEN)]) + messages, scores)
        self.value = nn.ModuleList(o3.Linear(messages, messages) for _ in range(heads))

    def trace(
        self, messages: Features, x: Features, radial: Scalars, edges: Edges, envelope: Scalars | None = None
    ) -> Features:
        heads, width = len(self.value), self.query.irreps_out.dim
        query = edges.target.gather(trace(self.query, x))
        key = trace(self.key, Features.concat([radial, messages]))
        weights = edges.target.softmax(query.dot(key, heads=heads) / math.sqrt(width / heads), envelope)
        # A linear map commutes with the sum, so it runs once for each node and not for each edge.
        values = [trace(value, edges.target.sum(messages * weights[head])) for head, value in enumerate(self.value)]
        return sum(values[1:], values[0]) / heads
