"""The Triton source of a plan: a function for each formula, and for each kernel a list of calls."""

from __future__ import annotations

from collections.abc import Iterator

from equifuse.backends.triton.fusion import Formula
from equifuse.backends.triton.plan import Call, Kernel, Plan

_HEADER = """\
import triton
import triton.language as tl

from equifuse.backends.triton import functions, steps
from equifuse.backends.triton.steps import ROWS
"""


def source(plan: Plan, floor: float) -> str:
    """A module with the kernels ``pack`` and ``stage_<i>``. ``floor`` is that of the ``root`` primitive."""
    names = {formula: f"formula_{i}" for i, formula in enumerate(plan.literals)}
    parts = [_pack(len(plan.pack.shared))] if plan.pack.shared else []
    parts += [_formula(name, formula, plan.literals[formula], floor) for formula, name in names.items()]
    parts += [_kernel(plan, i, stage, names) for i, stage in enumerate(plan.stages) if isinstance(stage, Kernel)]
    return "\n\n".join([_HEADER, *("\n".join(part) + "\n" for part in parts)])


def tensors_of(kernel: Kernel, step: str) -> list[int]:
    """The positions of the tensors that a kernel loads, or stores."""
    return [call.position for level in kernel.levels for call in level if call.step == step]


def _pack(count: int) -> Iterator[str]:
    """Triton specialises the members of a tuple on their alignment whatever it is told, so each weight has a name."""
    sizes, weights = ["table", "scales", "count"], [f"t{i}" for i in range(count)]
    start = ", ".join(["packed", "integers", "numbers", *sizes])
    yield f"@triton.jit(do_not_specialize={sizes + weights})"
    yield f"def pack({start}, {', '.join(weights)}):"
    yield f"    steps.pack({start}, ({', '.join(weights)},))"


def _formula(name: str, formula: Formula, literals: list[float | None], floor: float) -> Iterator[str]:
    """Table, per batch: the lines of each input, then of each result. Numbers: each coefficient that is no literal."""
    yield "@triton.jit(noinline=True)"
    yield f"def {name}(lines, pitch, table, at, count, numbers, numbers_at, WIDTH: tl.constexpr):"
    yield "    table += at"
    yield "    numbers += numbers_at"
    yield "    e = tl.arange(0, WIDTH)[:, None]"
    yield "    row = lines + tl.arange(0, ROWS)[None, :]"
    yield "    while count > 0:"
    for i in range(formula.inputs):
        yield f"        x{i} = tl.load(row + tl.load(table + {i} * WIDTH + e) * pitch * ROWS)"
    coefficients, listed = iter(literals), 0
    for i, (function, operands) in enumerate(formula.steps, start=formula.inputs):
        if function is None:
            terms = []
            for factors, c in zip(operands, coefficients, strict=False):
                scale = f"tl.load(numbers + {listed} * WIDTH + e)" if c is None else repr(c)
                listed += c is None
                terms.append(" * ".join([scale] * (c != 1 or not factors) + [f"x{j}" for j in factors]))
            yield f"        x{i} = {' + '.join(terms)}"
        else:
            arguments = [f"x{j}" for j in operands[0]] + [repr(floor)] * (function == "root")
            yield f"        x{i} = functions.{function}({', '.join(arguments)})"
        if i in formula.results:
            yield f"        target = tl.load(table + {formula.inputs + formula.results.index(i)} * WIDTH + e)"
            yield f"        tl.store(row + target * pitch * ROWS, x{i}, target > 0)"
    yield f"        table += {formula.inputs + len(formula.results)} * WIDTH"
    yield f"        numbers += {listed} * WIDTH"
    yield "        count -= 1"


def _kernel(plan: Plan, index: int, kernel: Kernel, names: dict[Formula, str]) -> Iterator[str]:
    """Each block takes every ``num_programs``-th tile of the rows from ``first`` to ``stop``."""
    loads = tensors_of(kernel, "load")
    pointers = [f"t{i}" for i in loads + tensors_of(kernel, "store")]
    sizes = ["first", "stop", *(f"t{i}_stride" for i in loads)]
    parameters = ["scratch", "packed", "partial", "integers", "numbers", *pointers, *(f"{x}: tl.int64" for x in sizes)]
    # Neither sizes nor the alignment of the caller's tensors may cause another build.
    yield f"@triton.jit(do_not_specialize={pointers + sizes})"
    yield f"def stage_{index}({', '.join(parameters)}, PRECISION: tl.constexpr):"
    yield "    block = tl.program_id(0).to(tl.int64)"
    yield f"    partial += {plan.reduce.library_sums} + block * {plan.reduce.block_sums}"
    yield "    row = first + block * ROWS"
    pitch = "1" if plan.resident else "pitch"
    fill = f"steps.fill(lines, {pitch}, packed, {_variable(plan.pack.constants)})"
    if plan.resident:
        yield f"    lines = scratch + block * {plan.lines} * ROWS"
        yield f"    {fill}"
        yield "    tl.debug_barrier()"
    else:
        yield "    pitch = ((stop - first + ROWS - 1) // ROWS).to(tl.int32)"
    yield "    while row < stop:"
    yield "        rows = tl.minimum(stop - row, ROWS).to(tl.int32)"
    yield "        adds = row != block * ROWS"
    if not plan.resident:
        yield "        lines = scratch + (row - first) // ROWS * ROWS"
    if not plan.resident and index == 0:
        yield f"        {fill}"
        yield "        tl.debug_barrier()"
    for level in kernel.levels:
        yield from (f"        {_call(call, pitch, names)}" for call in level)
        yield "        tl.debug_barrier()"
    yield "        row += tl.num_programs(0) * ROWS"


def _call(call: Call, pitch: str, names: dict[Formula, str]) -> str:
    start = f"lines, {pitch}, integers, {_variable(call.integers)}, {_variable(call.length)}"
    numbers, tensor = f"numbers, {_variable(call.numbers)}", f"t{call.position}"
    match call.step:
        case "load":
            return f"steps.load({start}, {tensor}, {tensor}_stride, row, rows)"
        case "store":
            return f"steps.store({start}, {tensor}, row, rows)"
        case "sums":
            return f"steps.sums({start}, {numbers})"
        case "mix":
            return f"steps.mix({start}, packed, {call.width}, PRECISION)"
        case "outer":
            partial = f"partial, {_variable(call.position)}"
            return f"steps.outer({start}, {numbers}, {partial}, rows, adds, {call.width}, PRECISION)"
    assert isinstance(call.step, Formula)
    return f"{names[call.step]}({start}, {numbers}, {call.width})"


def _variable(count: int) -> str:
    """Triton would compile a function once for each literal that it is given."""
    return f"tl.full((), {count}, tl.int32)"
