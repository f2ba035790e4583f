"""Strided views of the arguments that all rows share."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple


class Choice(NamedTuple):
    """In each row, the index at ``argument`` picks one of ``options`` views that lie ``stride`` elements apart."""

    argument: int
    options: int
    stride: int


@dataclass(frozen=True)
class View:
    """Part of a contiguous shared argument. It is sliced like an array; offset and strides count elements."""

    argument: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    choice: Choice | None = None

    @classmethod
    def whole(cls, argument: int, shape: tuple[int, ...]) -> View:
        return cls(argument, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> View:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __getitem__(self, key: int | slice | tuple[int | slice | None, ...] | None) -> View:
        axes = list(zip(self.shape, self.strides, strict=True))
        kept, offset = [], self.offset
        for item in key if isinstance(key, tuple) else (key,):
            if item is None:
                kept.append((1, 0))
                continue
            length, stride = axes.pop(0)
            chosen = range(length)[item]
            if isinstance(chosen, int):
                offset += chosen * stride
            elif chosen.step < 0:
                raise ValueError("A view of a parameter cannot run backwards.")
            else:
                offset += chosen.start * stride
                kept.append((len(chosen), chosen.step * stride))
        kept += axes
        return replace(self, shape=tuple(n for n, _ in kept), strides=tuple(s for _, s in kept), offset=offset)

    def chosen(self, axis: int, index: int) -> View:
        """The view without this axis. Each row picks its place along it by the argument ``index``: its species."""
        if self.choice is not None:
            raise ValueError("Weights are chosen by one index. For a pair of species, number the pairs.")
        shape, strides = list(self.shape), list(self.strides)
        choice = Choice(index, shape.pop(axis), strides.pop(axis))
        return replace(self, shape=tuple(shape), strides=tuple(strides), choice=choice)

    def reshape(self, *shape: int) -> View:
        """The same elements under another shape. The view must be contiguous."""
        packed = View.whole(self.argument, self.shape).strides
        contiguous = all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, packed, strict=True))
        if math.prod(shape) != self.size or (self.size and not contiguous):
            raise ValueError(f"Cannot reshape a view of shape {self.shape} and strides {self.strides} to {shape}.")
        return replace(self.whole(self.argument, shape), offset=self.offset, choice=self.choice)
