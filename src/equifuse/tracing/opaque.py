"""Inputs that are no tensors, such as an attention's options. A tape hands them as they are to the steps that ask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from equifuse.program.program import Argument
from equifuse.tracing.features import Indices, Layout
from equifuse.tracing.tape import Expected


class OpaqueInput:
    """The base class of what such an input holds."""


class Opaque(Indices):
    """The input while it is traced. Like an index, it is only a position, and no program reads values from it."""


@dataclass(frozen=True)
class OpaqueLayout(Layout):
    @property
    def shape(self) -> tuple[()]:
        return ()

    @property
    def argument(self) -> Argument:
        return Argument(())

    def read(self, position: int) -> Opaque:
        return Opaque(position, self)

    def accept(self, features: Any) -> Opaque | None:
        return features if isinstance(features, Opaque) else None

    def expected(self, name: str) -> Expected:
        return super().expected(name)._replace(is_opaque=True)

    def __str__(self) -> str:
        return "options"
