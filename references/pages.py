"""The pages of results in docs/results: their tables, their sections, and the description of the machine."""

from __future__ import annotations

import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build" / "benchmarks"
DOCS = ROOT / "docs" / "results"

_PACKAGES = ("equifuse", "torch", "llvmlite", "triton", "e3nn", "lgatr", "cuequivariance-torch")


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Markdown, with a column for every key."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def renew_section(page: Path, title: str, heading: str, body: str) -> None:
    """Write one section of a page. The others stay, since no environment has every host."""
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    sections = dict(re.findall(r"^## (.*?)\n\n(.*?)\n(?=\n## |\Z)", text, re.MULTILINE | re.DOTALL)) | {heading: body}
    write(page, "".join([f"# {title}\n", *(f"\n## {name}\n\n{part}\n" for name, part in sections.items())]))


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


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
