"""What only compiled kernels show. These need ``--emulate`` or ``--device cuda``; ``test_triton_build`` runs them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

import triton

import equifuse
from equifuse.backends import triton as backend
from equifuse.backends.triton import tuning
from equifuse.program.derive import backward
from tests.backends.random_programs import assert_matches, dense_program, random_tensors


@pytest.fixture
def device(triton_device):
    if triton.knobs.runtime.interpret:
        pytest.skip("It needs --emulate or --device cuda.")
    return triton_device


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("It needs --device cuda.")
    return device


@pytest.fixture(params=[tuning.LIBRARY_INTENSITY, 1], ids=["fused", "cuBLAS"])
def program(request, monkeypatch):
    """Both gradients of a small dense layer."""
    monkeypatch.setattr(tuning, "LIBRARY_INTENSITY", request.param)
    return backward(dense_program(20, 9), [0, 1], [0])


@pytest.fixture
def matmul():
    previous = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = previous


def inputs(program, rows, device, dtype=torch.float32):
    return [x.to(device) for x in random_tensors(program, (rows,), 0, dtype)]


def check(got, program, tensors):
    assert_matches([y.cpu() for y in got], program, [x.cpu() for x in tensors])


def test_no_row_count_stride_or_alignment_builds_again(program, device, monkeypatch):
    """Left alone, Triton would build again for an integer that is 1, and for one or an address that 16 divides."""
    builds = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **build: builds.append(build["repr"]))
    backend.run(program, inputs(program, 64, device))
    assert builds
    builds.clear()
    for rows, offset, gap in [(1, 0, 0), (16, 1, 0), (33, 0, 12), (32 * 16, 3, 1)]:
        tensors = []
        for x, argument in zip(inputs(program, rows, device), program.arguments, strict=True):
            pitch = x.shape[1] + gap * argument.per_row
            tensors.append(x.new_empty(offset + len(x) * pitch).as_strided(x.shape, (pitch, 1), offset).copy_(x))
        check(backend.run(program, tensors), program, tensors)
    assert builds == []


def test_a_later_call_only_allocates_and_launches(program, device):
    """Nothing is copied from the host or read back."""
    tensors, names = inputs(program, 40, device), set()
    backend.run(program, tensors)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.add("view" if operator.is_view else operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    with Recorder():
        backend.run(program, tensors)
    assert {"new_empty"} <= names <= {"new_empty", "view", "addmm_", "zero_", "index_select"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tf32_follows_the_switch_from_call_to_call(dtype, device, matmul):
    """TF32 keeps 10 bits after the point, so it takes this number for 1."""
    program, number = backward(dense_program(16, 16), [0, 1], [0]), 1 + 2**-12
    x, w, g = (torch.eye(16, dtype=dtype, device=device) * scale for scale in (1, 1, number))
    for precision in ("ieee", "tf32", "ieee"):
        matmul.fp32_precision = precision
        expected = x if (precision, dtype) == ("tf32", torch.float32) else g
        assert all(torch.equal(y, expected) for y in backend.run(program, [x, w, g]))


def test_tf32_rounds_each_operand_to_the_nearest(device, matmul):
    matmul.fp32_precision = "tf32"
    program, one = backward(dense_program(16, 16), [0, 1], [0]), torch.eye(16, device=device)
    just_below = -(1 - 2**-13) * one
    assert all(torch.equal(y, -one) for y in backend.run(program, [one, one, just_below]))
    assert all(torch.equal(y, -one) for y in backend.run(program, [just_below, just_below, one]))
    nan = torch.full((16, 16), 2**31 - 1, dtype=torch.int32, device=device).view(torch.float32)  # As a GPU makes it.
    assert all(y.isnan().all() for y in backend.run(program, [one, one, nan]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("side", tuning.SIDES)
def test_tensor_cores_at_every_tile_size(side, dtype, device, matmul, monkeypatch):
    """Small whole numbers are exact in TF32."""
    monkeypatch.setattr(tuning, "SIDES", (side,))
    matmul.fp32_precision = "tf32"
    program = backward(dense_program(37, 19), [0, 1], [0])
    x, w, g = (torch.round(3 * x) for x in inputs(program, 35, device, dtype))
    assert all(map(torch.equal, backend.run(program, [x, w, g]), (g @ w.T, x.T @ g)))


def test_rows_past_what_32_bits_reach(device):
    """Only the last rows are computed, and on the host the others take no memory."""
    program, rows = dense_program(3, 2), 2**31 + 40
    x = torch.arange(3.0, dtype=torch.float16, device=device).expand(rows, 3)
    w, y = x.new_ones(3, 2), x.new_empty(rows, 2)
    y[-50:] = 0
    launcher = backend._launcher(program, torch.float32, x.device)
    launcher.launch(0, launcher.workspace([x, w, y], rows), [x, w, y], rows - 45, rows)
    assert y[-50:].tolist() == [[0, 0]] * 5 + [[3, 3]] * 45


def test_every_block_takes_several_tiles_and_sums_them_alike(program, gpu):
    tensors = inputs(program, 200_003, gpu)
    first = backend.run(program, tensors)
    check(first, program, tensors)
    assert all(all(map(torch.equal, first, backend.run(program, tensors))) for _ in range(20))


def test_a_call_waits_for_its_own_stream_and_nothing_else(program, gpu):
    tensors = inputs(program, 100, gpu)
    late = [torch.zeros_like(x) for x in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        backend.run(program, late)  # Each stream gets its own memory from the driver, which may wait.
        torch.cuda._sleep(4 * 10**9)  # Clock cycles.
        for x, source in zip(late, tensors, strict=True):
            x.copy_(source)
        got = backend.run(program, late)
        assert not stream.query()
    stream.synchronize()
    check(got, program, tensors)


def test_tensors_on_another_gpu_than_the_current_one(program, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("It needs two GPUs.")
    tensors = inputs(program, 100, "cuda:1")
    check(backend.run(program, tensors), program, tensors)
    assert torch.cuda.current_device() == 0


def test_capture_in_a_cuda_graph(program, gpu):
    tensors = inputs(program, 50_001, gpu)
    backend.run(program, tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # It captures on a stream of its own.
        got = backend.run(program, tensors)
    for x in tensors:
        x.normal_()
    graph.replay()
    check(got, program, tensors)


def test_the_first_call_in_the_compilers_cuda_graphs(gpu):
    layer = equifuse.o3.EquivariantGLU("7x0e+3x1o").to(gpu)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad(), equifuse.backend("triton"):
        for x in torch.randn(4, 100, 16, device=gpu):
            torch.testing.assert_close(compiled(x), layer(x))
