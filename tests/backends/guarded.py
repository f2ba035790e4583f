"""Memory between two inaccessible pages, so that a stray read or write stops the process."""

import ctypes
import math
import mmap

import torch
from torch.overrides import TorchFunctionMode


def guarded_empty(shape, dtype, at_end):
    """A tensor full of NaN that touches the page before it, or the one after."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    body = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, body + 2 * page), dtype=torch.uint8)
    for offset in (0, page + body):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + offset), ctypes.c_size_t(page), 0) == 0
    start = page + (body - size if at_end else 0)
    return memory[start : start + size].view(dtype).view(shape).fill_(math.nan if dtype.is_floating_point else -1)


class GuardedOutputs(TorchFunctionMode):
    def __init__(self, at_end):
        super().__init__()
        self.at_end, self.count = at_end, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.new_empty:
            return function(*args, **(kwargs or {}))
        self.count += 1
        return guarded_empty(kwargs["size"] if kwargs else args[1], args[0].dtype, self.at_end)
