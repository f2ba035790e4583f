"""The spacetime algebra's tables, derived from the metric."""

from __future__ import annotations

import math
from itertools import combinations

METRIC = (1, -1, -1, -1)

#: Each slot's basis vectors: 1, e0, ..., e3, e01, ..., e23, e012, ..., e123, e0123.
BLADES = tuple(blade for grade in range(5) for blade in combinations(range(4), grade))
#: The slots of each grade.
GRADES = tuple(tuple(slot for slot, blade in enumerate(BLADES) if len(blade) == grade) for grade in range(5))


def multiply(left: int, right: int) -> tuple[int, int]:
    """The slot and the sign of the geometric product of two blades."""
    a, b = BLADES[left], BLADES[right]
    swaps = sum(i > j for i in a for j in b)
    sign = (-1) ** swaps * math.prod(METRIC[i] for i in a if i in b)
    return BLADES.index(tuple(sorted(set(a) ^ set(b)))), sign


def _product_entry(i: int, j: int) -> tuple[int, int, int, float]:
    k, sign = multiply(i, j)
    return k, i, j, sign


#: ``(x y)[k] = Σ c x[i] y[j]`` over the entries ``(k, i, j, c)``.
PRODUCT = tuple(_product_entry(i, j) for i in range(16) for j in range(16))
#: For each slot, the slot and the sign of its blade times the pseudoscalar ``I``.
DUAL = tuple(multiply(slot, 15) for slot in range(16))
#: For each slot, its blade's Minkowski square: the blade times its reverse.
SQUARES = tuple(math.prod(METRIC[i] for i in blade) for blade in BLADES)
