"""The torch back end against dense NumPy arithmetic, and under everything that traces or transforms it."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from equifuse.backends import torch as backend
from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.activations import ACTIVATIONS, normalized
from equifuse.program.derive import backward
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.view import View
from tests.backends.random_programs import assert_matches, derivatives, random_program, random_tensors

INDICES = {
    "slice": [2, 3, 4],
    "strided": [1, 3, 5],
    "strided to the end": [2, 5, 8, 11],
    "strided past the end": [1, 6, 11],
    "interleaving": list(range(0, 12, 2)),
    "interleaved": list(range(1, 12, 2)),
    "reversed": [5, 3, 1],
    "broadcast": [4] * 5,
    "tiled": [1, 2, 4] * 3,
    "repeated": [0, 0, 3, 3, 2, 2],
    "runs": [4, 5, 0, 0, 0, 1, 2],
    "permuted": [7, 0, 9, 2, 11, 4, 1, 8, 3, 10, 6],
    "scrambled": [3, 9, 3, 0, 11, 5, 9, 1, 3, 7, 0, 10, 2],
}


def rows_of(*blocks):
    return Argument((sum(copies * dim for copies, dim in blocks),), blocks)


def program_of(arguments, *values):
    return Program(tuple(arguments), (Rows((sum(x.copies * x.dim for x in values),), values),))


def tensors_for(program, rows=5):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, *x.shape) if x.per_row else x.shape for x in program.arguments]
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]


def dense(table, shape):
    array = np.zeros(shape)
    for *place, c in table:
        array[tuple(place)] += c
    return array


def random_table(rng, shape, count):
    places = rng.sample(list(itertools.product(*map(range, shape))), min(count, int(np.prod(shape))))
    return [(*place, rng.choice([1.0, 1.0, -1.0, 0.3])) for place in places]


def assert_runs_to(program, tensors, expected):
    (y,) = backend.run(program, tensors)
    np.testing.assert_allclose(y.numpy(), expected.reshape(y.shape), atol=1e-13)


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_take_is_a_product_with_a_selection_matrix(index):
    argument = rows_of((12, 3))
    program = program_of([argument], v.take(*argument.read(0), index))
    (x,) = tensors_for(program)
    assert_runs_to(program, [x], np.eye(12)[index] @ x.numpy().reshape(5, 12, 3))


@pytest.mark.parametrize("first", INDICES)
def test_put_is_the_transposed_product(first):
    for second in INDICES:
        indices = INDICES[first], INDICES[second]
        argument = rows_of(*((len(index), 2) for index in indices))
        program = program_of([argument], v.put(list(zip(indices, argument.read(0), strict=True)), 12))
        (x,) = tensors_for(program)
        assert_runs_to(program, [x], np.eye(12)[indices[0] + indices[1]].T @ x.numpy().reshape(5, -1, 2))


@pytest.mark.parametrize("seed", range(40))
def test_tables_equal_dense_contractions(seed):
    rng = random.Random(seed)
    dim, left, right = (rng.choice([1, 3, 5, 9]) for _ in range(3))
    table = random_table(rng, (dim, left, right), rng.choice([1, 3, 8, 40]))
    projection = random_table(rng, (dim, 2, min(left, right)), rng.choice([2, 6, 20]))
    arguments = [rows_of((3, left)), rows_of((3, right))]
    a, b = (argument.read(i)[0] for i, argument in enumerate(arguments))
    tensors = tensors_for(program_of(arguments, a))
    x, y = (t.numpy().reshape(5, 3, -1) for t in tensors)
    c = dense(table, (dim, left, right))
    assert_runs_to(program_of(arguments, v.product(table, a, b, dim)), tensors, np.einsum("kij,rui,ruj->ruk", c, x, y))
    pairs = v.product(table, v.take(a, [0, 0, 1, 1, 2, 2]), v.take(b, [2, 0] * 3), dim)
    assert_runs_to(program_of(arguments, pairs), tensors, np.einsum("kij,rui,rvj->ruvk", c, x, y[:, [2, 0]]))
    total = v.sum_copies(v.product(table, a, b, dim))
    assert_runs_to(program_of(arguments, total), tensors, np.einsum("kij,rui,ruj->rk", c, x, y))
    one = v.product(table, v.take(a, [1]), b, dim)
    assert_runs_to(program_of(arguments, one), tensors, np.einsum("kij,ri,ruj->ruk", c, x[:, 1], y))
    p = dense(projection, (dim, 2, 9))
    expected = x @ p[:, 0, :left].T + y @ p[:, 1, :right].T
    assert_runs_to(program_of(arguments, v.project(projection, [a, b], dim)), tensors, expected)


def test_patterns_keep_their_values():
    """Dots over parts of one block, scalings of its parts joined again, and the activations that PyTorch has."""
    argument = rows_of((3, 7))
    (x,) = argument.read(0)
    first, second, last = (v.components(x, slots) for slots in ([0, 1, 2], [3, 4, 5], [6]))
    squares = v.product([(0, i, i, (-1.0) ** i) for i in range(3)], first, first, 1), v.dot(second, second)
    scaled = v.stack([second * squares[0], first * squares[0] * 2])
    activated = [ACTIVATIONS[name](last) for name in ("silu", "gelu", "gelu_tanh")]
    program = program_of(
        [argument], scaled, squares[1], v.concat([functions.tanh(last), functions.tanh(squares[1])]), *activated
    )
    (t,) = tensors_for(program)
    a, b, c = np.split(t.numpy().reshape(5, 3, 7), [3, 6], 2)
    signed, plain = (a * a * [1, -1, 1]).sum(2, keepdims=True), (b * b).sum(2, keepdims=True)
    expected = [np.concatenate([b, 2 * a], 2) * signed, plain, np.tanh(c), np.tanh(plain), c / (1 + np.exp(-c))]
    expected += [c * (1 + np.vectorize(math.erf)(c / 2**0.5)) / 2]
    expected += [c * (1 + np.tanh((2 / np.pi) ** 0.5 * (c + 0.044715 * c**3))) / 2]
    assert_runs_to(program, [t], np.concatenate([y.reshape(5, -1) for y in expected], 1))


VIEWS = {
    "whole": View(1, (6, 10), (10, 1)),
    "transposed": View(1, (10, 6), (1, 10)),
    "offset": View(1, (3, 4), (4, 1), 7),
    "interleaved": View(1, (3, 4), (5, 15), 3),
    "last corner": View(1, (2, 3), (11, 2), 44),
    "overlapping": View(1, (4, 5), (2, 3), 1),
    "repeated": View(1, (3, 2), (0, 7), 5),
    "row": View(1, (1, 4), (0, 3), 50),
    "element": View(1, (1, 1), (1, 1), 59),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_and_their_gradients(view):
    arguments = [rows_of((view.shape[0], 3)), Argument((6, 10))]
    program = program_of(arguments, v.mix(view, *arguments[0].read(0)))
    derived = backward(program, [1], [0])
    x, w, g = tensors_for(derived)
    places = torch.arange(60).as_strided(view.shape, view.strides, view.offset).numpy()
    blocks = x.numpy().reshape(5, -1, 3)
    assert_runs_to(program, [x, w.T.contiguous().T], w.numpy().ravel()[places].T @ blocks)
    outer = np.einsum("ruk,rvk->uv", blocks, g.numpy().reshape(5, -1, 3))
    assert_runs_to(derived, [x, w, g], np.bincount(places.ravel(), outer.ravel(), 60))


def busy_program():
    """A new program, so that no constant of it is kept yet, with tables, index tensors and an unused argument."""
    arguments = [rows_of((12, 3), (2, 1)), Argument((13, 4)), Argument((2,))]
    x, scalars = arguments[0].read(0)
    y = v.mix(View.whole(1, (13, 4)), v.take(x, INDICES["scrambled"]))
    cross = [(k, (k + s) % 3, (k - s) % 3, float(s)) for k in range(3) for s in (1, -1)]
    return program_of(arguments, v.product(cross, y, v.take(x, range(4)), 3) * v.dot(y, y), scalars + 1.5)


def function_of(program):
    return lambda *tensors: backend.run(program, tensors)[0]


FIRST_CALLS = {
    "inference": lambda f, *t: torch.inference_mode()(f)(*t),
    "vmap": lambda f, *t: torch.vmap(f, (0, None, None))(*t),
    "jvp": lambda f, *t: torch.func.jvp(f, t, t)[0],
    "vjp": lambda f, *t: torch.func.vjp(f, *t)[0],
    "functionalize": lambda f, *t: torch.func.functionalize(f)(*t),
    "make_fx": lambda f, x, *w: make_fx(f, tracing_mode="symbolic")(torch.cat([x, x])[:7], *w)(x, *w),
    "meta": lambda f, *t: f(*t) if f(*[x.to("meta") for x in t]).is_meta else None,
}


@pytest.mark.parametrize("first", FIRST_CALLS.values(), ids=FIRST_CALLS)
def test_any_first_call_leaves_training_intact(first):
    program = busy_program()
    f, tensors = function_of(program), tensors_for(program, rows=3)
    torch.testing.assert_close(first(f, *tensors), function_of(busy_program())(*tensors))
    assert torch.autograd.gradgradcheck(f, [x.requires_grad_() for x in tensors], fast_mode=True)


def test_export_keeps_rows_symbolic():
    program = busy_program()

    class Module(torch.nn.Module):
        def forward(self, x, w, unused):
            return backend.run(program, [x, w, unused])[0]

    shapes = ({0: torch.export.Dim("rows")}, None, None)
    exported = torch.export.export(Module(), tuple(tensors_for(program)), dynamic_shapes=shapes).module()
    for rows in (0, 1, 9):
        tensors = tensors_for(program, rows)
        torch.testing.assert_close(exported(*tensors), Module()(*tensors))


def test_only_untraced_calls_split():
    """A split makes the eager backward pass cheap, but Inductor's overwrites a saved piece of one."""
    program = busy_program()
    f, tensors = function_of(program), tensors_for(program)
    assert operators(f, *tensors)["split_with_sizes"]
    assert "split" not in make_fx(f)(*tensors).code


def test_zero_rows_and_unused_arguments_give_zero_gradients():
    program = busy_program()
    tensors = [x.requires_grad_() for x in tensors_for(program, rows=0)]
    for x, gradient in zip(tensors, torch.autograd.grad(function_of(program)(*tensors).sum(), tensors), strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


@pytest.mark.parametrize("blocks", [[(4, 1)], [(1, 3)], [(0, 3), (4, 1)], [(2, 3), (4, 1)]], ids=str)
def test_an_identity_returns_new_memory(blocks):
    argument = rows_of(*blocks)
    program = program_of([argument], *argument.read(0))
    (x,) = tensors_for(program)
    (y,) = backend.run(program, [x])
    assert torch.equal(x, y)
    assert y.is_contiguous()
    assert y.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_outputs_may_be_changed_in_place():
    argument = rows_of((4, 1))
    (x,) = argument.read(0)
    square = x * x
    values = functions.tanh(x), square, square * x, x * 2, x * 2, v.dot(x + 1, x), v.sum_copies(square)
    program = Program((argument,), tuple(Rows((y.copies,), (y,)) for y in values))
    (t,) = (t.requires_grad_() for t in tensors_for(program))
    expected = torch.autograd.grad(sum(y.sum() * 3 for y in backend.run(program, [t])), t)
    changed = [y.mul_(3) for y in backend.run(program, [t])]
    torch.testing.assert_close(torch.autograd.grad(sum(y.sum() for y in changed), t), expected)


def test_later_calls_upload_nothing(monkeypatch):
    program = busy_program()
    f, tensors = function_of(program), tensors_for(program)
    first = f(*tensors)
    monkeypatch.delattr(torch, "tensor")
    assert torch.equal(f(*tensors), first)


def results_of_operators(f, *tensors):
    """What the operators of a traced call compute. Views and constants do not count."""
    results = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            y = function(*args, **kwargs or {})
            if not function.is_view and "lift" not in function.name():
                results.append(y)
            return y

    with Record():
        f(*tensors)
    return results


def test_a_full_table_takes_calls_in_proportion_to_its_side():
    argument = rows_of((4, 16), (4, 16))
    table = [(i ^ j, i, j, (-1.0) ** (i * j)) for i in range(16) for j in range(16)]
    program = program_of([argument], v.product(table, *argument.read(0), 16))
    assert len(results_of_operators(function_of(program), *tensors_for(program))) <= 16 + 4


def test_equal_outputs_have_memory_of_their_own():
    argument = Argument((6,), ((2, 3),))
    y = functions.tanh(*argument.read(0))
    program = Program((argument,), (Rows((6,), (y,)), Rows((6,), (y,)), Rows((2, 3), (y,))))
    assert len({output.data_ptr() for output in backend.run(program, [torch.randn(4, 6)])}) == 3


def operators(f, *tensors):
    with torch.profiler.profile() as profile:
        f(*tensors)
    return Counter(event.name.removeprefix("aten::") for event in profile.events())


def assert_all_modes_agree(program):
    """Each takes other operations. Autograd's gradients are held against the derived program, which uses none."""
    tensors = random_tensors(program, (2, 3), 0)
    before = [x.clone() for x in tensors]
    plain = backend.run(program, tensors)
    leaves = [x.clone().requires_grad_() for x in tensors]
    recorded = backend.run(program, leaves)
    transformed, pull_back = torch.func.vjp(lambda *t: backend.run(program, t), *tensors)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    torch.testing.assert_close(plain, recorded, rtol=0, atol=0)
    torch.testing.assert_close(plain, transformed)
    assert all(y.is_contiguous() for y in (*plain, *recorded, *transformed))
    storages = [x.untyped_storage().data_ptr() for x in (*tensors, *leaves, *plain, *recorded)]
    assert len(set(storages)) == len(storages)

    cotangents = [y.cos() for y in plain]
    derived = backward(program, range(len(tensors)), range(len(plain)))
    expected = backend.run(derived, [*tensors, *cotangents])
    loss = sum((y.mul_(2) * g).sum() for y, g in zip(recorded, cotangents, strict=True)) / 2
    torch.testing.assert_close(torch.autograd.grad(loss, leaves, materialize_grads=True), expected)
    torch.testing.assert_close(pull_back(cotangents), expected)


@pytest.mark.parametrize("seed", range(40))
def test_inference_training_and_transforms_agree_on_random_programs(seed):
    assert_all_modes_agree(random_program(seed))


def gated_program(copies):
    """Blocks of one argument that are packed, mixed, scaled by their squares, and joined again."""
    arguments = [rows_of((2, 1), (copies, 3), (copies, 2)), Argument((copies, copies))]
    scalars, *blocks = arguments[0].read(0)
    matrix = View.whole(1, (copies, copies))
    gated = [x + v.mix(w, x) * functions.absolute(v.dot(x, x)) for x, w in zip(blocks, (matrix, matrix.T), strict=True)]
    return program_of(arguments, scalars, *gated)


@pytest.mark.parametrize("copies", [1, 3, 48])
def test_both_packings(copies):
    program = gated_program(copies)
    x, w = tensors_for(program)
    scalars, *blocks = np.split(x.numpy(), [2, 2 + 3 * copies], 1)
    blocks = [b.reshape(5, copies, -1) for b in blocks]
    pairs = zip(blocks, (w.numpy().T, w.numpy()), strict=True)
    gated = [(b + m @ b * (b * b).sum(2, keepdims=True)).reshape(5, -1) for b, m in pairs]
    assert_runs_to(program, [x, w], np.concatenate([scalars, *gated], 1))
    assert_all_modes_agree(program)


def test_a_plain_forward_pass_takes_any_cotangent():
    """Batched and dual ones, and the immutable zeros that the second derivative of ``abs`` gives."""
    program = gated_program(2)
    f, tensors = function_of(program), [x.requires_grad_() for x in tensors_for(program, rows=2)]
    assert torch.autograd.gradcheck(f, tensors, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, tensors, check_batched_grad=True, fast_mode=True)
    y = f(*tensors)

    def pull_back(g):
        return torch.autograd.grad(y, tensors, g, retain_graph=True)

    g = y.detach().cos()
    torch.testing.assert_close([x[0] for x in torch.vmap(pull_back)(g[None])], pull_back(g))
    torch.testing.assert_close(torch.func.jvp(pull_back, (g,), (g,))[1], pull_back(g))
    zeros = torch._efficientzerotensor(y.shape, dtype=y.dtype)
    assert not any(x.any() for x in pull_back(zeros))
    assert not any(x.any() for x in backend.run(backward(program, [0], [0]), [*map(torch.detach, tensors), zeros]))


def test_joining_packed_blocks_takes_one_pass():
    program = gated_program(3)
    f, tensors = function_of(program), tensors_for(program)
    assert not operators(f, *tensors)["cat"]
    assert not operators(f, *[x.requires_grad_() for x in tensors])["cat"]


@pytest.mark.parametrize(("copies", "transposes"), [(4, False), (40, True)])
def test_narrow_blocks_are_mixed_where_they_lie(copies, transposes):
    arguments = [rows_of((copies, 3), (2, 1), (copies, 3)), Argument((2, copies, copies))]
    (a, scalars, b), matrices = arguments[0].read(0), View.whole(1, (2, copies, copies))
    program = program_of(arguments, scalars, v.mix(matrices[0], a) * 0.5 - v.mix(matrices[1].T, b))
    x, w = tensors_for(program)
    first, middle, last = np.split(x.numpy(), [3 * copies, 3 * copies + 2], 1)
    mixed = w[0].numpy().T @ first.reshape(5, -1, 3) * 0.5 - w[1].numpy() @ last.reshape(5, -1, 3)
    assert_runs_to(program, [x, w], np.concatenate([middle, mixed.reshape(5, -1)], 1))
    assert (operators(function_of(program), x, w)["clone"] > 1) == transposes  # One is of the transposed weights.
    assert_all_modes_agree(program)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("tiled", [False, True])
def test_matrices_for_each_row_repeat_no_copies(tiled, swapped):
    """From weights in each row, from a mix of pairs, and from weights that are mixes themselves."""
    arguments = [rows_of((4, 3)), rows_of((2, 1)), rows_of((8, 1)), Argument((8, 5)), Argument((4, 2, 2))]
    x, s, row = (arguments[i].read(i)[0] for i in range(3))
    pairs = sorted(itertools.product(range(4), range(2)), key=lambda pair: pair[tiled])
    sources, targets = zip(*pairs, strict=True)

    def scaled(factors):
        repeated = v.take(x, sources)
        return factors * repeated if swapped else repeated * factors

    made = v.concat([v.mix(View.whole(4, (4, 2, 2))[i], s) for i in range(4)])
    tensors = tensors_for(program_of(arguments, x))
    a, b, per_row, w, makers = (t.numpy() for t in tensors)
    repeats, sums = a.reshape(5, 4, 3)[:, sources], np.eye(2)[list(targets)].T
    mixes = np.einsum("rv,uvn->run", b, makers).reshape(5, 8)
    for value, expected in (
        (v.put([(targets, scaled(row))], 2), sums @ (repeats * per_row[..., None])),
        (v.put([(targets, scaled(made))], 2), sums @ (repeats * mixes[..., None])),
        (v.mix(View.whole(3, (8, 5)), scaled(v.take(s, targets))) * 2, 2 * w.T @ (repeats * b[:, targets, None])),
    ):
        program = program_of(arguments, value)
        assert_runs_to(program, tensors, expected)
        assert max(y.numel() for y in results_of_operators(function_of(program), *tensors)) < repeats.size
        assert_all_modes_agree(program)


@pytest.mark.parametrize("order", [0, 1])
def test_calls_do_not_grow_with_the_components_of_an_ir_mul_block(order):
    def calls(dim):
        arguments = [rows_of(*[(8, 1)] * dim), Argument((8, 8))]
        x = v.stack(arguments[0].read(0))
        y = x + v.mix(View.whole(1, (8, 8)), x) * functions.tanh(v.dot(x, x))
        program = derivatives(program_of(arguments, *(v.components(y, [k]) for k in range(dim))), order)[-1]
        tensors = tensors_for(program)
        assert_matches(backend.run(program, tensors), program, tensors)
        return len(results_of_operators(function_of(program), *tensors))

    assert calls(3) == calls(13)


def test_calls_do_not_grow_with_heads_or_grades():
    def calls(heads, grades):
        arguments = [rows_of((2 * heads, 2 * grades)), Argument((2 * heads, 2 * heads, grades))]
        (x,), weights = arguments[0].read(0), View.whole(1, arguments[1].shape)
        y = v.stack([v.mix(weights[:, :, k], v.components(x, [2 * k, 2 * k + 1])) for k in range(grades)])
        parts = [v.take(y, [head, heads + head]) for head in range(heads)]
        normalized = tuple(z * functions.rsqrt(v.sum_copies(v.dot(z, z))) for z in parts)
        program = Program(tuple(arguments), (Rows((heads, 4 * grades), normalized),))
        tensors = tensors_for(program)
        assert_matches(backend.run(program, tensors), program, tensors)
        assert_all_modes_agree(program)
        return len(results_of_operators(function_of(program), *tensors))

    assert calls(6, 2) == calls(12, 5)


def test_detached_values_pass_no_gradient():
    argument = rows_of((4, 3))
    (x,) = argument.read(0)
    program = program_of([argument], x * functions.detach(x), functions.detach(x * x))
    (t,) = (t.requires_grad_() for t in tensors_for(program))
    torch.testing.assert_close(torch.autograd.grad(function_of(program)(t).sum(), t)[0], t)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_root_vanishes_exactly_below_its_floor(dtype):
    argument = rows_of((5, 1))
    f = function_of(program_of([argument], functions.root(*argument.read(0))))
    info = torch.finfo(dtype)
    floor = functions.root_floor(info.tiny, info.eps)
    x = torch.tensor([0, floor * (1 - info.eps / 2), floor, 4, math.nan], dtype=dtype, requires_grad=True)
    y = f(x)
    expected = torch.tensor([0, 0, floor**0.5, 2, math.nan], dtype=dtype)
    torch.testing.assert_close(y, expected, rtol=info.eps, atol=0, equal_nan=True)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert y[:2].tolist() == [0, 0]


@pytest.mark.parametrize("scale", [1.0, -3.0])
def test_a_layer_norm_is_one_call_and_right_to_third_order(scale):
    argument = rows_of((5, 1))
    program = program_of([argument], normalized(functions.tanh(*argument.read(0)) * scale, 0.1))

    def plain(x):
        centred = scale * (x.tanh() - x.tanh().mean(1, keepdim=True))
        return centred / (centred.square().mean(1, keepdim=True) + 0.1).sqrt()

    def slopes(f, x):
        found = [f(x)]
        for order in range(3):
            found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=order < 2)
        return found

    (x,) = tensors_for(program)
    torch.testing.assert_close(slopes(function_of(program), x.requires_grad_()), slopes(plain, x))
    assert_all_modes_agree(program)
    assert scale != 1 or operators(function_of(program), x)["native_layer_norm"] == 1


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("cuts", [(0, 16, 32, 48, 64, 80, 96), (0, 3, 5, 9), (0, 2, 4, 6, 8, 10, 12)])
def test_mixes_by_neighbouring_columns_are_one_product(cuts, transposed):
    arguments = [rows_of((4, 1)), Argument((100, 4) if transposed else (4, 100))]
    (x,), matrix = arguments[0].read(0), View.whole(1, arguments[1].shape)
    matrix = matrix.T if transposed else matrix
    program = program_of(arguments, *(functions.tanh(v.mix(matrix[:, a:b], x)) for a, b in itertools.pairwise(cuts)))
    x, w = tensors_for(program)
    assert_runs_to(program, [x, w], (x @ (w.T if transposed else w))[:, : cuts[-1]].tanh().numpy())
    assert operators(function_of(program), x, w)["mm"] == 1
    assert_all_modes_agree(program)


@pytest.mark.parametrize("hands", [2, 3])
def test_copies_that_are_dealt_out_and_shuffled_back(hands):
    argument = rows_of((12, 2))
    (x,), turns = argument.read(0), [range(start, 12, hands) for start in range(hands)]
    parts = [(turns[i - 1], functions.tanh(v.take(x, turn) * (i + 2.0))) for i, turn in enumerate(turns)]
    program = program_of([argument], v.put(parts, 12))
    tensors = tensors_for(program)
    assert_matches(backend.run(program, tensors), program, tensors)
    assert_all_modes_agree(program)


def test_coefficients_of_many_products_are_applied_together():
    def calls(count):
        arguments = [rows_of(*[(4, dim) for dim in range(2, 2 + count)]), Argument((count, 4))]
        table = View.whole(1, (count, 4))
        terms = [v.dot(x, x) * v.shared(table[i]) for i, x in enumerate(arguments[0].read(0))]
        program = program_of(arguments, v.add(*terms))
        tensors = tensors_for(program)
        assert_matches(backend.run(program, tensors), program, tensors)
        assert_all_modes_agree(program)
        return len(results_of_operators(function_of(program), *tensors))

    assert calls(7) - calls(5) <= 2 * 3  # Only the dot products themselves.
