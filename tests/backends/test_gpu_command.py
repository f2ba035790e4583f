"""``python -m tests.gpu``, rehearsed on the CPU in an environment that holds only what it says it needs."""

import os
import subprocess
import sysconfig
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

pytest.importorskip("triton")

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def command(tmp_path, pytestconfig):
    venv.create(tmp_path, symlinks=True)
    packages = tmp_path / sysconfig.get_path("purelib", vars={"base": "."})
    pending, links = ["torch", "triton", "e3nn", "llvmlite", "pytest"], {}
    while pending:
        distribution = metadata.distribution(pending.pop())
        links |= {x.parts[0]: distribution.locate_file(x.parts[0]) for x in distribution.files if x.parts[0] != ".."}
        needs = map(Requirement, distribution.requires or ())
        pending += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
    for name, target in links.items():
        (packages / name).symlink_to(target)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*options):
        arguments = [tmp_path / "bin" / "python", "-m", "tests.gpu", "--jobs", "2", *options]
        return subprocess.run(arguments, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)

    return run


def test_it_needs_five_packages(command, tmp_path):
    """The benchmark runs in the plain interpreter, as a user's own program would."""
    tests = "--device cpu -k 'test_oracle and (RMSNorm or EquiLayerNorm or Pipeline) or a_whole_block'"
    benchmark = f"--device cpu --cases glu@toy equilinear@toy --rows 3 --eager-only --warm-only --raw {tmp_path}"
    done = command(f"--pytest={tests}", f"--benchmark={benchmark}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" passed") + done.stdout.count(" skipped") >= 2
    assert done.stdout.count("results agree") == 4


def test_nothing_is_timed_after_a_failure(command):
    done = command("--pytest=--no-such-option")
    assert done.returncode == 1
    assert "benchmark was not run" in done.stderr
