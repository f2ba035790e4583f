"""The buffers that e3nn's tensor products have in their state dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse import modes
from equifuse.o3.clebsch_gordan import Degrees, wigner_3j
from equifuse.o3.irreps import Irreps
from equifuse.o3.products.paths import Instruction, degrees_of
from equifuse.o3.products.signs import SignReader, Signs, reads_table, table_name, table_sign
from equifuse.program.functions import where
from equifuse.program.value import Value, shared
from equifuse.runtime import choice
from equifuse.tracing.tracer import assume, parameter, watch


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
        """The sign of each path's table, for a product that is being traced.

        The signs follow the buffers however those are set, by DDP's broadcast for example.
        """
        watch(self)
        reader, buffers = SignReader(self.tables), self._buffers

        def known() -> Signs:
            """The signs as numbers, in an eager call on the CPU. Otherwise none, and the program reads them itself.

            Reading them here would wait for a GPU, and a recorded graph may later be given other buffers.
            """
            tables = reader.tables(buffers)
            is_readable = tables and tables[0].is_cpu and modes.is_plain(tables) and not choice.is_for_graph()
            return reader.signs(tables) if is_readable else {}

        signs = known()
        if reader.names:
            assume(lambda: known() == signs)

        def sign(degrees: Degrees | None) -> Value | float:
            if degrees is None:  # e3nn has a formula for this path, and no table.
                return 1.0
            return signs.get(degrees) or self._read_by_program(degrees)

        return [sign(degrees) for degrees in self.tables]

    def _read_by_program(self, degrees: Degrees) -> Value:
        exact = wigner_3j(*degrees)
        largest = int(exact.argmax()) if exact.max() > 0 else int(exact.argmin())
        entry = parameter(self, table_name(degrees), exact.shape).reshape(exact.size)[largest : largest + 1]
        return where(shared(entry) * float(exact.flat[largest]), 1.0, -1.0)

    def reset_parameters(self) -> None:
        self._refill(self._signs())

    def _degrees(self) -> list[Degrees]:
        return list(dict.fromkeys(filter(None, self.tables)))

    def _signs(self) -> Signs:
        return {degrees: table_sign(self.get_buffer(table_name(degrees)), degrees) for degrees in self._degrees()}

    def _exact(self, signs: Signs) -> dict[str, Tensor]:
        tables = {table_name(d): wigner_3j(*d) * (signs.get(d) or 1) for d in self._degrees()}
        triangles = {name: torch.triu_indices(n, n, 1, device="cpu") for name, n in self.triangles.items()}
        return {name: torch.as_tensor(table, device="cpu") for name, table in tables.items()} | triangles

    @torch.inference_mode(False)
    def _refill(self, signs: Signs) -> None:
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
