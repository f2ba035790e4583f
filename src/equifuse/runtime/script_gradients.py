"""Adds a backward pass to a script, for code that runs without PyTorch's autograd."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from equifuse.backends.script import Array, Script, ScriptStep
from equifuse.program import registry
from equifuse.program import value as v
from equifuse.program.builtin import Builtin
from equifuse.program.program import Argument, Program, Rows
from equifuse.runtime.scripts import NoScriptError


def gradients(script: Script, output: int, inputs: Sequence[int], keep_on: str | None = None) -> list[int]:
    """Add the steps that give the gradients of the sum of an output. Returns their arrays.

    Programs on the rows ``keep_on`` store their costliest values, which their gradients would otherwise compute again.
    """
    active = set(inputs)
    for step in script.steps:
        if step.work is not Builtin.LARGEST and not active.isdisjoint(step.arguments):
            active.update(y for y in step.results if not script.arrays[y].is_index)
    cotangents: dict[int, list[int]] = defaultdict(list)
    steps = list(script.steps)
    cotangents[output].append(_sum(script, output, [], 1.0))
    for position, step in reversed(list(enumerate(steps))):
        if any(y in active and y in cotangents for y in step.results):
            script.steps[position] = _pull_back(script, step, active, cotangents, keep_on)
    return [_sum(script, x, cotangents[x]) for x in inputs]


def _pull_back(
    script: Script, step: ScriptStep, active: set[int], cotangents: dict[int, list[int]], keep_on: str | None
) -> ScriptStep:
    """Add a step's gradient. Returns the step itself, with one more result if it is to keep values."""
    if step.work is Builtin.ATTENTION:
        _pull_back_attention(script, step, cotangents)
        return step
    if not isinstance(step.work, Program):
        raise NoScriptError(f"the gradient of its step {step.work} runs only in PyTorch")
    key, wanted = registry.register(step.work), tuple(x in active for x in step.arguments)
    offered, rows = list(step.arguments), script.arrays[step.arguments[step.work.first_row_argument]].rows
    if rows == keep_on and (keeper := registry.keeper(key, wanted)) is not None:
        key, kept = keeper, script.add(Array(rows, keeper.program.results[-1].shape))
        step = step._replace(work=keeper.program, results=(*step.results, kept))
        offered.append(kept)
    if (derived := registry.backward(key, wanted, tuple(y in cotangents for y in step.results))) is None:
        return step
    offered += [_sum(script, y, cotangents[y]) for y in step.results if y in cotangents]
    results = script.run(derived.key.program, tuple(offered[i] for i in derived.taken))
    for position, gradient in zip(derived.results, results, strict=True):
        cotangents[step.arguments[position]].append(gradient)
    return step


def _pull_back_attention(script: Script, step: ScriptStep, cotangents: dict[int, list[int]]) -> None:
    """Add the steps that give the gradients of an attention's queries, keys and values."""
    (_, q, k, values), (y,) = step.arguments, step.results
    cotangent, (heads, width) = _sum(script, y, cotangents[y]), script.arrays[q].shape
    cotangents[q].append(dq := script.add(script.arrays[q]))
    by_head = script.arrays[k]._replace(shape=(heads, width))
    dk, dv = (script.apply(Builtin.ZEROS, (), by_head, (heads * width,)) for _ in range(2))
    script.steps.append(ScriptStep(Builtin.ATTENTION, (*step.arguments, cotangent), (dq, dk, dv)))
    for x, gradient in ((k, dk), (values, dv)):
        if script.arrays[x] != by_head:  # All heads share one key and one value.
            argument = Argument((heads, width), ((width, 1),) * heads)
            total = Rows((1, width), (v.add(*argument.read(0)),))
            (gradient,) = script.run(Program((argument,), (total,)), (gradient,))
        cotangents[x].append(gradient)


def _sum(script: Script, like: int, terms: Sequence[int], constant: float = 0.0) -> int:
    """An array shaped like another: the terms' sum, or without any, a constant."""
    if len(terms) == 1:
        return terms[0]
    array = script.arrays[like]
    size = Argument(array.shape).size
    argument = Argument(array.shape, ((size, 1),))
    total = v.add(v.fill(constant, size), *(argument.read(i)[0] for i in range(len(terms))))
    arguments = tuple(terms) or (like,)
    return script.run(Program((argument,) * len(arguments), (Rows(array.shape, (total,)),)), arguments)[0]
