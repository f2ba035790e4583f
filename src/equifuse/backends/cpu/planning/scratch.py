"""Places buffers in a thread's scratch memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from equifuse.backends.cpu.codegen.frames import CACHE_LINE


class Scratch:
    """Hands out byte offsets. Freed buffers are used again, latest first, since those are still in the cache."""

    def __init__(self) -> None:
        self.size = 0
        self.live: dict[Hashable, int] = {}
        self.room: dict[Hashable, int] = {}  # Of the live buffers that own their memory.
        self.freed: dict[int, list[int]] = defaultdict(list)

    def reserve(self, size: int) -> int:
        """Memory for the whole call. An odd number of cache lines spreads equal buffers over the cache's sets."""
        start = self.size
        self.size += (-(-size // CACHE_LINE) | 1) * CACHE_LINE
        return start

    def acquire(self, key: Hashable, size: int) -> int:
        if key not in self.live:
            size = min((room for room, free in self.freed.items() if free and size <= room <= 2 * size), default=size)
            self.live[key], self.room[key] = self.freed[size].pop() if self.freed[size] else self.reserve(size), size
        return self.live[key]

    def inherit(self, key: Hashable, dying: Hashable) -> None:
        """Take over the memory of a buffer that is about to be released."""
        self.live[key], self.room[key] = self.live[dying], self.room.pop(dying)

    def release(self, key: Hashable) -> None:
        start = self.live.pop(key)
        if key in self.room:
            self.freed[self.room.pop(key)].append(start)
