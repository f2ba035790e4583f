import pytest
import torch

import equifuse.o3  # noqa: F401  (lets e3nn 0.4.4 load)
from references.precision import default_dtype


@pytest.fixture(autouse=True)
def in_float64():
    """e3nn's tables are only as exact as the default dtype under which a layer is built."""
    with default_dtype(torch.float64):
        yield
