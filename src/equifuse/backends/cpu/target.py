"""The processor that code is generated for, and the tile geometry that follows from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm
import torch


def rounded_up(size: int, unit: int) -> int:
    """The least multiple of ``unit`` that holds ``size``."""
    return size + -size % unit


@dataclass(frozen=True)
class Target:
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str  # As LLVM spells them: "+avx2,-avx512f".

    @cached_property
    def vector_bytes(self) -> int:
        enabled = self.features.split(",")
        if "+avx512f" in enabled:
            return 64
        return 32 if "+avx" in enabled else 16

    @cached_property
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32


@cache
def this_processor() -> Target:
    """The target to run on. Like PyTorch's own kernels, it leaves AVX-512 alone under ``ATEN_CPU_CAPABILITY=avx2``."""
    llvm.initialize_native_target()
    features = llvm.get_host_cpu_features()
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())


@dataclass(frozen=True)
class Tile:
    """The sizes that follow from a processor and a dtype.

    With rows in the lanes, a tile's rows fill ``vectors`` vectors. Those hold one number of each row, and are a *line*.
    """

    target: Target
    itemsize: int
    vectors: int = 2  # Each weight that is loaded then feeds two multiply-adds.

    @cached_property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.itemsize

    @cached_property
    def rows(self) -> int:
        return self.lanes * self.vectors

    @cached_property
    def line(self) -> int:
        """The bytes of a line."""
        return self.target.vector_bytes * self.vectors
