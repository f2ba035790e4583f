"""An accelerated transformer block exports to ONNX, for any number of particles, in a graph of the host's order."""

import pytest
import torch

import equifuse
from equifuse import o3

lgatr = pytest.importorskip("lgatr")
pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")


def particles(count):
    return torch.randn(1, count, 16, 16), torch.randn(1, count, 32)


def exported(block):
    axes = {1: torch.export.Dim("particles", min=2)}
    return torch.onnx.export(block, particles(5), dynamic_shapes=(axes, axes), verbose=False)


def test_a_block_of_eight_heads():
    network = lgatr.LGATr(
        num_blocks=1,
        in_mv_channels=1,
        in_s_channels=1,
        out_mv_channels=1,
        out_s_channels=1,
        hidden_mv_channels=16,
        hidden_s_channels=32,
        attention={"num_heads": 8, "attn_ratio": 2},
        mlp={"mlp_ratio": 2},
    )
    block, jets = network.blocks[0].eval(), [particles(count) for count in (2, 37)]
    expected = [block(*jet) for jet in jets]  # First, so that lgatr caches real tables.
    stock = exported(block)
    equifuse.accelerate(block)
    ours = exported(block)
    assert len(stock.model.graph) != len(ours.model.graph) <= 3 * len(stock.model.graph)
    torch.testing.assert_close([tuple(ours(*jet)) for jet in jets], expected)


@pytest.mark.exhaustive
def test_matrices_by_species():
    layer, rows = o3.SpeciesLinear("3x0e+2x1o", "2x0e+4x1o", 3).eval(), {0: torch.export.Dim("rows")}
    few, many = ((torch.randn(count, 9), torch.randint(3, (count,))) for count in (5, 200))
    model = torch.onnx.export(layer, few, dynamic_shapes=(rows, rows), verbose=False)
    torch.testing.assert_close([model(*few)[0], model(*many)[0]], [layer(*few), layer(*many)])
