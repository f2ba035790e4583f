"""Triton kernels against the oracle: in Triton's interpreter, with ``--emulate``, or with ``--device cuda``."""

import contextlib
import math
from itertools import groupby

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import equifuse
from equifuse.backends import torch as interpreter
from equifuse.backends import triton as backend
from equifuse.backends.triton import scratch, tasks, tuning
from equifuse.backends.triton.divide import divide
from equifuse.backends.triton.plan import Kernel
from equifuse.backends.triton.planner import plan
from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.derive import backward
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.view import View
from tests.backends.guarded import GuardedOutputs, guarded_empty
from tests.backends.random_programs import assert_matches, dense_program, derivatives, random_program, random_tensors
from tests.conftest import Backend
from tests.suite import support
from tests.suite.test_layouts import FEW, MANY


@pytest.fixture
def device(triton_device):
    return triton_device


class GuardedWorkspace(GuardedOutputs):
    """Outputs, scratch and partial sums start as NaN, beside a page that no access survives."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.new_empty and args[1] == 0:  # The interpreter's own wrappers.
            return function(*args, **kwargs)
        return super().__torch_function__(function, types, args, kwargs)


def check(program, rows, device, seed=0, dtype=torch.float64):
    tensors = random_tensors(program, (rows,), seed, dtype)
    if device == "cpu":
        placed, guard = [guarded_empty(x.shape, dtype, True).copy_(x) for x in tensors], GuardedWorkspace(True)
    else:
        placed, guard = [x.to(device) for x in tensors], contextlib.nullcontext()
    with guard:
        got = backend.run(program, placed)
    assert_matches([y.cpu() for y in got], program, tensors)


def check_seed(seed, device, steps=10):
    # The interpreter runs up to four blocks, so with 131 rows one of them takes a second tile.
    rows, dtype = (5, 33, 1, 131, 32, 31, 0)[seed % 7], (torch.float32, torch.float64)[seed % 2]
    for program in derivatives(random_program(seed, steps), 2):
        check(program, rows, device, seed, dtype)


@pytest.mark.parametrize("seed", range(14))
def test_random_programs_to_second_order(seed, device):
    check_seed(seed, device)


@pytest.mark.parametrize("seed", [1, 4])
def test_indices(seed, device):
    for program in derivatives(random_program(seed, 3, indices=True), 1):
        tensors = random_tensors(program, (5,), seed)
        assert_matches([y.cpu() for y in backend.run(program, [x.to(device) for x in tensors])], program, tensors)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(14, 60))
def test_many_longer_programs(seed, device, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(tuning, "LIBRARY_INTENSITY", 2)
    check_seed(seed, device, steps=10 + seed % 15)


@pytest.mark.parametrize("seed", [2, 3, 5, 8])
def test_large_mixes_go_to_the_library_in_chunks_of_rows(seed, device, monkeypatch):
    monkeypatch.setattr(tuning, "LIBRARY_INTENSITY", 1)
    for program in derivatives(random_program(seed), 1):
        planned = plan(program)
        monkeypatch.setattr(tuning, "WORKSPACE", 2 * tuning.ROWS * planned.lines)
        check(program, 2 * tuning.ROWS + 7, device, seed)
    assert not planned.resident


@pytest.mark.parametrize("side", tuning.SIDES)
def test_every_tile_size_on_ragged_matrices(side, device, monkeypatch):
    monkeypatch.setattr(tuning, "SIDES", (side,))
    for program in derivatives(dense_program(37, 70), 1):
        check(program, 35, device)


def test_padding_rows_do_not_reach_weight_gradients(device, monkeypatch):
    """A padding row holds zeros, of which this program makes infinities."""
    for intensity in (tuning.LIBRARY_INTENSITY, 1):
        monkeypatch.setattr(tuning, "LIBRARY_INTENSITY", intensity)
        x = Argument((3,), ((3, 1),))
        y = functions.reciprocal(v.mix(View.whole(1, (3, 2)), functions.reciprocal(*x.read(0))))
        check(backward(Program((x, Argument((3, 2))), (Rows((2,), (y,)),)), [1], [0]), 5, device)


def test_long_sums_and_products_past_the_unrolling_budget(device, monkeypatch):
    argument = Argument((2, 40, 8), ((40, 8), (40, 8)))
    table = [(i ^ j, i, j, (-1.0) ** (i * j) / (1 + i)) for i in range(8) for j in range(8)]
    y = v.product(table, *argument.read(0), 8)
    wide = v.product([(0, i, j, 0.1 * i - j) for i in range(8) for j in range(8)], y, y, 1)
    for budget, formulas in ((tuning.UNROLLED_TERMS, 1), (0, 0)):
        monkeypatch.setattr(tuning, "UNROLLED_TERMS", budget)
        program = Program((argument,), (Rows((321,), (y, v.sum_copies(wide))),))
        assert len(plan(program).literals) == formulas
        check(program, 3, device)


@pytest.mark.parametrize("seed", range(40))
def test_no_level_races_with_itself(seed):
    """A barrier after each level is enough, on more programs than the emulator has time for."""
    for program in derivatives(random_program(seed, 20), 2):
        work = scratch.allocate(divide(program))
        constants = np.concatenate(list(work.constants.values()))
        assert constants.tolist() == list(range(len(constants)))
        filled = set(constants)
        for _, group in groupby(sorted(work.tasks, key=lambda task: task.level), lambda task: task.level):
            level = list(group)
            reads = {line for task in level for line in task.reads.ravel()}
            writes = [line for task in level for line in task.writes.ravel() if line != tasks.ZERO]
            assert reads <= filled
            assert len(set(writes)) == len(writes)
            assert all(len(constants) <= line < work.lines and line not in reads for line in writes)
            filled.update(writes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", functions.DERIVATIVES)
def test_functions_over_the_whole_range(name, dtype, device):
    info = torch.finfo(dtype)
    sizes = [np.geomspace(info.tiny * 4, info.max / 8, 300), np.linspace(0, 30, 300), [math.inf, math.nan, 1e4]]
    x = torch.tensor(np.concatenate([sign * np.asarray(size) for size in sizes for sign in (1, -1)]), dtype=dtype)
    argument = Argument(x.shape, ((len(x), 1),))
    program = Program((argument,), (Rows(x.shape, (getattr(functions, name)(*argument.read(0)),)),))
    (got,), (expected,) = backend.run(program, [x.to(device)]), interpreter.run(program, [x])
    # A GPU's float32 exponential rounds its argument times log2(e), an error that grows with that argument.
    tolerance = (128 if name in ("exp", "sigmoid", "softplus") else 8) * info.eps
    torch.testing.assert_close(got.cpu(), expected, rtol=tolerance, atol=4 * info.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_accumulates_in_float32(dtype, device):
    """Summed in half precision, 4,096 and then 150 ones would stay 4,096 and leave nothing."""
    program = backward(dense_program(1, 152), [0, 1], [0])
    x, w = (torch.ones(shape, dtype=dtype, device=device) for shape in ((152, 1), (1, 152)))
    cancelling = torch.tensor([4096, *[1] * 150, -4096], dtype=dtype, device=device)
    x[:, 0], g = cancelling, torch.ones(152, 152, dtype=dtype, device=device)
    w[0] = cancelling
    for y in backend.run(program, [x, w, g]):
        assert y.dtype == dtype
        assert (y == 150).all()


def test_any_strides_and_rows_further_apart_than_32_bits_reach(device):
    program, pitch = dense_program(20, 3), 2**26 + 5
    w = torch.randn(3, 20, device=device).T
    far = torch.empty(40 * pitch, device=device).as_strided((40, 20), (pitch, 1))  # Untouched pages take no memory.
    near = torch.randn(20, 41, dtype=torch.complex64, device=device)
    for x in (far.normal_(), near.real.T[1:], near.conj().imag.T, near.real[0, 0].expand(2, 3, 20)):
        torch.testing.assert_close(backend.run(program, [x, w])[0], x.clone() @ w)


def test_a_tensor_whose_memory_was_freed_does_not_reach_a_kernel(device):
    x, w = torch.zeros(5, 4, device=device), torch.zeros(4, 2, device=device)
    w.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        backend.run(dense_program(4, 2), [x, w])


def test_cpu_tensors_need_the_interpreter(monkeypatch, pytestconfig):
    if pytestconfig.getoption("emulate"):
        pytest.skip("CPU tensors pass for a GPU's.")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with equifuse.backend("triton"), pytest.raises(RuntimeError, match=r"NVIDIA GPUs.*TRITON_INTERPRET=1"):
        equifuse.o3.Linear("2x1o", "2x1o")(torch.zeros(3, 6))


def test_a_whole_block_is_one_kernel_after_the_packing(device):
    glu = equifuse.o3.EquivariantGLU("32x0e+16x1o+8x2e").to(device)
    with equifuse.backend("triton"):
        assert equifuse.explain(glu, torch.randn(3, 120, device=device)).kernels == 2
    stages = plan(backward(dense_program(128, 128), [0, 1], [0])).stages
    assert [isinstance(stage, Kernel) for stage in stages] == [True, False, False, True]


def test_a_block_too_wide_for_32_bit_tables_is_refused():
    with pytest.raises(ValueError, match=r"32 bits.*2,147,483,648 numbers"):
        plan(dense_program(2**16, 2**15))


LAYERS = [case for case in support.CASES if case.name.startswith("lorentz.") or case.name == "o3.EquivariantGLU"]


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case.name)
def test_layers_to_second_order(case, device):
    """Without lgatr, as on a bare GPU machine, the Lorentz layers have no other oracle."""
    results = []
    for chosen in (Backend("triton", device), Backend("torch", "cpu")):
        with equifuse.backend(chosen.name):
            results.append(support.derivatives(support.build(case, chosen), support.sample(case, chosen), order=2))
    support.assert_close(*results)


@pytest.mark.exhaustive
def test_gradients_with_many_unmerged_terms(device):
    layer, x, results = equifuse.o3.EquivariantGLU(MANY, FEW).double(), support.normal("x", (3, MANY.dim)), []
    for name, place in (("torch", "cpu"), ("triton", device)):
        with equifuse.backend(name):
            results.append(support.derivatives(layer.to(place), support.leaves([x.to(place)]), order=2))
    support.assert_close(*results)
