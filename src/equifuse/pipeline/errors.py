"""How a mistake in a recipe is reported."""

from __future__ import annotations

import reprlib
from collections.abc import Collection
from difflib import get_close_matches

_MOST_CHOICES = 20
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxlevel = 2


class RecipeError(ValueError):
    """A mistake in a recipe. ``file``, ``line`` (from 1) and ``stage`` are ``None`` where they do not apply."""

    def __init__(self, cause: str, file: str | None = None, line: int | None = None, stage: str | None = None) -> None:
        super().__init__(cause, file, line, stage)
        self.cause, self.file, self.line, self.stage = cause, file, line, stage

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        stage = "" if self.stage is None else f"stage {self.stage!r}"
        return ": ".join(filter(None, (place, stage, self.cause)))


class OptionError(ValueError):
    """A value is refused. ``path`` holds the keys that lead to it, from which the loader finds its line."""

    def __init__(self, cause: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(cause)
        self.path = path


def unknown(kind: str, name: str, choices: Collection[str]) -> str:
    """The message for a name that is not among the choices, with the nearest one that is."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(name[:100].lower(), by_lower, n=1)
    guess = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(list(choices)[:_MOST_CHOICES])
    if len(choices) > _MOST_CHOICES:
        listed += ", ..."
    return f"Unknown {kind} {brief(name)}.{guess} " + (f"The choices are {listed}." if choices else "There are none.")


def counted(count: int, noun: str) -> str:
    """Such as ``1 input`` or ``2 inputs``."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def brief(value: object) -> str:
    return _BRIEF.repr(value)
