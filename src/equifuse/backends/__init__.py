"""Back ends: each runs programs its own way, and knows no layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # The command line reads the kernel cache without loading PyTorch.
    from torch import Tensor, dtype

    from equifuse.program.program import Program

Kernel = Callable[[Sequence["Tensor"]], Sequence["Tensor"]]


class Backend(Protocol):
    """What the package of a back end defines.

    It may add ``attention_for(groups, scale, dtype)`` and ``launch_for(script, dtype)``, which may give ``None``.
    Without them, PyTorch's attention runs, and Python plays each step of a tape. One that generates no code adds
    ``is_large(program, tensors)``: whether autograd would keep too much, so that derived programs should run.
    """

    #: If so, it needs plain tensors, and derivatives are programs. Otherwise PyTorch sees and differentiates its work.
    GENERATES_CODE: bool
    #: Whether its kernels follow indices themselves. Otherwise each row gets a copy of what its index names.
    READS_INDICES: bool
    #: The dtypes that it takes. The others reach it as float32.
    DTYPES: tuple[dtype, ...]

    def obstacle(self, device: str) -> str | None:
        """Why it cannot run on this type of device, if it cannot."""

    def kernel_for(self, program: Program, dtype: dtype) -> Kernel:
        """A function from the arguments to new outputs. The runtime keeps it, and has checked what it is given.

        That covers the number of tensors, their shapes, dtypes and devices. Strides, and the range of the entries of
        an index, are the kernel's concern.
        """

    def kernel_count(self, program: Program, dtype: dtype) -> int:
        """The launches of generated code in one call."""
