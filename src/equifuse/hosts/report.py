"""What ``accelerate`` did to a model, and why it may have gained little."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ROWS = 8  # Of a table that may go on for long.


class Entry(NamedTuple):
    """A module by its path in the model. One of a class that has no adapter has no ``reason``."""

    name: str
    kind: str
    parameters: int
    fused: bool
    reason: str | None = None
    library: str = ""


class Agreement(NamedTuple):
    """How many tensors were compared, and their largest relative difference."""

    outputs: int
    gradients: int
    difference: float


class Share(NamedTuple):
    """The time of one call that the modules of a class spend outside their children, or in all if they are fused."""

    kind: str
    fused: bool
    seconds: float
    library: str = ""


@dataclass(frozen=True)
class Report:
    """Print it. ``fused`` holds the largest fused modules; ``skipped`` the layers left alone, each with its reason."""

    model: str
    entries: tuple[Entry, ...]
    idle_device: str | None = None
    agreement: Agreement | None = None
    times: tuple[Share, ...] = ()
    seconds: tuple[float, float] | None = None  # One call of the example, before and after.

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.fused]

    @property
    def skipped(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason]

    def __str__(self) -> str:
        modules = "module" if len(self.fused) == 1 else "modules"
        lines = [f"{self.model}: fused {len(self.fused)} {modules}."]
        if self.seconds and self.agreement:
            (before, after), (outputs, gradients, difference) = self.seconds, self.agreement
            lines[0] += f" A call took {_duration(before)} and now takes {_duration(after)}: {before / after:.1f}×."
            lines += _times(self.times)
            lines += ["", f"On the example, {outputs} outputs and {gradients} gradients agree to {difference:.0e}."]
        else:
            lines.append("Pass example_inputs to see the time gained and where the rest goes, and to compare results.")
        if self.idle_device:
            lines.append(f"The model is on {self.idle_device}, where these modules still run their library's own code.")
        if self.idle_device == "cuda":
            lines.append('Only `with equifuse.backend("triton"):` runs fused kernels there.')
        others = [entry for entry in self.entries if not entry.fused and not entry.reason]
        lines += _table("Fused:", self.fused)
        lines += _table("Left alone:", self.skipped)
        return "\n".join(lines + _table("Without an adapter:", others, _ROWS))

    __repr__ = __str__


def _table(title: str, entries: Sequence[Entry], limit: int | None = None) -> list[str]:
    """One line for each class and reason, with the most parameters first."""
    groups: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[f"{entry.library} {entry.kind}", entry.reason].append(entry)
    ranked = sorted(groups.items(), key=lambda item: -sum(entry.parameters for entry in item[1]))
    width = max((len(kind) for kind, _ in groups), default=0)
    lines = []
    for (kind, reason), group in ranked[:limit]:
        first, parameters = group[0], sum(entry.parameters for entry in group)
        where = first.name or "the model itself"
        if len(group) > 1:
            where += ", ..."
        lines.append(f"{len(group):5} × {kind:{width}} {parameters:10,} parameters  {where}")
        if reason:
            lines.append(f"        since {reason}")
    if limit and len(ranked) > limit:
        lines.append(f"        and {len(ranked) - limit} more kinds")
    return ["", title, *lines] if lines else []


def _times(shares: Sequence[Share]) -> list[str]:
    """One line for each of the classes that take the most time."""
    total = sum(share.seconds for share in shares)
    outside = sum(share.seconds for share in shares if not share.fused)
    lines = ["", f"{outside / total:.0%} of that is outside the fused programs:"]
    for share in sorted(shares, key=lambda share: -share.seconds)[:_ROWS]:
        if share.seconds >= 0.01 * total:
            note = " (fused)" if share.fused else ""
            lines.append(f"{share.seconds / total:5.0%}   {share.library} {share.kind}{note}")
    return lines


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
