"""The functions that a program calls: one computes a step, and one frees a workspace."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import sizeof
from dataclasses import dataclass
from typing import Any

from equifuse.backends.cpu.codegen.emit import POINTER, VOID, Flag, Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.launcher import MOST_ROWS, ScriptRun
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.steps import is_below
from equifuse.backends.cpu.codegen.team import Team
from equifuse.backends.cpu.target import Tile
from equifuse.dynamics.compiling.interface import ATOMIC_NUMBERS, NEEDS_EXACT, Network, Status, Workspace
from equifuse.dynamics.compiling.routines.forces import FORCE, VIRIAL
from equifuse.dynamics.compiling.routines.job import Job, JobRecord, Note, PartStep
from equifuse.dynamics.compiling.routines.pairs import Count, Place
from equifuse.dynamics.compiling.routines.values import (
    Double,
    Doubles,
    Int32s,
    Struct,
    all_of,
    any_of,
    is_given,
    is_null,
)

#: A network's script takes the counts of these kinds of rows, and then the job, the species and its weights.
KINDS = ("nodes", "edges", "graphs", "rows", "sums")

_CANDIDATES_PER_PART = 1000  # Fewer take less time than handing them to a thread.
_USUAL_NEIGHBOURS = 64  # Stands in for the length of an atom's own list, since adding those up would be serial work.
_MOST_THREADS = 1 << 16
_IS_CLOSE, _ELEMENTS = 0, len(Status)  # Ranks sum their votes: this one, one for each error, and one for each atom.


@dataclass(frozen=True)
class Compute(Code):
    """Takes a model, a step and a workspace, and returns a status."""

    def define(self, module: Any, name: str, tile: Tile) -> None:
        f = Function(module, name, "ppp", tile, returns=True)
        model, step, workspace = f.args
        status = Variable(f.integer(Status.BAD_ARGUMENT))
        with f.when(all_of(is_given(step), is_given(workspace))):
            state = Struct(f.words(sizeof(JobRecord) // 8), JobRecord)
            state.model, state.step = model, step
            status.set(_Emitter(state.start, workspace).run())
        f.finish(status.get())


@dataclass(frozen=True)
class Release(Code):
    """Takes a workspace, and frees its memory."""

    def define(self, module: Any, name: str, tile: Tile) -> None:
        f = Function(module, name, "p", tile, returns=True)
        workspace = Struct(f.args[0], Workspace)
        with f.when(is_given(workspace.start)):
            for memory in (workspace.atoms.memory, workspace.arrays.memory, workspace.team[Team.MEMORY].pointer()):
                f.call("free", VOID, memory)
            workspace.start.clear(f.integer(sizeof(Workspace)))
        f.finish(f.integer(Status.OK))


class _Emitter(Job):
    """Emits one step. The ranks agree on a status before each stage that exchanges, so none waits for one that left."""

    def __init__(self, state: Pointer, workspace: Pointer) -> None:
        super().__init__(state)
        self.workspace = Struct(workspace, Workspace)
        self.status = Variable(self.f.integer(Status.OK))
        self.votes = Doubles(self.f.words(_ELEMENTS + ATOMIC_NUMBERS))

    def run(self) -> Int:
        self.step.culprit = -1
        self.votes.start.clear(self.f.integer(8 * (_ELEMENTS + ATOMIC_NUMBERS)))
        self._check_arguments()
        self._check_info()
        with self._unless_failed():
            self._divide_work()
        with self._unless_failed():
            self._count_edges()
        self._agree(is_given(self.model.composition).select(_ELEMENTS + ATOMIC_NUMBERS, _ELEMENTS, self.status.get()))
        self._check_composition()

        has_tables = all_of(is_given(self.model.tabulated.table), self.votes[_IS_CLOSE].compare("==", 0.0))
        tabulated, exact = self.model.tabulated.start, self.model.exact.start
        network = Struct(has_tables.select(tabulated, exact, exact), Network)
        self._fail(is_null(network.table), NEEDS_EXACT)
        with self._unless_failed():
            self._run_network(network)
        return self.status.get()

    @contextmanager
    def _unless_failed(self) -> Iterator[None]:
        with self.f.when(self.status.get().compare("==", Status.OK)):
            yield

    def _fail(self, is_wrong: Flag, status: Int | int) -> None:
        """The first error stays."""
        old = self.status.get()
        self.status.set(all_of(is_wrong, old.compare("==", Status.OK)).select(status, old, old))

    def _check_arguments(self) -> None:
        f, step, model = self.f, self.step, self.model
        atoms, has_foreign = step.n_own + step.n_ghosts, step.n_foreign.compare(">", 0)
        counts = (step.n_own, step.n_ghosts, step.n_foreign, step.n_pairs, atoms, step.n_own + step.n_foreign)
        callbacks = [is_given(callback) for callback in (step.forward, step.reverse, step.sum)]
        mistakes = [
            *(~is_below(count, f.integer(MOST_ROWS)) for count in counts),
            ~is_below(step.n_threads, f.integer(_MOST_THREADS)),
            all_of(atoms.compare(">", 0), any_of(is_null(step.atomic_numbers), is_null(step.positions))),
            all_of(step.n_ghosts.compare(">", 0), is_null(step.ghost_rows)),
            all_of(step.n_pairs.compare(">", 0), any_of(is_null(step.pairs), is_given(step.neighbours))),
            all_of(is_given(step.neighbours), is_null(step.n_neighbours)),
            all_of(is_given(step.shifts), is_null(step.cell)),
            all_of(any_of(*callbacks), ~all_of(*callbacks)),
        ]
        self._fail(any_of(*mistakes), Status.BAD_ARGUMENT)
        self._fail(
            all_of(model.needs_one_rank.compare("!=", 0), any_of(has_foreign, *callbacks)), Status.NEEDS_ONE_RANK
        )
        lacks_callbacks = all_of(model.needs_callbacks.compare("!=", 0), has_foreign, is_null(step.sum))
        self._fail(lacks_callbacks, Status.BAD_ARGUMENT)
        with self._unless_failed(), f.when(is_given(step.shifts)):
            for i in f.range(9):
                self._fail(~Doubles(step.cell)[i].is_finite(), Status.INPUT_NOT_FINITE)

    def _check_info(self) -> None:
        f, step, model = self.f, self.step, self.model
        self.state.info = is_given(step.info).select(step.info, model.defaults, step.info)
        for i in f.range(model.n_info):
            value, choices = Doubles(self.state.info)[i], model.n_choices[i]
            is_choice = all_of(
                is_below(value.truncated(), choices), value.compare("==", Double.of(f, value.truncated()))
            )
            is_valid = all_of(value.is_finite(), any_of(choices.compare("==", 0), is_choice))
            self._fail(~is_valid, Status.BAD_INFO)
            is_other = value.compare("!=", Doubles(model.defaults)[i])
            self._fail(all_of(is_given(model.composition), is_other), Status.WRONG_COMPOSITION)

    def _divide_work(self) -> None:
        """Choose the number of parts, and find room for what they write."""
        step, state, team = self.step, self.state, self.workspace.team
        own, rows = step.n_own, step.n_own + step.n_foreign
        threads = is_given(step.parallel_for).select(step.n_threads.max(1), 1, own)
        team[Team.PARALLEL_FOR], team[Team.CONTEXT] = step.parallel_for.address(), step.context.address()
        team[Team.THREADS] = threads

        candidates = is_given(step.neighbours).select(own * _USUAL_NEIGHBOURS, step.n_pairs, own)
        # Each part clears numbers for every row, which must not cost more than its candidates do.
        most = (candidates // _CANDIDATES_PER_PART + 1).min(candidates * 4 // (rows + 1) + 4)
        state.parts, state.rows = threads.min(most), rows
        state.width = is_given(step.virials).select(FORCE + VIRIAL, FORCE, own)

        sizes = {"notes": state.parts * sizeof(Note), "species": rows * 8, "starts": (own + 1) * 8}
        sizes["counts"] = state.parts * own * 4
        place = self._room(self.workspace.atoms, sum(sizes.values(), self.f.integer(sizeof(Note))))
        place = place.address().aligned(sizeof(Note)).pointer()
        for name, size in sizes.items():
            setattr(state, name, place)
            place += size

    def _room(self, area: Struct, size: Int) -> Pointer:
        """The area's memory, with this many bytes or more. It grows with a margin, as the number of edges wavers."""
        f = self.f
        with f.when(area.size.compare("<", size)):
            f.call("free", VOID, area.memory)
            area.size = size + size // 16
            area.memory = Pointer(f, f.call("malloc", POINTER, area.size))
            area.size = is_given(area.memory).select(area.size, 0, size)
        self._fail(is_null(area.memory), Status.NO_MEMORY)
        return area.memory

    def _count_edges(self) -> None:
        f, step, state = self.f, self.step, self.state
        self._run(Count())
        self._read_errors()
        least, imbalance = Variable(Double.of(f, math.inf)), Variable(f.integer(0))
        for part in f.range(state.parts):
            least.set(least.get().intrinsic("minnum", self.note(part).least))
            imbalance.set(imbalance.get() + self.note(part).imbalance)
        self._fail(all_of(step.n_ghosts.compare("==", 0), imbalance.get().compare("!=", 0)), Status.HALF_LIST)
        with f.when(least.get().compare("<", self.model.shortest * self.model.shortest)):
            self.votes[_IS_CLOSE] = Double.of(f, 1.0)

        with self._unless_failed():
            self._run(Place())
            starts, edges = state.starts, Variable(f.integer(0))
            starts[0] = 0
            for atom in f.range(step.n_own + 1, start=1):
                edges.set(edges.get() + starts[atom])
                starts[atom] = edges.get()
            self._fail(edges.get().compare(">", MOST_ROWS), Status.BAD_ARGUMENT)
            with f.when(is_given(self.model.composition)):
                for atom in f.range(step.n_own):
                    number = Int32s(step.atomic_numbers)[atom]
                    with f.when(number.compare(">=", 0)):
                        self.votes[number + _ELEMENTS] += 1.0

    def _run(self, step: PartStep) -> None:
        step.call(self.f, self.workspace.team, [(self.state.start, self.f.integer(1))])

    def _read_errors(self) -> None:
        """Take the first part's error, of those that have one."""
        for part in self.f.range(self.state.parts):
            note = self.note(part)
            with self._unless_failed(), self.f.when(note.status.compare("!=", Status.OK)):
                self.status.set(note.status)
                self.step.culprit = note.culprit

    def _agree(self, count: Int | int = _ELEMENTS) -> None:
        """Sum so many votes over the ranks. All then have the lowest error that any of them had."""
        f, step, mine = self.f, self.step, self.status.get()
        with f.when(is_given(step.sum)):
            with f.when(mine.compare("!=", Status.OK)):
                self.votes[mine] = Double.of(f, 1.0)
            step.sum.invoke(self.votes.start, f.integer(count), step.context)
            self.status.set(f.integer(Status.OK))
            for status in f.range(len(Status), start=1):
                self._fail(self.votes[status].compare(">", 0.0), status)
            step.culprit = mine.compare("==", self.status.get()).select(step.culprit, -1, mine)

    def _check_composition(self) -> None:
        f, expected = self.f, self.model.composition
        with f.when(is_given(expected)):
            for number in f.range(ATOMIC_NUMBERS):
                count = self.votes[number + _ELEMENTS].truncated()
                self._fail(count.compare("!=", expected[number]), Status.WRONG_COMPOSITION)

    def _run_network(self, network: Struct) -> None:
        f, step, state = self.f, self.step, self.state
        counts = {"nodes": step.n_own, "edges": state.starts[step.n_own], "graphs": f.integer(1), "rows": state.rows}
        counts["sums"] = state.parts * state.rows * state.width
        given = [*(counts[kind] for kind in KINDS), state.start.address(), state.species.address()]
        launch = ScriptRun(network.table, self.workspace.team, given, network.weights, network.n_weights)
        memory = self._room(self.workspace.arrays, launch.lay_out())
        self._agree()
        with self._unless_failed():
            status = launch.run(memory)
            self._fail(status.compare("!=", Status.OK), status)
            self._read_errors()
            self._add_up()
            self._agree()

    def _add_up(self) -> None:
        f, step = self.f, self.step
        step.energy = Double.of(f, 0.0)
        step.virial.clear(f.integer(8 * VIRIAL))
        for part in f.range(self.state.parts):
            step.energy += self.note(part).energy
            for k in f.range(VIRIAL):
                Doubles(step.virial)[k] += Doubles(self.note(part).virial)[k]
