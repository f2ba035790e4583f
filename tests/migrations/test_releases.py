"""What each earlier release stored opens whole, and computes what it did then."""

import io
import lzma
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import equifuse
from tests.migrations import models, models_0_2
from tests.migrations.models import results

RELEASES = {"0.1.0": models, "0.2.0": models_0_2}
STORED = {release: pickle.loads(lzma.decompress(x.FILE.read_bytes())) for release, x in RELEASES.items()}


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in STORED for name in STORED[release]])
def test_a_pickle_and_a_state_dict(release, name):
    def load(what, **options):
        return torch.load(io.BytesIO(STORED[release][name][what]), **options)

    def restored(state):
        model = RELEASES[release].MODELS[name][0]().eval()
        model.load_state_dict(dict(state))  # Without its `_metadata`, as safetensors or a renaming of keys leaves it.
        return model

    if name.startswith("e3nn"):
        pytest.importorskip("e3nn", "0.6", "An older e3nn cannot open the code that a newer one stored.")
    inputs, expected = load("data")
    built = restored(load("state"))
    opened = load("model", weights_only=False)
    for model in (built, restored(opened.state_dict()), opened, pickle.loads(pickle.dumps(opened))):
        with equifuse.backend("torch"):  # Builds no kernel.
            assert_close(results(model, inputs), expected, rtol=1e-4, atol=1e-5)
    if release != "0.1.0" and name.startswith(("e3nn", "lgatr")):
        return  # Since 0.2.0, an accelerated model is pickled as its host's own.
    with equifuse.backend("torch"):
        assert len(equifuse.explain(opened, *inputs).programs) >= 1
    assert list(opened.state_dict()) == list(built.state_dict())
    if name != "deeph_e3.yaml":  # Its stages without weights have other ids now.
        assert repr(opened) == repr(built)


def test_a_pickle_opens_before_equifuse_is_imported():
    code = "import io, sys, torch; torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)"
    subprocess.run([sys.executable, "-c", code], input=STORED["0.1.0"]["own block"]["model"], check=True)
