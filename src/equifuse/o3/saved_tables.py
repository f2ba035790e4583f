"""The Clebsch–Gordan tables in a tensor product's state dict. Their signs differ between e3nn's versions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.o3.clebsch_gordan import Degrees, wigner_3j
from equifuse.o3.irreps import Irreps
from equifuse.o3.paths import Instruction, degrees_of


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
    """The same for e3nn's ``right`` method, whose tables are saved apart."""
    has_formula = ins.connection_mode in ("uvw", "uuu") or (ins.connection_mode in ("uvu", "uvv") and ins.has_weight)
    return 0 not in ins.path_shape and not (has_formula and 0 in degrees)


def table_sign(table: Tensor, degrees: Degrees) -> float | None:
    """1 or -1 if this is the exact table or its negative, up to its rounding. Otherwise ``None``."""
    exact = torch.tensor(wigner_3j(*degrees), device="cpu")
    table = table.detach().to("cpu", torch.float64)
    for sign in (1.0, -1.0):
        # Entries are at most 1, and may have passed through bfloat16.
        if table.shape == exact.shape and (table - sign * exact).abs().max() < 2**-8:
            return sign
    return None


class SavedTables(nn.Module):
    """Saves e3nn's buffers. Loading takes only each table's sign, so no rounded value ever enters a product."""

    def __init__(
        self,
        irreps_in1: Irreps,
        irreps_in2: Irreps,
        irreps_out: Irreps,
        instructions: Sequence[Instruction],
        reads: Callable[[Instruction, Degrees], bool] = reads_table,
    ) -> None:
        super().__init__()
        self.tables: list[Degrees | None] = []  # For each path.
        self.flipped: frozenset[Degrees] = frozenset()
        self.triangles: dict[str, int] = {}
        for ins in instructions:
            degrees = degrees_of(ins, irreps_in1, irreps_in2, irreps_out)
            self.tables.append(degrees if reads(ins, degrees) else None)
            if "<" in ins.connection_mode and 0 not in ins.path_shape:
                mul = irreps_in1[ins.i_in1].mul
                self.triangles[f"_triu_indices_{mul}"] = mul
        for name, exact in self._exact().items():
            self.register_buffer(name, torch.empty(exact.shape, dtype=torch.long if name in self.triangles else None))
        self.reset_parameters()

    def path_signs(self) -> list[float]:
        return [-1.0 if degrees in self.flipped else 1.0 for degrees in self.tables]

    @torch.inference_mode(False)
    def reset_parameters(self) -> None:
        for name, exact in self._exact().items():
            setattr(self, name, exact.to(self.get_buffer(name)))

    def _degrees(self) -> list[Degrees]:
        return list(dict.fromkeys(filter(None, self.tables)))

    def _exact(self) -> dict[str, Tensor]:
        tables = {table_name(d): wigner_3j(*d) * (-1 if d in self.flipped else 1) for d in self._degrees()}
        triangles = {name: torch.triu_indices(n, n, 1, device="cpu") for name, n in self.triangles.items()}
        return {name: torch.as_tensor(table, device="cpu") for name, table in tables.items()} | triangles

    def _apply(self, *args: Any, **kwargs: Any) -> SavedTables:
        # After .double() or .to_empty(), a saved table must again be exact to the last digit of its dtype.
        super()._apply(*args, **kwargs)
        self.reset_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        errors, flipped = args[-1], set(self.flipped)
        for degrees in self._degrees():
            table = state_dict.get(key := prefix + table_name(degrees))
            if not isinstance(table, Tensor) or table.is_meta:
                continue
            if (sign := table_sign(table, degrees)) is None:
                errors.append(f"{key} must be the Clebsch–Gordan table of degrees {degrees}, up to its sign.")
            else:
                (flipped.add if sign < 0 else flipped.discard)(degrees)
        self.flipped = frozenset(flipped)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.reset_parameters()
