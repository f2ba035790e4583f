"""Attention by every route agrees, to second order, with a loop over queries."""

import itertools
import math

import pytest
import torch

import equifuse
from equifuse.runtime.attention import attention
from equifuse.runtime.scope import Scope
from tests.lorentz.compare import close, derivatives

SIZES = torch.tensor([3, 0, 70, 1, 17])
BATCH = torch.repeat_interleave(SIZES)
OFFSETS = torch.cat([torch.zeros(1, dtype=torch.int64), SIZES.cumsum(0)])
BLOCKS = BATCH[:, None] == BATCH
REAL = torch.arange(9) < torch.tensor([9, 4, 0, 1])[:, None]
PAIRS = (REAL[:, :, None] & REAL[:, None])[:, None]
SHUFFLED = BATCH[torch.randperm(len(BATCH), generator=torch.Generator().manual_seed(0))]
OTHER = torch.tensor([0, 0, 1, 2, 2, 2, 5])
HOLES = torch.rand(4, 1, 9, 9, generator=torch.Generator().manual_seed(0)) < 0.5
EYE = torch.eye(9, dtype=torch.bool)
CAUSAL_CROSS = (
    torch.block_diag(*[torch.ones(n, m).tril() for n, m in [(3, 2), (0, 1), (70, 3), (1, 0), (17, 0), (0, 1)]]) > 0
)

# The options, the same as a mask, the rows of queries and keys, and the pairs that are computed if they are groups.
SCOPES = {
    "all": ({"scale": 0.7}, None, (2, 3, 5), (3, 4), 120),
    "offsets": ({"offsets": OFFSETS.int()}, BLOCKS, (2, 91), (2, 91), 2 * 5199),
    "batch": ({"batch": BATCH}, BLOCKS, (91,), (91,), 5199),
    "cross batch": ({"batch": (BATCH, OTHER)}, BATCH[:, None] == OTHER, (91,), (7,), 216),
    "shuffled batch": ({"batch": SHUFFLED}, SHUFFLED[:, None] == SHUFFLED, (91,), (91,), None),
    "blocks": ({"attn_mask": BLOCKS}, BLOCKS, (1, 91), (1, 91), 5199),
    "additive blocks": ({"attn_mask": BLOCKS.double().log()}, BLOCKS, (1, 91), (1, 91), 5199),
    "padded keys": ({"attn_mask": REAL[:, None, None]}, REAL[:, None, None], (4, 9), (4, 9), 126),
    "padded pairs": ({"attn_mask": PAIRS}, PAIRS, (4, 9), (4, 9), 98),
    "padding sees itself": ({"attn_mask": PAIRS | EYE}, PAIRS | EYE, (4, 9), (4, 9), 120),
    "holes": ({"attn_mask": HOLES}, HOLES, (4, 9), (4, 9), None),
    "by head": ({"attn_mask": HOLES[:3, 0]}, HOLES[:3, 0], (4, 9), (4, 9), None),
    "triangle": ({"attn_mask": BLOCKS.tril()}, BLOCKS.tril(), (91,), (91,), None),
    "causal jets": ({"batch": BATCH, "is_causal": True}, BLOCKS.tril(), (91,), (91,), None),
    "causal shuffled": (
        {"batch": SHUFFLED, "is_causal": True},
        (SHUFFLED[:, None] == SHUFFLED).tril(),
        (91,),
        (91,),
        None,
    ),
    "causal cross": ({"batch": (BATCH, OTHER), "is_causal": True}, CAUSAL_CROSS, (91,), (7,), None),
}


def oracle(q, k, v, mask=None, scale=None):
    weights = ((q[..., :, None, :, :] * k[..., None, :, :, :]).sum(-1) * (scale or q.shape[-1] ** -0.5)).exp()
    if mask is not None:
        weights = weights * (mask[..., None] if mask.ndim == 2 else mask.movedim(-3, -1))
    total = weights.sum(-2, keepdim=True)
    return ((weights / (total + (total == 0)))[..., None] * v[..., None, :, :, :]).sum(-3)


def tensors(queries, keys, heads=3, key_heads=3, width=5, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (*queries, heads, width), *[(*keys, key_heads, width)] * 2
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def gradients(function, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y.sin().sum(), inputs)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", SCOPES)
def test_every_scope_to_second_order(name, backend):
    options, mask, queries, keys, pairs = SCOPES[name]
    groups = Scope(**options).groups(queries[:-1], queries[-1], keys[-1])
    assert (groups and groups.pairs) == pairs
    inputs = tensors(queries, keys)
    with equifuse.backend(backend):
        for check in (gradients, derivatives):
            got = check(lambda *qkv: attention(*qkv, Scope(**options)), inputs)
            close(got, check(lambda *qkv: oracle(*qkv, mask, options.get("scale")), inputs))


@pytest.mark.parametrize(("key_heads", "width", "dtype"), [(1, 36, torch.float32), (2, 29, torch.float64)])
def test_wide_heads_and_shared_keys_on_several_threads(key_heads, width, dtype):
    inputs = tensors((91,), (91,), 2, key_heads, width, dtype)
    got = gradients(lambda *qkv: attention(*qkv, Scope(batch=BATCH)), inputs)
    close(got, gradients(lambda *qkv: oracle(*qkv, BLOCKS), inputs), 100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_large_scores_are_finite_and_a_nan_stays_in_its_jet(backend):
    q, k, v = tensors((91,), (91,))
    k[5, 0, 0] = math.nan
    with equifuse.backend(backend):
        y = attention(1e4 * q, k, v, Scope(offsets=OFFSETS))
    assert torch.equal(y.isfinite().flatten(1).all(1), BATCH != 2)


def test_transforms():
    q, k, v = tensors((4, 9), (4, 9))

    def ours(q):
        return attention(q, k, v, Scope(PAIRS))

    close(torch.func.jvp(ours, (q,), (v,)), torch.func.jvp(lambda q: oracle(q, k, v, PAIRS), (q,), (v,)))
    jacobian = torch.autograd.functional.jacobian(lambda q: ours(q)[0, 0, 0], q, vectorize=True)
    close(jacobian, torch.func.jacrev(lambda q: oracle(q, k, v, PAIRS)[0, 0, 0])(q))


@pytest.mark.parametrize("rows", [((0, 4), (0, 4)), ((2, 0), (2, 3)), ((2, 3), (2, 0))])
def test_no_particles(rows):
    y, *slopes = gradients(lambda *qkv: attention(*qkv, None), tensors(*rows))
    assert y.shape == (*rows[0], 3, 5)
    assert not any(x.any() for x in (y, *slopes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": OFFSETS[:-1]}, "rise from 0 to 91"),
        ({"offsets": torch.tensor([0, 95, 91])}, "rise from 0 to 91"),
        ({"offsets": OFFSETS[1:], "is_causal": True}, "rise from 0 to 91"),
        ({"offsets": (OFFSETS, torch.tensor([0, 91]))}, "as many jets"),
        ({"offsets": OFFSETS.double()}, "int32 or int64"),
        ({"batch": BATCH[1:]}, "cover 91 queries"),
        ({"batch": BATCH, "attn_mask": BLOCKS}, "one of attn_mask, offsets and batch"),
    ],
)
def test_bad_scopes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(*tensors((91,), (91,)), Scope(**options))


WRAPPERS = {
    "vjp": lambda f: lambda q, offsets: torch.func.vjp(lambda q: f(q, offsets + 0), q)[0],
    "jvp": lambda f: lambda q, offsets: torch.func.jvp(lambda q: f(q, offsets), (q,), (q,))[0],
    "vmap": lambda f: lambda q, offsets: torch.vmap(f)(q[None], offsets[None])[0],
    "compile": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_offsets_work_and_are_checked_under_transforms(wrapper):
    q, k, v = (x.detach() for x in tensors((91,), (91,)))
    run = WRAPPERS[wrapper](lambda q, offsets: attention(q, k, v, Scope(offsets=offsets)))
    torch.testing.assert_close(run(q, OFFSETS), oracle(q, k, v, BLOCKS))
    with pytest.raises((ValueError, RuntimeError), match="rise from 0"):
        run(q, OFFSETS.clamp(max=90))


def test_causal_cross_attention_counts_from_the_start_of_each_jet_when_compiled():
    q, k, v = tensors((91,), (7,))
    run = WRAPPERS["compile"](lambda q, batch: attention(q, k, v, Scope(batch=(batch, OTHER), is_causal=True)))
    close(run(q, BATCH), oracle(q, k, v, CAUSAL_CROSS))


def eagerly(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    y = function(*inputs)
    return y, lambda cotangent: torch.autograd.grad(y, inputs, cotangent, retain_graph=True)


RUNS = {
    "eager": eagerly,
    "func": torch.func.vjp,
    "compile": lambda f, *inputs: eagerly(torch.compile(f, backend="aot_eager", fullgraph=True), *inputs),
}
APART = {
    "offsets": (lambda: {"offsets": OFFSETS}, BATCH),
    "computed offsets": (lambda: {"offsets": OFFSETS + 0}, BATCH),
    "causal": (lambda: {"offsets": OFFSETS, "is_causal": True}, BATCH),
    "dropout": (lambda: {"batch": BATCH, "dropout_p": 0.3}, BATCH),
    "shuffled": (lambda: {"batch": SHUFFLED}, SHUFFLED),
    "mask": (lambda: {"attn_mask": BLOCKS.tril().double().log()}, BATCH),
}


@pytest.mark.parametrize(
    ("run", "name"), [*itertools.product(["eager", "func"], APART), ("compile", "offsets"), ("compile", "mask")]
)
def test_a_nan_stays_in_its_jet_on_every_route_forward_and_backward(run, name):
    options, batch = APART[name]
    q, k, v = tensors((91,), (91,))
    first, second = (int((batch == jet).nonzero()[0]) for jet in (2, 4))
    k[first, 0, 0], v[first, 1, 0] = math.nan, math.inf
    y, pull_back = RUNS[run](lambda *qkv: attention(*qkv, Scope(**options())), q, k, v)
    assert y[batch != 2].isfinite().all()
    assert not y[batch == 2].isfinite().all()
    cotangent = torch.ones_like(y)
    cotangent[second] = math.nan
    for gradient in pull_back(cotangent):
        assert gradient[(batch != 2) & (batch != 4)].isfinite().all()
        assert gradient[second].isnan().all()


@pytest.mark.parametrize("name", ["offsets", "mask"])
def test_a_nan_stays_in_its_jet_in_the_backward_pass_of_an_exported_graph(name):
    class Twice(torch.nn.Module):
        def forward(self, x):
            for _ in range(2):
                x = x * attention(x, x, x, Scope(**options))
            return x

    options, x = APART[name][0](), tensors((91,), (91,))[0]
    exported = torch.export.export(Twice(), (x,)).module()
    x[40, 0, 0] = math.nan
    results = []
    for module in exported, Twice():
        y, pull_back = eagerly(module, x)
        results.append([y[BATCH != 2], pull_back(y.detach())[0][BATCH != 2]])
    close(*results)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_mask_may_be_overwritten_before_the_backward_pass(create_graph):
    q, k, v = tensors((4, 9), (4, 9))
    mask = HOLES.clone()
    y = attention(q.requires_grad_(), k, v, Scope(mask))
    mask.fill_(True)
    got = torch.autograd.grad(y.sum(), q, create_graph=create_graph)
    close(got, torch.autograd.grad(oracle(q, k, v, HOLES).sum(), q))


@pytest.mark.parametrize("name", ["offsets", "batch", "shuffled batch", "causal jets"])
def test_on_another_device_the_jets_are_read_once_and_nothing_else_is(name, monkeypatch):
    """The meta device holds no numbers, so any step that would wait for a GPU raises."""
    options, _, rows, _, _ = SCOPES[name]
    given, reads = options.get("offsets", options.get("batch")), []
    numpy = torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x, **named: (reads.append(x is given), numpy(x, **named))[1])
    y, k, v = (x.to("meta").requires_grad_() for x in tensors(rows, rows))
    scope = Scope(**options)
    for _ in range(3):
        y = attention(y, k, v, scope)
    y.sum().backward()
    assert k.grad.shape == k.shape
    assert sum(reads) == 1
