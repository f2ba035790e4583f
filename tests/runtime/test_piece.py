"""The step that finds each row's piece of a spline, in PyTorch and in a script, against a plain scan."""

import math

import pytest
import torch

import equifuse
from equifuse.program.builtin import Builtin
from equifuse.program.program import INDEX
from equifuse.tracing.indices import RowSpecies
from equifuse.tracing.state import current
from equifuse.tracing.tape import Apply
from tests.deployment.linking import BAD_INDEX, OK, Linked

STARTS = [0.0, 0.5, 1.0, 2.0, 4.0, 0.25, 3.0, -1.0, 0.0, 1.5]
SPANS = [(7, 10), (0, 5), (5, 7)]


class Numbered(equifuse.Block):
    """The number of each row's piece."""

    def __init__(self, by_table, refusal=""):
        tables = {"table": equifuse.Species(len(SPANS))} if by_table else {}
        super().__init__(keys=equifuse.ScalarLayout(1), **tables)
        self.refusal = refusal
        self.register_buffer("spans", torch.tensor(SPANS, dtype=torch.float32))
        self.register_buffer("starts", torch.tensor(STARTS))
        self.register_buffer("numbers", torch.arange(float(len(STARTS)))[:, None])

    def trace(self, keys, *table):
        symbols = current().symbols
        written = symbols.tensor(keys.layout.argument, keys.values, "nodes")
        shared = [equifuse.parameter(self, name).argument for name in ("spans", "starts")]
        step = Apply(Builtin.SPLINE_PIECE, (written, *(x.position for x in table), *shared), (self.refusal,))
        piece = RowSpecies(symbols.applied(step, INDEX, "nodes"), equifuse.Species(len(STARTS)))
        return equifuse.Scalars.of(piece.choose(equifuse.parameter(self, "numbers"))) + 0 * keys


def scanned(key, table):
    first, stop = SPANS[table]
    return next((p for p in range(first, stop - 1) if STARTS[p] <= key < STARTS[p + 1]), None)


@pytest.mark.parametrize("by_table", [False, True])
def test_pieces(tmp_path, by_table):
    block = Numbered(by_table, "Outside")
    run = Linked(equifuse.export(block, tmp_path / "pieces", target="native"))
    for table in range(len(SPANS) if by_table else 1):
        for key in [*STARTS, *(x + 0.1 for x in STARTS), -5.0, math.nan, math.inf, -math.inf]:
            inputs = {"in_keys": torch.tensor([[key]])} | ({"in_table": torch.tensor([table])} if by_table else {})
            status = run(n_rows=1, **inputs, out_scalars=(y := torch.empty(1, 1)))
            if (expected := scanned(key, table)) is None:
                assert status == BAD_INDEX
                with pytest.raises(ValueError, match="Outside, but got"):
                    block(*inputs.values())
            else:
                assert (status, y.item(), block(*inputs.values()).item()) == (OK, expected, expected)
