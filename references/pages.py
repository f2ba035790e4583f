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

_TITLES = {
    "layers.md": "Results: layers",
    "force-fields.md": "Results: force fields",
    "hamiltonians.md": "Results: Hamiltonians",
    "jets.md": "Results: jets",
    "devices.md": "Results: whole nodes and other devices",
}
_PACKAGES = ("equifuse", "torch", "llvmlite", "triton", "e3nn", "lgatr", "cuequivariance-torch")


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Markdown, with a column for every key."""
    if not rows:
        return ""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns)]
    for row in rows:
        lines.append([str(row.get(key, "")) for key in columns])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def renew_section(page: Path, headings: Sequence[str], *parts: str) -> None:
    """Write these paragraphs as one section of a page, and leave the rest of the page as it is.

    ``headings`` leads from the page down to that section. A heading that is not there yet comes last.
    """
    title = _TITLES.get(page.name, "Results")
    text = page.read_text(encoding="utf-8") if page.exists() else f"# {title}"
    body = "\n\n".join(part for part in parts if part)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(_renewed(text, headings, body, "##") + "\n", encoding="utf-8")


def _renewed(text: str, headings: Sequence[str], body: str, mark: str) -> str:
    if not headings:
        return body
    introduction, *pieces = re.split(rf"^{mark} (.*)\n", text, flags=re.MULTILINE)
    sections = dict(zip(pieces[::2], pieces[1::2], strict=True))
    heading, *inner = headings
    sections[heading] = _renewed(sections.get(heading, ""), inner, body, mark + "#")
    written = [f"{mark} {name}\n\n{content.strip()}" for name, content in sections.items()]
    return "\n\n".join([introduction.strip(), *written]).strip()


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
