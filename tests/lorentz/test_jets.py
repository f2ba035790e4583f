"""A jet's result depends on no other jet, wherever its network sits. The oracle runs each jet alone."""

import math

import pytest
import torch
from torch import nn

import equifuse
from equifuse import ScalarLayout, Scalars, lorentz, parameter, trace
from equifuse.lorentz import lab
from equifuse.testing import assert_equivariant, equivariance_error
from tests.deployment.linking import BAD_INDEX, OK, Linked
from tests.lorentz.compare import close, derivatives, moved

BATCH = torch.tensor([0, 0, 0, 2, 2, 2, 2, 3, 3])
OFFSETS = torch.tensor([0, 3, 3, 7, 9])
SHUFFLED = BATCH[[7, 3, 0, 4, 1, 8, 5, 2, 6]]
INPUTS = {"vectors": lorentz.VectorLayout(1), "scalars": ScalarLayout(2)}


@pytest.fixture(autouse=True)
def _without_kernels():
    """Who attends to whom is the same on every back end, and this one builds no code."""
    with equifuse.backend("torch"):
        yield


def slim(**options):
    return moved(lorentz.LGATrSlim(1, 1, 1, 2, 2, 2, 4, num_heads=1, **options))


def particles(count=9):
    return torch.randn(count, 1, 4), torch.randn(count, 2)


def alone(function, batch, *inputs):
    """Each particle's scalars, with each jet in a call of its own."""
    result = torch.empty(len(batch), 2)
    for jet in batch.unique():
        result[batch == jet] = function(*(x[batch == jet] for x in inputs))[1]
    return result


class Holder(equifuse.Block):
    """With an equation that is passed in."""

    def __init__(self, equation, net, **layouts):
        super().__init__(**INPUTS, **layouts)
        self.function, self.net = equation, net

    def trace(self, *inputs):
        return self.function(self.net, *inputs)


def inner(net):
    return Holder(trace, net)


def hooked(module, name=""):
    module.get_submodule(name).register_forward_hook(lambda *_: None)
    return module


def accelerated():
    net = moved(pytest.importorskip("lgatr").LGATrSlim(1, 1, 1, 2, 2, 2, 4, num_heads=1))
    equifuse.accelerate(net)
    return net


PLACES = {
    "child": slim,
    "hooked": lambda: hooked(slim()),
    "hooked inside": lambda: hooked(slim(), "blocks.0.attention"),
    "checkpointed": lambda: slim(checkpoint_blocks=True),
    "in a block": lambda: inner(slim()),
    "in a sequence": lambda: equifuse.Sequential(slim(), inner(slim())),
    "accelerated": accelerated,
    "accelerated and hooked": lambda: hooked(accelerated()),
    "accelerated and hooked inside": lambda: hooked(accelerated(), "blocks.0.attention.linear_out"),
    "accelerated with no equation": lambda: hooked(accelerated(), "linear_in"),
}


@pytest.mark.parametrize("place", PLACES)
def test_attention_stays_in_the_jets_of_a_blocks_batch(place):
    net, inputs = PLACES[place](), particles()
    model = Holder(lambda net, x, s, batch: trace(net, x, s), net, batch=equifuse.Batch())
    for batch in (BATCH, SHUFFLED):
        close(model(*inputs, batch)[1], alone(net, batch, *inputs))


def test_a_called_network_with_other_channels_is_told_to_state_them():
    net = pytest.importorskip("lgatr").LGATrSlim(1, 1, 1, 2, 2, 1, 4, num_heads=1)
    equifuse.accelerate(net)
    hooked(net, "linear_in")

    def scores(like):
        model = Holder(lambda net, x, s, _: trace(net, x, s, like=like), net, batch=equifuse.Batch())
        return model(*inputs, BATCH)[1]

    inputs = particles()
    with pytest.raises(ValueError, match="like=layout"):
        scores(None)
    close(scores((lorentz.VectorLayout(1), ScalarLayout(1))), net(*inputs, batch=BATCH)[1])


def test_an_index_of_any_name_serves_and_one_of_several_is_chosen():
    net, inputs = slim(), particles()
    jets, events = (equifuse.Index(into=name) for name in ("jets", "events"))
    expected = alone(net, BATCH, *inputs)
    close(Holder(lambda net, x, s, _: trace(net, x, s), net, jets=jets)(*inputs, BATCH)[1], expected)
    for equation in (lambda net, x, s, j, _: trace(net, x, s, j), lambda net, x, s, j, _: trace(net, x, s, batch=j)):
        close(Holder(equation, net, jets=jets, events=events)(*inputs, BATCH, BATCH // 3)[1], expected)
    with pytest.raises(ValueError, match="several indices"):
        Holder(lambda net, x, s, *_: trace(net, x, s), net, jets=jets, events=events)(*inputs, BATCH, BATCH // 3)


def test_a_condition_needs_its_own_batch():
    net = moved(lorentz.ConditionalLGATrSlim(1, 1, 1, 1, 2, 2, 2, 2, 4, num_heads=1))
    (x, s), (y, t), partons = particles(), particles(4), torch.tensor([0, 0, 2, 3])
    layouts = {"y": lorentz.VectorLayout(1, rows="partons"), "t": ScalarLayout(2, rows="partons")}
    layouts["batch"] = equifuse.Batch()

    def equation(net, x, s, y, t, *_):
        return trace(net, x, y, s, t)

    with pytest.raises(ValueError, match=r'Index\(rows="partons", into="graphs"\)'):
        Holder(equation, net, **layouts)(x, s, y, t, BATCH)
    model = Holder(equation, net, **layouts, partons=equifuse.Index(rows="partons", into="graphs"))
    close(model(x, s, y, t, BATCH, partons)[1][3:7], net(x[3:7], y[2:3], s[3:7], t[2:3])[1])


def test_rows_that_are_jets_do_not_attend_to_each_other():
    net, (x, s) = slim(), particles()
    model = Holder(lambda net, x, s, batch: trace(net, batch.sum(x), batch.sum(s)), net, batch=equifuse.Batch())
    close(model(x, s, BATCH)[1][0], net(x[:3].sum(0, keepdim=True), s[:3].sum(0, keepdim=True))[1][0])


class Plain(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.other = net, nn.Identity()

    def forward(self, x, s, **options):
        return self.net(x, s, **options)


@pytest.mark.parametrize("wrap", [Plain, lambda net: hooked(inner(net))])
def test_a_part_that_cannot_be_told_of_the_jets_is_refused(wrap):
    model = Holder(lambda net, x, s, batch: trace(net, x, s), wrap(slim()), batch=equifuse.Batch())
    with pytest.raises(ValueError, match=r"cannot tell its jets to the attention in its part net"):
        model(*particles(), BATCH)


class Doubling(nn.Module):
    def forward(self, x, s):
        return 2 * x, s


def first():
    return Holder(lambda _, x, s: (x, s.apply("tanh")), None)


SEQUENCES = {
    "after a layer": lambda: [first(), slim()],
    "twice": lambda: [slim(), inner(slim())],
    "in several runs": lambda: [slim(), Doubling(), first(), slim(), hooked(slim()), Plain(slim())],
    "accelerated with no equation": lambda: [first(), hooked(accelerated(), "linear_in")],
    "nested": lambda: [first(), equifuse.Sequential(first(), slim())],
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_passes_the_jets_to_every_attention(name):
    model, inputs = equifuse.Sequential(*SEQUENCES[name]()), particles()
    expected = alone(model, BATCH, *inputs)
    for options in ({"offsets": OFFSETS}, {"batch": BATCH}, {"attn_mask": BATCH[:, None] == BATCH}):
        close(model(*inputs, **options)[1], expected)


@pytest.mark.exhaustive
def test_a_sequence_and_tokens_compile():
    model, inputs = equifuse.Sequential(slim(), inner(slim())), particles()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    close(compiled(*inputs, offsets=OFFSETS)[1], alone(model, BATCH, *inputs))
    model = WithTokens(slim())
    close(torch.compile(model, backend="aot_eager")(*inputs, SHUFFLED), model.oracle(*inputs, SHUFFLED))
    counted = {"batch": equifuse.Batch(), "jets": ScalarLayout(0, rows="graphs")}
    whole = Holder(lambda net, x, s, batch, _: trace(net, x, s, batch), model, **counted)
    compiled = torch.compile(whole, backend="aot_eager", fullgraph=True, dynamic=True)
    close(compiled(*inputs, SHUFFLED, torch.empty(4, 0)), model.oracle(*inputs, SHUFFLED))


@pytest.mark.parametrize("between", [first, Doubling])
def test_a_sequence_passes_on_the_batch_of_its_first_member(between):
    rest, inputs = [between(), slim()], particles()
    model = equifuse.Sequential(Holder(lambda _, x, s, batch: (x, s), None, batch=equifuse.Batch()), *rest)
    close(model(*inputs, BATCH)[1], alone(equifuse.Sequential(*rest), BATCH, *inputs))


class WithTokens(equifuse.Block):
    """Its tokens are a learned one, a beam, and the jet's sum."""

    def __init__(self, net):
        super().__init__(**INPUTS, batch=equifuse.Batch())
        self.net, self.marks = net, nn.Parameter(torch.randn(3, 2))

    def trace(self, vectors, scalars, batch):
        tokens = equifuse.Tokens(batch, 3)
        x = tokens.join(vectors, [None, lab.vector(1, 0, 0, -1), batch.sum(vectors)])
        s = tokens.join(scalars, parameter(self, "marks"))
        if isinstance(self.net, lorentz.LGATr):
            y, t = trace(self.net, lorentz.embed_vector(x), s)
            y = lorentz.extract_vector(y)
        else:
            y, t = trace(self.net, x, s)
        return tokens.particles(y), tokens.read(t, 0), tokens.read(t, -1)

    def oracle(self, vectors, scalars, batch):
        ys, ts = torch.zeros_like(vectors), []
        for jet in range(int(batch.max()) + 1):
            own = vectors[batch == jet]
            x = torch.cat([torch.tensor([[[0.0, 0, 0, 0]], [[1, 0, 0, -1]]]), own.sum(0, keepdim=True), own])
            is_full = isinstance(self.net, lorentz.LGATr)
            y, t = self.net(lorentz.embed_vector(x) if is_full else x, torch.cat([self.marks, scalars[batch == jet]]))
            ys = ys.index_put([batch == jet], (lorentz.extract_vector(y) if is_full else y)[3:])
            ts.append(t)
        return ys, torch.stack([t[0] for t in ts]), torch.stack([t[2] for t in ts])


def multi_query():
    return moved(lorentz.LGATr(1, 1, 1, 2, 2, 2, 2, {"num_heads": 2, "multi_query": True}, {"mlp_ratio": 1}))


@pytest.mark.parametrize(("net", "batch"), [(slim, BATCH), (slim, SHUFFLED), (multi_query, BATCH)])
def test_tokens_to_second_order(net, batch):
    model, inputs = WithTokens(net()), particles()
    got, expected = (derivatives(lambda *x, f=f: f(*x, batch), inputs, [model.marks]) for f in (model, model.oracle))
    close(got, expected, 1e-8)


def test_tokens_in_one_launch():
    model, inputs = WithTokens(slim()).requires_grad_(False), particles()
    expected = [model.oracle(*inputs, batch) for batch in (BATCH, SHUFFLED)]
    with equifuse.backend("cpu"), torch.profiler.profile() as profile:
        close(model(*inputs, BATCH.int()), expected[0])
    assert "aten::argsort" not in {event.name for event in profile.events()}
    with equifuse.backend("cpu"):
        close(model(*inputs, SHUFFLED), expected[1])
        with pytest.raises(IndexError, match="batch to number graphs from 0, but it holds -1"):
            model(*inputs, BATCH - 1)


@pytest.mark.parametrize("net", [slim, pytest.param(multi_query, marks=pytest.mark.exhaustive)])
def test_a_tagger_exports_with_offsets_and_the_gradient_of_a_named_output(net, tmp_path):
    model, (x, s) = WithTokens(net()), particles()
    names = {"outputs": ["momenta", "score", "other"], "gradients": ["vectors", "scalars"], "gradient_of": "score"}
    run = Linked(equifuse.export(model, tmp_path / "model", target="native", **names))
    results = model.oracle(x.requires_grad_(), s.requires_grad_(), BATCH)
    expected = [*results, *torch.autograd.grad(results[1].sum(), (x, s))]
    got = [torch.full_like(y, torch.nan) for y in expected]
    named = dict(
        zip(["out_momenta", "out_score", "out_other", "gradient_vectors", "gradient_scalars"], got, strict=True)
    )
    named |= {"n_particles": 9, "n_jets": 4, "in_vectors": x, "in_scalars": s}
    assert run(**named, offsets_particles=OFFSETS) == OK
    close(got, expected)
    assert run(**named, offsets_particles=torch.tensor([0, 3, 2, 7, 9])) == BAD_INDEX


@pytest.mark.exhaustive
def test_a_sequence_exports_with_offsets_and_differentiates_its_first_output_with_channels(tmp_path):
    net = moved(lorentz.LGATrSlim(1, 1, 0, 2, 2, 2, 4, num_heads=1))
    model, (x, s) = equifuse.Sequential(first(), net), particles()
    run = Linked(equifuse.export(model, tmp_path / "model", target="native", gradients=["vectors"]))
    scalars = alone(model, BATCH, x.requires_grad_(), s)
    got = {"out_scalars": torch.empty(9, 2), "gradient_vectors": torch.empty(9, 1, 4)}
    assert run(n_particles=9, n_jets=4, in_vectors=x, in_scalars=s, offsets_particles=OFFSETS, **got) == OK
    close(list(got.values()), [scalars, *torch.autograd.grad(scalars.sum(), x)])
    with pytest.raises(ValueError, match=r"no output 'vectors' .* The choices are scalars"):
        equifuse.export(model, tmp_path / "model", gradients=["vectors"], gradient_of="vectors")
    with pytest.raises(ValueError, match="a name of its own for each result"):
        equifuse.export(model, tmp_path / "model", outputs=["a", "b"])


def test_the_laboratorys_coordinates():
    def equation(_, p, s):
        axis = lab.vector(0, s[0], s[1], 0)
        return Scalars.concat([*lab.components(p), lab.pt(p), lab.eta(p), lab.phi(p), lab.delta_phi(p, axis)])

    def oracle(p, s):
        x, y, z = p[:, 0, 1:].T
        turn = torch.complex(x, y) / torch.view_as_complex(s)
        angles = [x.hypot(y), (z / p[:, 0, 1:].norm(dim=1)).atanh(), y.atan2(x), turn.angle()]
        return torch.cat([p[:, 0], torch.stack(angles, 1)], 1)

    model, (p, s) = Holder(equation, None), particles(200)
    p[:4, 0, 1:3] = torch.tensor([[-1.0, 0], [0, 2], [0, -2], [1, 1]])
    close(derivatives(model, (p, s)), derivatives(oracle, (p, s)), 1e-8)
    with equifuse.backend("cpu"):
        close(model(p, s), oracle(p, s))
    assert_equivariant(model)


def coordinates(_, p, s, batch):
    jet = batch.gather(batch.sum(p))
    return Scalars.concat([lab.pt(jet).apply("log"), lab.eta(jet), lab.phi(jet), lab.delta_phi(p, jet)])


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_the_rounding_of_a_balanced_event_decides_nothing(backend):
    model, (p, s) = Holder(coordinates, None, batch=equifuse.Batch()), particles(100)
    p[..., 1:] -= p[..., 1:].mean(0)
    p[..., 0] = p[..., 1:].norm(dim=-1)
    total = p[..., 0].sum().item()
    p = p.float().requires_grad_()
    assert p[:, 0, 1:].sum(0).any()

    with equifuse.backend(backend):
        y = model(p, s.float(), torch.zeros(100, dtype=torch.long))
        (slopes,) = torch.autograd.grad(y.mean(0).sum(), p)
    torch.testing.assert_close(y, torch.tensor([math.log(1e-6 * total), 0, 0, 0]).float().expand(100, 4))
    torch.testing.assert_close(slopes * total, torch.tensor([1, 0, 0, 0]).float().expand(100, 1, 4))


def test_coordinates_along_the_beam_and_near_it():
    model = Holder(coordinates, None, batch=equifuse.Batch())
    p = torch.tensor([[[5.0, 0, 0, 5]], [[5, 0, 0, -5]], [[1, 0, 2e-6, 1]]], requires_grad=True)
    y = model(p, torch.zeros(3, 2), torch.arange(3))
    limit = math.asinh(1e6)
    expected = [[math.log(5e-6), limit, 0], [math.log(5e-6), -limit, 0], [math.log(2e-6), math.asinh(5e5), math.pi / 2]]
    close(y[:, :3], torch.tensor(expected))
    assert torch.autograd.grad(y.sum(), p)[0].isfinite().all()


@pytest.mark.parametrize(
    ("equation", "advice"),
    [
        (lambda p, batch: batch.sum(p)[batch], r"written index.gather\(x\)"),
        (lambda p, batch: p - batch.sum(p), r"as in batch.gather\(x\)"),
        (lambda p, batch: p * p, r"p.dot\(q\)"),
        (lambda p, batch: lab.pt(torch.ones(3, 4)), "inside a block's trace, but got Tensor"),
        (lambda p, batch: lab.pt(lorentz.embed_vector(p)), "extract_vector"),
        (lambda p, batch: equifuse.Tokens(batch, 1).join(p, [p]), "one row for each jet, but got 1 vector"),
        (lambda p, batch: equifuse.Tokens(batch, 1).read(p), "read takes what join gave"),
    ],
)
def test_a_slip_in_a_tagger_is_told_its_remedy(equation, advice):
    model = Holder(lambda _, p, s, batch: equation(p, batch), None, batch=equifuse.Batch())
    with pytest.raises((TypeError, ValueError), match=advice):
        model(*particles(), BATCH)


@pytest.mark.parametrize("beam", ["xyplane", "timelike"])
def test_spurions_are_transformed_with_the_particles(beam):
    def equation(_, x, s):
        return lorentz.Multivectors.concat(lab.spurions(beam)) * lorentz.embed_vector(x)

    model, (x, s) = Holder(equation, None), particles()
    close(model(x, s), lorentz.geometric_product(lorentz.get_spurions(beam, dtype=x.dtype), lorentz.embed_vector(x)))
    assert_equivariant(model, subgroup=False)
    assert equivariance_error(lambda x, s: model(x, s), [(1, 4), 2]) < 1e-12
    assert equivariance_error(lambda x, s: model(x, s) * x[..., :1], [(1, 4), 2]) > 0.01


def test_the_steps_of_four_vectors():
    weight = nn.Linear(2, 3, bias=False)

    def equation(net, x, s):
        y = lorentz.Vectors.concat([x, 2 * x * s[0]]).mix(parameter(net, "weight"))
        return y[0] - sum([y[1], y[2] / s[1]]), y.square() + y.dot(x)

    model, (x, s) = Holder(equation, weight), particles()
    y, metric = weight.weight @ torch.cat([x, 2 * x * s[:, :1, None]], 1), torch.tensor([1, -1, -1, -1])
    close(model(x, s), (y[:, :1] - y[:, 1:2] - y[:, 2:] / s[:, 1:, None], (y * (y + x) * metric).sum(-1)))
    for wrong in (
        lambda _, x, s: x + 1,
        lambda _, x, s: x * x,
        lambda _, x, s: x[..., 0],
        lambda _, x, s: x.apply("tanh"),
    ):
        with pytest.raises(equifuse.SymmetryError):
            Holder(wrong, None)(x, s)


def test_a_hooked_slim_layer_gets_vectors_in_its_own_order():
    layer = lorentz.SlimLinear(4, 1, 2, 2)
    model = Holder(lambda net, x, s: trace(net, lorentz.Vectors.concat([x, 2 * x, -x, x * s[0]]), s), layer)
    expected = model(*(inputs := particles()))
    hooked(layer)
    close(model(*inputs), expected)


def test_lgatrs_keys_are_taken_and_checkpoints_keep_less():
    keys = {"naive_amp": True, "compile": True, "compile_kwargs": {"dynamic": True}, "activation_memory_budget": 0.5}
    plain, checkpointed, inputs = slim(**keys), slim(checkpoint_blocks=True), particles()
    checkpointed.load_state_dict(plain.state_dict())
    results, saved = [], []
    for model in (plain, checkpointed):
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (saved[-1].append(x.numel()), x)[1], lambda x: x):
            y = model(*inputs, offsets=OFFSETS)[1]
        results.append(torch.autograd.grad(y.sum(), model.linear_in.weight_v))
    close(*results)
    assert sum(saved[1]) < sum(saved[0]) / 4
    with pytest.raises(TypeError, match=r"LGATrSlim.*'heads'"):
        slim(heads=2)


def test_explain_counts_the_pairs_inside_jets():
    model = slim()
    report, pairs = equifuse.explain(model, *particles(), offsets=OFFSETS), 3**2 + 4**2 + 2**2
    assert [(call.rows, call.pairs) for call in report.attentions] == [(9, pairs)]
    in_programs, width = sum(call.multiply_adds for call in report.programs), 2 * 4 + 4
    assert report.total_multiply_adds == 9 * in_programs + pairs * 2 * width
    assert f"attention: {pairs} pairs" in str(report).splitlines()[1]


def test_a_slim_network_takes_grade_one_and_a_wrapper_around_it_can_be_tested():
    net, (x, s) = slim(), particles()
    model = Holder(lambda net, x, s: trace(net, (lorentz.embed_vector(x).add_bias(1.0)).grade(1), s), net)
    close(model(x, s), net(x, s))
    with pytest.raises(ValueError, match="to hold 1 vector channels, but got 1 multivector"):
        Holder(lambda net, x, s: trace(net, lorentz.embed_vector(x).add_bias(1.0), s), net)(x, s)
    net.float()
    assert_equivariant(lambda x, s: net(x, s), inputs=[(1, 4), 2])
    assert net.linear_in.weight_v.dtype is torch.float32


def test_an_attention_on_edges_must_be_given_their_jets():
    net, (x, s), edges = slim(), particles(), torch.tensor([[0, 1, 3, 4, 5], [1, 2, 4, 5, 6]])
    layouts = {"edges": equifuse.EdgeIndex(), "batch": equifuse.Batch()}

    def equation(net, x, s, edges, batch, is_told=True):
        source = edges.source
        return trace(net, source.gather(x), source.gather(s), batch=source.gather(batch) if is_told else None)

    expected = alone(net, BATCH[edges[0]], x[edges[0]], s[edges[0]])
    close(Holder(equation, net, **layouts)(x, s, edges, BATCH)[1], expected)
    with pytest.raises(ValueError, match="no input says to which of them its edges belong"):
        Holder(lambda *inputs: equation(*inputs, False), net, **layouts)(x, s, edges, BATCH)


def test_an_index_into_the_particles_does_not_make_jets_of_them():
    net, (x, s) = slim(), particles()
    model = Holder(lambda net, x, s, _: trace(net, x, s), net, hits=equifuse.Index(rows="hits", into="nodes"))
    close(model(x, s, BATCH), net(x, s))
