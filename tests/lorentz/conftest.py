import pytest
import torch

import equifuse
from references.precision import default_dtype


@pytest.fixture(autouse=True)
def float64_without_kernels():
    """These tests are about the layers' maths, so they build no kernels unless they ask for the cpu back end."""
    with default_dtype(torch.float64), equifuse.backend("torch"):
        yield
