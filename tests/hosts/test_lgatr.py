"""Converted lgatr networks compute what lgatr's do."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import equifuse
from equifuse.tracing.jets import Attends
from tests.hosts.agreement import assert_close, assert_same, assert_same_training, derivatives, twins

lgatr = pytest.importorskip("lgatr")

TOLERANCE = 2e-6  # lgatr rounds the constants of its linear maps to float32.


def network(s=4, attention=(), mlp=(), **options):
    attention, mlp = {"num_heads": 2, **dict(attention)}, {"mlp_ratio": 2, **dict(mlp)}
    return lgatr.LGATr(1, 2, 1, 4, s and 3, s and 2, s, attention, mlp, **options)


def slim(**options):
    return lgatr.LGATrSlim(1, 2, 1, 4, 3, 2, 6, num_heads=2, **options)


def particles(components=16, scalars=True):
    return [torch.randn(2, 5, 2, components), torch.randn(2, 5, 3) if scalars else None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"s": 0, "primitives": {"subgroup": False, "geometric_product": False}, "mlp": {"nonlinearity": "relu"}},
        {
            "attention": {"multi_query": True, "head_scale": True},
            "primitives": {"bivector": False},
            "reinsert_mv_channels": (1,),
            "reinsert_s_channels": (0, 2),
            "dropout_prob": 0.2,
            "norm_elementwise_affine": False,
            "checkpoint_blocks": True,
        },
    ],
    ids=["default", "no scalars", "every option"],
)
def test_a_network_is_one_program_on_either_side_of_an_attention(options):
    stock, ours, report = twins(network(**options))
    assert [entry.kind for entry in report.entries] == ["LGATr"]
    mask = (torch.rand(2, 1, 5, 5) < 0.7) | torch.eye(5, dtype=torch.bool)
    programs = 4 if options.get("checkpoint_blocks") else 2
    assert_same(stock, ours, particles(scalars=options.get("s", 1)), programs, tolerance=TOLERANCE, attn_mask=mask)


@pytest.mark.parametrize("options", [{}, {"dropout_prob": 0.2, "nonlinearity_v": None, "num_layers_mlp": 3}])
def test_slim_network(options):
    stock, ours, report = twins(slim(norm_elementwise_affine=not options, **options))
    assert [entry.kind for entry in report.fused] == ["LGATrSlim"]
    assert_same(stock, ours, particles(4), 2, is_causal=True)


@pytest.mark.parametrize("components", [16, 4])
def test_conditional_networks_fuse_whole(components):
    heads = {"num_heads": 2}
    if components == 16:
        stock, ours, report = twins(lgatr.ConditionalLGATr(1, 2, 2, 1, 4, 3, 3, 2, 4, heads, heads, {"mlp_ratio": 2}))
    else:
        stock, ours, report = twins(lgatr.ConditionalLGATrSlim(1, 2, 2, 1, 4, 3, 3, 2, 4, **heads))
    assert [entry.kind for entry in report.entries] == [type(stock).__name__]
    (x, s), (y, t) = particles(components), particles(components)
    options = {"attn_kwargs": {"is_causal": True}, "crossattn_kwargs": {"attn_mask": torch.rand(5, 3) < 0.7}}
    assert_same(stock, ours, [x, y[:, :3], s, t[:, :3]], 4, tolerance=TOLERANCE, **options)
    one_for_all = [x[:1], y, s[:1], t]
    assert_close(derivatives(ours, one_for_all, 0), derivatives(stock, one_for_all, 0), TOLERANCE)


def test_jets_end_to_end_with_or_without_fusion(pair):
    stock, ours = copy.deepcopy(pair)
    inputs, batch = particles(), torch.tensor([0, 0, 1, 1, 1])
    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(stock, inputs, 2, attn_mask=batch[:, None] == batch)
    assert_close(derivatives(ours, inputs, 2, batch=batch), expected, TOLERANCE)
    ours.blocks[0].attention.out_linear.register_forward_hook(lambda *_: None)
    assert_close(derivatives(ours, inputs, 0, offsets=torch.tensor([0, 2, 5])), expected[:2], TOLERANCE)


def test_the_inputs_of_each_class_with_attention_are_those_of_its_equation():
    heads = {"num_heads": 1}
    conditional = lgatr.ConditionalLGATr(1, 1, 1, 1, 2, 1, 1, 1, 2, heads, heads, {})
    models = nn.ModuleList([network(), slim(), conditional, lgatr.ConditionalLGATrSlim(1, 1, 1, 1, 2, 1, 1, 1, 2, 1)])
    equifuse.accelerate(models)
    by_class = {type(part): part for part in models.modules() if isinstance(part, Attends)}
    assert len(by_class) == 12
    for part in by_class.values():
        assert part.attention_inputs() == Attends.attention_inputs(part)


@pytest.mark.parametrize("build", [network, slim])
def test_an_example_may_have_offsets(build):
    inputs = tuple(particles(16 if build is network else 4))
    report = equifuse.accelerate(build(), inputs, example_kwargs={"offsets": torch.tensor([0, 2, 5])})
    assert report.agreement.difference < TOLERANCE
    assert len(report.fused) == 1


@pytest.mark.parametrize("budget", [None, 0.5])
def test_a_network_that_compiles_itself_is_fused_and_restored(budget):
    model = slim(compile=True, compile_kwargs={"backend": (graphs := Graphs())}, activation_memory_budget=budget)
    compiled, inputs = model.forward, particles(4)
    expected = type(model).forward(model, *inputs)
    assert [entry.kind for entry in equifuse.accelerate(model, tuple(inputs)).entries] == ["LGATrSlim"]
    assert_close(model(*inputs), expected, TOLERANCE)
    assert not graphs
    assert "forward" not in vars(copy.deepcopy(model))
    equifuse.restore(model)
    assert model.forward is compiled


@pytest.mark.exhaustive
def test_a_network_that_compiles_itself_exports_and_stays_compiled_where_no_kernel_runs(tmp_path):
    model = slim(compile=True, compile_kwargs={"backend": (graphs := Graphs())})
    compiled = model.forward
    assert "offsets_particles" in equifuse.export(model, tmp_path / "model", target="native").header.read_text()
    assert model.forward is compiled
    assert type(model) is lgatr.LGATrSlim
    equifuse.accelerate(model)
    model.to("meta")(*[x.to("meta") for x in particles(4)])
    assert graphs


def test_another_wrapper_around_a_compiled_forward_is_left_alone():
    model = slim(compile=True)
    model.forward = torch.autocast("cpu")(model.forward)
    assert equifuse.accelerate(model).skipped[0].reason == "its forward method was replaced"


@pytest.mark.parametrize("narrow", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", [network, slim, lambda: slim(naive_amp=True)])
def test_autocast_stays_fused_in_float32_with_the_hosts_dtypes(build, narrow):
    stock, ours, _ = twins(build().float())
    x, s = (y.float() for y in particles(16 if build is network else 4))
    s = s.to(narrow)
    with torch.autocast("cpu", torch.bfloat16):
        got, rounded = ours(x, s), stock(x, s)
        assert len(equifuse.explain(ours, x, s).programs) == 2
    assert [y.dtype for y in got] == [y.dtype for y in rounded]
    for y, exact in zip(got, ours(x, s.float()), strict=True):
        assert torch.equal(y, exact.to(y.dtype))


class Caller(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.net, self.call = slim().float(), call

    def forward(self, x, s):
        return self.call(self.net, x, s)[1].float()


def test_the_report_says_what_the_example_ran():
    inputs = tuple(y.float() for y in particles(4))
    report = equifuse.accelerate(Caller(torch.autocast("cpu")(lambda net, x, s: net(x, s))), inputs)
    assert [entry.kind for entry in report.fused] == ["LGATrSlim"]
    report = equifuse.accelerate(slim(checkpoint_blocks=True), tuple(particles(4)))
    assert "the example calls it in a way" in report.skipped[0].reason
    assert ("LGATrSlim", False) in {(share.kind, share.fused) for share in report.times}


def test_lgatrs_own_attention_back_ends_are_used(pair):
    assert_same(*pair, particles(), 2, tolerance=TOLERANCE, backend="native", scale=0.3)
    with pytest.raises(ValueError, match="Unknown attention backend"):
        pair[1](*particles(), backend="other")


def test_training_follows_the_same_loss_curve():
    stock, ours, _ = twins(network())
    inputs, target = particles(), torch.randn(2, 5, 2)
    assert_same_training(stock, ours, lambda model: (model(*inputs)[1] - target).square().mean(), TOLERANCE)


class Loud(lgatr.layers.EquiLinear):
    def forward(self, multivectors, scalars=None):
        return super().forward(2 * multivectors, scalars)


def hook(name):
    return lambda block: block.get_submodule(name).register_forward_hook(lambda m, x, y: (2 * y[0], *y[1:]))


CHANGES = {
    "hook on the attention": hook("attention"),
    "hook on the projection": hook("attention.qkv_module"),
    "hook that reads keywords": lambda block: block.norm2.register_forward_pre_hook(
        lambda m, args, named: (args, {"scalars": named["scalars"].flip(-1)}), with_kwargs=True
    ),
    "subclass": lambda block: setattr(block.mlp.layers[2], "__class__", Loud),
    "replaced forward": lambda block: setattr(block.norm1, "forward", lambda x, scalars: (x, scalars)),
    "replaced dense layer": lambda block: setattr(
        linear := block.attention.out_linear, "s2s", nn.Sequential(linear.s2s, nn.Hardtanh(-0.1, 0.1))
    ),
    "unknown activation": lambda block: setattr(block.mlp.layers[1], "nonlinearity", torch.sin),
    "option": lambda block: setattr(block.mlp.layers[0].primitives, "bivector", False),
    "buffer": lambda block: block.norm1.epsilon.data.fill_(30.0),
    "norm over particles": lambda block: setattr(block.norm2, "mv_channel_dim", -3),
}


@pytest.fixture(scope="module")
def pair():
    return twins(network().double())[:2]


@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_the_first_call_are_honoured(pair, change):
    stock, ours = copy.deepcopy(pair)
    inputs = particles()
    before = derivatives(ours, inputs, 0)
    for model in (stock, ours):
        CHANGES[change](model.blocks[0])
    expected = derivatives(stock, inputs, 0)
    assert (expected[0] - before[0]).abs().max() > 1e-3
    assert_close(derivatives(ours, inputs, 0), expected, TOLERANCE)


def test_a_hook_is_reported_and_fusion_resumes_without_it():
    model = network()
    handle = hook("mlp.layers.0.linear_left")(model.blocks[0])
    reasons = {entry.name: entry.reason for entry in equifuse.accelerate(model).skipped}
    assert reasons["blocks.0.mlp.layers.0"] == "its child linear_left is hooked"
    handle.remove()
    assert len(equifuse.explain(model, *particles()).programs) == 2


def test_calls_that_are_not_fused_are_the_hosts(pair):
    stock, ours = (copy.deepcopy(model).float() for model in pair)
    x, s = (y.float() for y in particles())
    assert_close(ours.linear_in(x, s[0]), stock.linear_in(x, s[0]), 0)
    wide = torch.randn(3, 4, 16), torch.randn(4)
    assert_close(ours.blocks[0].norm1(*wide), stock.blocks[0].norm1(*wide), 0)
    with pytest.raises(ValueError, match="called with scalars=None"):
        ours(x)


def test_compiles_to_one_graph(pair):
    stock, ours = pair
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=(graphs := Graphs()))
    for rows in ((5, 7), (6, 9)):
        inputs = [torch.randn(*rows, 2, 16), torch.randn(*rows, 3)]
        assert_close(derivatives(compiled, inputs), derivatives(stock, inputs), TOLERANCE)
    assert [graph.code.count("equifuse.run") for graph in graphs] == [2]


def test_an_export_holds_standard_operators(pair):
    stock, ours = (model.linear_in for model in pair)
    exported = torch.export.export(ours, inputs := tuple(particles()))
    assert "equifuse" not in str([node.target for node in exported.graph.nodes])
    assert_close(exported.module()(*inputs), stock(*inputs), TOLERANCE)


class Graphs(list):
    def __call__(self, graph, inputs):
        self.append(graph)
        return graph


def test_a_dropout_in_evaluation_hands_its_inputs_back():
    _, ours, _ = twins(lgatr.layers.GradeDropout(0.5).eval())
    inputs = particles()
    assert all(y is x for x, y in zip(inputs, ours(*inputs), strict=True))


def test_the_report_books_attention_apart():
    times = equifuse.accelerate(network(), tuple(particles())).times
    assert {(share.kind, share.fused) for share in times} == {("LGATr", True), ("attention", False)}
