"""The least time that a step could take: its multiply-adds at the measured peak, or a copy of its bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import torch
from torch import Tensor, nn

import equifuse
from equifuse.explanation import listening
from equifuse.program.derive import backward
from equifuse.program.program import Program, Total
from references.timing import best_time, interleave

_CHAINS = 12  # Independent sums: enough to fill two or three multiply-add pipes, and they fit 16 registers.
_TURNS = 20_000_000


@dataclass(frozen=True)
class Floor:
    """Seconds."""

    arithmetic: float
    copy: float

    @property
    def seconds(self) -> float:
        return max(self.arithmetic, self.copy)


def floor(module: nn.Module, inputs: Sequence[Tensor | None], mode: str) -> Floor:
    """Counts the programs that the mode runs, so a backward pass includes what it recomputes."""
    like = max((x for x in inputs if x is not None and x.is_floating_point()), key=len)
    programs = _programs(module, inputs, mode)
    numbers = sum(len(like) * _row_numbers(program) + _shared_numbers(program) for program in programs)
    source = like.new_ones(numbers // 2)
    target = torch.empty_like(source)
    copy = interleave({"copy": lambda: target.copy_(source)}, seconds=0)["copy"]
    multiply_adds = len(like) * sum(program.multiply_adds for program in programs)
    return Floor(multiply_adds / peak(like.device.type, like.dtype, torch.get_num_threads()), copy.best)


def _programs(module: nn.Module, inputs: Sequence[Tensor | None], mode: str) -> list[Program]:
    with listening() as calls, torch.no_grad(), equifuse.backend("torch"):
        module(*map(_one_row, inputs))
    programs = [call.program for call in calls]
    programs = [program for program in programs if program.counters] or programs  # The others may have fewer rows.
    for program in programs[:]:
        everything = [i for i, x in enumerate(program.arguments) if not x.is_index]
        results = range(len(program.outputs))
        rows = [i for i in everything if program.arguments[i].per_row]
        if mode == "training":
            programs.append(backward(program, everything, results))
        elif mode == "forces":
            slopes = backward(program, rows, results)
            weights = [i for i in everything if i not in rows]
            programs += [slopes, backward(slopes, weights or rows, range(len(rows)))]
    return programs


def _one_row(x: Tensor | None) -> Tensor | None:
    """The input cut down to one row. An index then points at that row."""
    if x is None:
        return None
    return x[:1] if x.is_floating_point() else torch.zeros_like(x[..., :1])


def _row_numbers(program: Program) -> int:
    """What is reached through an index may stay in the caches."""
    tensors = [*(program.arguments[i] for i in program.used), *program.results]
    return sum(x.size for x in tensors if x.per_row and x.index is None)


def _shared_numbers(program: Program) -> int:
    read = sum(program.arguments[i].size for i in program.used if not program.arguments[i].per_row)
    return read + sum(output.argument.size for output in program.outputs if isinstance(output, Total))


@cache
def peak(device: str, dtype: torch.dtype, threads: int) -> float:
    """Multiply-adds per second."""
    if device == "cpu":
        return _register_peak(dtype, threads)
    a = torch.randn(8192, 8192, device=device, dtype=dtype)
    return len(a) ** 3 / interleave({"product": lambda: a @ a}, seconds=0.5)["product"].best


def _register_peak(dtype: torch.dtype, threads: int) -> float:
    """From a loop that never leaves the registers, since BLAS stays far below the peak on some processors."""
    from equifuse.backends.cpu.target import this_processor  # A GPU run must not need what that back end imports.

    target = this_processor()
    lanes = target.vector_bytes // dtype.itemsize
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=3)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_loop(lanes, dtype.itemsize)), machine) as engine:
        engine.finalize_object()
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
        sums = torch.full((threads, _CHAINS + 1, lanes), 0.5, dtype=dtype)
        addresses = [part.data_ptr() for part in sums]
        with ThreadPoolExecutor(threads) as pool:
            seconds = best_time(lambda: list(pool.map(loop, addresses)), 8)
    return threads * _TURNS * _CHAINS * lanes / seconds


def _loop(lanes: int, itemsize: int) -> str:
    """``for _ in range(TURNS): sums[i] = sums[i] · c + c``, where ``c`` is the vector after the last sum."""
    vector = f"<{lanes} x {'float' if itemsize == 4 else 'double'}>"
    fma = f"{vector} @llvm.fma.v{lanes}f{8 * itemsize}"

    def each(line: str, count: int = _CHAINS) -> str:
        return "\n".join(line.replace("#", str(i)) for i in range(count))

    c = f"{vector} %start{_CHAINS}"
    return f"""
        declare {fma}({vector}, {vector}, {vector})
        define void @spin(ptr %sums) {{
        entry:
            {each(f"%at# = getelementptr {vector}, ptr %sums, i64 #", _CHAINS + 1)}
            {each(f"%start# = load {vector}, ptr %at#, align 4", _CHAINS + 1)}
            br label %loop
        loop:
            %turn = phi i64 [0, %entry], [%next, %loop]
            {each(f"%old# = phi {vector} [%start#, %entry], [%new#, %loop]")}
            {each(f"%new# = call {fma}({vector} %old#, {c}, {c})")}
            %next = add i64 %turn, 1
            %more = icmp ult i64 %next, {_TURNS}
            br i1 %more, label %loop, label %end
        end:
            {each(f"store {vector} %new#, ptr %at#, align 4")}
            ret void
        }}
    """
