"""The team that kernels get in Python: PyTorch's threads, and scratch memory that is kept between calls."""

from __future__ import annotations

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from equifuse.backends.cpu import outputs
from equifuse.backends.cpu.codegen.team import Team

_KEPT_BYTES = 8 << 20  # More scratch memory than this is only borrowed for a call, from the outputs' idle memory.
_THREADS = int(Team.THREADS)  # Quicker to read.


@cache
def parallel_for() -> int:
    """From PyTorch's stable C interface: runs a function on PyTorch's own threads."""
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0


class TorchTeam(threading.local):
    """Each Python thread has its own, whose words lie at ``address``."""

    def __init__(self) -> None:
        self.words = array("q", [0] * len(Team))
        self.address = self.words.buffer_info()[0]
        self.kept = np.empty(0, np.uint8)

    def run(self, code: Callable[[bytes], int], frame: bytes) -> int:
        """Call code that returns minus a number of bytes if the team's memory is too small, and give it those."""
        self.words[_THREADS] = torch.get_num_threads()
        status = code(frame)
        if status >= 0:
            return status
        self.words[Team.PARALLEL_FOR] = parallel_for()  # Every first call comes here, since it has no memory yet.
        if -status <= _KEPT_BYTES:
            self.kept = np.zeros(-status, np.uint8)
            self._lend(self.kept)
            return code(frame)
        with outputs.borrowed(-status) as memory:
            try:
                self._lend(memory)
                return code(frame)
            finally:
                self._lend(self.kept)

    def _lend(self, memory: np.ndarray) -> None:
        self.words[Team.MEMORY], self.words[Team.MEMORY_BYTES] = memory.ctypes.data, memory.size


team = TorchTeam()
