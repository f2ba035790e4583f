"""Shares memory among a script's arrays, before their numbers of rows are known."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from equifuse.backends.cpu.codegen.launcher import Word


class Block(NamedTuple):
    """The part of an arena from ``start`` to ``stop``. An arena is named by its unit: a size in bytes."""

    unit: Word
    start: int
    stop: int


class Memory:
    """Hands out blocks, and uses those that were released again.

    Sizes that are multiples of one *unit*, such as a count of rows, share an *arena*. A block takes its first gap.
    """

    def __init__(self) -> None:
        self.taken: dict[Word, list[Block]] = defaultdict(list)
        self.bounds: dict[Word, set[int]] = defaultdict(set)

    def take(self, size: Word) -> Block:
        if size.base and size.factor:
            unit, length = size, 1
        elif size.factor:
            unit, length = Word(0, 1, size.register), size.factor
        else:
            unit, length = Word(1), max(size.base, 1)
        start = 0
        for other in sorted(self.taken[unit]):
            if other.start - start >= length:
                break
            start = other.stop
        block = Block(unit, start, start + length)
        self.taken[unit].append(block)
        self.bounds[unit] |= {block.start, block.stop}
        return block

    def release(self, block: Block) -> None:
        self.taken[block.unit].remove(block)

    def buffers(self) -> dict[tuple[Word, int], Word]:
        """The arenas, cut wherever a block starts or stops, so that the launcher aligns the start of every block.

        Returns each buffer's size, by its unit and start.
        """
        return {
            (unit, start): Word(unit.base * (stop - start), unit.factor * (stop - start), unit.register)
            for unit, bounds in self.bounds.items()
            for start, stop in pairwise(sorted(bounds))
        }
