"""A model's elements, and the cutoff of each pair of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

Element = str | int
#: One distance, or a radius for each element, or a distance for each pair of elements.
Cutoff = float | Mapping[Any, float]


def atomic_number(element: Element) -> int:
    from ase.data import atomic_numbers, chemical_symbols

    if isinstance(element, str) and element in atomic_numbers:
        return atomic_numbers[element]
    if isinstance(element, Integral) and 0 <= int(element) < len(chemical_symbols):
        return int(element)
    raise ValueError(f"An element is a symbol such as 'Si' or an atomic number, but got {element!r}.")


def atomic_numbers_of(elements: Iterable[Element]) -> tuple[int, ...]:
    if isinstance(elements, str):
        raise TypeError(f"The elements are a list such as ['H', 'O'], but got the string {elements!r}.")
    numbers = tuple(map(atomic_number, elements))
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"The elements must be one or more, each named once, but got {symbols_of(numbers)}.")
    return numbers


def symbols_of(numbers: Iterable[int]) -> list[str]:
    from ase.data import chemical_symbols

    return [chemical_symbols[number] for number in numbers]


def species_of(numbers: np.ndarray, elements: tuple[int, ...]) -> np.ndarray:
    """The position of each atom's element in ``elements``."""
    if unknown := sorted(set(np.unique(numbers).tolist()) - set(elements)):
        raise ValueError(f"A structure holds {symbols_of(unknown)}, but the elements are {symbols_of(elements)}.")
    table = np.zeros(max(elements) + 1, np.int64)
    table[list(elements)] = range(len(elements))
    return table[numbers]


def cutoff_table(cutoff: Cutoff, elements: tuple[int, ...]) -> np.ndarray:
    """The symmetric matrix of cutoffs between species, from one number, each element's radius or each pair's cutoff."""
    if not isinstance(cutoff, Mapping):
        table = np.full((len(elements), len(elements)), float(cutoff))
    elif all(isinstance(key, tuple) for key in cutoff):
        table = _table_of_pairs(cutoff, elements)
    else:
        given = {atomic_number(element): float(radius) for element, radius in cutoff.items()}
        if missing := [number for number in elements if number not in given]:
            raise ValueError(f"The cutoff gives no radius for {symbols_of(missing)}.")
        radii = np.array([given[number] for number in elements])
        table = radii[:, None] + radii
    if not (np.isfinite(table) & (table > 0)).all():
        raise ValueError(f"A cutoff is a positive distance, but got {cutoff}.")
    return table


def _table_of_pairs(cutoff: Mapping[tuple[Element, Element], float], elements: tuple[int, ...]) -> np.ndarray:
    given: dict[frozenset[int], float] = {}
    for (a, b), distance in cutoff.items():
        if given.setdefault(frozenset([atomic_number(a), atomic_number(b)]), distance) != distance:
            raise ValueError(f"An edge and its reverse share a cutoff, but {(a, b)} and {(b, a)} have different ones.")
    for a in elements:
        for b in elements:
            if frozenset([a, b]) not in given:
                raise ValueError(f"The cutoff gives no distance for the pair {tuple(symbols_of([a, b]))}.")
    return np.array([[given[frozenset([a, b])] for b in elements] for a in elements], float)
