"""The transformers are lgatr's, with its checkpoints."""

import copy
import pickle

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import equifuse
from equifuse import lorentz
from tests.lorentz.compare import close, derivatives, moved

lgatr = pytest.importorskip("lgatr")

from references.on_lgatr import unrounded  # noqa: E402

HEADS, MLP = {"num_heads": 2}, {"mlp_ratio": 1}
ODD_HEADS = {"num_heads": 2, "multi_query": True, "head_scale": True, "attn_ratio": 2}
FULL = {"subgroup": False, "geometric_product": False}
BATCH = torch.tensor([0, 0, 1, 1, 1])

# The class, its arguments, and the trailing shapes of its inputs. A condition has other particles.
NETWORKS = {
    "default": ("LGATr", (1, 2, 1, 2, 3, 2, 4, HEADS, MLP), [(5, 2, 16), (5, 3)]),
    "no scalars": ("LGATr", (2, 1, 1, 2, 0, 0, 0, HEADS, MLP, FULL), [(5, 1, 16)]),
    "options": ("LGATr", (1, 2, 1, 2, 3, 0, 2, ODD_HEADS, MLP, None, (1,), (0, 2), 0.3, False), [(5, 2, 16), (5, 3)]),
    "conditional": (
        "ConditionalLGATr",
        (1, 1, 2, 1, 2, 3, 1, 2, 4, HEADS, ODD_HEADS, MLP),
        [(5, 1, 16), (3, 2, 16), (5, 3), (3, 1)],
    ),
    "slim": ("LGATrSlim", (2, 2, 1, 3, 3, 2, 5, 2), [(5, 2, 4), (5, 3)]),
    "slim options": ("LGATrSlim", (1, 4, 0, 3, 1, 2, 4, 2, "silu", None, 1, 2, 3, 0.3, False), [(5, 4, 4), (5, 1)]),
    "conditional slim": (
        "ConditionalLGATrSlim",
        (2, 2, 3, 1, 4, 3, 2, 1, 4, 2),
        [(5, 2, 4), (3, 3, 4), (5, 3), (3, 2)],
    ),
}


def build(name):
    kind, arguments, shapes = NETWORKS[name]
    return moved(getattr(lorentz, kind)(*arguments)), [torch.randn(2, *shape) for shape in shapes]


def seeded(model, **options):
    def call(*inputs):
        torch.manual_seed(1)
        return model(*inputs, **options)

    return call


@pytest.mark.parametrize("name", NETWORKS)
def test_checkpoints_load_both_ways_and_agree_to_second_order(name):
    ours, inputs = build(name)
    kind, arguments, _ = NETWORKS[name]
    theirs = unrounded(getattr(lgatr, kind)(*arguments)).requires_grad_()
    theirs.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    jets, mask = {"batch": BATCH}, {"attn_mask": BATCH[:, None] == BATCH}
    if kind.startswith("Conditional"):
        other = torch.tensor([0, 1, 1])
        jets = {"attn_kwargs": jets, "crossattn_kwargs": {"batch": (BATCH, other)}}
        mask = {"attn_kwargs": mask, "crossattn_kwargs": {"attn_mask": BATCH[:, None] == other}}
    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(seeded(theirs, **mask), inputs, theirs.parameters())
    close(derivatives(seeded(ours, **jets), inputs, ours.parameters()), expected, 1e-9)


@pytest.mark.parametrize("name", ["options", "conditional", "conditional slim"])
def test_symmetry(name):
    equifuse.testing.assert_equivariant(build(name)[0].eval())


def test_everything_between_two_attentions_is_one_program_for_all_blocks():
    model = lorentz.LGATrSlim(4, 2, 1, 2, 3, 2, 4, num_heads=1)
    inputs = torch.randn(5, 2, 4), torch.randn(5, 3)
    expected = model(*inputs)
    with equifuse.backend("cpu"):
        costs = [call.multiply_adds for call in equifuse.explain(model, *inputs).programs]
        close(model(*inputs), expected)
    assert len(costs) == 5
    assert costs[2] == costs[3]  # The program before them computes the cheap first layer again.


@pytest.mark.parametrize(
    ("name", "child"),
    [
        ("default", "blocks.0"),
        ("default", "blocks.0.attention.qkv_module"),
        ("conditional", "blocks.0.crossattention"),
        ("conditional slim", "blocks.1"),
        ("slim", "linear_in"),
        ("slim", "linear_out"),
    ],
)
def test_a_hooked_child_is_called_with_its_options(name, child):
    model, inputs = build(name)
    expected, calls = model(*inputs, batch=BATCH), []
    model.get_submodule(child).register_forward_hook(lambda *call: calls.append(call))
    close(model(*inputs, batch=BATCH), expected)
    assert len(calls) == 1


class Tagger(equifuse.Block):
    def __init__(self):
        super().__init__(vectors=lorentz.Layout(2))
        self.attention = lorentz.SelfAttention({"in_mv_channels": 2, "out_mv_channels": 1, **HEADS}, {})

    def trace(self, vectors):
        return equifuse.trace(self.attention, vectors)[0].scalar


def test_a_users_block_holds_an_attention():
    model, x = Tagger(), torch.randn(3, 4, 2, 16)
    close(model(x), model.attention(x)[0][..., 0])


def test_copies_and_one_graph_for_all_sizes():
    model, inputs = build("slim")
    expected = model(*inputs, batch=BATCH)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(twin(*inputs, batch=BATCH), expected)
    with equifuse.backend(None):
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
        close(compiled(*inputs, offsets=torch.tensor([0, 2, 5])), expected)


def test_mistakes_are_named():
    model, (x, s) = build("slim")
    with pytest.raises(ValueError, match="axis of particles"):
        model(x[0, 0], s[0, 0])
    with pytest.raises(TypeError, match=r"no keyword 'mask'.*attn_mask"):
        model(x, s, mask=None)
    with pytest.raises(ValueError, match="reinsert_mv_channels must list some of the input's 2 channels"):
        lorentz.LGATr(1, 2, 1, 2, 3, 2, 4, HEADS, MLP, reinsert_mv_channels=(2,))
    model, (x, y, s, t) = build("conditional slim")
    close(model(x, y[0], s, t[0]), model(x, y[[0, 0]], s, t[[0, 0]]))
    with pytest.raises(ValueError, match=r"jets broadcast to \(\), but got \(2,\)"):
        model(x[0], y, s[0], t)


@pytest.mark.parametrize("beam", ["xyplane", "lightlike", "spacelike", "timelike", None])
@pytest.mark.parametrize("flags", [(True, True), (False, True), (False, False)])
def test_spurions(beam, flags):
    expected = lgatr.get_spurions(beam, *flags, dtype=torch.float64)
    assert torch.equal(lorentz.get_spurions(beam, *flags, dtype=torch.float64), expected)
    assert lorentz.get_num_spurions(beam, *flags) == len(expected)
