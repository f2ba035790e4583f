"""PyTorch's default dtype, which e3nn and the hosts read while they build a layer, a model or a graph."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def host_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set the default dtype for a host's own code, and silence that code's many warnings."""
    with default_dtype(dtype), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
