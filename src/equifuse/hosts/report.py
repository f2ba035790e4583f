"""What ``accelerate`` did to a model, and why it may have gained little."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ROWS = 8  # Of a table that may go on for long.


class Entry(NamedTuple):
    """A module by its path in the model. One that is no e3nn or lgatr layer of a converted kind has no ``reason``."""

    name: str
    kind: str
    parameters: int
    fused: bool
    reason: str | None = None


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


@dataclass(frozen=True)
class Report:
    """Print it. ``fused`` holds the largest fused modules; ``skipped`` the layers left alone, each with its reason."""

    model: str
    entries: tuple[Entry, ...]
    idle_device: str | None = None
    agreement: Agreement | None = None
    times: tuple[Share, ...] = ()

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.fused]

    @property
    def skipped(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason]

    def __str__(self) -> str:
        inside, total = (sum(entry.parameters for entry in entries) for entries in (self.fused, self.entries))
        lines = [f"{self.model}: fused {len(self.fused)} module{'s' * (len(self.fused) != 1)}"]
        lines[0] += f", with {inside / total:.0%} of the parameters." if total else "."
        if self.idle_device:
            lines.append(f"The model is on {self.idle_device}, where these modules still run their library's own code.")
        if self.idle_device == "cuda":
            lines.append('Only `with equifuse.backend("triton"):` runs fused kernels there.')
        others = [entry for entry in self.entries if not entry.fused and not entry.reason]
        lines += _table("Fused:", self.fused)
        lines += _table("Left alone:", self.skipped)
        lines += _table("Not among the e3nn and lgatr layers that are converted:", others, _ROWS)
        if self.agreement is None:
            return "\n".join([*lines, "", "Pass example_inputs to check the results and to see where the time goes."])
        outputs, gradients, difference = self.agreement
        lines += ["", f"On the example, {outputs} outputs and {gradients} gradients agree to {difference:.0e}."]
        return "\n".join(lines + _times(self.times))

    __repr__ = __str__


def _table(title: str, entries: Sequence[Entry], limit: int | None = None) -> list[str]:
    groups: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[entry.kind, entry.reason].append(entry)
    ranked = sorted(groups.values(), key=lambda group: -sum(entry.parameters for entry in group))
    width = max((len(kind) for kind, _ in groups), default=0)
    lines = []
    for group in ranked[:limit]:
        first, parameters = group[0], sum(entry.parameters for entry in group)
        where = (first.name or "the model itself") + ", ..." * (len(group) > 1)
        lines.append(f"{len(group):5} × {first.kind:{width}} {parameters:10,} parameters  {where}")
        lines += [f"        since {first.reason}"] if first.reason else []
    if limit and len(ranked) > limit:
        lines.append(f"        and {len(ranked) - limit} more kinds")
    return ["", title, *lines] if lines else []


def _times(shares: Sequence[Share]) -> list[str]:
    total = sum(share.seconds for share in shares)
    outside = sum(share.seconds for share in shares if not share.fused)
    lines = ["", f"A call now takes {total * 1e3:.3g} ms, {outside / total:.0%} of it outside the fused modules:"]
    for share in sorted(shares, key=lambda share: -share.seconds)[:_ROWS]:
        if share.seconds >= 0.01 * total:
            lines.append(f"{share.seconds / total:5.0%}   {share.kind}{' (fused)' * share.fused}")
    return lines
