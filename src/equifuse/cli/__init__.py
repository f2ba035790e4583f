"""The ``equifuse`` command."""

import sys
from io import TextIOWrapper

from equifuse.cli.commands import app

__all__ = ["app", "main"]


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # A name in a recipe may not exist in the encoding of a pipe.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="equifuse")
