import pytest

import equifuse
from equifuse.pipeline.transforms import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


@pytest.fixture
def interpreted():
    """For tests of wiring, which need no compiled kernel."""
    with equifuse.backend("torch"):
        yield


@pytest.fixture
def write(tmp_path):
    def write(content, name="recipe.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
