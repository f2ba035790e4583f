import pytest
import torch

from references.precision import default_dtype


@pytest.fixture(autouse=True)
def float64():
    with default_dtype(torch.float64):
        yield
