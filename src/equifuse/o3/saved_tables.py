"""The Clebsch–Gordan tables in a tensor product's state dict. Their signs differ between e3nn's versions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.o3.clebsch_gordan import Degrees, wigner_3j
from equifuse.o3.irreps import Irreps
from equifuse.o3.paths import Instruction, degrees_of
from equifuse.program.functions import where
from equifuse.program.value import Value, shared
from equifuse.runtime.tracer import parameter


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
    """Saves e3nn's buffers. A product reads only each table's sign, so no rounded value ever enters it."""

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
        self.triangles: dict[str, int] = {}
        for ins in instructions:
            degrees = degrees_of(ins, irreps_in1, irreps_in2, irreps_out)
            self.tables.append(degrees if reads(ins, degrees) else None)
            if "<" in ins.connection_mode and 0 not in ins.path_shape:
                mul = irreps_in1[ins.i_in1].mul
                self.triangles[f"_triu_indices_{mul}"] = mul
        for name, exact in self._exact({}).items():
            self.register_buffer(name, torch.empty(exact.shape, dtype=torch.long if name in self.triangles else None))
        self._refill({})

    def path_signs(self) -> list[Value | float]:
        """While a product is traced. Every call reads the buffers, however they were set: by DDP's broadcast, say."""
        return [1.0 if degrees is None else self._traced_sign(degrees) for degrees in self.tables]

    def _traced_sign(self, degrees: Degrees) -> Value:
        exact = wigner_3j(*degrees)
        largest = int(exact.argmax()) if exact.max() > 0 else int(exact.argmin())
        entry = parameter(self, table_name(degrees), exact.shape).reshape(exact.size)[largest : largest + 1]
        return where(shared(entry) * float(exact.flat[largest]), 1.0, -1.0)

    def reset_parameters(self) -> None:
        self._refill(self._signs())

    def _degrees(self) -> list[Degrees]:
        return list(dict.fromkeys(filter(None, self.tables)))

    def _signs(self) -> dict[Degrees, float | None]:
        tables = {degrees: self.get_buffer(table_name(degrees)) for degrees in self._degrees()}
        return {degrees: table_sign(table, degrees) for degrees, table in tables.items() if not table.is_meta}

    def _exact(self, signs: Mapping[Degrees, float | None]) -> dict[str, Tensor]:
        tables = {table_name(d): wigner_3j(*d) * (signs.get(d) or 1) for d in self._degrees()}
        triangles = {name: torch.triu_indices(n, n, 1, device="cpu") for name, n in self.triangles.items()}
        return {name: torch.as_tensor(table, device="cpu") for name, table in tables.items()} | triangles

    @torch.inference_mode(False)
    def _refill(self, signs: Mapping[Degrees, float | None]) -> None:
        for name, exact in self._exact(signs).items():
            setattr(self, name, exact.to(self.get_buffer(name)))

    def _apply(self, *args: Any, **kwargs: Any) -> SavedTables:
        # After .double() or .to_empty(), a saved table must again be exact to the last digit of its dtype.
        signs = self._signs()
        super()._apply(*args, **kwargs)
        self._refill(signs)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        errors = args[-1]
        for degrees in self._degrees():
            table = state_dict.get(key := prefix + table_name(degrees))
            if isinstance(table, Tensor) and not table.is_meta and table_sign(table, degrees) is None:
                errors.append(f"{key} must be the Clebsch–Gordan table of degrees {degrees}, up to its sign.")
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.reset_parameters()
