"""Diamond and rock salt, turned and far from the origin: terms that symmetry makes vanish hold only rounding noise."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import equifuse
from equifuse import Batch, EdgeIndex, ScalarLayout, Species, o3
from equifuse.o3.e3mlp import VARIANTS
from equifuse.testing import crystal_error
from tests.catalog.case import Case
from tests.suite.support import build

X = o3.Irreps("2x0e+2x0o+2x1o+2x1e+2x2e+2x3o")
EVEN = o3.Irreps("2x0e+2x1o+2x2e")
HARMONICS = "0e+1o"
LIMIT = 1e-3

NODES, ON_EDGES = o3.Layout(X), o3.Layout(X, rows="edges")
VECTORS, RADIAL = o3.Layout("1o", rows="edges"), ScalarLayout(2, rows="edges")
RECIPES = [x for x in sorted(Path(__file__).parents[2].glob("examples/recipes/*.yaml")) if "lorentz" not in x.name]


def gate():
    layer = o3.Gate("2x0e+2x0o", ["silu", "tanh"], "8x0e", ["sigmoid"], X[2:])
    return equifuse.Sequential(o3.Linear(X, layer.irreps_in), layer)


def channelwise():
    paths = [(i, 0, i, "uvu", True) for i in range(len(X))] + [(0, 1, 2, "uvu", True), (2, 1, 0, "uvu", True)]
    return o3.TensorProduct(X, HARMONICS, X, paths)


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = o3.Convolution(X, HARMONICS, [ir for _, ir in X], [2, 3])
        self.linear = o3.Linear(self.convolution.irreps_out, X)

    def forward(self, x, *others):
        return self.linear(self.convolution(x, *others)) / 4


class ByNorms(equifuse.Block):
    """A user's own invariants: of a part that vanishes entirely, and of all copies."""

    def __init__(self):
        super().__init__(x=NODES)

    def trace(self, x):
        return x * (x.select("1o").norms().sum() + x.norms()).apply("sigmoid")


class ByInvariants(nn.Module):
    def forward(self, x):
        return x * o3.expand_per_copy(o3.copy_invariants(x, X).sum(1, keepdim=True).sigmoid().expand(-1, 12), X)


#: Each layer with its default options, and the layouts of its inputs. Its result is the next one's first input.
LAYERS = {
    "Linear": (partial(o3.Linear, X, X), [NODES]),
    "EquivariantGLU": (partial(o3.EquivariantGLU, X), [NODES]),
    "GLUFeedForward": (partial(o3.GLUFeedForward, X), [NODES]),
    **{f"E3MLP-{name}": (partial(o3.E3MLP, X, variant=name), [NODES]) for name in VARIANTS},
    "E3MLP-pre_norm": (partial(o3.E3MLP, X, pre_norm=True), [NODES]),
    "Gate": (gate, [NODES]),
    "NormActivation": (partial(o3.NormActivation, X, "silu"), [NODES]),
    "RMSNorm": (partial(o3.RMSNorm, X), [NODES]),
    "DegreeNorm": (partial(o3.DegreeNorm, X), [NODES]),
    "GridActivation": (partial(o3.GridActivation, EVEN), [EVEN]),
    "GridMLP": (partial(o3.GridMLP, EVEN, [3]), [EVEN]),
    "GraphNorm": (partial(o3.GraphNorm, X), [NODES, Batch()]),
    "Dropout": (partial(o3.Dropout, X, 0.1), [NODES]),
    "IrMul": (lambda: o3.IrMul(o3.EquivariantGLU(X)), [o3.Layout(X, ir_mul=True)]),
    "TensorProduct": (channelwise, [NODES, HARMONICS]),
    "FullyConnectedTensorProduct": (partial(o3.FullyConnectedTensorProduct, X, HARMONICS, X), [NODES, HARMONICS]),
    "FactoredTensorProduct": (partial(o3.FactoredTensorProduct, X, HARMONICS, X), [NODES, HARMONICS]),
    "SpeciesLinear": (partial(o3.SpeciesLinear, X, X, 2), [NODES, Species(2)]),
    "SymmetricContraction": (partial(o3.SymmetricContraction, EVEN, EVEN, 2, 2), [EVEN, Species(2)]),
    "SO2Convolution": (partial(o3.SO2Convolution, X, X, 2), [ON_EDGES, VECTORS, RADIAL]),
    "SO2GatedConvolution": (partial(o3.SO2GatedConvolution, X, X, X, 2), [ON_EDGES, VECTORS, RADIAL]),
    "Convolution": (Messages, [NODES, o3.Layout(HARMONICS, rows="edges"), RADIAL, EdgeIndex()]),
    "norms": (ByNorms, [NODES]),
    "copy_invariants": (ByInvariants, [NODES]),
}
# These read only an edge's vector or length, or end a network. The recipes run them.
UNSTACKED = {"SphericalHarmonics", "OrbitalHead"}


class Stack(nn.ModuleList):
    def forward(self, x, *others):
        for layer in self:
            x = layer(x, *others)
        return x


def stacked(make, backend, dtype):
    return build(Case("", lambda: Stack([make() for _ in range(4)]), None, ()), backend, dtype)


def test_every_layer_on_features_is_stacked():
    layers = {name for name in o3.__all__ if isinstance(x := getattr(o3, name), type) and issubclass(x, nn.Module)}
    layers = {name for name in layers if not name.endswith(("Basis", "Cutoff"))}
    assert layers - {name.partition("-")[0] for name in LAYERS} == UNSTACKED


def run_on(name, backend):
    """Kernels take seconds to build, so a quick run builds them only for two layers that measure their copies."""
    is_quick = backend == "torch" or name in ("EquivariantGLU", "GraphNorm")
    return pytest.param(name, backend, marks=[] if is_quick else [pytest.mark.exhaustive])


@pytest.mark.parametrize(
    ("name", "backend"),
    [run_on(name, backend) for name in LAYERS for backend in ("torch", "cpu")],
    indirect=["backend"],
)
def test_four_layers_deep(name, backend):
    make, inputs = LAYERS[name]
    assert crystal_error(stacked(make, backend, torch.float32), inputs) < LIMIT


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("name", ["GraphNorm", "DegreeNorm"])
def test_a_norm_that_subtracts_a_mean_keeps_a_lone_scalar(name, backend):
    irreps = "0e+1o+2e"
    stack = Stack([getattr(o3, name)(irreps) for _ in range(4)])
    assert crystal_error(stack, [irreps, *LAYERS[name][1][1:]]) < LIMIT


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
@pytest.mark.parametrize("backend", ["torch", pytest.param("cpu", marks=pytest.mark.exhaustive)], indirect=True)
def test_every_recipe(path, backend):
    pipeline = pytest.importorskip("equifuse.pipeline.loader").load_with_lines(path).pipeline
    from equifuse.pipeline.specs import layouts_of

    inputs = {slot: layouts_of(pipeline.specs[slot], on_graph=True)[0] for slot in pipeline.wiring.required}
    assert crystal_error(pipeline, inputs) < LIMIT


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_the_measure_sees_magnified_noise_and_kinks(backend):
    assert crystal_error(o3.RMSNorm(X, per_term=True)) > 10 * LIMIT
    assert crystal_error(lambda x: x[:, 0] + x[:, 1:].norm(dim=1), "0e+1o") > 10 * LIMIT


@pytest.mark.parametrize(("dtype", "noise"), [(torch.float32, 4e-5), (torch.float64, 1e-8)], ids=["float32", "float64"])
def test_a_copy_of_noise_keeps_its_value_and_has_no_derivatives(backend, dtype, noise):
    def invariants(x, kind="norm"):
        return o3.copy_invariants(x, "0e+2x1o", kind).sum()

    x = torch.tensor([1, 0, 0.6 * noise, 0.8 * noise, 6e-4, 8e-4, 0], dtype=dtype, device=backend.device)
    torch.testing.assert_close(o3.copy_invariants(x, "0e+2x1o"), x.new_tensor([1, noise, 1e-3]), atol=0, rtol=1e-6)
    torch.testing.assert_close(
        torch.autograd.functional.jacobian(invariants, x), x.new_tensor([1, 0, 0, 0, 0.6, 0.8, 0])
    )
    assert not torch.autograd.functional.hessian(invariants, x)[:4].any()
    smooth = torch.autograd.functional.jacobian(partial(invariants, kind="smooth"), x)
    torch.testing.assert_close(smooth[1:], x[1:], atol=0, rtol=1e-5)


def test_an_edge_however_short_has_a_slope(backend):
    class Length(equifuse.Block):
        def trace(self, vectors):
            return vectors.norms()

    vectors = torch.tensor([[0, 6e-9, 8e-9], [30, 0, 40]], device=backend.device, requires_grad=True)
    Length(vectors=VECTORS)(vectors).sum().backward()
    torch.testing.assert_close(vectors.grad.cpu(), torch.tensor([[0, 0.6, 0.8], [0.6, 0, 0.8]]))
