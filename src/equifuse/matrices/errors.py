"""Errors that name the file at fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns whatever a damaged file makes its parser raise into a ``ValueError`` that names the file."""
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing.")
    try:
        yield path
    except KeyError as error:
        raise ValueError(f"{path} lacks an entry: {error}") from error
    except (OSError, EOFError, ValueError, IndexError, TypeError, RuntimeError, AssertionError) as error:
        raise ValueError(f"{path} is damaged, or does not fit its structure. {error}") from error
