"""The signs of the Clebsch–Gordan tables that a product saves. They differ between e3nn's versions.

A checkpoint therefore decides the function. Programs hold the exact tables, and the signs that the saved ones have.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse import modes
from equifuse.o3.clebsch_gordan import Degrees, wigner_3j
from equifuse.o3.products.paths import Instruction

Signs = dict[Degrees, float | None]


def table_name(degrees: Degrees) -> str:
    return "_w3j_{}_{}_{}".format(*degrees)


def reads_table(ins: Instruction, degrees: Degrees) -> bool:
    """Whether e3nn computes this path from a saved table. For the others it has a formula, of a fixed sign."""
    mode = ins.connection_mode
    if 0 in ins.path_shape or (mode == "uuu" and degrees == (1, 1, 1)):
        return False
    has_formula = mode in ("uvw", "uvv", "uuu") or (mode in ("uvu", "uuw") and ins.has_weight)
    return not (has_formula and 0 in degrees)


def right_reads_table(ins: Instruction, degrees: Degrees) -> bool:
    """Whether e3nn's ``right`` method computes this path from a saved table. It has tables of its own."""
    has_formula = ins.connection_mode in ("uvw", "uuu") or (ins.connection_mode in ("uvu", "uvv") and ins.has_weight)
    return 0 not in ins.path_shape and not (has_formula and 0 in degrees)


def table_sign(table: Tensor, degrees: Degrees) -> float | None:
    """1 or -1 if this is the exact table or its negative, up to its rounding. Otherwise ``None``."""
    if table.is_meta:
        return None
    exact = torch.tensor(wigner_3j(*degrees), device="cpu")
    table = table.detach().to("cpu", torch.float64)
    for sign in (1.0, -1.0):
        # Entries are at most 1, and may have passed through bfloat16.
        if table.shape == exact.shape and (table - sign * exact).abs().max() < 2**-8:
            return sign
    return None


class SignReader:
    """Tells the signs of some plain tensors, quickly enough for every call while they do not change.

    On the CPU it compares their bytes, so it also sees writes through ``.data``. Elsewhere that would wait for the
    device, and it compares their version counters.
    """

    def __init__(self, degrees: Iterable[Degrees | None]) -> None:
        self.names = {table_name(d): d for d in degrees if d is not None}
        self.last: tuple[Any, ...] = None, (), (), b"", {}  # One attribute, since threads share a reader.

    def tables(self, buffers: Mapping[str, Any]) -> list[Tensor]:
        return list(map(buffers.__getitem__, self.names))

    def signs(self, tables: Sequence[Tensor]) -> Signs:
        stamps = list(map(Tensor.data_ptr, tables)), [_version(x) for x in tables if not x.is_cpu]
        known, _, views, content, signs = self.last
        # The views are read only if the tables still lie there.
        if stamps == known and b"".join(views) == content:
            return signs
        with modes.unwatched():
            alive = [x.detach() for x in tables]  # So that no other tensor gets their addresses.
            views = [_memory(x) for x in alive if x.is_cpu]
            signs = {d: table_sign(x, d) for d, x in zip(self.names.values(), alive, strict=True)}
        self.last = stamps, alive, views, b"".join(views), signs
        return signs


def _version(x: Tensor) -> object:
    return object() if x.is_inference() else x._version  # An inference tensor has no counter.


def _memory(x: Tensor) -> memoryview:
    span = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    return x.as_strided((span,), (1,)).view(torch.uint8).numpy().data
