"""LAMMPS's commands give right numbers with the pair style, or are refused by name."""

import os
import subprocess

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.io import read
from numpy.testing import assert_allclose

from references.lammps import ONE_MACHINE
from tests.dynamics.potentials import ELEMENTS, Gated, Pairwise, built, rattled
from tests.lammps.running import PRINT, RECORD, numbers

on_all_ranks = pytest.mark.parametrize("ranks", [1, 2, 4])
WARM = "velocity all create 3000 1\n"


@pytest.fixture
def model(own):
    return own(Gated)


def crystal():
    return rattled(repeat=(2, 2, 1))


def in_box(symbols, positions, side=12.0):
    return Atoms(symbols, np.array(positions) + side / 2, cell=[side] * 3, pbc=True)


@on_all_ranks
def test_npt_in_a_triclinic_cell(run, model, ranks):
    barostat = "fix npt all npt temp 3000 3000 0.1 tri 3e5 3e5 0.1\n"
    state = run(run.start(crystal()) + model.style() + WARM + barostat, "run 25", ranks)
    assert abs(state.atoms.get_volume() / crystal().get_volume() - 1) > 0.01
    state.check(model.calculator)


@on_all_ranks
def test_minimize(run, own, ranks):
    model = own(Pairwise)
    state = run(run.start(crystal()) + model.style(), "minimize 0 0 10 100", ranks)
    assert state.energy < model.calculator.get_potential_energy(crystal()) - 1
    state.check(model.calculator)


@on_all_ranks
def test_units_real(run, model, ranks):
    setup = run.start(crystal(), "real") + model.style() + WARM + "fix nve all nve\n"
    run(setup, "run 5", ranks, units="real").check(model.calculator)


@on_all_ranks
def test_a_restart_continues_the_run(run, model, ranks):
    start, dynamics = run.start(crystal()) + WARM, model.style() + "fix nve all nve\n"
    whole = run(start + dynamics + "run 10\nwrite_restart half.restart", "run 10", 2)
    resumed = run("read_restart half.restart\n" + dynamics, "run 10", ranks)
    assert_allclose(resumed.forces, whole.forces, atol=1e-8)
    resumed.check(model.calculator)


@on_all_ranks
def test_deposit(run, model, ranks):
    slab = crystal()
    slab.set_cell([*slab.cell.lengths()[:2], 14])
    slab.wrap()
    deposit = "region above block 0 8 0 8 5 7\nfix rain all deposit 4 1 2 1 region above near 1.5 vz -30 -30\n"
    state = run(run.start(slab) + model.style() + deposit + "fix nve all nve\n", "run 10", ranks)
    assert len(state.atoms) == len(slab) + 4
    state.check(model.calculator)


@pytest.mark.parametrize("partition", ["3x1", "3x2"])
def test_neb(run, model, partition):
    atoms = crystal()
    start = run.start(atoms, before="atom_modify map yes sort 0 0")
    x, y, z = read(run.folder / "atoms.data", format="lammps-data").positions[0] + 0.6
    (run.folder / "final").write_text(f"1\n1 {x} {y} {z}\n")
    script = start + model.style() + "variable replica world 0 1 2\nfix band all neb 1.0\nmin_style quickmin\n"
    script += RECORD.replace("atoms.dump", "${replica}.dump") + "neb 0 1e-9 5 5 5 final final\n" + PRINT
    run.output(script, 3 * int(partition[-1]), options=["-partition", partition])
    states = [run.state((run.folder / f"log.lammps.{k}").read_text(), f"{k}.dump") for k in range(3)]
    assert len({round(state.energy, 6) for state in states}) == 3
    for state in states:  # The dump's forces are the band's, with its springs.
        assert_allclose(state.energies, model.calculator.get_potential_energies(state.atoms), rtol=1e-13, atol=1e-9)
        assert_allclose(state.stress, model.calculator.get_stress(state.atoms), atol=1e-9)


class Light(Gated):
    """Its lone atoms have a few eV, as those of a model trained with pseudopotentials have."""

    def __init__(self):
        super().__init__()
        self.constants = torch.tensor([-1.1, -1.6, -0.5, -0.7], dtype=torch.float64)


@on_all_ranks
def test_gcmc_deletes_an_atom_at_the_right_chemical_potential(run, own, ranks):
    """One atom of the gas sits in a cluster. Its deletion is certain just below one potential, and not seen above."""
    model, atoms = own(Light), in_box("MgOCa", [[-1, 0.2, 0.1], [0.9, -0.1, 0.3], [0.2, 2, -0.4]])
    share = model.calculator.get_potential_energy(atoms) - model.calculator.get_potential_energy(atoms[[0, 2]])
    temperature = 50
    kT, wavelength = units.kB * temperature, 17.458 / np.sqrt(15.999 * temperature)
    balanced = share + kT * np.log(wavelength**3 / atoms.get_volume())
    script = run.start(atoms) + model.style() + "group gas type 2\n"
    for label, potential in (("ABOVE", balanced + 8 * kT), ("BELOW", balanced - kT)):
        script += f"fix mc gas gcmc 1 10 0 2 1 {temperature} {potential} 0 full_energy max 1\nrun 1\n"
        script += f'print "{label} $(f_mc[5]) $(f_mc[6])"\nunfix mc\n'
    log = run.output(script, ranks)
    (tried, accepted), (_, accepted_below) = numbers("ABOVE", log), numbers("BELOW", log)
    assert tried > 0
    assert (accepted, accepted_below > 0) == (0, True)


WATER = """water
3 atoms

Coords

1 0 0 0
2 0.96 0 0
3 -0.24 0.93 0

Types

1 2
2 1
3 1
"""


def test_gcmc_exchanges_molecules_with_an_ideal_gas(run, model):
    """In a box so large that molecules seldom meet, 10 of them are as likely to gain one as to lose one."""
    (run.folder / "water.txt").write_text(WATER)
    water = in_box("OHH", [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]], side=300.0)
    water.arrays["mol-id"] = np.ones(3, int)
    wavelength = 17.458 / np.sqrt(18.015 * 1000)
    potential = units.kB * 1000 * np.log(10 * wavelength**3 / water.get_volume())
    own_energy = f"intra_energy {model.calculator.get_potential_energy(water)}"
    script = run.start(water, atom_style="full") + model.style() + "neighbor 0.5 nsq\nmolecule water water.txt\n"
    script += f"fix mc all gcmc 1 5 0 0 1 1000 {potential} 0 mol water full_energy {own_energy}\n"
    script += "variable count equal atoms/3\nfix mean all ave/time 1 300 400 v_count\n"
    (mean,) = numbers("MEAN", run.output(script + 'run 400\nprint "MEAN $(f_mean)"'))
    assert mean == pytest.approx(10, abs=1.5)


def test_gcmc_with_the_energies_of_all_electrons(run, model, compiled):
    gcmc = "group gas type 1\nfix mc gas gcmc 1 20 3 1 1 3000 -1.3 0.5 full_energy\nfix nve all nve\n"
    assert "--lone-atoms-at-zero" in run.error(run.start(crystal()) + model.style() + gcmc + "run 1")

    shifted = compiled(built(Gated), lone_atoms_at_zero=True)
    lone = {x: model.calculator.get_potential_energy(in_box(x, [[0, 0, 0]])) for x in ELEMENTS}
    for ranks in (1, 2, 4):
        command = 'run 5\nprint "ACCEPTED $(f_mc[4]) $(f_mc[6])"'
        state = run(run.start(crystal()) + shifted.style() + gcmc, command, ranks)
        assert min(numbers("ACCEPTED", state.log)) > 0
        shifts = np.array([lone[x] for x in state.atoms.symbols])
        state._replace(energy=state.energy + shifts.sum(), energies=state.energies + shifts).check(model.calculator)


def test_atom_swap_changes_types_without_a_new_list(run, model):
    swap = "fix mc all atom/swap 1 5 1 1e5 types 3 4 ke no\n"
    state = run(run.start(crystal()) + model.style() + swap, "run 3", 2)
    assert (state.atoms.numbers != crystal().numbers).any()
    state.check(model.calculator)


@on_all_ranks
def test_an_overlay_with_dispersion(run, model, ranks):
    start, elements, d3 = run.start(crystal()), " ".join(ELEMENTS), "dispersion/d3 bj pbe 12 8"
    alone = run(f"{start}pair_style {d3}\npair_coeff * * {elements}\n", ranks=ranks)
    overlay = f"pair_style hybrid/overlay equifuse {d3}\npair_coeff * * equifuse {model.path} {elements}\n"
    both = run(f"{start}{overlay}pair_coeff * * dispersion/d3 {elements}\n", ranks=ranks)
    assert alone.energy < -1
    parts = ("energy", "energies", "forces", "stress", "virials")
    rest = both._replace(**{name: getattr(both, name) - getattr(alone, name) for name in parts})
    rest.check(model.calculator)


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_hybrid_leaves_some_types_to_another_style(run, model, ranks):
    hybrid = (
        f"pair_style hybrid equifuse zero 6\npair_coeff * * equifuse {model.path} NULL O Mg Ca\npair_coeff 1 * zero\n"
    )
    exclusions = "group other type 1\nneigh_modify exclude group other all exclude type 1 2"
    state = run(run.start(crystal()) + hybrid + exclusions, ranks=ranks)
    ours = state.atoms.numbers != 1
    assert not state.forces[~ours].any()
    state._replace(atoms=state.atoms[ours], energies=state.energies[ours], forces=state.forces[ours]).check(
        model.calculator
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("newton off", ""),
        ("atom_modify sort 1 2.0", "comm_style tiled\nfix even all balance 2 0.9 rcb"),
        ("", "neighbor 2.0 multi\ncomm_modify mode multi"),
    ],
    ids=["newton off", "sorted and balanced", "multi"],
)
def test_other_ways_to_divide_the_work(run, model, before, after):
    setup = run.start(rattled(repeat=(3, 2, 2)), before=before) + model.style() + after
    run(setup + "\nfix carry all move linear 500 200 -300", "run 6", 4).check(model.calculator)


@on_all_ranks
def test_bonds_are_right_or_refused(run, model, ranks):
    water = in_box("OHH", [[0.1, 0.1, 0], [-0.86, 0.1, 0], [0.34, -0.83, 0]])
    room = "extra/bond/types 1 extra/bond/per/atom 2 extra/special/per/atom 2"
    setup = run.start(water, atom_style="full", extra=room) + "bond_style zero\nbond_coeff *\n" + model.style()
    bonds = "create_bonds single/bond 1 1 2\ncreate_bonds single/bond 1 1 3\n"
    assert "special_bonds hides" in run.error(f"{setup}special_bonds lj/coul 1 0 1\nrun 0\n{bonds}run 0", ranks)
    for weights in ("1 1 1", "1e-100 1e-100 1"):
        run(f"{setup}{bonds}special_bonds lj/coul {weights}", ranks=ranks).check(model.calculator)


HEAT_FLUX = (
    "compute k all ke/atom\ncompute e all pe/atom\ncompute s all stress/atom NULL\ncompute j all heat/flux k e s"
)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("run 0", f"{HEAT_FLUX}\nrun 0"), "cannot serve compute heat/flux"),
        (("run 0", "neigh_modify exclude type 2 3\nrun 0"), "exclude hides some"),
        (("run 0", "group frozen id 1:8\nneigh_modify exclude group frozen frozen\nrun 0"), "exclude hides some"),
        (("units metal", "units si"), "needs units metal or real, but they are si"),
        ((" Mg Ca", " Mg Fe"), "but pair_coeff names Fe"),
        ((" Mg Ca", " Mg"), "an element for each of the 4 atom types"),
        (("model.so", "absent.so"), "cannot find the model"),
        (("pair_style equifuse", "pair_style equifuse model.so"), "file goes in pair_coeff"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_mistakes_are_named(run, model, edit, message):
    assert message in run.error((run.start(crystal()) + model.style() + "run 0").replace(*edit))


def test_masses_that_contradict_the_elements_give_a_warning(run, model):
    script = run.start(crystal()) + model.style() + "run 0"
    assert "in the order of the atom types" not in run.output(script)
    assert "type 4 (mass 40.08) a lighter element than type 3" in run.output(script.replace(" Mg Ca", " Ca Mg"))


def test_a_model_that_was_copied_in_part_is_refused(run, model):
    whole = model.path.read_bytes()
    (part := run.folder / "part.so").write_bytes(whole[: len(whole) // 2])
    assert "only part of a file" in run.error(run.start(crystal()) + model._replace(path=part).style())


def test_a_file_that_is_no_model_is_refused(run, model):
    for other in (run.folder / "atoms.data", run.plugin):
        assert "is not a model" in run.error(run.start(crystal()) + model._replace(path=other).style())


@on_all_ranks
def test_coincident_atoms_are_named(run, model, ranks):
    atoms = crystal()
    atoms.positions[20] = atoms.positions[5]
    assert "(atoms 6 and 21)" in run.error(run.start(atoms) + model.style() + "run 0", ranks)


INSTANCES = """
import os, sys, lammps

def start(folder):
    os.chdir(folder)
    instance = lammps.lammps(cmdargs=["-log", "none", "-screen", "none"])
    instance.commands_string(sys.argv[1])
    os.chdir("..")
    return instance

first, second = start("first"), start("second")
for instance in (first, second, first):
    instance.command("run 0")
    print(instance.get_thermo("pe"))
second.close()
first.command("run 0")
print(first.get_thermo("pe"))
"""


def test_two_instances_with_models_of_one_name(run, own):
    expected = {}
    for name, model, atoms in (("first", own(Gated), crystal()), ("second", own(Pairwise), rattled(seed=1))):
        (folder := run.folder / name).mkdir()
        (folder / "model.so").write_bytes(model.path.read_bytes())
        start = run._replace(folder=folder).start(atoms)
        expected[name] = model.calculator.get_potential_energy(atoms)
    script = f"plugin load {run.plugin}\n{start}{model._replace(path='model.so').style()}"
    command = [run.lmp.with_name("python"), "-c", INSTANCES, script]
    done = subprocess.run(command, cwd=run.folder, env=os.environ | ONE_MACHINE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    energies = [float(word) for word in done.stdout.split()]
    assert_allclose(energies, [expected[name] for name in ("first", "second", "first", "first")], rtol=1e-13)
