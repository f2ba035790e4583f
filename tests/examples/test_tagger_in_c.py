"""The C program, built by one line, tags jets as Python does."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.lorentz.compare import moved

pytest.importorskip("lgatr")
import export_tagger


def test_its_logits_are_pythons(tmp_path):
    torch.manual_seed(0)
    export_tagger.write(moved(export_tagger.build()), export_tagger.load_data()[0][:20], tmp_path)
    source = Path(export_tagger.__file__).with_name("tagger.c")
    subprocess.run(["cc", "-O2", "-I.", source, "tagger.o", "-lm", "-o", "tagger"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "tagger", input=(tmp_path / "jets.txt").read_bytes())
    expected = np.loadtxt(tmp_path / "logits.txt")
    assert expected.std() > 0.01
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-3)
