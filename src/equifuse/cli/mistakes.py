"""Turns an exception in a command into a short message."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import typer


@contextmanager
def mistakes(as_json: bool) -> Iterator[None]:
    """Ends the command with a short message. Plugins may raise anything, and what they print is not our output."""
    from equifuse.cli.tables import complain

    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        found = {name: getattr(error, name, None) for name in ("file", "line", "stage")}
        if isinstance(error, OSError) and error.filename:
            found |= {"file": str(error.filename), "message": f"{error.strerror}."}
        else:
            found["message"] = getattr(error, "cause", None) or str(error) or type(error).__name__
        if as_json:
            print(json.dumps({"ok": False, "errors": [{"kind": "invalid", **found}]}, indent=2))
        else:
            complain(found)
        raise typer.Exit(1) from None
