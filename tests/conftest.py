"""Options and fixtures for all tests.

``pytest tests/suite --backends triton --device cuda`` runs the shared suite on a GPU, and ``--backends triton`` alone
runs it through Triton's interpreter.
"""

import os
import shutil
import tempfile
from typing import NamedTuple

import pytest


class Backend(NamedTuple):
    name: str
    device: str


def pytest_addoption(parser):
    parser.addoption("--backends", default="torch,cpu", help="back ends for the shared suite, separated by commas")
    parser.addoption("--device", default="cpu", help="the device of the shared suite's tensors")
    parser.addoption("--exhaustive", action="store_true", help="run the costly checks on every layer, not on a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    folder = tempfile.mkdtemp(prefix="equifuse-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("EQUIFUSE_CACHE", folder)
    os.environ.pop("EQUIFUSE_BACKEND", None)
    if "triton" in config.getoption("backends") and config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_generate_tests(metafunc):
    marked = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "backend" in metafunc.fixturenames and not any("backend" in names for names in marked):
        metafunc.parametrize("backend", metafunc.config.getoption("backends").split(","), indirect=True)


@pytest.fixture
def backend(request):
    """Each chosen back end in turn, forced for the test."""
    import equifuse

    with equifuse.backend(request.param):
        yield Backend(request.param, request.config.getoption("device"))


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
