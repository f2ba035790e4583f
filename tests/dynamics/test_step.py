"""The compiled step gives what the potential gives through autograd: from Python, from C, and on several ranks."""

import ctypes
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int64, c_void_p
from importlib.resources import files
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from numpy.testing import assert_allclose, assert_array_equal

import equifuse
from equifuse import o3, trace
from equifuse.dynamics.compiling import interface
from equifuse.dynamics.compiling.interface import ABSENT, Status
from equifuse.dynamics.compiling.step import CompiledStep
from equifuse.dynamics.neighbours import Neighbours
from tests.dynamics import linking
from tests.dynamics.linking import Call, linked
from tests.dynamics.potentials import CONSTANTS, ELEMENTS, Pairwise, built, rattled


class Relayed(equifuse.Potential):
    """Messages pass twice, to targets and to sources. It reads both kinds of info, and a mean over the structure."""

    def __init__(self):
        info = {"task": equifuse.Info("b */", ["a", "b */"]), "heat": equifuse.Info(key="temperature")}
        super().__init__(ELEMENTS, 3.5, CONSTANTS, **info)
        self.embedding, self.tasks = torch.nn.Embedding(4, 3), torch.nn.Embedding(2, 3)
        self.envelope, self.readout = o3.CosineCutoff(3.5), o3.Linear("3x0e", "0e")

    def trace(self, species, vectors, edges, heat, batch, task):
        weight = trace(self.envelope, vectors.norms())
        x = trace(self.embedding, species) * heat + trace(self.tasks, task)
        x = edges.target.sum(edges.source.gather(x) * weight).apply("tanh")
        x = x + batch.gather(batch.mean(x).apply("tanh"))
        x = edges.source.sum(edges.source.gather(x) * edges.target.gather(x) * weight).apply("tanh")
        return trace(self.readout, x)


class Reversed(equifuse.Potential):
    """Each edge reads its reverse, and weighs it by a softmax."""

    def __init__(self):
        super().__init__(ELEMENTS, 3.5)
        self.embedding, self.envelope = torch.nn.Embedding(4, 1), o3.CosineCutoff(3.5)

    def trace(self, species, vectors, edges, reverse):
        x = edges.source.gather(trace(self.embedding, species)) * trace(self.envelope, vectors.norms())
        return edges.target.sum(reverse.gather(x) * edges.target.softmax(x))


class Unchanged:
    """Stands in for a frozen potential. ``tabulated`` may be any potential, so that a test sees which one ran."""

    version, shortest = 0, 1.0

    def __init__(self, potential, tabulated=None):
        self.potential, self.exact, self.tabulated = potential, potential, tabulated
        self.dtype = next(potential.parameters()).dtype

    def prepare(self, counts, info):
        pass


def candidates_of(atoms, cutoff=4.0):
    return Neighbours(cutoff, 0.4)(atoms.positions, atoms.cell.array, atoms.pbc)


def run(step, atoms, **options):
    info = step.frozen.potential.info_of(atoms.info)
    return step(atoms.numbers, atoms.positions, candidates_of(atoms), info, **options)


def assert_as_autograd(potential, atoms, energies, forces, virial):
    with torch.no_grad(), equifuse.backend("torch"):
        expected = potential(potential.graph(atoms))
    assert_allclose(energies, expected.energies, rtol=0, atol=1e-10)
    assert_allclose(forces, expected.forces, atol=1e-11)
    if atoms.pbc.all():
        assert_allclose(-np.reshape(virial, (3, 3)) / atoms.get_volume(), expected.stress[0], atol=1e-12)


def heated(atoms):
    atoms.info["temperature"] = 0.7
    return atoms


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    """A potential, and its exported description."""
    potential, path = built(Relayed), tmp_path_factory.mktemp("field") / "relayed"
    return potential, linked(CompiledStep(Unchanged(potential)).export(path, info={"heat": 0.7}, target="native"))


@pytest.fixture
def _three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_three_threads")
@pytest.mark.parametrize("kind", [Pairwise, Relayed, Reversed])
def test_as_autograd(kind):
    step = CompiledStep(Unchanged(potential := built(kind)))
    dense = Atoms("H", cell=[0.6, 0.65, 0.7], pbc=True)  # Its atom has more edges than are sorted together.
    lone, molecule = Atoms("Ca"), Atoms("OH2", [[0, 0, 0], [1, 0, 0], [0, 1, 9]])
    for atoms in map(heated, [rattled(), rattled(repeat=3), lone, molecule, dense, rattled()]):
        results = run(step, atoms, per_atom_virials=True)
        assert_as_autograd(potential, atoms, results.energies, results.forces, results.virial)
        assert results.energy == pytest.approx(results.energies.sum(), rel=1e-14)
        assert_allclose(results.virials.sum(axis=0), results.virial, atol=1e-9)
        assert_array_equal(run(step, atoms).forces, results.forces)
    assert run(step, heated(Atoms())).energy == 0


def test_each_atom_has_half_of_its_pairs_virials():
    potential, atoms = built(Pairwise), rattled()
    graph = potential.graph(atoms)
    (source, target), vectors = graph.edges.numpy(), graph.vectors.numpy()
    species, r = graph.species.numpy(), np.linalg.norm(vectors, axis=1)
    slope = np.subtract(*(potential.formula(species[source], species[target], r + h) for h in (1e-6, -1e-6))) / 2e-6
    expected = np.zeros((len(atoms), 3, 3))
    for end in (source, target):
        np.add.at(expected, end, -np.einsum("e,ea,eb->eab", slope / r / 2, vectors, vectors))
    assert_allclose(run(CompiledStep(Unchanged(potential)), atoms, per_atom_virials=True).virials, expected, atol=1e-7)


def test_float32_rounds_neither_constants_nor_positions(tmp_path):
    step, atoms = CompiledStep(Unchanged(built(Pairwise).float())), rattled()
    expected = run(CompiledStep(Unchanged(built(Pairwise))), atoms)
    atoms.positions += 1e5
    call = Call.of(atoms, candidates_of(atoms))
    assert call.on(linked(step.export(tmp_path / "single", target="native"))) == Status.OK
    for results in (run(step, atoms), call):
        assert_allclose(results.energies, expected.energies, rtol=0, atol=1e-5)
        assert_allclose(results.forces, expected.forces, atol=2e-5)


def test_a_close_pair_runs_the_exact_network(tmp_path):
    exact, other = built(Pairwise), built(Pairwise)
    other.depths.data *= 2
    step = CompiledStep(Unchanged(exact, other))
    field = linked(step.export(tmp_path / "both", target="native"))
    for distance, potential in ((1.01, other), (0.99, exact), (1.01, other)):
        atoms = Atoms("OH2", [[0, 0, 0], [distance, 0, 0], [0, 2, 0]])
        call = Call.of(atoms, candidates_of(atoms))
        assert call.on(field) == Status.OK
        for results in (run(step, atoms), call):
            assert_as_autograd(potential, atoms, results.energies, results.forces, None)


def test_tables_may_go_and_come_back():
    exact, other, atoms = built(Pairwise), built(Pairwise), rattled()
    other.depths.data *= 2
    step = CompiledStep(frozen := Unchanged(exact))
    for tabulated in (other, None, other):
        frozen.tabulated, frozen.version = tabulated, frozen.version + 1
        assert_as_autograd(frozen.tabulated or exact, atoms, *run(step, atoms)[1:4])


def test_a_new_version_is_read():
    step, atoms = CompiledStep(frozen := Unchanged(built(Pairwise))), rattled()
    run(step, atoms)
    frozen.exact.depths.data = frozen.exact.depths.data * 2
    frozen.version += 1
    assert_as_autograd(frozen.exact, atoms, *run(step, atoms)[1:4])


def test_python_names_the_cause():
    step = CompiledStep(Unchanged(potential := built(Pairwise)))
    with pytest.raises(ValueError, match="same place: see atom 1"):
        run(step, Atoms("H3", [[1, 1, 1], [0, 0, 0], [0, 0, 5]], cell=[5, 5, 5], pbc=True))
    with pytest.raises(ValueError, match="lacks the element Fe"):
        run(step, Atoms("Fe"))
    potential.depths.data.fill_(np.inf)
    with pytest.raises(FloatingPointError, match="not a finite number"):
        run(step, rattled())


def test_the_c_example_beside_a_second_model(tmp_path):
    potential, molecule = built(Pairwise), rattled()
    molecule.pbc = False
    molecule.write(tmp_path / "molecule.xyz")
    step = CompiledStep(Unchanged(potential))
    objects = [step.export(tmp_path / name, target="native").object for name in ("other", "model")]
    source = Path(__file__).parents[2] / "examples" / "forces.c"
    strict = ["-std=c99", "-pedantic", "-Wall", "-Werror", f"-I{tmp_path}"]
    subprocess.run(["cc", *strict, source, *objects, "-lm", "-o", tmp_path / "forces"], check=True)
    with open(tmp_path / "molecule.xyz") as file:
        energy, *forces = map(float, subprocess.check_output([tmp_path / "forces"], stdin=file).split())
    expected = run(step, molecule)
    assert energy == pytest.approx(expected.energy, abs=1e-6)
    assert_allclose(np.reshape(forces, (-1, 3)), expected.forces, atol=1e-6)

    molecule.pbc = [False, True, False]
    molecule.write(tmp_path / "wire.xyz")
    refused = subprocess.run([tmp_path / "forces"], input=(tmp_path / "wire.xyz").read_bytes(), capture_output=True)
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert b"periodic" in refused.stderr


def test_the_description(relayed):
    _, field = relayed
    assert (field.version, field.name, field.cutoff, field.real_bytes) == (1, b"relayed", 3.5, 8)
    assert (field.length_unit, field.energy_unit, field.needs_one_rank) == (b"Angstrom", b"eV", None)
    assert field.atomic_numbers[: field.n_elements] == [1, 8, 12, 20]
    assert field.symbols[:4] == [b"H", b"O", b"Mg", b"Ca"]
    assert field.messages[: field.n_messages] == [interface.MESSAGES[status].encode() for status in Status]
    task, heat = field.info[: field.n_info]
    assert (task.name, task.default_value, task.choices[: task.n_choices]) == (b"task", 1, [b"a", b"b */"])
    assert (heat.key, heat.default_value, heat.n_choices) == (b"temperature", 0.7, 0)
    assert re.fullmatch(b"[0-9a-f]{64}", field.hash)
    assert not field.composition


def test_the_header_agrees_with_python(tmp_path):
    structs = {"step": interface.StepRecord, "info": linking.Info, "field": linking.Field}
    facts = [f"EQUIFUSE_FIELD_{status.name} == {status.value}" for status in Status]
    facts += [f"EQUIFUSE_FIELD_VERSION == {interface.VERSION}", f"EQUIFUSE_ABSENT == {ABSENT}"]
    for name, kind in (structs | {"workspace": interface.Workspace}).items():
        facts.append(f"sizeof(equifuse_{name}) == {ctypes.sizeof(kind)}")
    for name, kind in structs.items():
        facts += [f"offsetof(equifuse_{name}, {x}) == {getattr(kind, x).offset}" for x, _ in kind._fields_]
    header = files("equifuse.dynamics.compiling").joinpath("equifuse_field.h").read_text()
    source = tmp_path / "facts.c"
    source.write_text("#include <stddef.h>\n" + header + "".join(f'_Static_assert({x}, "{x}");\n' for x in facts))
    subprocess.run(["cc", "-std=c11", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", source], check=True)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_each_mistake_has_its_status(relayed):
    _, field = relayed
    atoms = rattled()
    near = candidates_of(atoms)
    numbers, half = atoms.numbers.astype(np.int32), near.pairs[:, 0] < near.pairs[:, 1]
    mistakes = [
        (Status.BAD_ARGUMENT, -1, {"n_pairs": -1}),
        (Status.BAD_ARGUMENT, -1, {"positions": None}),
        (Status.BAD_ARGUMENT, -1, {"cell": None}),
        (Status.BAD_ARGUMENT, -1, {"n_foreign": 1}),
        (Status.BAD_ARGUMENT, 2, {"atomic_numbers": changed(numbers, 2, ABSENT)}),
        (Status.BAD_INDEX, -1, {"pairs": changed(near.pairs, (5, 1), 8)}),
        (Status.BAD_INDEX, -1, {"pairs": changed(near.pairs, (5, 0), -1)}),
        *((Status.UNKNOWN_ELEMENT, 3, {"atomic_numbers": changed(numbers, 3, z)}) for z in (0, 26, 119, -2)),
        (Status.INPUT_NOT_FINITE, 4, {"positions": changed(atoms.positions, (4, 1), np.nan)}),
        (Status.INPUT_NOT_FINITE, -1, {"cell": changed(near.cell, (0, 0), np.inf)}),
        *((Status.BAD_INFO, -1, {"info": np.array(x)}) for x in ([2.0, 1], [0.5, 1], [-1.0, 1], [0, np.nan])),
        (Status.HALF_LIST, -1, {"n_pairs": half.sum(), "pairs": near.pairs[half], "shifts": near.shifts[half]}),
    ]
    for status, culprit, given in mistakes:
        call = Call.of(atoms, near, **given)
        assert (call.on(field), call.step.culprit) == (status, culprit), given
    assert field.compute(None, None) == Status.BAD_ARGUMENT


def test_elements_and_composition_are_those_exported(tmp_path):
    potential, water = built(Pairwise), Atoms("OH2", [[0, 0, 0], [1, 0, 0], [0, 1, 0]])
    potential.needs_composition = True
    step = CompiledStep(Unchanged(potential))
    with pytest.raises(ValueError, match="element of each atom"):
        step.export(tmp_path / "water")
    field = linked(step.export(tmp_path / "water", water.numbers, target="native"))
    assert field.composition[: field.n_elements] == [2, 1]
    for symbols, status in (("HOH", Status.OK), ("O2H", Status.WRONG_COMPOSITION), ("CaH2", Status.UNKNOWN_ELEMENT)):
        water.symbols = symbols
        assert Call.of(water, candidates_of(water)).on(field) == status


def test_an_absent_atom_counts_for_nothing():
    potential, atoms = built(Pairwise), rattled()
    call = Call.of(atoms, candidates_of(atoms), atomic_numbers=changed(atoms.numbers.astype(np.int32), 0, ABSENT))
    assert CompiledStep(Unchanged(potential)).compute(call.step) == Status.OK
    assert_as_autograd(potential, atoms[1:], call.energies[1:], call.forces[1:], call.step.virial)
    assert [call.energies[0], *call.forces[0]] == [0] * 4


def test_a_parallel_loop_may_run_in_any_order(relayed):
    (potential, field), atoms, sizes = relayed, heated(rattled(repeat=3)), []

    @CFUNCTYPE(None, c_int64, c_int64, c_int64, CFUNCTYPE(None, c_int64, c_int64, c_void_p), c_void_p, c_void_p)
    def backwards(begin, end, grain, body, closure, context):
        sizes.append((end - begin, context))
        for first in reversed(range(begin, end, grain)):
            body(first, min(first + grain, end), closure)

    call = Call.of(atoms, candidates_of(atoms), n_threads=5, parallel_for=backwards, context=42)
    assert call.on(field) == Status.OK
    assert (5, 42) in sizes
    assert_as_autograd(potential, atoms, call.energies, call.forces, call.step.virial)


class Ranks:
    """Threads that stand in for ranks. Each has all periodic images as ghosts, and lists them as LAMMPS does."""

    FLAG = 1 << 30

    def __init__(self, atoms, owned):
        self.atoms, self.barrier = atoms, threading.Barrier(len(owned), timeout=60)
        self.posted = [None] * len(owned)
        self.rows = [np.array([*own, *np.setdiff1d(range(len(atoms)), own)], int) for own in owned]
        self.calls = [self._call(rank, len(own)) for rank, own in enumerate(owned)]

    def _call(self, rank, own):
        atoms, rows = self.atoms, self.rows[rank]
        shifts = np.array(sorted(product((-1, 0, 1), repeat=3), key=any)) @ atoms.cell
        positions = (shifts[:, None] + atoms.positions[rows]).reshape(-1, 3)
        distances = np.linalg.norm(positions[:own, None] - positions, axis=2)
        lists = [np.flatnonzero((x > 0) & (x < 4)).astype(np.int32) | self.FLAG for x in distances]
        exchange = CFUNCTYPE(None, c_void_p, c_int64, c_void_p)
        call = Call(
            own,
            len(rows) - own,
            n_ghosts=len(positions) - own,
            atomic_numbers=np.tile(atoms.numbers[rows], len(shifts)).astype(np.int32),
            positions=positions,
            ghost_rows=np.tile(np.arange(len(rows), dtype=np.int32), len(shifts))[own:],
            n_neighbours=np.array([len(x) for x in lists], np.int32),
            neighbours=np.array([x.ctypes.data for x in lists], np.int64),
            flag_bits=self.FLAG,
            forward=exchange(lambda start, size, _: self._exchange(rank, own, start, size, own)),
            reverse=exchange(lambda start, size, _: self._exchange(rank, own, start, size, len(rows))),
            sum=exchange(lambda start, count, _: self._sum(rank, doubles(start, count))),
        )
        call.lists = lists
        return call

    def _sum(self, rank, numbers):
        self.posted[rank] = numbers.copy()
        self.barrier.wait()
        numbers[:] = sum(self.posted)
        self.barrier.wait()

    def _exchange(self, rank, own, start, size, counted):
        """Sums the first rows of all ranks by atom. Going forward, only the own rows count."""
        rows = self.rows[rank]
        mine = doubles(start, len(rows) * size // 8).reshape(len(rows), -1)
        total = np.zeros_like(mine)
        total[rows[:counted]] = mine[:counted]
        self._sum(rank, total)
        mine[:] = total[rows]
        if counted > own:
            mine[own:] = np.nan

    def run(self, field):
        with ThreadPoolExecutor(len(self.calls)) as pool:
            return list(pool.map(lambda call: call.on(field), self.calls))

    def total(self, name):
        """A result by atom, summed over the ranks."""
        total = np.zeros((len(self.atoms), *getattr(self.calls[0], name).shape[1:]))
        for call, rows in zip(self.calls, self.rows, strict=True):
            total[rows[: len(getattr(call, name))]] += getattr(call, name)
        return total


def doubles(start, count):
    return np.ctypeslib.as_array((ctypes.c_double * count).from_address(start))


@pytest.mark.parametrize("owned", [[range(8)], [[0, 3, 4], [], [1, 2, 5, 6, 7]]])
def test_ranks(relayed, owned):
    (potential, field), atoms = relayed, heated(rattled())
    ranks = Ranks(atoms, owned)
    assert ranks.run(field) == [Status.OK] * len(owned)
    virial = sum(np.array(call.step.virial) for call in ranks.calls)
    assert_as_autograd(potential, atoms, ranks.total("energies"), ranks.total("forces"), virial)
    assert_allclose(ranks.total("virials").sum(axis=0).ravel(), virial, atol=1e-11)


def test_all_ranks_report_the_error_of_one(relayed):
    ranks = Ranks(rattled(), [range(3), [], range(3, 8)])
    ranks.calls[2].given["atomic_numbers"][1] = 26
    assert ranks.run(relayed[1]) == [Status.UNKNOWN_ELEMENT] * 3
    assert [call.step.culprit for call in ranks.calls] == [-1, -1, 1]


def test_reverse_edges_need_one_rank(tmp_path):
    potential, atoms = built(Reversed), rattled()
    field = linked(CompiledStep(Unchanged(potential)).export(tmp_path / "reversed", target="native"))
    assert b"reverse edge" in field.needs_one_rank
    assert Ranks(atoms, [range(3), range(3, 8)]).run(field) == [Status.NEEDS_ONE_RANK] * 2
    (call,) = Ranks(atoms, [range(8)]).calls
    call.step.forward = call.step.reverse = call.step.sum = None
    assert call.on(field) == Status.OK
    assert_as_autograd(potential, atoms, call.energies, call.forces, call.step.virial)
