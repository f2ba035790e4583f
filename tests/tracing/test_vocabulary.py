"""The steps of an equation, against the same steps on tensors."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import ScalarLayout, Species, lorentz, o3, parameter, trace
from equifuse.testing import assert_equivariant
from tests.runtime.test_mistakes import block
from tests.tracing.test_graphs import to_second_order


def without_gradient(function, *inputs):
    with torch.no_grad():
        return function(*inputs)


# Each takes the scalars and a function that reads a parameter, and works on symbols and on tensors.
STEPS = {
    "softmax": lambda s, p: (s * 50).softmax(-1),
    "clamp": lambda s, p: s.clamp(-0.5, 0.7) + s.clamp(min=p("a")) * s.clamp(max=0.0),
    "sum": lambda s, p: sum([s, s]) * s.sum(-1, keepdim=True) + s.mean(dim=-1, keepdim=True),
    "parameters": lambda s, p: s * (p("a") * p("a") - 1 / (2 + p("a") ** 2)) + (1 - -p("a")),
    "matrix": lambda s, p: s @ p("w") + p("a") @ p("w"),
    "channels": lambda s, p: s[..., [0, 0, -1]] * s[:, 1:4],
    "detach": lambda s, p: s * s.detach() * (s * p("a")).detach(),
    "no_grad": lambda s, p: s * without_gradient(lambda: s * s @ p("w") @ p("w").T) * s,
    "computed": lambda s, p: s @ p("square"),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_on_scalars(name, backend):
    weights = {"a": nn.Parameter(torch.randn(5)), "w": nn.Parameter(torch.randn(5, 2))}
    module = block(lambda m, x: STEPS[name](x, lambda key: parameter(m, key)), ScalarLayout(5), **weights).double()
    type(module).square = property(lambda m: m.w @ m.w.T)
    inputs = [torch.randn(9, 5, dtype=torch.float64, requires_grad=True)]
    with torch.inference_mode():  # The mode of the first call must not stay in the program.
        module(*inputs)
    plain = to_second_order(lambda x: STEPS[name](x, lambda key: getattr(module, key)), module, inputs)
    assert_close(to_second_order(module, module, inputs), plain)


def test_the_largest_channel_and_waves(backend):
    module = block(lambda m, x: (x.max(), x.apply("sin") * x.clamp(min=0).apply("cos")), ScalarLayout(5))
    x = torch.randn(9, 5, dtype=torch.float64, requires_grad=True)

    def plain(x):
        return x.amax(-1, keepdim=True), x.sin() * x.clamp(min=0).cos()

    assert_close(to_second_order(module, module, [x]), to_second_order(plain, module, [x]))
    for odd in (torch.nan, -torch.inf, torch.inf):
        special = x.detach()[:5].clone().fill_diagonal_(odd)
        assert_close(module(special), plain(special), equal_nan=True)


@pytest.mark.parametrize("layout", [o3.Layout("2x1o"), lorentz.Layout(2)], ids=str)
def test_sums_and_stopped_gradients_in_every_group(layout, backend):
    module = block(lambda m, x: sum([x, x.detach(), without_gradient(lambda: x * 2)]), layout)
    x = torch.randn(3, *layout.shape, requires_grad=True)
    y = module(x)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (4 * x, torch.ones_like(x)))


def test_heads(backend):
    module = block(lambda m, x: x.scale_heads(x.dot(x, heads=2).softmax()), o3.Layout("4x0e+2x1o"))
    x = torch.randn(7, 10) / 2
    scalars, vectors = x[:, :4].view(7, 2, 2), x[:, 4:].view(7, 2, 3)
    weights = (scalars.square().sum(2) + vectors.square().sum(2)).softmax(1)[..., None]
    assert_close(module(x), torch.cat([(scalars * weights).flatten(1), (vectors * weights).flatten(1)], 1))
    assert_equivariant(module)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False, "eps": 0.1}])
def test_layer_norm_fuses(options, backend):
    module = block(lambda m, x: trace(m.norm, x), ScalarLayout(5), norm=nn.LayerNorm(5, **options)).double()
    for weight in module.parameters():
        nn.init.normal_(weight)
    inputs = [torch.randn(9, 5, dtype=torch.float64, requires_grad=True)]
    assert_close(to_second_order(module, module, inputs), to_second_order(module.norm, module, inputs))
    assert equifuse.explain(module, *inputs).multiply_adds > 0


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}])
def test_an_embedding_reads_species(options, backend):
    module = block(lambda m, x: trace(m.table, x), Species(3), table=nn.Embedding(4, 5, **options)).double()
    nn.init.normal_(module.table.weight)
    inputs = [torch.tensor([2, 1, 1, 0, 2])]
    assert_close(to_second_order(module, module, inputs), to_second_order(module.table, module, inputs))


@pytest.mark.parametrize(
    ("equation", "remedy"),
    [
        (lambda m, x: x * parameter(m, "w")[x.scalars()], r"species\.choose"),
        (lambda m, x: x.split("1x0e+1x1o", "1x0e+1x1o"), r"x\.heads"),
        (lambda m, x: x * x.scalars(), "scale_heads"),
        (lambda m, x: x.heads(3), "no 3 shares"),
        (lambda m, x: x @ parameter(m, "w"), "Linear"),
        (lambda m, x: x.scalars().sum(0), r"batch\.sum"),
        (lambda m, x: parameter(m, "w") * parameter(m, "w"), "property"),
        (lambda m, x: x * np.float32(2), r"float\(x\)"),
        (lambda m, x: np.int64(2) * x.scalars(), r"float\(x\)"),
    ],
)
def test_an_attempt_that_cannot_work_names_the_remedy(equation, remedy):
    module = block(equation, o3.Layout("2x0e+2x1o"), w=nn.Parameter(torch.ones(2, 4)))
    with pytest.raises((TypeError, ValueError), match=remedy):
        module(torch.randn(3, 8))
