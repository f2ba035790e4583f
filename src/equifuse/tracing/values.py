"""Keeps the values of a block's tensors out of its program, where they would stay fixed and get no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_READS = {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__index__", "__int__"}


class NoValues(TorchFunctionMode):
    """Refuses to turn a module's tensors, or any computed from them, into Python numbers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.owner = type(module).__name__
        # Not the children's buffers: a tensor product reads its signs from those, and watches them itself.
        held = [*module.named_parameters(), *module.named_buffers(recurse=False), *vars(module).items()]
        self.tensors = {id(x): (name, x) for name, x in held if isinstance(x, Tensor)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = [self.tensors[id(x)][0] for x in tree_leaves((args, kwargs)) if id(x) in self.tensors]
        if names and getattr(func, "__name__", "") in _READS:
            raise TypeError(
                f"{self.owner}.trace reads the value of {names[0]}, which would stay fixed in its program and get no "
                "gradient. Use equifuse.parameter(module, name), or keep a setting as a Python number."
            )
        result = func(*args, **(kwargs or {}))
        if names:
            self.tensors.update({id(y): (names[0], y) for y in tree_leaves(result) if isinstance(y, Tensor)})
        return result
