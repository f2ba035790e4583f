"""Whole models under ``torch.compile``, and the operator that graphs hold."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import equifuse
from equifuse import lorentz, o3
from tests.runtime.blocks import Gated, results


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = equifuse.Sequential(Gated(), Gated(), nn.Linear(4, 5), o3.Linear("5x0e", "16x0e"))
        self.linear = lorentz.EquiLinear(1, 2, lorentz.PrimitivesConfig(), 0, 3)

    def forward(self, x):
        return self.linear(self.stack(x)[:, None])[1].sin()


def test_different_blocks_in_one_inductor_graph():
    model, counter = Model(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows in (23, 40):
        x = torch.randn(4, rows).T
        assert_close(results(compiled, model, x), results(model, model, x))
    assert counter.frame_count == 1


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="Its compiler cannot hand on an Irreps.")
def test_different_functional_forms_in_one_graph():
    irreps = o3.Irreps("1x0e+1x2e")

    def function(x, multivectors, narrow, wide):
        invariants = o3.copy_invariants(x, "2x1o"), o3.copy_invariants(x, irreps)
        mixed = lorentz.equi_linear(lorentz.equi_linear(multivectors, narrow), wide)
        return *invariants, o3.expand_per_copy(invariants[0], "1x0e+1x1o"), lorentz.geometric_product(mixed, mixed)

    inputs = torch.randn(7, 6), torch.randn(7, 3, 16), torch.randn(2, 3, 5), torch.randn(4, 2, 10)
    assert_close(torch.compile(function, fullgraph=True, backend="eager")(*inputs), function(*inputs))


def test_more_blocks_than_the_recompile_limit_compile_separately():
    for width in range(2, 4 + torch._dynamo.config.recompile_limit):
        block, x = o3.Linear(f"{width}x0e", "1x0e"), torch.randn(3, width)
        expected = block(x)
        block.compile(fullgraph=True, backend="eager")
        assert_close(block(x), expected)


def test_repeated_regions_share_one_graph():
    class Region(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Gated()

        def forward(self, x):
            return self.block(x).sin()

    counter, x = CompileCounterWithBackend("eager"), torch.randn(6, 4)
    regions = [Region() for _ in range(4)]
    regions[-1].block.scale = 2.0
    for region in regions:
        assert_close(torch.compile(region, fullgraph=True, backend=counter)(x), region.block.plain(x).sin())
    assert counter.frame_count == 2


def test_switching_modes_and_back_ends_reuses_graphs():
    block, counter, x = Gated(dropout=0.5), CompileCounterWithBackend("eager"), torch.randn(6, 4)
    compiled = torch.compile(block, fullgraph=True, backend=counter)
    for training, name in [(True, None), (False, None), (False, "torch")] * 2:
        with equifuse.backend(name):
            assert_close(results(compiled.train(training), block, x), results(block.plain, block, x))
    assert ["equifuse.run" in graph.code for graph in counter.graphs] == [True, True, False]


def test_a_block_changed_or_sliced_inside_compiled_code():
    model, x = equifuse.Sequential(Gated(), Gated(), Gated()), torch.randn(6, 4)

    def changing(x):
        model[0].scale = 3.0
        y = model[0](x)
        model[0].scale = 0.5
        return y

    def slicing(x):
        return model[:2](x)

    for function in (changing, slicing):
        assert_close(torch.compile(function, backend="eager")(x), function(x))


def test_a_wrong_input_gets_the_eager_error():
    compiled = torch.compile(Gated(), backend="eager")
    with pytest.raises(ValueError, match=r"Gated expects x of shape \(..., 4\).* got \(6, 3\)"):
        compiled(torch.randn(6, 3))
    with pytest.raises(TypeError, match="one dtype"):
        compiled(torch.randn(6, 4, dtype=torch.float64))


def test_autocast_checkpointing_and_transforms_inside(backend):
    block, x = Gated().to(backend.device), torch.randn(6, 4, device=backend.device)
    expected = results(block.plain, block, x)
    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_close(results(compiled, block, x), expected)
    with equifuse.backend(None):
        gradient = torch.func.grad(lambda x: block(x).square().sum())
        assert_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x), expected[1])


def test_compiling_a_recorded_graph_with_forces():
    """Dynamo refuses ``create_graph``, so force fields record the forces first, and compile that graph."""
    block = Gated()
    weights = dict(block.named_parameters())

    def forces(weights, x):
        energy = torch.func.functional_call(block, weights, x).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    graph = make_fx(forces, tracing_mode="symbolic")(weights, torch.randn(23, 4, requires_grad=True))
    compiled, x = torch.compile(graph, fullgraph=True, dynamic=True, backend="aot_eager"), torch.randn(9, 4)
    assert_close(results(lambda x: compiled(weights, x), block, x), results(lambda x: forces(weights, x), block, x))


def recorded_call(block, x):
    graph = make_fx(lambda x, weights: torch.func.functional_call(block, weights, x))(x, dict(block.named_parameters()))
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.equifuse.run.default)
    return *node.args[:2], [tensor.meta["val"] for tensor in node.args[2]]


def test_opcheck_and_refusals_of_the_operator(backend):
    with equifuse.backend(None):
        key, _, examples = recorded_call(Gated(), torch.randn(6, 4))
    x, *weights = [torch.randn(example.shape, device=backend.device, requires_grad=True) for example in examples]
    torch.library.opcheck(torch.ops.equifuse.run.default, (key, backend.name, [x, *weights]))
    for wrong in ([x[:, :3], *weights], [x, *weights[:-1]], [x.double(), *weights], [x, *reversed(weights)]):
        with pytest.raises(ValueError, match=r"expects|takes|zip"):
            torch.ops.equifuse.run(key, backend.name, wrong)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_artefacts_run_without_equifuse(tmp_path):
    model, x = Model().eval(), torch.randn(9, 4)
    exported = torch.export.export(model, (torch.randn(23, 4),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(exported, tmp_path / "model.pt2")
    torch.jit.trace(model, torch.randn(23, 4)).save(tmp_path / "traced.pt")
    torch.save((x, model(x)), tmp_path / "data.pt")
    code = """
import sys, torch
sys.modules["equifuse"] = None
x, y = torch.load("data.pt")
for model in (torch.export.load("model.pt2").module(), torch.jit.load("traced.pt")):
    torch.testing.assert_close(model(x), y)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_dynamic_shapes_by_position_and_by_name(strict):
    layer, rows = lorentz.EquiLinear(1, 2, lorentz.PrimitivesConfig(), 2, 3), {0: torch.export.Dim("rows")}
    pair, fewer = (torch.randn(9, 1, 16), torch.randn(9, 2)), (torch.randn(4, 1, 16), torch.randn(4, 2))
    named = {"multivectors": rows, "scalars": rows}
    for model, shapes in [(layer, (rows, rows)), (layer, named), (equifuse.Sequential(layer), (rows, rows))]:
        exported = torch.export.export(model, pair, dynamic_shapes=shapes, strict=strict)
        assert_close(exported.module()(*fewer), model(*fewer))
