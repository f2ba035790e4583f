"""Layers built in float32 and converted stay equivariant after their weights have moved, in either mode."""

import pytest
import torch
from torch import nn

from equifuse import ScalarLayout, o3
from equifuse.testing import assert_equivariant, equivariance_error
from tests.catalog.case import Function
from tests.suite.support import build, every_case, present


class Flat(Function):
    def forward(self, *inputs):
        return present(self.function(*inputs))


@every_case
def test_symmetry(case, backend):
    if case.name == "o3.expand_per_copy":
        pytest.skip("Its result multiplies features, and is none.")
    module = build(case, backend).train()
    module.register_buffer("place", torch.empty(0, device=backend.device))  # The inputs go where its tensors are.
    layouts = case.layouts_of(module).values()
    if all(isinstance(layout, ScalarLayout) for layout in layouts):
        pytest.skip("No group acts on its inputs.")
    inputs = [shape and layout.closed(shape) for shape, layout in zip(case.shapes, layouts, strict=False)]
    assert_equivariant(Flat(module) if case.layouts else module, inputs, list(case.outputs) or None, tolerance=1e-12)


def test_a_sequence_is_described_by_its_last_member_that_says():
    first, head = o3.Linear("2x1o", "2x0e+1x1o"), o3.Linear("2x0e+1x1o", "2x0e")
    assert_equivariant(nn.Sequential(first, head, nn.Linear(2, 3), nn.ReLU()))
    for last in (nn.ReLU(), nn.Linear(5, 3)):
        assert equivariance_error(nn.Sequential(first, last)) > 0.01
