"""Layers built in float32 and converted stay equivariant after their weights have moved, in either mode."""

from equifuse.runtime.features import Layout
from equifuse.testing import assert_equivariant
from equifuse.testing.kinds import declared_inputs
from tests.suite.support import build, every_case


@every_case
def test_symmetry(case, backend):
    module = build(case, backend).train()
    inputs = [
        shape and (declared.closed(shape) if isinstance(declared, Layout) else declared)
        for shape, declared in zip(case.shapes, declared_inputs(module), strict=False)
    ]
    assert_equivariant(module, inputs, tolerance=1e-12)
