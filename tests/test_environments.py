"""With ``--may-lack``, a test that misses its host fails instead of skipping."""

import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

def test_imports(): pytest.importorskip("absent.models")
@pytest.mark.skipif(True, reason="absent is not installed")
def test_marked(): pass
def test_known(): pytest.importorskip("known")
def test_other(): pytest.skip("It needs two GPUs.")
"""


def test_only_the_named_packages_may_be_missing(tmp_path):
    conftest = Path(__file__).with_name("conftest.py").read_text()
    (tmp_path / "conftest.py").write_text(conftest + "\ndel seeded")  # Which would import PyTorch.
    (tmp_path / "test_each.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", "--may-lack", "known"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 2 skipped, 2 errors" in done.stdout, done.stdout
