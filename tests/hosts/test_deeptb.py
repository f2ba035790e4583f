"""The example of a user's own adapters, on DeePTB's trained model."""

import copy
from importlib.metadata import distributions

import pytest
import torch

import equifuse
from references.precision import default_dtype
from tests.suite.support import assert_close, gradients, project

if not any(distributions(name="dptb")):
    pytest.skip("dptb is not installed", allow_module_level=True)

from ase.build import bulk

import examples.accelerate_deeptb  # noqa: F401  (registers the adapters)
from references.hosts.deeptb import import_deeptb, trained_slem
from tests.catalog.case import Function


@default_dtype(torch.float32)  # As its checkpoint says.
def test_the_trained_model_keeps_its_results_and_gradients():
    atoms = bulk("Si")
    atoms.rattle(0.05, seed=0)
    stock, predict = trained_slem(atoms)
    fused = copy.deepcopy(stock)
    equifuse.accelerate(fused)
    ran = {program.module for program in equifuse.explain(Function(predict), fused).programs}
    assert ran >= {"UpdateHidden", "UpdateEdge", "UpdateNode", "SeperableLayerNorm", "ScalarMLPFunction"}
    results = [dict(enumerate(predict(model))) for model in (fused, stock)]
    assert_close(*results, 1e-5)
    slopes = [
        gradients(project(y), {name: x for name, x in model.named_parameters() if x.requires_grad})
        for model, y in zip((fused, stock), results, strict=True)
    ]
    assert_close(*slopes, 1e-3)


@pytest.mark.parametrize(
    "irreps", [("2x0e+2x1o", "4x0e+3x1o"), ("3x0e+2x1o+2x2e", "2x0e+1x1e")], ids=["widens", "narrows"]
)
@pytest.mark.parametrize("radial", [False, True])
def test_a_lone_convolution(irreps, radial):
    source, target = map(equifuse.o3.Irreps, irreps)
    layer = import_deeptb().nn.tensor_product.SO2_Linear(source, target, radial, 3, [4])
    inputs = torch.randn(5, source.dim), torch.randn(5, 3), torch.randn(5, 3)
    expected = layer(*inputs)
    equifuse.accelerate(layer)
    assert len(equifuse.explain(layer, *inputs).programs) == 1
    assert_close(layer(*inputs), expected, 1e-5)
