"""Derived programs against PyTorch's differentiation of the interpreted one."""

from itertools import pairwise

import pytest
import torch

from equifuse.backends import torch as interpreter
from equifuse.program import value as v
from equifuse.program.derive import backward
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.view import View
from tests.backends.random_programs import (
    assert_matches,
    by_oracle,
    derivatives,
    random_program,
    random_tensors,
    simplified,
    written_program,
)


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


@pytest.mark.parametrize("indices", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_simplifying_and_deriving_keep_the_meaning_of_a_program_as_written(seed, indices):
    written = written_program(seed, 8, indices)
    program, derived = derivatives(simplified(written), 1)
    tensors = random_tensors(derived, (3,), seed)
    arguments, cotangents = tensors[: len(program.arguments)], tensors[len(program.arguments) :]
    assert_matches(by_oracle(program, arguments), written, arguments)

    directions = {i: torch.randn_like(x) for i, x in enumerate(arguments) if x.is_floating_point()}

    def loss(step):
        moved = [x + step * directions[i] if i in directions else x for i, x in enumerate(arguments)]
        return sum((y * g).sum() for y, g in zip(by_oracle(written, moved), cotangents, strict=True))

    slope = sum((g * d).sum() for g, d in zip(by_oracle(derived, tensors), directions.values(), strict=True))
    torch.testing.assert_close(slope, (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-6, atol=1e-6)
