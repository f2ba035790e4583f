import pytest
import torch
from e3nn.o3 import rand_matrix
from torch import nn

import equifuse
from equifuse import SymmetryError, o3, parameter
from equifuse.o3.so2 import Order, orders_of
from equifuse.testing import assert_equivariant, equivariance_error
from references import on_e3nn
from tests.o3.support import exchange, rows
from tests.suite.support import assert_close, derivatives, leaves

# The poles, both sides of the seam between the hemispheres, and no direction at all.
EDGES = [
    [0, 2, 0],
    [0, -1, 0],
    [1e-9, -1, 0],
    [1, 0, 0],
    [0, 0, -3],
    [1, 1e-9, 2],
    [1, -1e-9, 2],
    [0, 0, 0],
    [3, -1, 2],
]


def assert_same(irreps_in, irreps_out, backend, order, **options):
    ours, theirs = (home.SO2Convolution(irreps_in, irreps_out, **options) for home in (o3, on_e3nn))
    exchange(ours, theirs)
    inputs = rows(irreps_in, len(EDGES)), torch.tensor(EDGES, dtype=torch.float64)
    with equifuse.backend(backend), torch.jit.optimized_execution(False):
        assert_close(derivatives(ours, leaves(inputs), order), derivatives(theirs, leaves(inputs), order))


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_values_and_two_derivatives_in_every_direction(backend):
    assert_same("2x0e+1x1e+1x2e", "1x0o+2x1o+1x2e", backend, 2)


def test_high_degrees():
    assert_same("1x6e", "1x5o+1x2o", "torch", 1)


@pytest.mark.parametrize("options", [{"mmax": 1}, {"reflections": False}], ids=str)
def test_options(options):
    assert_same("2x2e+1x1e", "1x2o+2x1o", "torch", 1, **options)


def test_degree_twelve_keeps_its_digits():
    layer, x, vectors = o3.SO2Convolution("12e", "12e"), rows("12e", 20), torch.randn(20, 3)
    nn.init.ones_(layer.weight)
    with equifuse.backend("torch"):
        assert_close(layer(x, vectors), x, 1e-12)


def test_complex_weights_keep_rotations_only():
    layer, x, vectors = o3.SO2Convolution("2x1o", "2x1o", reflections=False), torch.randn(5, 2, 3), torch.randn(5, 3)
    turn = torch.linalg.qr(rand_matrix()).Q
    turn *= turn.det()
    with equifuse.backend("torch"):
        turned = layer((x @ turn).flatten(1), vectors @ turn)
        assert_close(turned, (layer(x.flatten(1), vectors).view(5, 2, 3) @ turn).flatten(1))
        assert equivariance_error(layer) > 0.1


def test_it_is_one_program_of_unit_variance():
    layer = o3.SO2Convolution("32x0e+32x1o", "32x0e+32x1o", 32)
    inputs = torch.randn(200, 128), torch.randn(200, 3), torch.randn(200, 32)
    with equifuse.backend("torch"):
        assert len(equifuse.explain(layer, *inputs).programs) == 1
        assert layer(*inputs).var().item() == pytest.approx(1, abs=0.2)


class InFrame(equifuse.Block):
    def __init__(self, function):
        super().__init__(x=o3.Layout("2x1o+1x1e"), vectors=o3.Layout("1o"), other=o3.Layout("1o"))
        self.function, self.weight = function, nn.Parameter(torch.randn(3, 3))

    def trace(self, x, vectors, other):
        frame = o3.Frame(vectors)
        return self.function(frame, frame.enter(x), o3.Frame(other).enter(x), parameter(self, "weight"))


def test_the_vocabulary_keeps_the_symmetry():
    def gated(frame, x, _, weight):
        y = (x - x.mix({Order(1): weight})).add_bias(weight[0, :2])
        joined = type(x).concat([x, y * x.dot(y).apply("tanh")])
        return frame.leave(2 * joined * y.scalars().sum(), "2x1o+1x1e+2x1o+1x1e")

    assert orders_of("2x1o+1x1e+0x2e") == {Order(0): 2, Order(0, odd=True): 1, Order(1): 3}
    with equifuse.backend("torch"):
        assert_equivariant(InFrame(gated))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda frame, x, other, w: x, "Use frame.leave"),
        (lambda frame, x, other, w: x.apply("silu"), "Use frame.leave"),
        (lambda frame, x, other, w: x + other, "different frames"),
        (lambda frame, x, other, w: frame.leave(other, "2x1o+1x1e"), "different frames"),
        (lambda frame, x, other, w: x + frame.leave(x, "2x1o+1x1e"), "Use frame.enter"),
        (lambda frame, x, other, w: x.turned(), "reflection reverses"),
        (lambda frame, x, other, w: frame.leave(x, "3x1o"), "keeps its order"),
        (lambda frame, x, other, w: x.mix({Order(2): w}), "has no m2"),
        (lambda frame, x, other, w: x * w[0], "takes 6 or 1"),
        (lambda frame, x, other, w: x * x, "one invariant number"),
    ],
)
def test_refusals(step, message):
    with pytest.raises(SymmetryError, match=message):
        InFrame(step)(torch.randn(2, 9), torch.randn(2, 3), torch.randn(2, 3))
