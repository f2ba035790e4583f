"""Derived programs against PyTorch's differentiation of the interpreted one."""

from itertools import pairwise

import pytest
import torch

from equifuse.backends import torch as interpreter
from equifuse.program import value as v
from equifuse.program.derive import backward
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.view import View
from tests.backends.random_programs import derivatives, random_program, random_tensors


@pytest.mark.parametrize("seed", range(25))
def test_each_order_is_the_gradient_of_the_one_before(seed):
    programs = derivatives(random_program(seed, steps=6), 3 if seed < 5 else 2)
    for program, derived in pairwise(programs):
        tensors = random_tensors(derived, (3,), seed)
        arguments = [x.clone().requires_grad_() for x in tensors[: len(program.arguments)]]
        outputs = interpreter.run(program, arguments)
        loss = sum((y * g).sum() for y, g in zip(outputs, tensors[len(arguments) :], strict=True))
        expected = torch.autograd.grad(loss, arguments, allow_unused=True, materialize_grads=True)
        torch.testing.assert_close(interpreter.run(derived, tensors), list(expected), rtol=1e-10, atol=1e-10)


def linear_program():
    x = Argument((12,), ((4, 3),))
    y = v.mix(View.whole(1, (4, 5)), *x.read(0))
    return Program((x, Argument((4, 5))), (Rows((15,), (y,)),))


def test_only_the_gradients_asked_for_cost_anything():
    program = linear_program()
    assert program.multiply_adds == 60
    assert [backward(program, wanted, [0]).multiply_adds for wanted in ([0], [1], [0, 1])] == [60, 60, 120]
    assert backward(program, [0], [0]).used == {1, 2}


def test_equal_programs_have_one_digest():
    assert linear_program().digest == linear_program().digest
    assert len({random_program(seed).digest for seed in range(30)}) == 30
