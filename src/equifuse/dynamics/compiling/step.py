"""The compiled step, called from Python."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from equifuse.backends.cpu import jit
from equifuse.backends.cpu.launch import LoadedTable
from equifuse.backends.cpu.objects import Exported
from equifuse.backends.cpu.target import Tile, this_processor
from equifuse.backends.cpu.threads import parallel_for
from equifuse.block import Block
from equifuse.dynamics.compiling.export import export
from equifuse.dynamics.compiling.interface import MESSAGES, NEEDS_EXACT, Status, StepRecord, Workspace
from equifuse.dynamics.compiling.model import encoded, model_words
from equifuse.dynamics.compiling.network import ScriptedNetwork
from equifuse.dynamics.compiling.routines.entry import Compute, Release
from equifuse.dynamics.freezing import Frozen
from equifuse.dynamics.neighbours import Candidates
from equifuse.potential import InfoValue
from equifuse.structures.elements import Element, symbols_of

_MANY_ATOMS = 4096  # From this many on, no kernel changes its plan.


class Results(NamedTuple):
    """In float64, eV and Å. The stress is ``-virial / volume``."""

    energy: float
    energies: np.ndarray  # (atoms,)
    forces: np.ndarray  # (atoms, 3)
    virial: np.ndarray  # (3, 3)
    virials: np.ndarray | None  # (atoms, 3, 3)


class _Loaded:
    """One network in this process. Its plans for a few atoms and for many are each built when first needed."""

    def __init__(self, network: ScriptedNetwork, tile: Tile) -> None:
        self.network, self.tile = network, tile
        self.tables: dict[range, LoadedTable] = {}

    def refresh(self, block: Block) -> bool:
        """Find the weights again. Returns whether the script still computes this block."""
        if block is not self.network.block or (weights := self.network.weights()) is None:
            return False
        self.weights, self.addresses = weights, np.array([x.data_ptr() for x in weights], np.int64)
        return True

    def words(self, atoms: range) -> tuple[int, int, int]:
        if atoms not in self.tables:
            self.tables[atoms] = LoadedTable(self.network.assembly(self.tile, atoms))
        return self.tables[atoms].address, len(self.weights), self.addresses.ctypes.data


class CompiledStep:
    """Energies, forces and virials of a frozen force field, in one native call on PyTorch's threads.

    The caller prepares ``frozen`` for the structure's elements first.
    """

    def __init__(self, frozen: Frozen) -> None:
        self.frozen, self._tile = frozen, Tile(this_processor(), frozen.dtype.itemsize)
        self._compute_code, release = jit.load([Compute(), Release()], self._tile)
        self._compute = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(self._compute_code.address)
        self._workspace, self._lock = Workspace(), threading.Lock()
        weakref.finalize(self, _release, release, self._workspace).atexit = False
        self._networks: dict[str, _Loaded] = {}
        self._version: int | None = None
        self._models: dict[range, list[np.ndarray]] = {}  # The words of each come last, after what they point to.

    def __call__(
        self,
        numbers: np.ndarray,
        positions: np.ndarray,
        candidates: Candidates,
        info: Mapping[str, InfoValue] | None = None,
        per_atom_virials: bool = False,
    ) -> Results:
        """``numbers`` are atomic numbers, and ``info`` holds the values of the potential's :class:`Info` inputs."""
        count = len(numbers)
        given = {
            "atomic_numbers": _dense("numbers", numbers, np.int32, (count,)),
            "positions": _dense("positions", positions, np.float64, (count, 3)),
            "info": encoded(self.frozen.potential, info or {}),
            "pairs": _dense("pairs", candidates.pairs, np.int64, (len(candidates.pairs), 2)),
            "shifts": _dense("shifts", candidates.shifts, np.int32, (len(candidates.pairs), 3)),
            "cell": _dense("cell", candidates.cell, np.float64, (3, 3)),
            "energies": np.empty(count),
            "forces": np.empty((count, 3)),
        }
        if per_atom_virials:
            given["virials"] = np.empty((count, 3, 3))
        step = StepRecord(n_own=count, n_pairs=len(candidates.pairs), **{k: x.ctypes.data for k, x in given.items()})
        step.n_threads, step.parallel_for = torch.get_num_threads(), parallel_for()
        if (status := self.compute(step)) != Status.OK:
            self._refuse(Status(status), step.culprit, given["atomic_numbers"])
        virial = np.array(step.virial).reshape(3, 3)
        return Results(step.energy, given["energies"], given["forces"], virial, given.get("virials"))

    def compute(self, step: StepRecord) -> int:
        """What ``compute`` of the C interface does. It trusts the step's pointers."""
        few = self._tile.lanes
        atoms = range(few) if step.n_own < few else range(few, _MANY_ATOMS)
        arguments = ctypes.addressof(step), ctypes.addressof(self._workspace)
        with self._lock:
            self._refresh()
            self._load("exact" if self.frozen.tabulated is None else "tabulated")
            if (status := self._compute(self._model(atoms), *arguments)) == NEEDS_EXACT:
                self._load("exact")
                status = self._compute(self._model(atoms), *arguments)
        return status

    def export(
        self,
        path: str | os.PathLike[str],
        elements: Iterable[Element] | None = None,
        *,
        info: Mapping[str, InfoValue] | None = None,
        target: str | None = None,
    ) -> Exported:
        """Write ``<path>.o``, which defines ``<name>_field``, and its header ``<path>.h``.

        Args:
            elements: those that it must serve; by default, all. For a model whose weights follow the composition,
                the element of each atom.
            info: values that take the place of the defaults.
            target: the processors to compile for, as in :func:`equifuse.export`.
        """
        with self._lock:
            return export(self.frozen, path, elements, info or {}, target)

    def _refresh(self) -> None:
        if self._version != self.frozen.version:
            for name, loaded in list(self._networks.items()):
                # While some elements lack tables, the tabulated network is kept for when they come back.
                block = getattr(self.frozen, name)
                if block is not None and not loaded.refresh(block):
                    del self._networks[name]
            self._version = self.frozen.version
            self._models.clear()

    def _load(self, name: str) -> None:
        if name not in self._networks:
            block = getattr(self.frozen, name)
            loaded = _Loaded(ScriptedNetwork(block, self.frozen.potential, self.frozen.dtype), self._tile)
            loaded.refresh(block)
            self._networks[name] = loaded
            self._models.clear()

    def _model(self, atoms: range) -> int:
        """The address of a :class:`Model` with the networks that are loaded."""
        if atoms not in self._models:
            kept: list[np.ndarray] = []

            def store(array: np.ndarray) -> int:
                kept.append(array)
                return array.ctypes.data

            valid = {name: each for name, each in self._networks.items() if getattr(self.frozen, name) is not None}
            potential, network = self.frozen.potential, next(iter(valid.values())).network
            tables = {name: each.words(atoms) for name, each in valid.items()}
            words = model_words(self.frozen, network, potential.numbers, encoded(potential, {}), None, store, tables)
            self._models[atoms] = [*kept, np.array(words, np.int64)]
        return self._models[atoms][-1].ctypes.data

    def _refuse(self, status: Status, culprit: int, numbers: np.ndarray) -> NoReturn:
        message = MESSAGES[status].capitalize()
        if status == Status.UNKNOWN_ELEMENT:
            number, known = int(numbers[culprit]), ", ".join(self.frozen.potential.elements)
            raise ValueError(f"The model lacks the element {symbols_of([number])[0]}. It has {known}.")
        if status == Status.NO_MEMORY:
            raise MemoryError(f"{message}.")
        error = FloatingPointError if status == Status.RESULT_NOT_FINITE else ValueError
        raise error(f"{message}." if culprit < 0 else f"{message}: see atom {culprit}.")


def _dense(name: str, array: np.ndarray, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    array = np.ascontiguousarray(array, dtype)
    if array.shape != shape:
        raise ValueError(f"A step expects {name} of shape {shape}, but got {array.shape}.")
    return array


def _release(code: jit.Loaded, workspace: Workspace) -> None:
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code.address)(ctypes.addressof(workspace))
