"""The Triton source of a plan: a function for each formula, and for each kernel a list of steps."""

from __future__ import annotations

from collections.abc import Iterator

from equifuse.backends.triton.fusion import Formula
from equifuse.backends.triton.plan import Kernel, LaunchPlan, RoutineCall

_HEADER = """\
import triton
import triton.language as tl

from equifuse.backends.triton import functions, routines
from equifuse.backends.triton.routines import ROWS
"""


def source(plan: LaunchPlan, floor: float) -> str:
    """A module with the kernels ``pack`` and ``stage_<i>``. ``floor`` is that of the ``root`` primitive."""
    names = {formula: f"formula_{i}" for i, formula in enumerate(plan.literals)}
    parts = [_pack(len(plan.pack.shared))] if plan.pack.shared else []
    parts += [_formula(name, formula, plan.literals[formula], floor) for formula, name in names.items()]
    parts += [_kernel(plan, i, stage, names) for i, stage in enumerate(plan.stages) if isinstance(stage, Kernel)]
    return "\n\n".join([_HEADER, *("\n".join(part) + "\n" for part in parts)])


def tensors_of(kernel: Kernel, routine: str) -> list[int]:
    """The positions of the tensors that a kernel loads, or stores."""
    return [step.position for level in kernel.levels for step in level if step.routine == routine]


def _pack(count: int) -> Iterator[str]:
    """The source of the kernel that packs this many weights.

    Each weight is a parameter of its own, since Triton would build again for each alignment of a tuple's members.
    """
    sizes, weights = ["table", "scales", "count"], [f"t{i}" for i in range(count)]
    start = ", ".join(["packed", "integers", "numbers", *sizes])
    yield f"@triton.jit(do_not_specialize={sizes + weights})"
    yield f"def pack({start}, {', '.join(weights)}):"
    yield f"    routines.pack({start}, ({', '.join(weights)},))"


def _formula(name: str, formula: Formula, literals: list[float | None], floor: float) -> Iterator[str]:
    """The source of the function that computes a formula.

    For each batch, its table has the lines of each input, then of each result. Its numbers are the coefficients that
    are no literals.
    """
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
    for i, (function, operands) in enumerate(formula.operations, start=formula.inputs):
        if function is None:
            terms = []
            for factors, c in zip(operands, coefficients, strict=False):
                scale = f"tl.load(numbers + {listed} * WIDTH + e)" if c is None else repr(c)
                if c is None:
                    listed += 1
                operand_names = [f"x{j}" for j in factors]
                needs_scale = c != 1 or not factors
                terms.append(" * ".join([scale, *operand_names] if needs_scale else operand_names))
            yield f"        x{i} = {' + '.join(terms)}"
        else:
            arguments = [f"x{j}" for j in operands[0]]
            if function == "root":
                arguments.append(repr(floor))
            yield f"        x{i} = functions.{function}({', '.join(arguments)})"
        if i in formula.results:
            yield f"        target = tl.load(table + {formula.inputs + formula.results.index(i)} * WIDTH + e)"
            yield f"        tl.store(row + target * pitch * ROWS, x{i}, target > 0)"
    yield f"        table += {formula.inputs + len(formula.results)} * WIDTH"
    yield f"        numbers += {listed} * WIDTH"
    yield "        count -= 1"


def _kernel(plan: LaunchPlan, index: int, kernel: Kernel, names: dict[Formula, str]) -> Iterator[str]:
    """The source of one kernel. Each block takes every ``num_programs``-th tile from ``first`` to ``stop``."""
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
    fill = f"routines.fill(lines, {pitch}, packed, {_variable(plan.pack.constants)})"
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
        yield from (f"        {_step(step, pitch, names)}" for step in level)
        yield "        tl.debug_barrier()"
    yield "        row += tl.num_programs(0) * ROWS"


def _step(step: RoutineCall, pitch: str, names: dict[Formula, str]) -> str:
    start = f"lines, {pitch}, integers, {_variable(step.integers)}, {_variable(step.length)}"
    numbers, tensor = f"numbers, {_variable(step.numbers)}", f"t{step.position}"
    match step.routine:
        case "load":
            return f"routines.load({start}, {tensor}, {tensor}_stride, row, rows)"
        case "store":
            return f"routines.store({start}, {tensor}, row, rows)"
        case "sums":
            return f"routines.sums({start}, {numbers})"
        case "mix":
            return f"routines.mix({start}, packed, {step.width}, PRECISION)"
        case "outer":
            partial = f"partial, {_variable(step.position)}"
            return f"routines.outer({start}, {numbers}, {partial}, rows, adds, {step.width}, PRECISION)"
    assert isinstance(step.routine, Formula)
    return f"{names[step.routine]}({start}, {numbers}, {step.width})"


def _variable(count: int) -> str:
    """A number as a run-time value. Triton would compile a function once for each literal that it is given."""
    return f"tl.full((), {count}, tl.int32)"
