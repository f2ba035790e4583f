"""The comparison is between blocks of one size, and reports the errors of its own runs."""

import json

import compare_blocks
import pytest
import torch
from compare_blocks import READOUTS, size
from e3nn.o3 import Irreps
from hamiltonian import glu_readout

LAYOUTS = Irreps("11x0e+16x1o+6x1e+17x2e"), Irreps("5x0e+4x1o+1x1e+1x2e")


@pytest.mark.parametrize("name", compare_blocks.BLOCKS)
def test_sizes_match(name):
    assert size(READOUTS[name](*LAYOUTS)) == pytest.approx(size(glu_readout(*LAYOUTS)), rel=0.05)


def test_the_search_for_a_width_leaves_the_seed_alone():
    compare_blocks.matching_width.cache_clear()
    weights = []
    for _ in range(2):
        torch.manual_seed(0)
        weights.append(READOUTS["normact"](*LAYOUTS).state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_resuming_runs_only_what_is_missing(tmp_path):
    saved = tmp_path / "errors.json"
    saved.write_text(json.dumps({"Linear": [-1.0]}))
    [result] = compare_blocks.compare(["Linear"], steps=5, seeds=2, saved=saved, resume=True)
    assert result.errors[0] == -1.0  # no run could give this
    assert result.errors[1] > 0
    assert json.loads(saved.read_text()) == {"Linear": result.errors}
    assert f"| Linear | {result.parameters:,} | {sum(result.errors) / 2:.3f} |" in compare_blocks.section(
        [result], 5, 2
    )
    assert compare_blocks.plot([result]).axes[0].lines[0].get_ydata() == [result.error]
