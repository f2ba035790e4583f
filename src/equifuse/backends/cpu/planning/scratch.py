"""Places buffers in a thread's scratch memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

from equifuse.backends.cpu.codegen.frames import CACHE_LINE


class Scratch:
    """Hands out byte offsets. Freed buffers are used again, latest first, since those are still in the cache."""

    def __init__(self) -> None:
        self.size = 0
        self.live: dict[Hashable, int] = {}  # The offset of each buffer in use, by its key.
        self.room: dict[Hashable, int] = {}  # The size of each of those that own their memory.
        self.freed: dict[int, list[int]] = defaultdict(list)  # The offsets of the free buffers of each size.

    def reserve(self, size: int) -> int:
        """Memory for the whole call."""
        start = self.size
        lines = math.ceil(size / CACHE_LINE) | 1  # An odd number spreads equal buffers over the cache's sets.
        self.size += lines * CACHE_LINE
        return start

    def acquire(self, key: Hashable, size: int) -> int:
        """Memory until the key is released. Asking again with a live key gives the same memory."""
        if key not in self.live:
            fitting = [room for room, offsets in self.freed.items() if offsets and size <= room <= 2 * size]
            self.room[key] = min(fitting, default=size)
            self.live[key] = self.freed[self.room[key]].pop() if fitting else self.reserve(size)
        return self.live[key]

    def inherit(self, key: Hashable, dying: Hashable) -> None:
        """Take over the memory of a buffer that is about to be released."""
        self.live[key] = self.live[dying]
        self.room[key] = self.room.pop(dying)

    def release(self, key: Hashable) -> None:
        start = self.live.pop(key)
        if key in self.room:
            self.freed[self.room.pop(key)].append(start)
