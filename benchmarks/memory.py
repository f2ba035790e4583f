"""How much memory a call takes."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from equifuse.backends.cpu import outputs


def peak_bytes(run: Callable[[], Any], device: torch.device) -> int:
    """How far a warm call raises memory above what is held before it.

    On the CPU that is resident memory, which also sees what kernels allocate outside PyTorch. It needs Linux and glibc.
    """
    run()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # Freed pages that stay resident would be reused unseen.
    outputs.release()
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak()
    before = resident_bytes("VmHWM")
    run()
    return resident_bytes("VmHWM") - before


def resident_bytes(field: str) -> int:
    """This process's resident memory as Linux reports it: ``VmRSS`` now, or ``VmHWM`` at its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def reset_peak() -> None:
    """Let ``VmHWM`` start again from the present size."""
    Path("/proc/self/clear_refs").write_text("5")
