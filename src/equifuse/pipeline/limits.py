"""What a recipe may ask for. Together these bound the time and memory that loading a small file can take."""

from __future__ import annotations

from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise ValueError(self.refusal(f"{amount:,}" if amount < 10**18 else "far more"))

    def refusal(self, amount: str = "more") -> str:
        return f"The limit is {self.most:,} {self.unit}, but got {amount}."


SIZE = Limit(256 * 1024, "bytes of file size")
NESTING = Limit(32, "levels of nesting")
VALUES = Limit(20_000, "keys and values, after alias expansion")
TEXT = Limit(256 * 1024, "characters of keys and values, after alias expansion")
NAME = Limit(128, "characters in a name")
STAGES = Limit(256, "stages")
PORTS = Limit(64, "inputs or outputs of a stage")

DEGREE = Limit(12, "for the degree l")
TERMS = Limit(256, "terms in a layout")
WIDTH = Limit(100_000, "components in a layout")
SPECIES = Limit(128, "species")
ORBITALS = Limit(64, "orbitals along a block")

LAYERS = Limit(2_000, "linear maps and other layers in all stages")
PATHS = Limit(100_000, "paths between terms in all layers")
COMPONENTS = Limit(10_000_000, "components in all layers")
PARAMETERS = Limit(100_000_000, "parameters")
