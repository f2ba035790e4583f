import copy
import itertools
import pickle
import random
from functools import partial

import e3nn.o3
import pytest
import torch
from e3nn.util.test import assert_equivariant as e3nns_check
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import equifuse
from equifuse import SymmetryError, o3
from equifuse.o3.clebsch_gordan import wigner_3j
from equifuse.o3.products import paths
from references import on_e3nn
from references.precision import default_dtype
from tests.o3.support import assert_same, exchange, random_irreps, rows

MULTIPLICITIES = {
    "uvw": (2, 3, 2),
    "uvu": (3, 2, 3),
    "uvv": (3, 2, 2),
    "uuw": (3, 3, 2),
    "uuu": (3, 3, 3),
    "uvuv": (2, 3, 6),
    "uvu<v": (4, 4, 6),
    "u<vw": (3, 3, 2),
}
TABLE = "_compiled_main_left_right._w3j_1_2_2"


def both(name, *args, **options):
    return (getattr(home, name)(*args, **options) for home in (o3, on_e3nn))


def check(ours, theirs, order=2):
    inputs = [rows(ours.irreps_in1), rows(ours.irreps_in2)]
    if ours.weight_numel and not ours.internal_weights:
        inputs.append(torch.randn(ours.weight_numel) if ours.shared_weights else torch.randn(3, ours.weight_numel))
    assert_same(ours, theirs, *inputs, order=order)


def every_path(mode, multiplicities, has_weight, **options):
    """The paths that e3nn tells apart: with a scalar in each place, the cross product, and a general one."""
    u, v, w = multiplicities
    irreps = f"{u}x0e+{u}x1o", f"{v}x0e+{v}x1o", f"{w}x0e+{w}x1o+{w}x1e+{w}x2e"
    terms = [(0, 0, 0), (1, 1, 0), (0, 1, 1), (1, 0, 1), (1, 1, 2), (1, 1, 3)]
    return both("TensorProduct", *irreps, [(*ends, mode, has_weight) for ends in terms], **options)


def test_tables_equal_e3nns():
    for l1, l2 in itertools.product(range(5), repeat=2):
        for l3 in range(abs(l1 - l2), min(l1 + l2, 6) + 1):
            expected = e3nn.o3.wigner_3j(l1, l2, l3)
            table = torch.tensor(wigner_3j(l1, l2, l3))
            if e3nn.__version__ < "0.5":  # Its signs differ.
                expected = expected * (expected * table).sum().sign()
            torch.testing.assert_close(table, expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("mode", MULTIPLICITIES)
def test_every_mode_with_weights(mode, shared):
    check(*every_path(mode, MULTIPLICITIES[mode], True, shared_weights=shared))


@pytest.mark.parametrize("mode", ["uvu", "uvv", "uuw", "uuu", "uvuv", "uvu<v"])
def test_every_mode_without_weights(mode):
    check(*every_path(mode, (3, 3, 1) if mode == "uuw" else MULTIPLICITIES[mode], False), order=1)


@pytest.mark.parametrize(("mode", "multiplicities"), [("uvu", (3, 1, 3)), ("uvv", (1, 3, 3)), ("uvw", (1, 1, 1))])
def test_single_copies(mode, multiplicities):
    check(*every_path(mode, multiplicities, True, internal_weights=False), order=1)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    "irreps",
    [("3x2e", "4x2e", "9x0e"), ("40x0e", "2x2e", "5x2e"), ("2x2e", "40x0e", "5x2e")],
    ids=["product", "x", "y"],
)
def test_weights_meet_the_side_with_fewest_components(irreps, shared):
    ours, theirs = both("FullyConnectedTensorProduct", *irreps, shared_weights=shared)
    check(ours, theirs)
    inputs = rows(irreps[0]), rows(irreps[1]), torch.randn(ours.weight_numel)
    assert equifuse.explain(ours, *inputs).multiply_adds < 2 * ours.weight_numel


@pytest.mark.parametrize("seed", range(4))
def test_random_layouts_and_normalisations(seed):
    rng = random.Random(seed)
    irreps = [random_irreps(rng, lmax=1)[:2] + "1x0e+2x1o" for _ in range(3)]
    variances = {
        f"{name}_var": [rng.uniform(0.5, 2) for _ in x] for name, x in zip(("in1", "in2", "out"), irreps, strict=True)
    }
    kinds = ["component", "norm", "none"][seed % 3], ["path", "none", "element"][(seed + seed // 3) % 3]
    check(*both("FullyConnectedTensorProduct", *irreps, *kinds, **variances), order=1 + (seed == 0))


def test_long_programs_share_one_product_per_table(monkeypatch):
    monkeypatch.setattr(paths, "_LONG_PROGRAM", 0)
    irreps = "2x1o+3x1e", "2x1o+3x1o", "2x2e+3x2o+2x0e"
    instructions = [(0, 0, 0, "uuu", True), (1, 1, 1, "uuu", False), (0, 0, 2, "uuu", True), (0, 1, 2, "uvu", True)]
    check(*both("TensorProduct", *irreps, instructions))


def test_a_dense_network_fuses_with_per_row_weights():
    class Message(equifuse.Block):
        def __init__(self):
            super().__init__(x=o3.Layout("2x1o"), y=o3.Layout("0e+1o"), radial=equifuse.ScalarLayout(4))
            self.product = o3.FullyConnectedTensorProduct("2x1o", "0e+1o", "2x0e+1x1o", shared_weights=False)
            self.dense = nn.Linear(4, self.product.weight_numel)

        def trace(self, x, y, radial):
            return equifuse.trace(self.product, x, y, equifuse.trace(self.dense, radial))

    block, (x, y, radial) = Message(), (torch.randn(3, n) for n in (6, 4, 4))
    torch.testing.assert_close(block(x, y, radial), block.product(x, y, block.dense(radial)))
    assert len(equifuse.explain(block, x, y, radial).programs) == 1


def test_a_checkpoint_decides_each_sign():
    arguments = "2x1o", "2x2e+2x1o", "2x2o+2x1e"
    instructions = [(0, 0, 0, "uvw", True), (0, 1, 1, "uvu", True), (0, 1, 1, "uuu", True)]
    ours, theirs = both("TensorProduct", *arguments, instructions)
    x, y = rows(arguments[0]), rows(arguments[1])
    exchange(ours, theirs)
    original, before = copy.deepcopy(ours.state_dict()), ours(x, y)
    # The last path has a table's degrees, but e3nn computes it as a cross product, whose sign stays.
    theirs.load_state_dict({key: -value if "_w3j_" in key else value for key, value in original.items()})
    ours.load_state_dict(theirs.state_dict())
    for layer in (ours, copy.deepcopy(ours)):
        torch.testing.assert_close(layer(x, y), theirs(x, y), rtol=0, atol=1e-13)
        torch.testing.assert_close(layer.state_dict(), theirs.state_dict(), rtol=0, atol=1e-15)
    assert not torch.allclose(ours(x, y), before)
    assert torch.equal(torch.func.functional_call(ours, original, (x, y)), before)
    for name, buffer in ours.named_buffers():  # As DDP's broadcast from the process that loaded a checkpoint does.
        buffer.copy_(original[name])
    assert torch.equal(ours(x, y), before)


def flip_in_place(layer):
    layer.get_buffer(TABLE).data.neg_()
    return layer


def flip_by_loading(layer, **options):
    layer.load_state_dict(layer.state_dict() | {TABLE: -layer.get_buffer(TABLE)}, **options)
    return layer


def flip_by_assignment(layer):
    layer.get_buffer(TABLE).data = -layer.get_buffer(TABLE)
    return layer


@pytest.mark.parametrize(
    "flip", [flip_in_place, flip_by_loading, partial(flip_by_loading, assign=True), flip_by_assignment]
)
@pytest.mark.parametrize("home", ["equifuse", "accelerated"])
def test_no_sign_goes_stale(home, flip):
    layer = (o3 if home == "equifuse" else on_e3nn).FullyConnectedTensorProduct("1o", "2e", "2o")
    x, y = rows("1o"), rows("2e")
    expected = layer(x, y)
    narrow = torch.bfloat16 if home == "equifuse" else torch.float32  # e3nn would go on with tables rounded to halves.
    moves = [lambda m: m, copy.deepcopy, lambda m: m.to(narrow).double(), nn.Module.share_memory]
    for move in [*moves, lambda m: pickle.loads(pickle.dumps(m))]:
        weight = layer.weight.detach().clone()
        layer = move(layer)
        equifuse.accelerate(layer)
        layer.weight.data = weight
        parent = equifuse.Sequential(layer)
        for _ in range(2):
            for module in (layer, parent):
                assert len(equifuse.explain(module, x, y).programs) == 1
                torch.testing.assert_close(module(x, y), expected, rtol=0, atol=1e-14)
            layer, expected = flip(layer), -expected


def test_eager_programs_hold_the_signs_and_graphs_follow_them():
    layer, x, y = o3.FullyConnectedTensorProduct("1o", "2e", "2o"), rows("1o"), rows("2e")
    expected = layer(x, y)
    assert len(equifuse.explain(layer, x, y).programs[0].program.arguments) == 3  # The inputs and the weight.
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    graphs = [compiled, make_fx(layer)(x, y, None), torch.export.export(layer, (x, y), strict=True).module()]
    for sign in (1, -1):
        for graph, inputs in zip(graphs, [(x, y), (x, y, None), (x, y)], strict=True):
            torch.testing.assert_close(graph(*inputs), sign * expected)
        flip_in_place(layer)


def test_compiled_code_follows_tables_that_are_passed_in_and_may_hold_transforms():
    layer, x, y = o3.FullyConnectedTensorProduct("1o", "2e", "2o"), rows("1o"), rows("2e")
    expected, flipped = layer(x, y), {TABLE: -layer.get_buffer(TABLE)}
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(lambda: torch.func.functional_call(layer, flipped, (x, y)))(), -expected)
    torch.testing.assert_close(compiled(torch.vmap(layer))(x, y), expected)


def test_rounded_tables_are_made_exact_and_others_refused():
    with default_dtype(torch.float32):
        layer = o3.FullyConnectedTensorProduct("1o", "2e", "2o")
    state, exact = layer.state_dict(), torch.tensor(wigner_3j(1, 2, 2))
    torch.testing.assert_close(layer.double().state_dict()[TABLE], exact, rtol=0, atol=1e-15)
    layer.load_state_dict(state | {TABLE: -exact.bfloat16()})
    torch.testing.assert_close(layer.state_dict()[TABLE], -exact, rtol=0, atol=1e-15)
    with pytest.raises(RuntimeError, match=r"_w3j_1_2_2 must be the Clebsch–Gordan table"):
        layer.load_state_dict(state | {TABLE: exact.roll(1, 0)})


@pytest.mark.parametrize("mode", ["uvv", "uuw", "uuu"])
def test_right_and_weights_by_path_equal_e3nns(mode):
    ours, theirs = every_path(mode, MULTIPLICITIES[mode], True, shared_weights=False, compile_right=True)
    exchange(ours, theirs)
    x, y, weight = rows(ours.irreps_in1), rows(ours.irreps_in2), torch.randn(3, ours.weight_numel)
    torch.testing.assert_close(ours(x, y, list(ours.weight_views(weight))), theirs(x, y, weight))
    with pytest.raises(ValueError, match="list of weights that end in"):
        ours(x, y, [weight])
    torch.testing.assert_close(ours.right(y, weight), theirs.right(y, weight))
    torch.testing.assert_close(list(ours.weight_views(weight)), list(theirs.weight_views(weight)))


@pytest.mark.parametrize(
    ("instruction", "options", "error", "message"),
    [
        ((0, 0, 1, "uvw", True), {}, SymmetryError, "product of the parities"),
        ((0, 0, 0, "uvx", True), {}, ValueError, "choices are uvw, uvu"),
        ((0, 0, 0, "uuu", True), {}, ValueError, "u = v = w"),
        ((0, 0, 0, "uvw", False), {}, ValueError, "needs weights"),
        ((0, 1, 0, "uvw", True), {}, IndexError, "irreps_in2"),
        ((0, 0, 0, "uvw"), {}, ValueError, "An instruction is"),
        ((0, 0, 0, "uvw", True, -1), {}, ValueError, "not negative"),
        ((0, 0, 0, "uvw", True), {"out_var": [1]}, ValueError, "one variance for each term"),
        ((0, 0, 0, "uvw", True), {"irrep_normalization": "unit"}, ValueError, "component, norm, none"),
    ],
)
def test_bad_arguments(instruction, options, error, message):
    with pytest.raises(error, match=message):
        o3.TensorProduct("2x1o", "3x1o", "2x1e+2x1o", [instruction], **options)


def test_e3nns_own_check_finds_both_inputs():
    assert e3nns_check(o3.FullyConnectedTensorProduct("1o", "1o", "1e"))
