"""Outputs and derivatives to second order equal those of an independent implementation."""

import torch

from tests.suite.support import assert_close, build, derivatives, every_case, leaves, oracle, sample


@every_case
def test_float64_and_float32(case, backend):
    module, inputs = build(case, backend), sample(case, backend, (33,))
    expected = derivatives(oracle(case, module), leaves([x if x is None else x.cpu() for x in inputs]), 2)
    assert_close(derivatives(module, inputs, 2), expected, 1e-10)
    single = derivatives(module.float(), sample(case, backend, (33,), torch.float32), 2)
    assert {y.dtype for y in single.values()} == {torch.float32}
    assert_close(single, expected, 2e-4)
