"""Reports for people. Every string goes through ``_plain``, so no name is ever read as markup or as an escape."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Report = dict[str, Any]

_PIPED_WIDTH = 10_000  # Logs and pipes get whole lines.


def check(report: Report) -> None:
    def slots(stage: Report) -> list[str]:
        sides = [("in ", x) for x in stage["inputs"]] + [("out", x) for x in stage["outputs"]]
        return [f"{side} {x['slot']} ({x['domain']}): {x['layout']}" for side, x in sides]

    rows = [
        (
            [stage["id"], stage["transform"]],
            slots(stage),
            _count(stage["parameters"]),
            _count(stage["multiply_adds"]),
            "called" if stage["program"] is None else str(stage["program"] + 1),
            _error(stage["equivariance_error"]),
        )
        for stage in report["stages"]
    ]
    headers = ["Stage\nTransform", "Slots", "Parameters", "Mul-adds\nper row", "Program", "Equiv.\nerror"]
    _table(headers, rows, numbers=4, ruled=True)
    for number, names in enumerate(report["programs"], 1):
        _line(f"Program {number} {'fuses' if len(names) > 1 else 'is'} {', '.join(names)}.")
    _line(
        f"{_count(report['parameters'])} parameters, {_count(report['multiply_adds'])} multiply-adds per row in "
        f"programs, equivariance error {_error(report['equivariance_error'])}."
    )
    if report["crystal_error"] is not None:
        _line(f"Rounding the positions of perfect crystals moves the outputs by {_error(report['crystal_error'])}.")
    for warning in report["warnings"]:
        _line(_located("warning", warning), "yellow")
    for error in report["errors"]:
        complain(error)


def bench(report: Report) -> None:
    _line(f"{report['file']}: {report['mode']}, {report['dtype']}, {report['device']}, {report['threads']} threads")
    rows = [
        (
            ", ".join(x["backends"]) or "-",
            _count(x["rows"]),
            *(_duration(x[key]) for key in ("seconds", "interquartile_seconds", "first_call_seconds")),
            _count(round(x["rows_per_second"])),
        )
        for x in report["results"]
    ]
    _table(["Back end", "Rows", "Median", "Interquartile", "First call", "Rows/s"], rows, numbers=5)


def transforms(report: Report) -> None:
    for transform in report["transforms"]:
        labels = ", ".join(filter(None, (transform["origin"], transform["category"])))
        _line(f"{transform['name']} ({labels})", "bold")
        if transform["summary"]:
            _line(f"  {transform['summary']}")
        if transform["options"]:
            rows = [(x["name"], json.dumps(x["default"]).strip('"'), x["type"]) for x in transform["options"]]
            _table(["Option", "Default", "Values"], rows)
        else:
            _line("  Its factory decides the options." if transform["options"] is None else "  No options.")
        _line("")
    _line("Where a layout or a number of channels is null, it follows from the input.")


def export(report: Report) -> None:
    _line(f"Wrote {report['object']} and {report['header']}.")


def cache(report: Report) -> None:
    if "removed" in report:
        _line(f"Removed {_count(report['removed'])} kernels.")
    _line(f"{report['folder']}: {_count(report['kernels'])} kernels, {_count(report['bytes'])} bytes")


def complain(error: Report) -> None:
    Console(stderr=True).print(_plain(_located("error", error), "red"), soft_wrap=True)


def _located(level: str, entry: Report) -> str:
    place = ":".join(str(entry[key]) for key in ("file", "line") if entry[key] is not None)
    stage = entry["stage"] and f"stage {entry['stage']!r}"
    return ": ".join(filter(None, (place, level, stage, entry["message"])))


def _plain(lines: str | Sequence[str], style: str = "") -> Text:
    lines = [lines] if isinstance(lines, str) else lines
    return Text("\n".join(map(_escaped, lines)), style)


def _escaped(line: str) -> str:
    """The line with an escape such as ``\\t`` in the place of each character that cannot be printed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def _line(text: str, style: str = "") -> None:
    Console().print(_plain(text, style), soft_wrap=True)


def _table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Sequence[str]]], numbers: int = 0, ruled: bool = False
) -> None:
    """Print a table. The last ``numbers`` columns are aligned to the right."""
    table = Table(box=box.HORIZONTALS, show_lines=ruled, pad_edge=False, collapse_padding=True)
    for position, header in enumerate(headers):
        is_number = position >= len(headers) - numbers
        table.add_column(header, justify="right" if is_number else "left", overflow="fold", no_wrap=is_number)
    for row in rows:
        table.add_row(*map(_plain, row))
    Console(width=None if Console().is_terminal else _PIPED_WIDTH).print(table)


def _count(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.4g} {unit}"
