"""MACE's six agnostic interaction blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from equifuse.hosts import Adapter, Equation, adapts, attempt, is_a, known, plain, species_of
from equifuse.hosts.mace.examples import example_graph
from equifuse.hosts.mace.products import by_channel
from equifuse.o3.features import Features, Layout
from equifuse.o3.radial import radial_network
from equifuse.o3.species import species_linear
from equifuse.tracing.indices import EdgeIndex, Edges, RowSpecies, Species
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

_PRODUCT = "e3nn.o3.FullyConnectedTensorProduct"
_RADIAL_MLP = "mace.modules.RadialMLP"


class GraphInputs(NamedTuple):
    """What every interaction of a model reads. ``species`` is there if ``node_attrs`` is one-hot."""

    node_attrs: Scalars
    species: RowSpecies | None
    harmonics: Features
    radial: Scalars
    cutoff: Scalars | None
    edges: Edges


Result = tuple[Features, Features | None]  # The message, and the skip connection if there is one.


def _agnostic(block: Any, x: Features, graph: GraphInputs) -> Result:
    return _by_species(block, _averaged(block, x, graph), graph), None


def _residual(block: Any, x: Features, graph: GraphInputs) -> Result:
    return _averaged(block, x, graph), _by_species(block, x, graph)


def _density(block: Any, x: Features, graph: GraphInputs) -> Result:
    return _by_species(block, _over_density(block, x, graph), graph), None


def _density_residual(block: Any, x: Features, graph: GraphInputs) -> Result:
    return _over_density(block, x, graph), _by_species(block, x, graph)


def _attention_residual(block: Any, x: Features, graph: GraphInputs) -> Result:
    down = trace(block.linear_down, x).scalars()
    return _averaged(block, x, _with_ends(graph, down, down)), trace(block.skip_linear, x)


def _nonlinear_residual(block: Any, x: Features, graph: GraphInputs) -> Result:
    source, target = (
        trace(end, graph.node_attrs).scalars() for end in (block.source_embedding, block.target_embedding)
    )
    graph, up = _with_ends(graph, source, target), trace(block.linear_up, x)
    size = _neighbour_density(block, graph) * parameter(block, "beta", ()) + parameter(block, "alpha", ())
    message = trace(block.linear_1, _convolved(block, up, graph)) / size + trace(block.linear_res, up)
    gate = plain(block, "equivariant_nonlin", "mace.modules.GatedEquivariantBlock")
    return trace(block.linear_2, through_gate(gate, message)), trace(block.skip_tp, x)


INTERACTIONS: dict[str, Callable[[Any, Features, GraphInputs], Result]] = {
    "mace.modules.RealAgnosticInteractionBlock": _agnostic,
    "mace.modules.RealAgnosticResidualInteractionBlock": _residual,
    "mace.modules.RealAgnosticDensityInteractionBlock": _density,
    "mace.modules.RealAgnosticDensityResidualInteractionBlock": _density_residual,
    "mace.modules.RealAgnosticAttResidualInteractionBlock": _attention_residual,
    "mace.modules.RealAgnosticResidualNonLinearInteractionBlock": _nonlinear_residual,
}


def interaction(block: Any, x: Features, graph: GraphInputs) -> Result:
    """Any of the :data:`INTERACTIONS`."""
    message, skip = next(equation for name, equation in INTERACTIONS.items() if is_a(block, name))(block, x, graph)
    return message.regroup(plain(block, "reshape", "mace.modules.reshape_irreps").irreps), skip


def _averaged(block: Any, x: Features, graph: GraphInputs) -> Features:
    count = block.avg_num_neighbors
    message = trace(block.linear, _convolved(block, trace(block.linear_up, x), graph))
    return message / (parameter(block, "avg_num_neighbors", ()) if isinstance(count, Tensor) else float(count))


def _over_density(block: Any, x: Features, graph: GraphInputs) -> Features:
    message = trace(block.linear, _convolved(block, trace(block.linear_up, x), graph))
    return message / (_neighbour_density(block, graph) + 1)


def _convolved(block: Any, x: Features, graph: GraphInputs) -> Features:
    # The host scales every weight by the cutoff. The harmonics are far fewer.
    harmonics = graph.harmonics if graph.cutoff is None else graph.harmonics * graph.cutoff
    weights = _network(block, "conv_tp_weights", graph.radial)
    return graph.edges.target.sum(trace(block.conv_tp, graph.edges.source.gather(x), harmonics, weights))


def _neighbour_density(block: Any, graph: GraphInputs) -> Scalars:
    density = (_network(block, "density_fn", graph.radial) ** 2).apply("tanh")
    return graph.edges.target.sum(density if graph.cutoff is None else density * graph.cutoff)


def _network(block: Any, name: str, x: Scalars) -> Scalars:
    network = plain(block, name, "e3nn.nn.FullyConnectedNet", _RADIAL_MLP)
    return radial_network(plain(network, "net", "torch.nn.Sequential") if is_a(network, _RADIAL_MLP) else network, x)


def _with_ends(graph: GraphInputs, source: Scalars, target: Scalars) -> GraphInputs:
    ends = graph.edges.source.gather(source), graph.edges.target.gather(target)
    return graph._replace(radial=Scalars.concat([graph.radial, *ends]))


def _by_species(block: Any, x: Features, graph: GraphInputs) -> Features:
    # Without its specialised code, e3nn would read saved tables for these paths.
    if graph.species is None or not is_a(block.skip_tp, _PRODUCT) or not block.skip_tp._specialized_code:
        return trace(block.skip_tp, x, graph.node_attrs)
    return species_linear(plain(block, "skip_tp", _PRODUCT), x, graph.species)


def through_gate(gate: Any, x: Features) -> Features:
    """A ``GatedEquivariantBlock``. Its offsets must be those of scalars, then gates, then the rest."""
    parts, gated = (gate.irreps_scalars, gate.irreps_gates, gate.irreps_gated), gate.irreps_gated
    starts = accumulate((term.dim for term in gated), initial=parts[0].dim + parts[1].dim)
    firsts = accumulate((mul for mul, _ in gated), initial=0)
    places = [(a, mul * ir.dim, ir.dim, mul, b) for (mul, ir), a, b in zip(gated, starts, firsts, strict=False)]
    is_in_order = (gate._s_start, gate._s_len, gate._g_len) == (0, parts[0].dim, parts[1].dim)
    if not is_in_order or gate._gated_info != places or gate._layout_is_ir_mul:
        raise ValueError("the input of its gate is not scalars, then gates, then what they scale")
    scalars, gates, rest = x.split(*parts)
    if gate._act_scalar is not None:
        scalars = scalars.apply(known(gate._act_scalar)) * gate._scalar_cst
    if gate._act_gate is not None:
        gates = gates.apply(known(gate._act_gate)) * gate._gate_cst
    return Features.concat([scalars, rest * gates.scalars()])


@adapts(*INTERACTIONS)
class InteractionBlock(Adapter):
    ranks = (1, 1, 0, 1, 1, 1, 0)

    def forward(
        self,
        node_attrs: Tensor,
        node_feats: Tensor,
        edge_attrs: Tensor,
        edge_feats: Tensor,
        edge_index: Tensor,
        cutoff: Tensor | None = None,
        *lammps: Any,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        # Under LAMMPS the host exchanges ghosts in the middle of the block.
        if not lammps and options.get("lammps_class") is None:
            inputs = node_feats, node_attrs, species_of(node_attrs), edge_attrs, edge_feats, cutoff, edge_index
            if (result := attempt(self, *inputs)) is not None:
                message, skip = result
                return message.unflatten(1, (-1, self.reshape.muls[0])).transpose(1, 2), skip
        return super().forward(node_attrs, node_feats, edge_attrs, edge_feats, edge_index, cutoff, *lammps, **options)

    def equation(self) -> Equation:
        if hasattr(self, "conv_fusion") or getattr(self.reshape, "cueq_config", None) is not None:
            raise ValueError("it is set up for cuEquivariance or OpenEquivariance")
        by_channel(self.reshape.irreps)

        def equation(x: Features, *graph: Any) -> Result:
            message, skip = interaction(self, x, GraphInputs(*graph))
            return replace(message, ir_mul=True), skip

        species = self.node_attrs_irreps.dim
        layouts = {
            "node_feats": Layout(self.node_feats_irreps),
            "node_attrs": ScalarLayout(species),
            "species": Species(species, optional=True),
            "edge_attrs": Layout(self.edge_attrs_irreps, rows="edges"),
            "edge_feats": ScalarLayout(self.edge_feats_irreps.dim, rows="edges"),
            "cutoff": ScalarLayout(1, rows="edges", optional=True),
            "edge_index": EdgeIndex(),
        }
        return Equation(equation, layouts)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        node_attrs, edge_index = example_graph(random, self.node_attrs_irreps.dim)
        nodes, edges = len(node_attrs), edge_index.shape[1]
        on_edges = random(edges, self.edge_attrs_irreps.dim), random(edges, self.edge_feats_irreps.dim)
        return node_attrs, random(nodes, self.node_feats_irreps.dim), *on_edges, edge_index, random(edges, 1)
