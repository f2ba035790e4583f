"""What PyTorch's own layers, and the hosts', let their users do between the forward and the backward pass."""

import copy

import pytest
import torch
from e3nn import o3 as e3nn_o3
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import equifuse
from equifuse import ScalarLayout, lorentz, o3, parameter

IRREPS = "4x0e+2x1o"


def residual_gradient(layer, x, is_checkpointed):
    def residual(x):
        h = x * 1
        h += layer(h)
        return h.square()

    y = checkpoint(residual, x, use_reentrant=False) if is_checkpointed else residual(x)
    return torch.autograd.grad(y.sum(), [x, layer.weight])


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_residual_in_place_around_a_converted_layer(is_checkpointed, backend):
    stock, x = e3nn_o3.Linear(IRREPS, IRREPS).double(), torch.randn(5, 10, dtype=torch.float64, requires_grad=True)
    equifuse.accelerate(converted := copy.deepcopy(stock))
    assert_close(residual_gradient(converted, x, is_checkpointed), residual_gradient(stock, x, False))


def test_a_checkpoint_hides_no_write_to_an_input(backend):
    stock, x = e3nn_o3.Linear(IRREPS, IRREPS), torch.randn(5, 10, requires_grad=True)
    (layer := o3.Linear(IRREPS, IRREPS)).load_state_dict(stock.state_dict())
    assert_close(residual_gradient(layer, x, True), residual_gradient(stock, x, False), rtol=1e-4, atol=1e-4)


def test_only_what_a_derivative_can_need_is_saved():
    layer, x = o3.Linear(IRREPS, IRREPS, biases=True), torch.randn(5, 10)
    y = layer(x)
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors if saved is not None] == [x.data_ptr()]
    y = layer.requires_grad_(False)(x.requires_grad_())
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors if saved is not None] == [layer.weight.data_ptr()]


def test_what_feeds_only_an_unused_output_gets_no_gradient(backend):
    layer = lorentz.EquiLinear(1, 2, lorentz.PrimitivesConfig(), 2, 3)
    layer(torch.randn(5, 1, 16), torch.randn(5, 2))[1].sum().backward()
    used = {name.split(".")[0] for name, weight in layer.named_parameters() if weight.grad is not None}
    assert used == {"mvs2s", "s2s"}


def test_what_is_read_without_gradient_gets_none(backend):
    class Distilled(equifuse.Block):
        def trace(self, x):
            with torch.no_grad():
                target = equifuse.trace(self.teacher, x)
            return equifuse.trace(self.student, x) - target

    block = Distilled(x=ScalarLayout(3))
    block.teacher, block.student = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    block(torch.randn(4, 3)).sum().backward()
    assert [weight.grad for weight in block.teacher.parameters()] == [None, None]  # Zeros would let weight decay act.
    assert_close(block.student.bias.grad, torch.full((3,), 4.0))


def test_a_computed_weight_is_evaluated_once_a_call():
    class Twice(equifuse.Block):
        def __init__(self):
            super().__init__(x=ScalarLayout(3))
            self.between, self.evaluations = torch.nn.Mish(), torch.zeros(())

        @property
        def gain(self):
            self.evaluations.add_(1)
            return torch.full((3,), 2.0)

        def trace(self, x):
            gain = parameter(self, "gain", (3,))
            return equifuse.trace(self.between, x * gain) * gain

    block, x = Twice(), torch.randn(4, 3)
    block(x)
    block.evaluations.zero_()
    assert_close(block(x), 2 * torch.nn.functional.mish(2 * x))
    assert block.evaluations == 1


def test_scalars_with_no_channels_may_have_any_leading_axes():
    layer, x = lorentz.EquiLinear(2, 3, lorentz.PrimitivesConfig()), torch.randn(4, 2, 16)
    for leading in [(9,), (3, 1), ()]:
        assert_close(layer(x, torch.empty(*leading, 0)), layer(x))
