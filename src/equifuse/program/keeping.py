"""Lets a program keep its costliest values, so that its backward program need not compute them again."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from equifuse.program import derive
from equifuse.program import value as v
from equifuse.program.program import Program, Rows
from equifuse.program.sharing import MOVE, by_component, rebuilt, work, worth_storing
from equifuse.program.value import Value

_LEAST_GAIN = 0.02  # Of the work of both passes. Less is not worth the memory, nor building another kernel.


def worth_keeping(program: Program, wanted: Sequence[int]) -> tuple[Value, ...]:
    """The values to keep for the gradients of the arguments ``wanted``."""
    if (
        program.multiply_adds < MOVE * program.traffic // 2
    ):  # It waits for memory already, and keeping would add to that.
        return ()
    backward = derive.backward(program, wanted, range(len(program.outputs)))
    kept = tuple(worth_storing([_roots(program), _roots(backward)]))
    before = _cost(program) + _cost(backward)
    after = _cost(writing(program, kept)) + _cost(reading(backward, kept, len(program.arguments)))
    return kept if after < (1 - _LEAST_GAIN) * before else ()


def writing(program: Program, kept: Sequence[Value]) -> Program:
    """The program with one more output, which holds these values."""
    return Program(program.arguments, (*program.outputs, _output(kept)))


def reading(backward: Program, kept: Sequence[Value], position: int) -> Program:
    """A backward program that reads these values from one more argument, which is inserted at ``position``."""
    argument = _output(kept).argument
    last = len(backward.arguments)
    blocks = iter(argument.read(last))
    reads = {}
    for x in kept:
        components = [next(blocks) for _ in by_component(x)]
        reads[x] = v.stack(components)
    program = Program((*backward.arguments, argument), backward.outputs)
    program = program.with_values(rebuilt(_roots(program), reads.get))
    return program.restricted([*range(position), last, *range(position, last)])


def _output(kept: Sequence[Value]) -> Rows:
    """The output that holds the kept values, component by component."""
    blocks = tuple(chain.from_iterable(map(by_component, kept)))
    return Rows((sum(x.copies * x.dim for x in blocks),), blocks)


def _roots(program: Program) -> list[Value]:
    return [x for output in program.outputs for x in output.values]


def _cost(program: Program) -> int:
    """For one row, in the units of :mod:`equifuse.program.sharing`."""
    gradients = sum(term.matrix.size * term.a.dim for term in program.outer_terms)
    written = sum(y.size for y in program.results if y.per_row)
    return sum(map(work, program.values)) + gradients + MOVE * written
