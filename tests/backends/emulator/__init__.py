"""An H100 without the hardware: Triton compiles and launches as usual, and NumPy runs the PTX, thread by thread.

Unlike Triton's interpreter, this sees what the compiler made of a kernel: layouts, shared memory, barriers, vector
accesses and tensor-core instructions. It does not see ``ptxas``, and its approximate instructions round correctly.
"""

import contextlib

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from equifuse.backends import triton as backend
from tests.backends.emulator.threads import launch, parse

SHARED_BYTES = 227 * 1024  # Of one SM.


class Launcher:
    def __init__(self, source, metadata):
        with open(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")) as file:
            self.functions = parse(file.read())
        self.types, self.metadata = _flat(tuple(source.signature.values())), metadata

    def __call__(self, x, y, z, stream, function, packed, described, enter, leave, *arguments):
        assert y == z == 1
        assert x > 0
        given = [x for x, kind in zip(_flat(arguments), self.types, strict=True) if kind != "constexpr"]
        numbers = [x.data_ptr() if torch.is_tensor(x) else x for x in given]
        spans = [_span(x) for x in given if torch.is_tensor(x) and x.numel()]
        with np.errstate(all="ignore"):
            launch(self.functions, self.metadata.name, x, 32 * self.metadata.num_warps, numbers, spans, packed[2])


class Driver:
    """All that Triton asks of a driver."""

    launcher_cls = Launcher

    @property
    def utils(self):
        return self

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES}

    def load_binary(self, name, binary, shared, device):
        return name, name, 0, 0, 1024


def install():
    """For the rest of this process, CPU tensors pass for this GPU's."""
    triton.runtime.driver.set_active(Driver())
    backend._entered = contextlib.nullcontext


def _flat(items):
    return [x for item in items for x in (_flat(item) if isinstance(item, tuple) else [item])]


def _span(x):
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), (last + 1) * x.element_size()
