"""Checks on constructor arguments."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral


def check_choice(option: str, given: str, choices: Collection[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"Unknown {option} {given!r}. The choices are {', '.join(choices)}.")
    return given


def check_count(option: str, given: int) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or given < 1:
        raise ValueError(f"{option} must be a whole number of at least 1, but got {given!r}.")
    return int(given)


def check_flag(option: str, given: bool) -> bool:
    """A string such as ``"false"`` would count as true."""
    if given not in (True, False):
        raise TypeError(f"{option} must be True or False, but got {given!r}.")
    return bool(given)


def check_index(option: str, given: int, terms: Collection[object]) -> int:
    if not isinstance(given, Integral) or not 0 <= given < len(terms):
        raise IndexError(f"An instruction must name one of the {len(terms)} terms of {option}, but got {given!r}.")
    return int(given)
