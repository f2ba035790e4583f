"""Programs by name, so that compiled graphs can refer to them with a string.

A derivative's name spells out how it is derived, ``<digest>/<wanted>:<given>``. A cached backward graph therefore
works in a process that has traced only the forward program.
"""

from __future__ import annotations

from functools import cache

from equifuse.program.derive import backward
from equifuse.program.program import Program


class _Programs(dict[str, Program]):
    def __missing__(self, key: str) -> Program:
        parent, _, step = key.rpartition("/")
        if not parent:
            raise LookupError(f"No equifuse block in this process has traced the program {key}. Use torch.export.")
        wanted, given = ([i for i, flag in enumerate(flags) if flag == "1"] for flags in step.split(":"))
        return self.setdefault(key, backward(self[parent], wanted, given))


PROGRAMS = _Programs()


def register(program: Program) -> str:
    PROGRAMS.setdefault(program.digest, program)
    return program.digest


@cache
def derivative(key: str, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> str:
    """The name of the backward program for the arguments ``wanted``, from the cotangents of the outputs ``given``."""
    return f"{key}/{''.join(['01'[flag] for flag in wanted])}:{''.join(['01'[flag] for flag in given])}"
