"""How a command writes down its times: as raw numbers, and as its section of a page."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from references.pages import machine, renew_section


@dataclass(frozen=True)
class Report:
    """Where one command's results go: the section of ``page`` under ``headings``, and the folder ``raw``.

    Its raw numbers and its plot are called ``name``.
    """

    name: str
    page: Path
    headings: tuple[str, ...]
    raw: Path
    device: torch.device

    def save(self, records: Any) -> None:
        document = {"command": command(), "machine": machine(self.device), "records": records}
        self.raw.mkdir(parents=True, exist_ok=True)
        (self.raw / f"{self.name}.json").write_text(json.dumps(document, indent=1, default=_plain), encoding="utf-8")

    def publish(self, *parts: str) -> None:
        origin = f"Measured by `{command()}` on {machine(self.device)}."
        renew_section(self.page, self.headings, origin, *parts)
        print("", self.headings[-1], *filter(None, parts), f"Wrote {self.page}", sep="\n\n")


def section(title: str, lines: Iterable[str]) -> str:
    """A list under a heading, or nothing if the list is empty."""
    body = "\n".join(f"- {line}" for line in lines)
    return body and f"### {title}\n\n{body}"


def duration(seconds: float) -> str:
    """Three digits and a unit. A time that would round up to 1,000 takes the next unit."""
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 2 else 2}f}×"


def command() -> str:
    return shlex.join(["python", "-m", sys.modules["__main__"].__package__ or "benchmarks", *sys.argv[1:]])


def _plain(thing: Any) -> Any:
    return asdict(thing) if hasattr(thing, "__dataclass_fields__") else getattr(thing, "__name__", str(thing))
