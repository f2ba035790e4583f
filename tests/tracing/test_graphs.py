"""Message passing in a block, against the same equations in plain PyTorch."""

import pytest
import torch
from e3nn import o3 as e3
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import equifuse
from equifuse import Batch, EdgeIndex, Index, ScalarLayout, Scalars, Species, lorentz, o3, parameter, trace
from equifuse.tracing.features import SharedLayout
from equifuse.tracing.tape import Run
from equifuse.tracing.tracer import record

IRREPS = "3x0e+3x1o"


class Attention(equifuse.Block):
    """The layer of docs/blocks.md."""

    def __init__(self, irreps=IRREPS):
        super().__init__(x=o3.Layout(irreps), vectors=o3.Layout("1o", rows="edges"), edges=EdgeIndex())
        self.query, self.key, self.value = (o3.Linear(irreps, irreps) for _ in range(3))
        self.radial = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, o3.Irreps(irreps).num_irreps))

    def trace(self, x, vectors, edges):
        q = edges.target.gather(trace(self.query, x))
        k = edges.source.gather(trace(self.key, x))
        value = edges.source.gather(trace(self.value, x))
        weights = edges.target.softmax((q.dot(k) * trace(self.radial, vectors.norms())).sum())
        return x + edges.target.sum((value + value.couple(vectors, x.irreps)) * weights)

    def plain(self, x, vectors, edges):
        source, target = edges.long()
        q, k, value = linear(self.query, x)[target], linear(self.key, x)[source], linear(self.value, x)[source]
        dots = torch.cat([(q * k)[:, :3], (q * k)[:, 3:].unflatten(1, (3, 3)).sum(2)], 1)
        logits = (dots * self.radial(vectors.norm(dim=1, keepdim=True))).sum(1)
        scalars, arrows = value[:, :3], value[:, 3:].unflatten(1, (3, 3))
        coupled = [(arrows * vectors[:, None]).sum(2) / 3**0.5, (scalars[..., None] * vectors[:, None]).flatten(1)]
        messages = value + torch.cat(coupled, 1)
        return x + torch.stack([logits[target == i].softmax(0) @ messages[target == i] for i in range(len(x))])


class Network(equifuse.Block):
    """Two nested layers between an embedding and a mean over each graph."""

    def __init__(self):
        vectors = o3.Layout("1o", rows="edges")
        super().__init__(species=Species(4), vectors=vectors, edges=EdgeIndex(), batch=Batch())
        self.table, self.bonds = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(3, 16, 3))
        self.lift = o3.Linear("3x0e", IRREPS)
        self.layers = nn.ModuleList([Attention(), Attention()])

    def trace(self, species, vectors, edges, batch):
        x = trace(self.lift, Scalars.of(species.choose(parameter(self, "table"))))
        for layer in self.layers:
            x = trace(layer, x, vectors, edges)
        pair = edges.source.gather(species).pair(edges.target.gather(species))
        bonds = edges.source.gather(x.scalars()) * pair.choose(parameter(self, "bonds"), 1)[2]
        return batch.mean(x), edges.source.gather(batch).sum(bonds), bonds

    def plain(self, species, vectors, edges, batch):
        x = linear(self.lift, self.table[species])
        for layer in self.layers:
            x = layer.plain(x, vectors, edges)
        bonds = x[edges[0], :3] * self.bonds[2, 4 * species[edges[0]] + species[edges[1]]]
        member = nn.functional.one_hot(batch).T.to(x.dtype)
        return member @ x / member.sum(1, keepdim=True).clamp(min=1), member[:, edges[0]] @ bonds, bonds


def linear(layer, x):
    peer = e3.Linear(layer.irreps_in, layer.irreps_out, internal_weights=False, shared_weights=True)
    return peer.double()(x, layer.weight)


def graph(nodes=7, edges=20):
    """With repeated edges, self-edges, and a last node that has no neighbours."""
    x, vectors = torch.randn(nodes, 12, dtype=torch.float64), torch.randn(edges, 3, dtype=torch.float64)
    return x.requires_grad_(), vectors.requires_grad_(), torch.randint(nodes - 1, (2, edges))


def molecules():
    """With an absent species and an empty graph."""
    _, vectors, edges = graph()
    return torch.tensor([0, 3, 3, 1, 0, 1, 3]), vectors, edges, torch.tensor([0, 0, 0, 2, 2, 3, 3])


def to_second_order(function, block, inputs):
    leaves = [x for x in (*inputs, *block.parameters()) if x.requires_grad]
    result = function(*inputs)
    results = result if isinstance(result, tuple) else (result,)
    options = {"allow_unused": True, "materialize_grads": True}
    first = torch.autograd.grad(sum(y.sin().sum() for y in results), leaves, create_graph=True, **options)
    return results, first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves, **options)


def assert_plain(block, inputs):
    assert_close(to_second_order(block, block, inputs), to_second_order(block.plain, block, inputs))


def programs(block):
    _, tape = record(block, block.equation(), dict(block.layouts))
    return [step.program.program for step in tape.steps if isinstance(step, Run)]


def block_of(equation, **layouts):
    block = type("Custom", (equifuse.Block,), {"trace": equation})(**layouts)
    block.dense = nn.Linear(2, 2)
    return block


def test_attention(backend):
    assert_plain(Attention().double(), graph())


def test_a_network_with_species_and_graphs(backend):
    assert_plain(Network().double(), molecules())


@pytest.mark.parametrize("name", ["layers.0", "layers.1.key", "layers.1.radial"])
def test_a_hooked_child_is_called_on_its_own_rows(name):
    block, inputs, seen = Network().double(), molecules(), []
    expected = block.plain(*inputs)
    block.get_submodule(name).register_forward_hook(lambda module, given, y: seen.append(len(y)))
    with equifuse.backend("torch"):
        assert_close(block(*inputs), expected)
    assert seen == [20 if "radial" in name else 7]


def test_any_indices_and_any_number_of_edges(backend):
    block, (x, vectors, edges) = Attention().double(), graph()
    for other in (edges.int(), edges.T.contiguous().T, edges[:, :1].expand(2, 20)):
        assert_close(block(x, vectors, other), block.plain(x, vectors, other))
    assert_close(block(x, vectors[:0], edges[:, :0]), x)
    assert block(x[:0], vectors[:0], edges[:, :0]).shape == (0, 12)
    assert_close(block(x * 1e3, vectors, edges), block.plain(x * 1e3, vectors, edges))  # Logits of a million.


def test_node_work_runs_once_a_node_and_no_message_is_stored():
    maps, logits, totals, messages, skip = programs(Attention())
    assert maps.multiply_adds == 3 * (9 + 27)
    assert [y.argument.blocks for y in maps.outputs] == [((3, 1),) * 4] * 3
    assert [(y.shape, y.index is None) for p in (logits, totals, messages) for y in p.outputs] == [
        ((1,), True),
        ((1,), False),
        ((1,), True),  # An edge's exponential costs more to compute again than to store.
        ((12,), False),
    ]
    assert totals.multiply_adds == skip.multiply_adds == 0


def test_multivectors_and_graphs_that_an_input_counts(backend):
    def equation(self, x, batch, graphs):
        return x * batch.gather(batch.sum(x)), batch.sum(x.scalar)

    block = block_of(equation, x=lorentz.Layout(2), batch=Batch(), graphs=ScalarLayout(0, rows="graphs"))
    x, batch = torch.randn(5, 2, 16), torch.tensor([1, 0, 1, 1, 0])
    totals = torch.zeros(4, 2, 16).index_add(0, batch, x)
    expected = lorentz.geometric_product(x, totals[batch]), totals[..., 0]
    assert_close(block(x, batch, torch.empty(4, 0)), expected)


def test_dropout_draws_on_the_rows_of_its_input(backend):
    block = block_of(
        lambda self, x, into: trace(self.dropout, into.gather(x)),
        x=ScalarLayout(2),
        into=Index(rows="edges", into="nodes"),
    )
    block.dropout = nn.Dropout(0.5)
    x, into = torch.randn(3, 2), torch.randint(3, (50,))
    with torch.random.fork_rng():
        expected = block.dropout(x[into])
    assert_close(block(x, into), expected)


def test_one_compiled_graph_serves_all_sizes(backend):
    block, graphs = Attention().double(), []
    compiled = torch.compile(block, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True)
    for inputs in (graph(7, 20), graph(9, 31)):
        assert_close(compiled(*inputs), block.plain(*inputs))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (2, lambda x: x.double(), TypeError, "edges to be int32 or int64, but got torch.float64"),
        (2, lambda x: x.T, ValueError, r"edges of shape \(2, edges\), but got \(20, 2\)"),
        (2, lambda x: x[:, 1:], ValueError, "20 edges in edges, as in vectors, but got 19"),
        (2, lambda x: x * 0 - 1, IndexError, "edges to number 7 nodes from 0, but it holds -1"),
        (2, lambda x: x * 0 + 7, IndexError, "edges to number 7 nodes from 0, but it holds 7"),
        (1, lambda x: x.float(), TypeError, r"vectors and \S+ to have one dtype, but got torch.float32"),
        (1, lambda x: x[None], ValueError, r"vectors of shape \(edges, 3\), but got \(1, 20, 3\)"),
        (0, lambda x: x * 0 + 4, IndexError, "species to number 4 species from 0, but it holds 4"),
        (3, lambda x: x[:1], ValueError, "7 nodes in batch, as in species, but got 1"),
        (3, lambda x: x - 1, IndexError, "batch to number graphs from 0, but it holds -1"),
    ],
)
def test_a_wrong_input_is_named(position, change, error, message):
    inputs = list(molecules())
    inputs[position] = change(inputs[position])
    with equifuse.backend("torch"), pytest.raises(error, match=message):
        Network().double()(*inputs)


@pytest.mark.parametrize(
    ("equation", "error", "message"),
    [
        (lambda x, e, edges: x + e, ValueError, "combines values on edges with values on nodes"),
        (lambda x, e, edges: edges.target.sum(x), ValueError, "takes values on edges, but got 1x1o on nodes"),
        (lambda x, e, edges: edges.source.gather(e), ValueError, "takes values on nodes, but got 1x1o on edges"),
        (lambda x, e, edges: edges.target.softmax(e), equifuse.SymmetryError, "softmax may only read invariants"),
        (lambda x, e, edges: edges.target.sum(e) + 1, equifuse.SymmetryError, "added to 0e only"),
        (lambda x, e, edges: edges.sum(e), AttributeError, r"edges\.target\.sum"),
    ],
)
def test_a_wrong_equation_is_refused(equation, error, message):
    layouts = {"x": o3.Layout("1o"), "e": o3.Layout("1o", rows="edges"), "edges": EdgeIndex()}
    with pytest.raises(error, match=message):
        programs(block_of(lambda self, *inputs: equation(*inputs), **layouts))


def test_nodes_must_be_counted():
    layouts = {"e": ScalarLayout(2, rows="edges"), "edges": EdgeIndex()}
    with pytest.raises(ValueError, match="sums into nodes, but no input says how many"):
        programs(block_of(lambda self, e, edges: edges.target.sum(e), **layouts))


def test_a_wrong_dtype_is_named_where_it_meets_a_stored_value():
    layouts = {"x": ScalarLayout(2), "e": ScalarLayout(2, rows="edges"), "edges": EdgeIndex()}
    block = block_of(lambda self, x, e, edges: edges.target.sum(e) * x, **layouts)
    with pytest.raises(TypeError, match="expects e and x to have one dtype"):
        block(torch.ones(3, 2), torch.ones(5, 2).double(), torch.randint(3, (2, 5)))


def test_a_constant_result_keeps_its_rows_or_is_refused():
    def equation(self, x, e, edges):
        return edges.target.sum(e * 0.0), trace(self.unreachable, e), edges.source.gather(x * 0.0), x

    layouts = {"x": ScalarLayout(2), "e": o3.Layout("1o", rows="edges"), "edges": EdgeIndex()}
    block, inputs = block_of(equation, **layouts), (torch.ones(4, 2), torch.ones(7, 3), torch.randint(4, (2, 7)))
    block.unreachable = o3.Linear("1o", "2e")
    assert_close(block(*inputs), (torch.zeros(4, 3), torch.zeros(7, 5), torch.zeros(7, 2), inputs[0]))
    with pytest.raises(ValueError, match="could be on nodes or on edges"):
        block_of(lambda self, x, e, edges: e * 0.0, **layouts)(*inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_torchscript_trace_counts_the_graphs_anew():
    block, x = block_of(lambda self, x, batch: batch.sum(x), x=ScalarLayout(2), batch=Batch()), torch.randn(3, 2)
    traced = torch.jit.trace(block, (x, torch.tensor([0, 0, 1])))
    assert_close(traced(x, torch.tensor([0, 0, 0])), x.sum(0, keepdim=True))
    assert_close(traced(x, torch.tensor([0, 1, 2])), x)


def test_a_checkpoint_keeps_indices_and_shared_inputs_that_are_written_to():
    layouts = {"x": ScalarLayout(2), "w": SharedLayout((2,)), "into": Index(rows="edges", into="nodes")}
    block, x = block_of(lambda self, x, w, into: into.gather(x) * Scalars.of(w), **layouts), torch.randn(3, 2)

    def loss(x):
        w, into = torch.tensor([2.0, 3.0]), torch.tensor([1, 2, 2])
        y = block(x, w, into)
        w.zero_(), into.zero_()
        return (y * y.new_ones(())).sum()

    checkpoint(loss, x.requires_grad_(), use_reentrant=False).backward()
    assert_close(x.grad, torch.tensor([[0.0, 0], [2, 3], [4, 6]]))


def test_what_feeds_only_an_unused_result_gets_no_gradient(backend):
    def equation(self, x, edges):
        return tuple(edges.source.gather(trace(layer, x)) for layer in self.layers)

    block = block_of(equation, x=ScalarLayout(2), edges=EdgeIndex())
    block.layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    block(torch.randn(3, 2), torch.randint(3, (2, 7)))[0].sum().backward()
    assert_close(block.layers[0].bias.grad, torch.full((2,), 7.0))
    assert block.layers[1].bias.grad is None


@pytest.mark.parametrize("is_hooked", [False, True])
def test_float16_holds_the_mean_and_softmax_of_more_rows_than_it_can_count(backend, is_hooked):
    def equation(self, x, batch):
        return trace(self.dense, batch.mean(x)), batch.sum(batch.softmax(x))

    block = block_of(equation, x=ScalarLayout(1), batch=Batch())
    block.dense = nn.Linear(1, 1)
    if is_hooked:
        block.dense.register_forward_hook(lambda *_: None)
    x, batch = torch.full((70_000, 1), 2.0, dtype=torch.float16), torch.zeros(70_000, dtype=torch.long)
    if not is_hooked:
        with pytest.raises(TypeError, match=r"x and dense\.\w+ to have one dtype"):
            block(x, batch)
    mean, total = block.half()(x, batch)
    assert_close((mean, total), (block.dense(x[:1]), torch.ones_like(x[:1])))
    mean.backward()
    assert_close(block.dense.weight.grad, x[:1])
