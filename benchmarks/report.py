"""Tables, the description of the machine, and the files that hold them."""

from __future__ import annotations

import json
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build" / "benchmarks"
DOCS = ROOT / "docs" / "results"

_PACKAGES = ("equifuse", "torch", "llvmlite", "triton", "e3nn", "lgatr", "cuequivariance-torch")


@dataclass(frozen=True)
class Report:
    """One command's files: a page in ``pages``, and its raw numbers in ``raw``.

    Several commands can share a page, each with a section. ``shared_title`` is then the title of the page.
    """

    name: str
    pages: Path
    raw: Path
    device: torch.device
    shared_title: str = ""

    def save(self, records: Any) -> None:
        document = {"command": command(), "machine": machine(self.device), "records": records}
        _write(self.raw / f"{self.name}.json", json.dumps(document, indent=1, default=_plain))

    def publish(self, title: str, *parts: str) -> None:
        origin = f"Measured by `{command()}` on {machine(self.device)}."
        body, page = "\n\n".join(filter(None, (origin, *parts))), self.pages / f"{self.name}.md"
        if self.shared_title:
            renew_section(page, self.shared_title, title, body)
        else:
            _write(page, f"# {title}\n\n{body}\n")
        print(f"\n# {title}\n\n{body}\n\nWrote {page}")


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Markdown, with a column for every key."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def section(title: str, lines: Iterable[str]) -> str:
    """A list under a heading, or nothing if the list is empty."""
    body = "\n".join(f"- {line}" for line in lines)
    return body and f"## {title}\n\n{body}"


def renew_section(page: Path, title: str, heading: str, body: str) -> None:
    """Write one section of a page. The others stay, since no environment has every host."""
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    sections = dict(re.findall(r"^## (.*?)\n\n(.*?)\n(?=\n## |\Z)", text, re.MULTILINE | re.DOTALL)) | {heading: body}
    _write(page, "".join([f"# {title}\n", *(f"\n## {name}\n\n{part}\n" for name, part in sections.items())]))


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 2 else 2}f}×"


def command() -> str:
    return shlex.join(["python", "-m", sys.modules["__main__"].__package__ or "benchmarks", *sys.argv[1:]])


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def machine(device: torch.device) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{hardware(device)}, with {', '.join(versions)}"


def _plain(thing: Any) -> Any:
    return asdict(thing) if hasattr(thing, "__dataclass_fields__") else getattr(thing, "__name__", str(thing))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
