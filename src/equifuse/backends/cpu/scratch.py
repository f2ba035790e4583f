"""Places buffers in a thread's scratch memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

_CACHE_LINE = 64


class Scratch:
    """Hands out byte offsets. Freed buffers are used again, latest first, since those are still in the cache."""

    def __init__(self) -> None:
        self.size = 0
        self.live: dict[Hashable, tuple[int, int]] = {}
        self.freed: dict[int, list[int]] = defaultdict(list)

    def reserve(self, size: int) -> int:
        """Memory for the whole call. An odd number of cache lines spreads equal buffers over the cache's sets."""
        start = self.size
        self.size += (-(-size // _CACHE_LINE) | 1) * _CACHE_LINE
        return start

    def acquire(self, key: Hashable, size: int) -> int:
        if key not in self.live:
            size = min((room for room, free in self.freed.items() if free and size <= room <= 2 * size), default=size)
            self.live[key] = (self.freed[size].pop() if self.freed[size] else self.reserve(size), size)
        return self.live[key][0]

    def release(self, key: Hashable) -> None:
        start, size = self.live.pop(key)
        self.freed[size].append(start)
