"""Options and fixtures for all tests.

On CPU tensors, ``triton`` runs in Triton's interpreter, or with ``--emulate``, as the PTX that an H100 would get.
``python -m tests.gpu`` runs the tests on a real GPU.
"""

import os
import random
import re
import shutil
import tempfile
import zlib
from typing import NamedTuple

import pytest


class Backend(NamedTuple):
    name: str
    device: str


def pytest_addoption(parser):
    parser.addoption("--backends", help="back ends for the shared suite, separated by commas (default: all)")
    parser.addoption("--device", default="cpu", help="the device of the shared suite's tensors")
    parser.addoption("--emulate", action="store_true", help="compile triton's kernels, and emulate them on the CPU")
    parser.addoption("--exhaustive", action="store_true", help="run the costly checks on every layer, not on a sample")
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run one test in N")
    parser.addoption("--seed", type=int, default=0, help="of the sample")
    parser.addoption("--share", metavar="I/N", help="run share I of N, from 0, of the tests that follow --device")
    parser.addoption("--lmp", metavar="PROGRAM", help="the LAMMPS that tests/lammps runs, with mpirun beside it")
    parser.addoption("--may-lack", metavar="NAMES", help="fail a test that skips for lack of any other package")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    folder = tempfile.mkdtemp(prefix="equifuse-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("EQUIFUSE_CACHE", folder)
    os.environ.pop("EQUIFUSE_BACKEND", None)
    # Triton must know this before it is first imported.
    os.environ["TRITON_INTERPRET"] = str(int(config.getoption("device") == "cpu" and not config.getoption("emulate")))


def pytest_generate_tests(metafunc):
    marked = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "backend" in metafunc.fixturenames and not any("backend" in names for names in marked):
        default = "torch,cpu,triton" if metafunc.definition.path.parent.name == "suite" else "torch,cpu"
        metafunc.parametrize("backend", (metafunc.config.getoption("backends") or default).split(","), indirect=True)


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("backends"):
        for item in items:  # The interpreter is slow, so a quick run takes one of its tests in 24.
            if _parameter(item, "backend") == "triton" and zlib.crc32(item.name.encode()) % 24:
                item.add_marker("exhaustive")
    kept = [item for item in items if config.getoption("exhaustive") or not item.get_closest_marker("exhaustive")]
    kept = [item for item in kept if _draw(item, config.getoption("seed")) * config.getoption("sample") < 1]
    if config.getoption("share"):
        kept = _share(kept, *map(int, config.getoption("share").split("/")))
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_lacking((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_lacking((yield), item.config)


def _failed_if_lacking(report, config):
    """A broken environment must not pass by skipping. To skip, use importorskip, or say "NAME is not installed"."""
    allowed = config.getoption("may_lack")
    if allowed is not None and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        found = re.search(r"could not import '(\w+)|(\w+)[\w.]* is not installed", reason)
        if found and (found[1] or found[2]) not in allowed.split(","):
            report.outcome, report.longrepr = "failed", f"{reason}. This environment may lack only: {allowed}."
    return report


def _draw(item, seed):
    """A number in [0, 1) that other tests do not change."""
    return random.Random(f"{seed} {item.nodeid}").random()


def _parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def _share(items, index, count):
    """The tests of one layer stay together, so that no two processes build its kernels."""
    groups = {}
    for item in items:
        if {"backend", "device", "place"} & set(item.fixturenames):
            groups.setdefault(getattr(_parameter(item, "case"), "name", item.nodeid), []).append(item)
    return [item for group in sorted(groups.values(), key=len, reverse=True)[index::count] for item in group]


@pytest.fixture(scope="session")
def triton_device(pytestconfig):
    """The device on which triton's kernels run, with whatever stands in for a GPU set up."""
    pytest.importorskip("triton")
    if pytestconfig.getoption("emulate"):
        from tests.backends.emulator import install

        install()
    elif pytestconfig.getoption("device") == "cpu":
        from tests.backends.quick_interpreter import install

        install()
    return pytestconfig.getoption("device")


@pytest.fixture
def backend(request):
    """Each chosen back end in turn, forced for the test."""
    import equifuse

    if request.param == "triton":
        request.getfixturevalue("triton_device")
    with equifuse.backend(request.param):
        yield Backend(request.param, request.config.getoption("device"))


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
