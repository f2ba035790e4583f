"""``equifuse lammps``: the manual's recipe, the plugin's checks, and files of the last release."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.io import read
from typer.testing import CliRunner

from equifuse.ase import Calculator
from equifuse.cli import app
from equifuse.lammps import builds, copy_source, headers, script
from equifuse.lammps import plugin as plugins
from references.lammps import ONE_MACHINE
from tests.dynamics import hosts
from tests.dynamics.potentials import Charged, Pairwise, built, rattled

MANUAL = (Path(__file__).parents[2] / "docs" / "lammps.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)


def command(*words, succeeds=True):
    done = CliRunner().invoke(app, ["lammps", *map(str, words)])
    assert (done.exit_code == 0) == succeeds, done.output
    return done.stdout if succeeds else done.output


@hosts.needs("sevenn")
def test_the_manuals_recipe(lmp, tmp_path):
    """All but the installation, with fewer steps."""
    recipe = "\n".join(blocks("sh")[1:]).replace("run 1000", "run 3").replace("atom 100", "atom 3")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(lmp.parent), os.environ["PATH"]])
    anywhere = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMP_NUM_THREADS": "1"}
    anywhere |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe", "PATH": path}
    done = subprocess.run(["bash", "-ec", recipe], cwd=tmp_path, env=os.environ | ONE_MACHINE | anywhere, text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT)  # fmt: skip
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "salt.in").read_text() == blocks("lammps")[0]
    energy = float(re.search(r"^ +3 +\S+ +(\S+)", done.stdout, re.MULTILINE)[1])
    moved = read(tmp_path / "salt.dump", format="lammps-dump-text", specorder=["Na", "Cl"])
    assert energy == pytest.approx(Calculator(tmp_path / "sevennet.pth").get_potential_energy(moved), abs=2e-3)


def test_a_charged_molecule_in_a_folder_with_an_odd_name(run, monkeypatch):
    monkeypatch.chdir(run.folder)
    atoms, potential = molecule("H2O", info={"charge": -1, "temperature": 0.5}), built(Charged)
    atoms.write("water.xyz")
    torch.save(potential, "mine.pt")
    options = ["--info", "heat=0.25", "--dtype", "float64", "--target", "native", "--elements", "H,O,Mg,Ca"]
    lines = command("mine.pt", "a $b #c/it's.so", "--structure", "water.xyz", "--no-plugin", *options)
    run(lines, ranks=2).check(Calculator(potential, "float64"), info={"charge": -1, "temperature": 0.25})


def written(atoms, types, folder):
    script.write_data(folder / "atoms.data", atoms, types)
    return read(folder / "atoms.data", format="lammps-data", atom_style="atomic")


def test_the_types_of_an_earlier_data_file_are_replaced(tmp_path):
    atoms = written(rattled(), ["H", "O", "Mg", "Ca"], tmp_path)
    types = ["Ca", "H", "Mg", "O"]
    assert [types[k - 1] for k in written(atoms, types, tmp_path).arrays["type"]] == list(rattled().symbols)


@pytest.mark.parametrize("pbc", [True, (True, True, False), False])
def test_a_left_handed_cell_is_not_mirrored(tmp_path, pbc):
    atoms = molecule("H2O2", cell=[[1, 7, 0], [6, 0, 1], [0, 1, 8]], pbc=pbc)
    assert atoms.cell.handedness < 0
    copy = written(atoms, ["H", "O"], tmp_path)
    assert copy.get_dihedral(2, 0, 1, 3) == pytest.approx(atoms.get_dihedral(2, 0, 1, 3))
    if atoms.pbc.all():  # The atoms lie in the lattice as they did, up to its third vector's sign.
        before, after = (np.diff(x.get_scaled_positions(wrap=False), axis=0) for x in (atoms, copy))
        np.testing.assert_allclose(after * [1, 1, -1], before, atol=1e-12)


# What equifuse 0.2.0 wrote, with pickle's own pieces for the name and the contents of the model's file.
def old_file(name, contents):
    def piece(value):
        return pickle.dumps(value, 3)[2:-1]

    return b"".join([
        b"\x80\x04\x8c\x1cequifuse.dynamics.pair_style\x8c\tPairStyle\x93)\x81}(\x8c\x04name", piece(name),
        b"\x8c\x08contents", piece(contents), b"\x8c\x07options\x8c\x07float64NN\x87",
        b"\x8c\relement_types](\x8c\x01H\x8c\x01Oe\x8c\x07rcutfacG@\x00\x00\x00\x00\x00\x00\x00",
        b"\x8c\x0cndescriptorsK\x01\x8c\x07nparamsK\x01ub.",
    ])  # fmt: skip


def test_a_pkl_of_the_last_release_keeps_its_model_and_dtype(run):
    torch.save(potential := built(Pairwise), saved := run.folder / "mine.pt")
    (old := run.folder / "old.pkl").write_bytes(old_file("mine.pt", saved.read_bytes()))
    lines = command(old, run.folder / "new.so", "--elements", "H,O,Mg,Ca", "--no-plugin", "--target", "native")
    run(run.start(rattled()) + lines).check(Calculator(potential, "float64"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mine.pt mine.pkl --elements O", "must end in .so"),
        ("mine.pt pair_equifuse.so --elements O", "one of the plugin's files"),
        ("absent.pt m.so --elements O", "no model file absent.pt"),
        ("mine.pt m.so", "Name the element of each atom type"),
        ("mine.pt m.so --elements O,Xx", "Xx"),
        ("mine.pt m.so --elements O,Fe --no-plugin", "lacks the element Fe"),
        ("mine.pt m.so --elements O --structure atoms.xyz", "must name each of Mg, O, Ca, H once"),
        ("mine.pt m.so --structure isotopes.xyz", "atoms of H in isotopes.xyz differ in mass"),
        ("mine.pt m.so --elements O --info charge", "NAME=VALUE"),
        ("mine.pt m.so --elements O --info spin=1 --no-plugin", "the model takes charge, heat"),
        ("mine.pt m.so --elements O --info charge=7 --no-plugin", "charge must be one of"),
        ("mine.pt m.so --elements O --lmp absent", "no LAMMPS program 'absent'"),
        ("mine.pt m.so --elements O --lmp true", "did not print a version of LAMMPS"),
        ("mine.pt m.so --elements O --into-source .", "not LAMMPS's source"),
        ("other.pkl m.so --elements O --no-plugin", "not a file that 'equifuse lammps' wrote"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    torch.save(built(Charged), "mine.pt")
    rattled().write("atoms.xyz")
    molecule("H2O", masses=[16, 1, 2]).write("isotopes.xyz")
    Path("other.pkl").write_bytes(pickle.dumps(np.zeros(2)))
    assert message in command(*words.split(), succeeds=False)
    assert not list(tmp_path.glob("*.so"))


@pytest.fixture(scope="module")
def include(lmp, tmp_path_factory):
    build = builds.inspect(lmp)
    return headers.find(build, headers.download(build, tmp_path_factory.mktemp("headers")))


@pytest.mark.parametrize(
    ("change", "mpi", "message"),
    [
        ({"release": date(2024, 8, 29)}, None, "built for version 20240829, but this LAMMPS has version 20250722"),
        ({"integers": "BIGBIG"}, None, "built for 64-bit atom IDs, but this LAMMPS has 32-bit atom IDs"),
        ({}, "typedef int MPI_Comm;", "built for an MPI like MPICH, but this LAMMPS has an MPI like Open MPI"),
        ({}, "#define MPI_STUBS", "built for no MPI, but this LAMMPS has an MPI like Open MPI"),
        ({}, None, "pair_equifuse.so: cannot open"),
    ],
    ids=["version", "integers", "another MPI", "no MPI", "half a plugin"],
)
def test_a_plugin_for_another_lammps_says_so(run, include, change, mpi, message):
    build = builds.inspect(run.lmp)._replace(**change)
    compiler = plugins.compiler_command(build, include)
    if mpi:
        (run.folder / "mpi.h").write_text(mpi)
        compiler.insert(1, f"-I{run.folder}")
    (plugin := run.folder / plugins.PLUGIN).write_bytes(plugins.loader(build, compiler))
    assert message in run._replace(plugin=plugin).error("pair_style equifuse")


def test_headers_are_downloaded_only_on_request_and_must_be_of_the_same_release(lmp, tmp_path):
    with pytest.raises(ValueError, match=r"no C\+\+ headers beside it.*--download-headers"):
        plugins.build_plugin(tmp_path, lmp)
    (source := tmp_path / "src").mkdir()
    (source / "pair.h").touch()
    (source / "version.h").write_text('#define LAMMPS_VERSION "29 Aug 2024"')
    with pytest.raises(ValueError, match=r"those of LAMMPS 29 Aug 2024, but .* 22 Jul 2025"):
        plugins.build_plugin(tmp_path, lmp, tmp_path)


def test_the_copied_source_compiles_as_lammps_would_include_it(lmp, include, tmp_path):
    shutil.copytree(include, source := tmp_path / "src")
    (source / "pair.cpp").touch()
    (file,) = [path for path in copy_source(tmp_path) if path.suffix == ".cpp"]
    # LAMMPS lists its styles by reading each header again, with this macro.
    with file.open("a") as text:
        text.write("#define PAIR_CLASS\n#define PairStyle(key, Class) Pair *key(LAMMPS *l) { return new Class(l); }\n")
        text.write('#include "pair_equifuse.h"\nauto *listed = equifuse;\n')
    compiler = plugins.compiler_command(builds.inspect(lmp), source)
    subprocess.run([*compiler, "-std=c++11", "-Wall", "-Werror", "-fsyntax-only", file], check=True)
