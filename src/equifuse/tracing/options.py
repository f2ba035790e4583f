"""Checks on constructor arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from numbers import Integral
from typing import Any


def check_choice(option: str, given: str, choices: Collection[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"Unknown {option} {given!r}. The choices are {', '.join(choices)}.")
    return given


def check_count(option: str, given: Any, least: int = 1) -> int:
    """Check that a size is an integer of at least ``least``, and return it as a plain ``int``."""
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{option} must be an integer, but got {given!r}.")
    if given < least:
        raise ValueError(f"{option} must be at least {least}, but got {given}.")
    return operator.index(given)


def check_positive(option: str, given: float) -> float:
    if not 0 < given < math.inf:
        raise ValueError(f"{option} must be positive and finite, but got {given}.")
    return float(given)


def check_probability(option: str, given: float) -> float:
    if not 0 <= given <= 1:
        raise ValueError(f"{option} is a probability, between 0 and 1, but got {given}.")
    return float(given)


def check_flag(option: str, given: bool) -> bool:
    """Check that an option is True or False. A string such as ``"false"`` would otherwise count as true."""
    if given not in (True, False):
        raise TypeError(f"{option} must be True or False, but got {given!r}.")
    return bool(given)


def check_index(option: str, given: int, terms: Collection[object]) -> int:
    if not isinstance(given, Integral) or not 0 <= given < len(terms):
        raise IndexError(f"An instruction must name one of the {len(terms)} terms of {option}, but got {given!r}.")
    return int(given)
