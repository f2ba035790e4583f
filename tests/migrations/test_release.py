"""What release 0.1.0 stored opens whole, and computes what it did then."""

import io
import lzma
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import equifuse
from tests.migrations.models import FILE, MODELS, results

STORED = pickle.loads(lzma.decompress(FILE.read_bytes()))


def load(name, what, **options):
    return torch.load(io.BytesIO(STORED[name][what]), **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_and_a_state_dict(name):
    if name.startswith("e3nn"):
        pytest.importorskip("e3nn", "0.6", "An older e3nn cannot open the code that a newer one stored.")
    inputs, expected = load(name, "data")
    built = MODELS[name][0]().eval()
    built.load_state_dict(load(name, "state"))
    opened = load(name, "model", weights_only=False)
    for model in (built, opened, pickle.loads(pickle.dumps(opened))):
        with equifuse.backend("torch"):  # Builds no kernel.
            assert_close(results(model, inputs), expected, rtol=1e-4, atol=1e-5)
    with equifuse.backend("torch"):
        assert len(equifuse.explain(opened, *inputs).programs) >= 1
    assert repr(opened) == repr(built)


def test_a_pickle_opens_before_equifuse_is_imported():
    code = "import io, sys, torch; torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)"
    subprocess.run([sys.executable, "-c", code], input=STORED["own block"]["model"], check=True)
