import pytest
import torch

from tests.suite.support import default_dtype


@pytest.fixture(autouse=True)
def float64():
    with default_dtype(torch.float64):
        yield
