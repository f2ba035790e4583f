"""What people write in their first block either works, or is refused with the fix."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from e3nn import o3 as e3nn_o3
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import ScalarLayout, Scalars, Sequential, SymmetryError, lorentz, o3, parameter, trace
from equifuse.testing import assert_equivariant

IRREPS = "2x0e+1x0o+2x1o"
FULL = lorentz.Layout(2, subgroup=False)


def block(equation, layout=ScalarLayout(3), **attributes):  # noqa: B008
    module = type("Mine", (equifuse.Block,), {"trace": equation})(x=layout)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def looping(self, x):
    for layer in self.layers:
        x = trace(layer, x)
    return x


@pytest.mark.parametrize("container", [nn.ModuleList, nn.Sequential])
def test_editing_a_container_that_the_equation_loops_over(container):
    module, x = block(looping, layers=container()), torch.randn(4, 3)
    assert_close(module(x), x)
    module.layers.append(nn.Tanh())
    assert_close(module(x), x.tanh())
    module.layers[0] = nn.Sigmoid()
    assert_close(module(x), x.sigmoid())
    module.layers.append(nn.Mish())
    assert_close(module(x), nn.functional.mish(x.sigmoid()))


def test_settings_in_a_child_or_a_namespace_are_watched():
    module = block(lambda m, x: x * m.drop.p * m.config.k, drop=nn.Dropout(0.5), config=SimpleNamespace(k=2))
    x = torch.randn(4, 3)
    assert_close(module(x), x)
    module.drop.p = 0.25
    assert_close(module(x), x / 2)
    module.config.k = 12
    assert_close(module(x), 3 * x)


def test_a_called_child_that_changes_itself_causes_no_new_trace():
    class Counts(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    traces = []
    module = block(lambda m, x: traces.append(1) or looping(m, x), layers=nn.ModuleList([Counts()]))
    for _ in range(3):
        module(torch.randn(4, 3))
    assert (len(traces), module.layers[0].calls) == (1, 3)


@pytest.mark.parametrize(
    "read",
    [lambda m: m.w.item(), lambda m: float(m.w.data.exp()), lambda m: 2 if m.t else 3, lambda m: m.f.bias.tolist()[0]],
)
def test_a_tensors_value_is_never_baked_in(read):
    held = {"w": nn.Parameter(torch.ones(())), "t": torch.ones(()), "f": nn.Linear(3, 3)}
    module = block(lambda m, x: x * read(m), **held)
    for model in (module, Sequential(module)):
        with pytest.raises(TypeError, match=r"reads the value of .* equifuse\.parameter"):
            model(torch.randn(4, 3))


def test_computing_with_parameters(backend):
    def equation(m, x):
        gain = Scalars.of(parameter(m, "w")).apply("exp") * len(m.f.bias)
        return x * parameter(m, "w") * (gain + x.scalars() ** 3 * parameter(m, "f.bias")).sum()

    module = block(equation, o3.Layout(IRREPS), w=nn.Parameter(torch.tensor(0.5)), f=nn.Linear(1, 2))
    module, x = module.to(backend.device, torch.float64), torch.randn(4, 9, dtype=torch.float64, device=backend.device)
    plain = x * module.w * (2 * module.w.exp() + x[:, :2] ** 3 * module.f.bias).sum(-1, keepdim=True)
    got, expected = ([y, *torch.autograd.grad(y.square().sum(), [module.w, module.f.bias])] for y in (module(x), plain))
    assert_close(got, expected)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        (lambda m, x: x * (x.norms() == 0), "cannot be compared"),
        (lambda m, x: x * (x.norms() != 0), "cannot be compared"),
        (lambda m, x: x if x.norms().sum() > 0 else -x, "cannot be compared"),
        (lambda m, x: torch.sigmoid(x.scalars()), r"sigmoid takes tensors.*\.apply"),
        (lambda m, x: m.dense(x.scalars()), r"equifuse\.trace\(child"),
        (lambda m, x: m.linear(x), r"equifuse\.trace\(child"),
        (lambda m, x: x.scalars() + m.dense.bias, r"equifuse\.parameter"),
        (lambda m, x: m.dense.bias * x, r"equifuse\.parameter"),
        (lambda m, x: x * parameter(m, m.dense.bias), "takes a name"),
        (lambda m, x: trace(torch.sin, x), "takes a submodule"),
        (lambda m, x: None, "returned None"),
    ],
)
def test_habits_from_tensors_are_refused(equation, message):
    module = block(equation, o3.Layout(IRREPS), dense=nn.Linear(2, 2), linear=o3.Linear(IRREPS, IRREPS))
    with pytest.raises(TypeError, match=message):
        module(torch.randn(4, 9))


@pytest.mark.parametrize(
    "child",
    [nn.ELU(), nn.LayerNorm(9), nn.BatchNorm1d(9), nn.Sequential(nn.Linear(9, 9), nn.ELU())],
    ids=lambda child: type(child).__name__,
)
def test_pytorchs_layers_read_invariants_only(child):
    x = torch.randn(4, 9)
    assert_close(block(looping, o3.Layout("9x0e"), layers=nn.ModuleList([child]))(x), child(x))
    with pytest.raises(SymmetryError, match="may only read invariants"):
        block(looping, o3.Layout(IRREPS), layers=nn.ModuleList([child]))(x)


def test_a_numpy_number_on_the_left():
    for layout in (ScalarLayout(3), FULL, o3.Layout(IRREPS)):
        x = torch.randn(4, *layout.shape)
        assert_close(block(lambda m, x: np.sqrt(4) * x, layout)(x), 2 * x)


def test_a_sequence_is_checked_up_to_its_first_unknown_member():
    def ending_in(irreps):
        layers = nn.ModuleList([nn.Sequential(o3.Linear(IRREPS, irreps), nn.ELU())])
        return block(looping, o3.Layout(IRREPS), layers=layers)

    assert_equivariant(ending_in("2x0e"))
    with pytest.raises(SymmetryError, match="ELU may only read invariants, but got 1x1o"):
        ending_in("1x1o")(torch.randn(4, 9))


def test_irreps_built_inside_compiled_code():
    def function(x):
        irreps = o3.Irreps("1x0e+1x2e")
        return o3.expand_per_copy(o3.copy_invariants(x, irreps), irreps)

    x = torch.randn(4, 6)
    expected = torch.cat([x[:, :1], x[:, 1:].norm(dim=-1, keepdim=True).expand(4, 5)], -1)
    assert_close(torch.compile(function, fullgraph=True, backend="eager")(x), expected)


def test_a_called_childs_stated_input_is_checked():
    layers = nn.ModuleList([e3nn_o3.Linear("3x0e", "1x0e")])
    assert_equivariant(block(looping, o3.Layout("1x0e+2x0e"), layers=layers))
    with pytest.raises(SymmetryError, match="reads its input as 3x0e, but got 1x1o"):
        block(looping, o3.Layout("1x1o"), layers=layers)(torch.randn(4, 3))


def test_inputs_that_contradict_the_equation_or_each_other():
    class Difference(equifuse.Block):
        def trace(self, x, y):
            return x - y

    with pytest.raises(TypeError, match="same order"):
        Difference(y=FULL, x=FULL)
    with pytest.raises(SymmetryError, match="one group"):
        Difference(x=FULL, y=lorentz.Layout(2))


def test_the_full_groups_promise_covers_a_block_and_no_more():
    full, linear = block(lambda m, x: x * x, FULL), lorentz.EquiLinear(2, 2, lorentz.PrimitivesConfig())
    model, x = Sequential(full, linear), torch.randn(4, 2, 16)
    assert_close(model(x), linear(full(x)))
    assert len(equifuse.explain(model, x).programs) == 1
    assert_equivariant(block(lambda m, x: trace(m.full, x).dual(), lorentz.Layout(2), full=full))
    for wrong in (block(looping, FULL, layers=nn.ModuleList([model])), block(lambda m, x: x.dual(), FULL)):
        with pytest.raises(SymmetryError, match="breaks parity"):
            Sequential(wrong)(x)


def test_a_block_without_scalars_follows_a_layer_that_gives_none():
    linear, square = lorentz.EquiLinear(2, 2, lorentz.PrimitivesConfig()), block(lambda m, x: x * x, FULL)
    model, x = Sequential(linear, square), torch.randn(4, 2, 16)
    assert_close(model(x), square(linear(x)[0]))
    with linear.register_forward_hook(lambda *_: None):
        assert_close(model(x), square(linear(x)[0]))
    with pytest.raises(TypeError, match="got 2 inputs"):
        Sequential(lorentz.EquiLinear(2, 2, lorentz.PrimitivesConfig(), 0, 1), square)


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="A layout is"):
        o3.EquivariantGLU(IRREPS, 32)
    with pytest.raises(TypeError, match="bilinear must be True or False"):
        o3.EquivariantGLU(IRREPS, bilinear="false")
    with pytest.raises(TypeError, match="pre_norm must be True or False"):
        o3.E3MLP(IRREPS, pre_norm="no")
    product, x = o3.FullyConnectedTensorProduct("1o", "1o", "0e", internal_weights=False), torch.randn(4, 3)
    with pytest.raises(TypeError, match="a list that holds a float"):
        product(x, x, [1.0])


def test_empty_channels_give_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for channels in ((2, 0), (0, 2)):
            lorentz.EquivariantGLU(*channels, lorentz.PrimitivesConfig())


def test_converting_lgatr_needs_no_e3nn():
    code = (
        "import sys, equifuse, lgatr;"
        "assert equifuse.accelerate(lgatr.layers.ScalarGatedNonlinearity()).fused;"
        "assert 'e3nn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
