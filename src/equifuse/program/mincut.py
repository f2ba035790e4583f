"""Makes many yes-or-no choices at once, at the least total cost, as the minimum cut of a graph.

SciPy and NetworkX have this too, but importing either takes longer than tracing a network.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

YES, NO = "yes", "no"  # Two choices that are already made.


class Choices:
    """Collects costs and requirements on choices, and then finds the cheapest set of choices to take.

    Any hashable object names a choice. Costs are whole numbers, so that ties fall alike on every machine.
    """

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # What can still flow along each edge.

    def charge(self, cost: float, *, yes: Hashable = YES, no: Hashable = NO) -> None:
        """Add a cost that is paid if the choice ``yes`` is taken while the choice ``no`` is not."""
        if cost > 0:
            self._room[yes][no] = self._room[yes].get(no, 0) + cost
            self._room[no].setdefault(yes, 0)

    def require(self, *, yes: Hashable = YES, then: Hashable) -> None:
        """Taking the choice ``yes`` means taking ``then`` as well."""
        self.charge(math.inf, yes=yes, no=then)

    def cheapest(self) -> set[Hashable]:
        """The choices to take. Among equally cheap sets, this is the smallest. The algorithm is Dinitz's."""
        while NO in (distances := self._distances()):
            self._saturate(distances)
        return set(distances)

    def _distances(self) -> dict[Hashable, int]:
        """The distance from ``YES`` of each node that can be reached along edges that have room."""
        distances: dict[Hashable, int] = {YES: 0}
        queue: list[Hashable] = [YES]
        for node in queue:
            for other, room in self._room[node].items():
                if room and other not in distances:
                    distances[other] = distances[node] + 1
                    queue.append(other)
        return distances

    def _saturate(self, distances: dict[Hashable, int]) -> None:
        """Fill all shortest paths from ``YES`` to ``NO``."""
        room = self._room
        onward = {node: [x for x in room[node] if distances.get(x) == far + 1] for node, far in distances.items()}
        path: list[Hashable] = [YES]
        while path:
            node = path[-1]
            if node == NO:
                edges = list(pairwise(path))
                flow = min(room[a][b] for a, b in edges)
                for a, b in edges:
                    room[a][b] -= flow
                    room[b][a] += flow
                path = [YES]
            elif not onward[node]:  # A dead end.
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif room[node][onward[node][-1]]:
                path.append(onward[node][-1])
            else:
                onward[node].pop()
