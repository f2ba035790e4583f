"""A script ready to run from Python, for calls too small to share among threads."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from equifuse.backends.cpu import jit
from equifuse.backends.cpu.assembly import Assembly
from equifuse.backends.cpu.codegen.launcher import Launcher, Status
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.team import WORK_PER_THREAD
from equifuse.backends.cpu.kernel import Linked
from equifuse.backends.cpu.planning.costs import Costs
from equifuse.backends.cpu.tables import Tables
from equifuse.backends.cpu.target import Tile, this_processor
from equifuse.backends.groups import Groups
from equifuse.backends.script import Script
from equifuse.program.program import Program

_MOST_ROWS = 256  # With more, Python's share is small, and single kernels reuse their outputs' memory.


class LoadedTable:
    """An assembly in memory, with the addresses of its code and plans."""

    def __init__(self, assembly: Assembly) -> None:
        codes = list({Launcher(), *(word for word in assembly.words if isinstance(word, Code))})
        self.loaded = dict(zip(codes, jit.load(codes, assembly.tile), strict=True))
        plans = {id(word): word for word in assembly.words if isinstance(word, Tables)}
        self.linked = {name: Linked(plan, jit.load(plan.routines, assembly.tile)) for name, plan in plans.items()}
        self.words = np.array([self._resolved(word) for word in assembly.words], np.int64)
        self.address = self.words.ctypes.data
        self.enter = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(self.loaded[Launcher()].address)

    def _resolved(self, word: int | Code | Tables) -> int:
        if isinstance(word, Code):
            return self.loaded[word].address
        return self.linked[id(word)].address if isinstance(word, Tables) else word


class NativeLaunch:
    """A script as a ``backends.script.Launch``. It runs on the calling thread."""

    def __init__(self, script: Script, dtype: torch.dtype) -> None:
        self.script, self.tile, self.kinds = script, Tile(this_processor(), dtype.itemsize), script.kinds
        self.costs: dict[tuple[Program, str], Costs] = {}
        for step in script.steps:
            if isinstance(program := step.work, Program):
                kind = str(script.arrays[step.arguments[program.first_row_argument]].rows)
                self.costs.setdefault((program, kind), Costs(program, self.tile))
        self.tables: dict[tuple[object, ...], LoadedTable] = {}
        self.table_for = lru_cache(_MOST_ROWS)(self._table_for)

    def suits(self, counts: tuple[int, ...]) -> bool:
        return self.table_for(counts, torch.get_num_threads() == 1) is not None

    def __call__(self, counts: tuple[int, ...], tensors: Sequence[Tensor], groups: Iterable[Groups]) -> bool:
        """Run the script. Its results are written unless a tensor is not contiguous, or an index is out of range."""
        if (addresses := _addresses(tensors)) is None:
            return False
        addresses += [each.bounds.ctypes.data for each in groups]
        table = self.table_for(counts, True)
        assert table is not None
        registers = array("q", [*counts, *addresses])
        status = table.enter(table.address, *registers.buffer_info())
        if status == Status.NO_MEMORY:
            raise MemoryError("There is no memory for the values between the steps of a call.")
        return status == Status.OK

    def _table_for(self, counts: tuple[int, ...], has_one_thread: bool) -> LoadedTable | None:
        """The table with the plans that these counts choose, or ``None`` if the call is too large for one launch."""
        if not 0 < min(counts) <= max(counts) <= _MOST_ROWS:
            return None
        rows, chosen = dict(zip(self.kinds, counts, strict=True)), []
        for (_, kind), costs in self.costs.items():
            lanes = costs.cheaper(rows[kind])
            chosen.append(lanes)
            work = rows[kind] * costs.per_row[lanes]
            is_worth_threads = rows[kind] > self.tile.rows and work > 2 * WORK_PER_THREAD
            if is_worth_threads and not has_one_thread:
                return None
        if (key := tuple(chosen)) not in self.tables:
            ranges = {kind: self._like(kind, count) for kind, count in rows.items()}
            self.tables[key] = LoadedTable(Assembly(self.script, self.tile, ranges))
        return self.tables[key]

    def _like(self, kind: str, count: int) -> range:
        """The counts for which every program on these rows takes the same planner as for this one."""
        costs = [each for (_, own), each in self.costs.items() if own == kind]
        alike = [n for n in range(1, _MOST_ROWS + 1) if all(c.cheaper(n) is c.cheaper(count) for c in costs)]
        return range(alike[0], alike[-1] + 1)


def _addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """Where the tensors lie, or ``None`` unless each holds its numbers one after another."""
    if not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.is_neg, tensors)):
        return None
    addresses = list(map(Tensor.data_ptr, tensors))
    is_freed = 0 in addresses and any(x.numel() for x in tensors if not x.data_ptr())
    return None if is_freed else addresses
