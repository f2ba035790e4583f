"""Compiled, recorded and exported graphs serve every row count, and equal eager calls."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import equifuse
from tests.suite.support import assert_close, build, derivatives, every_case, present, sample, some_cases, unforced

# No layer has an axis this long. PyTorch gives equal lengths one symbol, and would then fix the row count.
ROWS = 211


@pytest.fixture
def place(request):
    """The device, for checks that involve no generated kernel."""
    return torch.empty(0, device=request.config.getoption("device"))


def assert_one_graph_for_all_row_counts(case, backend):
    torch.compiler.reset()
    module, counter = build(case, backend), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=counter)
    for rows in (ROWS, 2, 33):
        inputs = sample(case, backend, (rows,))
        assert_close(derivatives(module, inputs, call=compiled), derivatives(module, inputs))
    assert counter.frame_count == 1


@every_case
def test_compile_with_kernels(case, backend):
    if backend.name == "torch":
        pytest.skip("Its far larger graphs are compiled for a sample of the layers.")
    assert_one_graph_for_all_row_counts(case, backend)


@some_cases
def test_compile_with_standard_operators(case, place):
    with equifuse.backend("torch"):
        assert_one_graph_for_all_row_counts(case, place)


@some_cases
def test_make_fx_with_forces_inside(case, backend):
    module = build(case, backend)
    weights = dict(module.named_parameters()) | dict(module.named_buffers())

    def energy_and_forces(weights, *inputs):
        energy = sum(y.square().sum() for y in present(torch.func.functional_call(module, weights, inputs)))
        return energy, *torch.autograd.grad(energy, inputs[0], create_graph=True)

    counts_graphs = "batch" in getattr(module, "layouts", ())  # Real tensors may not decide a size.
    mode = "real" if backend.name == "torch" and not counts_graphs else "symbolic"
    graph = make_fx(energy_and_forces, tracing_mode=mode)(weights, *sample(case, backend, (ROWS,)))
    inputs = sample(case, backend, (ROWS if mode == "real" else 7,))
    got = derivatives(module, inputs, call=lambda *x: graph(weights, *x))
    assert_close(got, derivatives(module, inputs, call=lambda *x: energy_and_forces(weights, *x)))


@some_cases
@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_holds_standard_operators_only(case, strict, place):
    module, rows = build(case, place), torch.export.Dim("rows")
    example = tuple(sample(case, place, (ROWS,)))
    axes = torch.export.ShapesCollection()
    for i, x in enumerate(example):
        if x is not None and i not in case.shared:
            axes[x] = {0 if x.is_floating_point() else x.ndim - 1: rows}
    with unforced():
        exported = torch.export.export(module, example, dynamic_shapes=axes, strict=strict)
    targets = {node.target for node in exported.graph.nodes if node.op == "call_function"}
    assert {getattr(target, "namespace", None) or target.__module__ for target in targets} <= {"aten", "_operator"}
    inputs = sample(case, place, (7,))
    assert_close(exported.module()(*inputs), module(*inputs))
