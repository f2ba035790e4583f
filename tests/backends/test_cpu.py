"""Generated code against the oracle, on random programs."""

import ctypes
import platform
import random
import tracemalloc
from array import array
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import product
from unittest.mock import Mock

import pytest
import torch

from equifuse.backends.cpu import jit, kernel, outputs, threads
from equifuse.backends.cpu.codegen.driver import Driver
from equifuse.backends.cpu.codegen.frames import PAGE, FrameWord, Header
from equifuse.backends.cpu.codegen.moves import Transfer
from equifuse.backends.cpu.kernel import Kernel
from equifuse.backends.cpu.planning.costs import Lanes
from equifuse.backends.cpu.planning.rows.loops import plan_terms
from equifuse.backends.cpu.tables import tables_for
from equifuse.backends.cpu.target import Target, Tile, this_processor
from equifuse.program.derive import backward
from equifuse.program.program import INDEX, Argument, Program, Rows
from equifuse.program.value import mix, shared
from equifuse.program.view import View
from tests.backends import random_programs
from tests.backends.guarded import guarded_empty
from tests.backends.random_programs import assert_matches, dense_program, derivatives, random_program, random_tensors


def guarded_copy(x, rng, at_end):
    """The same numbers in guarded memory; some tensors get gaps between their rows."""
    gap = rng.choice((0, 0, 1, 7)) if x.ndim == 2 and len(x) else 0
    if not gap:
        return guarded_empty(x.shape, x.dtype, at_end).copy_(x)
    pitch = x.shape[1] + gap
    return guarded_empty((len(x) * pitch - gap,), x.dtype, at_end).as_strided(x.shape, (pitch, 1)).copy_(x)


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def use_guarded_scratch(monkeypatch):
    """Give each call just the pages that it asks for, full of NaN."""

    @contextmanager
    def borrowed(size):
        pages = -(-size // PAGE) - 1  # It asks for a spare one, in case its memory does not start at a page.
        yield guarded_empty((pages * PAGE // 4,), torch.float32, at_end=True).view(torch.uint8).numpy()

    monkeypatch.setattr(outputs, "borrowed", borrowed)
    monkeypatch.setattr(threads, "_KEPT_BYTES", 0)
    monkeypatch.setattr(kernel, "team", threads.TorchTeam())


def asked(compiled, count, *shapes):
    """The frame that the driver fills for tensors of these shapes on this many threads, and the bytes that it needs."""
    frame, team = array("q", compiled.sized(*map(torch.Size, shapes)).frame), array("q", [0, 0, count, 0, 0])
    frame[FrameWord.TEAM] = team.buffer_info()[0]
    return frame, -compiled.enter(ctypes.c_void_p(frame.buffer_info()[0]))


def force_packing(compiled, packs):
    """Take the plan that packs the weights for any number of rows, or for none."""
    words = compiled._linked(compiled.lanes).words
    words[words[Header.PACKING] + Header.PACKING_GAIN] = 2**40 if packs else 0


def check_with_guards(seed, lanes, monkeypatch, target=None, steps=10, indices=False):
    monkeypatch.setattr("equifuse.backends.cpu.outputs.IDLE_LIMIT", 0)  # Every output then comes from PyTorch.
    monkeypatch.setattr(kernel, "WORK_PER_THREAD", 1)
    if lanes is Lanes.ROWS:  # There, all rows share their weights.
        monkeypatch.setattr(random_programs._GraphWriter, "parameter", random_programs._Writer.parameter)
    rng, dtype = random.Random(seed), (torch.float32, torch.float64)[seed % 2]
    for program in derivatives(random_program(seed, steps, indices), 2):
        compiled = Kernel(program, dtype, target or this_processor(), lanes)
        for rows in (rng.choice((0, 1, 2, 5, 31, 33)), rng.randrange(34, 600)):
            at_end = rng.random() < 0.7
            force_packing(compiled, packs=rows % 2)
            tensors = [guarded_copy(x, rng, at_end) for x in random_tensors(program, (rows,), seed, dtype)]
            with using_threads(rng.choice((1, 2, 3, 7))):
                first = compiled(tensors)
                empty = Mock(side_effect=lambda shape, _, dtype, end=at_end: guarded_empty(shape, dtype, end))
                with monkeypatch.context() as patch:
                    patch.setattr("equifuse.modes.empty_on_cpu", empty)
                    use_guarded_scratch(patch)
                    got = compiled(tensors)
            assert empty.call_count == len(got)
            assert all(map(torch.equal, first, got))
            assert_matches(got, program, tensors)


both_planners = pytest.mark.parametrize("lanes", Lanes, ids=lambda lanes: lanes.value)


@both_planners
@pytest.mark.parametrize("indices", [False, True], ids=["rows alone", "indices"])
@pytest.mark.parametrize("seed", range(10))
def test_random_programs_to_second_order(seed, indices, lanes, monkeypatch):
    check_with_guards(seed, lanes, monkeypatch, indices=indices)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_of_several_panels(seed, monkeypatch):
    monkeypatch.setattr(random_programs, "SIZES", (3, 64, 70, 97))
    monkeypatch.setattr(random_programs, "CHANNELS", (64, 97, 128))
    check_with_guards(seed, Lanes.CHANNELS, monkeypatch, steps=6, indices=seed >= 3)


@dataclass(frozen=True)
class Imitated(Target):
    """This processor, with the vectors and the register count of another. LLVM splits and spills as it must."""

    vector_bytes: int = 64
    registers: int = 32


AVX512, NEON = (64, 32), (16, 32)


def wide_program(height, width, axes, dim=3):
    """A mix of values with several components, and its gradients. Only the weights' last axis is dense."""
    x, lengths = Argument((height * dim,), ((height, dim),)), {"u": height, "v": width, "s": 2}
    weight = Argument(tuple(lengths[axis] for axis in axes))
    strides = dict(zip(axes, View.whole(1, weight.shape).strides, strict=True))
    y = mix(View(1, (height, width), (strides["u"], strides["v"])), *x.read(0))
    return backward(Program((x, weight), (Rows((width * dim,), (y * 0.5,)),)), [0, 1], [0])


@both_planners
@pytest.mark.parametrize(
    ("geometry", "axes"), [(None, "uv"), (None, "vu"), (None, "uvs"), (AVX512, "uv"), (AVX512, "vu"), (NEON, "vu")]
)
def test_wide_matrices_packed_and_in_place(geometry, axes, lanes, monkeypatch):
    use_guarded_scratch(monkeypatch)
    target = Imitated(*astuple(this_processor()), *geometry) if geometry else this_processor()
    program, rng = wide_program(192 if axes == "vu" else 67, 403, axes), random.Random(0)
    compiled = Kernel(program, torch.float32, target, lanes)
    for rows, count, packs in ((2, 1, True), (5, 1, False), (50, 2, False), (103, 1, True), (211, 3, True)):
        force_packing(compiled, packs)
        at_end = rng.random() < 0.7
        x, w, g = (guarded_empty(t.shape, torch.float32, at_end).copy_(t) for t in random_tensors(program, (rows,), 0))
        with using_threads(count):
            got = compiled([x, w, g])
        x, w = x.double().requires_grad_(), w.double().requires_grad_()
        matrix = w[..., 0] if axes == "uvs" else w.T if axes == "vu" else w
        y = 0.5 * (matrix.T @ x.unflatten(1, (-1, 3))).flatten(1)
        expected = [each.float() for each in torch.autograd.grad(y, [x, w], g.double())]
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [3, 16, 21])
def test_single_numbers_that_lie_side_by_side_move_together(width, dtype, monkeypatch):
    use_guarded_scratch(monkeypatch)
    monkeypatch.setattr("equifuse.backends.cpu.outputs.IDLE_LIMIT", 0)
    monkeypatch.setattr("equifuse.modes.empty_on_cpu", lambda shape, _, dtype: guarded_empty(shape, dtype, True))
    transfers = Mock(wraps=Transfer)
    monkeypatch.setattr("equifuse.backends.cpu.planning.channels.planner.Transfer", transfers)
    argument = Argument((width,), ((1, 1),) * width)
    columns = argument.read(0)
    products = tuple(x * y for x, y in zip(columns, columns[1:] + columns[:1], strict=True))
    compiled = Kernel(Program((argument,), (Rows((width,), products),)), dtype, this_processor(), Lanes.CHANNELS)
    for rows in (1, 15, 17, 24, 101):
        x = guarded_empty((rows, width), dtype, at_end=True).normal_()
        torch.testing.assert_close(compiled([x])[0], x * x.roll(-1, 1), rtol=0, atol=0)
    assert {call.args[1] for call in transfers.call_args_list} == {False, True}


def test_products_from_records(monkeypatch, tmp_path):
    monkeypatch.setenv("EQUIFUSE_CACHE", str(tmp_path))
    monkeypatch.setattr("equifuse.backends.cpu.planning.rows.fusion._LONG_PROGRAM", 0)
    planned = Mock(wraps=plan_terms)
    monkeypatch.setattr("equifuse.backends.cpu.planning.rows.planner.plan_terms", planned)
    for seed in range(10, 15):
        check_with_guards(seed, Lanes.ROWS, monkeypatch, indices=seed % 3 == 0)
    assert planned.call_count > 20


@pytest.mark.exhaustive
@both_planners
@pytest.mark.parametrize("seed", range(30, 230))
def test_many_longer_programs(seed, lanes, monkeypatch):
    check_with_guards(seed, lanes, monkeypatch, steps=10 + seed % 15, indices=seed % 4 > 1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@both_planners
@pytest.mark.parametrize(("cpu", "features", "width"), [("x86-64-v3", "+avx,+avx2,+fma", 32), ("x86-64", "", 16)])
@pytest.mark.parametrize("seed", range(3))
def test_narrower_x86_vectors(cpu, features, width, seed, lanes, monkeypatch):
    target = Target(this_processor().triple, cpu, features)
    assert target.vector_bytes == width
    if width > this_processor().vector_bytes:
        pytest.skip("this processor is narrower still")
    check_with_guards(seed, lanes, monkeypatch, target, indices=seed > 0)


@both_planners
@pytest.mark.parametrize("itemsize", [4, 8])
def test_arm_code_builds(itemsize, lanes):
    tile = Tile(Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), itemsize)
    program = derivatives(random_program(3, indices=lanes is Lanes.CHANNELS), 1)[1]
    routines = [
        routine
        for each in (program, wide_program(128, 256, "uv", 1))
        for routine in tables_for(each, tile, lanes).routines
    ]
    for code in {Driver(), *routines}:
        binary = jit.build(code, tile, "kernel")
        assert binary[:4] == b"\x7fELF"
        assert int.from_bytes(binary[18:20], "little") == 183  # The ELF machine number of AArch64.


def message_program(width):
    """``y[receivers] += x[senders]``, on the arguments ``x``, ``senders``, ``receivers`` and a count of receivers."""
    x = Argument((width,), ((width, 1),), 1)
    return Program((x, INDEX, INDEX, Argument((0,), (), 2)), (Rows((width,), x.read(0), 2),))


@both_planners
@pytest.mark.parametrize("width", [3, 70])
@pytest.mark.parametrize("count", [1, 2, 7, 64])
@pytest.mark.parametrize("receivers", ["anywhere", "one", "the last", "few", "a hub", "sorted", "a sorted hub"])
def test_sums_for_any_spread_of_receivers(receivers, count, width, lanes, monkeypatch):
    monkeypatch.setattr(kernel, "WORK_PER_THREAD", 1)
    use_guarded_scratch(monkeypatch)
    torch.manual_seed(0)
    x, senders, anywhere = torch.randn(90, width).double(), torch.randint(90, (999,)), torch.randint(200, (999,))
    targets = {
        "anywhere": anywhere,
        "one": torch.tensor([17]).expand(999),
        "the last": torch.full((999,), 199),
        "few": anywhere % 3 * 50,
        "a hub": anywhere.where(anywhere % 4 == 0, 100),
        "sorted": anywhere.sort().values,
        "a sorted hub": anywhere.where(anywhere % 4 == 0, 100).sort().values,
    }[receivers]
    with using_threads(count):
        (y,) = Kernel(message_program(width), x.dtype, this_processor(), lanes)(
            [x, senders, targets, x.new_empty(200, 0)]
        )
    torch.testing.assert_close(y, x.new_zeros(200, width).index_add(0, targets, x[senders]))


@both_planners
@pytest.mark.parametrize("position", [1, 2])
@pytest.mark.parametrize("entry", [-1, 9, 2**40, -(2**63)])
def test_an_index_out_of_range_is_refused(entry, position, lanes):
    tensors = [torch.ones(9, 70), torch.zeros(50, dtype=torch.int64), torch.ones(50).long(), torch.empty(9, 0)]
    tensors[position][31] = entry
    with pytest.raises(IndexError, match=rf"\[0, 9\).*{entry}"):
        Kernel(message_program(70), torch.float32, this_processor(), lanes)(tensors)


@both_planners
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("widths", [(70, 130), (600, 333)])
def test_parts_of_any_number_add_up(count, widths, lanes):
    program = backward(dense_program(*widths), [0, 1], [0])
    x, w, g = random_tensors(program, (1003,), 0)
    with using_threads(count):
        got = Kernel(program, torch.float64, this_processor(), lanes)([x, w, g])
    torch.testing.assert_close(got, [g @ w.T, x.T @ g], rtol=1e-11, atol=1e-11)


def test_a_single_chosen_number_is_each_rows_own():
    row = Argument((1,), ((1, 1),))
    y = row.read(0)[0] * shared(View.whole(1, (3, 1)).chosen(0, 2))
    program = Program((row, Argument((3, 1)), INDEX), (Rows((1,), (y,)),))
    x, w, species = torch.randn(40, 1), torch.randn(3, 1), torch.arange(40) % 3
    torch.testing.assert_close(Kernel(program, torch.float32, this_processor())([x, w, species]), [x * w[species]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("widths", [(16, 300), (300, 17), (64, 64), (131, 259)])
def test_a_few_rows_through_large_matrices(widths, dtype):
    """Forward, the dense axis is the output's; backward, it is the one summed over."""
    program, rng = backward(dense_program(*widths), [0, 1], [0]), random.Random(0)
    compiled = [Kernel(each, dtype, this_processor(), Lanes.CHANNELS) for each in (dense_program(*widths), program)]
    for rows, at_end in product(range(1, 6), (False, True)):
        x, w, g = (guarded_empty(t.shape, dtype, at_end).copy_(t) for t in random_tensors(program, (rows,), rows))
        assert_matches(compiled[0]([guarded_copy(x, rng, at_end), w]), compiled[0].program, [x, w])
        assert_matches(compiled[1]([x, w, g]), program, [x, w, g])


@pytest.mark.parametrize("widths", [(1100, 700), (515, 1301)])
@pytest.mark.parametrize("rows", [1, 17, 90])
def test_threads_divide_the_large_matrices_of_one_tile(widths, rows):
    for program in (dense_program(*widths), backward(dense_program(*widths), [0, 1], [0])):
        compiled, results = Kernel(program, torch.float64, this_processor(), Lanes.CHANNELS), []
        tensors = random_tensors(program, (rows,), rows)
        for count in (1, 2, 5):
            with using_threads(count):
                results.append(compiled(tensors))
        x, w, *g = tensors
        torch.testing.assert_close(results[0], [g[0] @ w.T, x.T @ g[0]] if g else [x @ w], rtol=1e-11, atol=1e-11)
        torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
        assert asked(compiled, 5, x.shape)[0][FrameWord.DIVIDES]


@pytest.mark.parametrize("widths", [(1, 40), (40, 1), (3, 5), (8, 8), (9, 33)])
def test_narrow_weight_gradients_ignore_what_an_earlier_call_left(widths):
    program = backward(dense_program(*widths), [1], [0])
    compiled = Kernel(program, torch.float64, this_processor(), Lanes.ROWS)
    for rows in (1, 7, 19, 70):
        compiled([t.fill_(torch.nan) for t in random_tensors(program, (64,), 0)])
        x, w, g = random_tensors(program, (rows,), rows)
        torch.testing.assert_close(compiled([x, w, g]), [x.T @ g], rtol=1e-12, atol=1e-12)


def test_64_threads_all_get_work_unless_their_sums_would_outgrow_the_rows():
    def dense(width, rows):
        compiled = Kernel(backward(dense_program(width, width), [0, 1], [0]), torch.float32, this_processor())
        frame, size = asked(compiled, 64, (rows, width))
        return frame[FrameWord.PARTS], size

    assert dense(64, 4096)[0] == dense(1024, 100_000)[0] == 64
    parts, size = dense(1024, 4096)
    assert 4 <= parts < 64
    assert size < 64 * 1024 * 1024 * 4 / 2


def test_parts_that_sum_by_the_key_need_no_copies_of_the_output():
    frame, size = asked(
        Kernel(message_program(5000), torch.float32, this_processor()), 64, (20_000,), (200, 5000), (200, 0)
    )
    assert frame[FrameWord.PARTS] == 64
    assert size < 2 * 200 * 5000 * 4


def species_program(layout):
    """The gradients of a map by five species, whose weights have their axes in this order."""
    x, lengths = Argument((20,), ((20, 1),)), {"s": 5, "u": 20, "v": 20}
    weight = Argument(tuple(lengths[axis] for axis in layout))
    matrix = View.whole(1, weight.shape).chosen(layout.index("s"), 2)
    return backward(Program((x, weight, INDEX), (Rows((20,), (mix(matrix, *x.read(0)),)),)), [0, 1], [0])


@pytest.mark.parametrize("layout", ["suv", "usv", "uvs"])
@pytest.mark.parametrize("count", [2, 7, 64])
@pytest.mark.parametrize("spread", ["even", "one", "one common", "sorted"])
def test_gradients_by_species_for_any_spread(spread, count, layout, monkeypatch):
    monkeypatch.setattr(kernel, "WORK_PER_THREAD", 1)
    use_guarded_scratch(monkeypatch)
    program = species_program(layout)
    x, w, species, g = random_tensors(program, (500,), 0)
    common = species.where(torch.arange(500) % 40 == 0, 3)
    species = {"even": species, "one": 0 * species + 4, "one common": common, "sorted": species.sort().values}[spread]
    with using_threads(count):
        assert_matches(
            Kernel(program, torch.float64, this_processor())([x, w, species, g]), program, [x, w, species, g]
        )


@both_planners
@pytest.mark.parametrize("seed", range(3))
def test_results_do_not_depend_on_how_a_callers_loop_runs_the_parts(seed, lanes, monkeypatch):
    """The loop here runs them on one thread, backwards and one at a time."""
    body = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
    loops = []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
    def backwards(begin, end, grain, run, closure, context):
        loops.append(end - begin)
        for part in reversed(range(begin, end)):
            body(run)(part, part + 1, closure)

    monkeypatch.setattr(kernel, "WORK_PER_THREAD", 1)
    if lanes is Lanes.ROWS:
        monkeypatch.setattr(random_programs._GraphWriter, "parameter", random_programs._Writer.parameter)
    for program in derivatives(random_program(seed, 10, indices=True), 2):
        dtype = (torch.float32, torch.float64)[seed % 2]
        compiled, tensors = (
            Kernel(program, dtype, this_processor(), lanes),
            random_tensors(program, (900,), seed, dtype),
        )
        with using_threads(9), monkeypatch.context() as patch:
            expected = compiled(tensors)
            patch.setattr(threads, "parallel_for", lambda: ctypes.cast(backwards, ctypes.c_void_p).value)
            use_guarded_scratch(patch)
            assert all(map(torch.equal, compiled(tensors), expected))
    assert max(loops) == 9


def test_a_large_call_leaves_its_scratch_memory_to_the_idle_limit(monkeypatch):
    monkeypatch.setattr(outputs, "IDLE_LIMIT", 0)
    monkeypatch.setattr(kernel, "team", threads.TorchTeam())
    compiled, edges = (
        Kernel(message_program(3), torch.float32, this_processor()),
        torch.zeros(2_000_000, dtype=torch.int64),
    )
    tensors = [torch.ones(1, 3), edges, edges, torch.empty(1, 0)]
    outputs.release()
    tracemalloc.start()
    try:
        assert compiled(tensors)[0].tolist() == [[len(edges)] * 3]
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 1 << 20 < edges.nbytes < peak


def test_rows_further_apart_than_32_bits_reach():
    w, pitch = torch.randn(20, 3), 2**26 + 5
    x = torch.empty(40 * pitch).as_strided((40, 20), (pitch, 1)).normal_()  # Untouched pages take no memory.
    torch.testing.assert_close(Kernel(dense_program(20, 3), torch.float32, this_processor())([x, w])[0], x.clone() @ w)


@pytest.mark.exhaustive
def test_an_output_of_more_than_2_to_the_31_elements():
    x, w = torch.randn(2**21 + 77, 2), torch.randn(2, 1024)
    (y,) = Kernel(dense_program(2, 1024), torch.float32, this_processor())([x, w])
    assert y.numel() > 2**31
    for rows in (slice(0, None, 4099), slice(-200, None)):
        torch.testing.assert_close(y[rows], x[rows] @ w)


def test_lazily_negated_and_misaligned_tensors():
    compiled, w = Kernel(dense_program(1, 3), torch.float32, this_processor()), torch.randn(1, 3)
    negated = torch.randn(1, 1, dtype=torch.complex64).conj().imag
    misaligned = torch.frombuffer(bytearray(161), dtype=torch.float32, offset=1).view(40, 1)
    assert negated.is_neg()
    for x in (negated, misaligned.copy_(torch.randn(40, 1))):
        torch.testing.assert_close(compiled([x, w])[0], x.clone() @ w)


def test_a_tensor_whose_memory_was_freed_does_not_reach_the_code():
    x, w = torch.zeros(5, 4), torch.zeros(4, 2)
    w.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        Kernel(dense_program(4, 2), torch.float32, this_processor())([x, w])
