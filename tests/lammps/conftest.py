"""``make test-lammps`` installs LAMMPS, and passes it to these tests as ``--lmp``."""

from functools import cache
from pathlib import Path

import pytest

import equifuse.o3  # noqa: F401  (lets e3nn 0.4.4 load)
from equifuse import lammps
from equifuse.ase import Calculator
from tests.dynamics import potentials
from tests.lammps.running import Lammps, Model


@pytest.fixture(scope="session")
def lmp(pytestconfig):
    if not pytestconfig.getoption("lmp"):
        pytest.skip("lammps is not installed")
    return Path(pytestconfig.getoption("lmp")).absolute()


@pytest.fixture(scope="session")
def plugin(lmp, tmp_path_factory):
    return lammps.build_plugin(tmp_path_factory.mktemp("plugin"), lmp, download_headers=True)


@pytest.fixture
def run(lmp, plugin, tmp_path):
    return Lammps(lmp, plugin, tmp_path)


@pytest.fixture(scope="session")
def compiled(lmp, tmp_path_factory):
    """From a model and the calculator's options, to its library and a calculator in float64."""

    def compile_(model, dtype="float64", elements=potentials.ELEMENTS, structure=None, head=None, **options):
        path = tmp_path_factory.mktemp("model") / "model.so"
        lammps.compile_model(model, path, elements, structure, dtype=dtype, head=head, target="native", **options)
        return Model(path, Calculator(model, "float64", head=head))

    return compile_


@pytest.fixture(scope="session")
def own(compiled):
    """The same for a class of ``potentials``, compiled once."""
    return cache(lambda kind, dtype="float64": compiled(potentials.built(kind), dtype))
