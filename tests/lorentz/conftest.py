import pytest
import torch

import equifuse


@pytest.fixture(autouse=True)
def _seeded_float64_interpreter():
    """These tests are about the layers' maths, so they build no kernels unless they ask for the cpu back end."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    with equifuse.backend("torch"):
        yield
    torch.set_default_dtype(previous)
