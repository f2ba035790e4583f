"""Values and derivatives stay finite and local for extreme numbers, and repeat exactly."""

import copy
import math

import pytest
import torch
from torch import nn

from equifuse import lorentz, o3
from tests.suite.support import (
    CASES,
    assert_close,
    assert_finite,
    build,
    derivatives,
    every_case,
    every_pointwise_case,
    normal,
    on_reals,
    on_rows,
    oracle,
    present,
    sample,
)

REFERENCE = "32x0e+16x1o+16x1e+8x2e+8x2o+8x3o+8x3e+4x4e"


def scaled(case, backend, sizes, dtype):
    """One row of each size."""
    sizes = torch.tensor(sizes, dtype=dtype, device=backend.device)
    return on_rows(case, lambda x: (x.movedim(0, -1) * sizes).movedim(-1, 0), sample(case, backend, sizes.shape, dtype))


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_zero_tiny_and_saturating_rows_stay_finite(case, backend, dtype):
    inputs = scaled(case, backend, [0, 1e4, -1e4] + [10.0**-n for n in range(31)], dtype)
    assert_finite(derivatives(build(case, backend, dtype), inputs, 2))


@every_case
def test_rounding_noise_in_a_vanishing_copy_is_not_amplified(case, backend):
    module, inputs = build(case, backend), sample(case, backend)

    def filled(size):
        """Noise in the last components of a row: a term of l > 0, or grades 1 to 4."""
        x = inputs[0].detach().clone()
        x[..., 1 if x.ndim == 3 else x.shape[-1] - last :] *= size
        return module(x, *inputs[1:])

    irreps = getattr(next(iter(case.layouts_of(module).values())), "irreps", ())
    last = next((mul * ir.dim for mul, ir in reversed(irreps) if mul), 0)
    assert_close(filled(1e-7), filled(0), 1e-3)


@every_pointwise_case
@pytest.mark.parametrize("poison", [math.nan, math.inf], ids=["nan", "inf"])
def test_a_poisoned_row_stays_in_its_row(case, backend, poison):
    module, inputs = build(case, backend), sample(case, backend, (9,))
    clean = derivatives(module, inputs)
    row = torch.tensor([4], device=backend.device)
    dirty = derivatives(module, on_rows(case, lambda x: x.index_fill(0, row, poison), inputs))
    rowwise = [f"gradient 1 of input {i}" for i, x in enumerate(inputs) if x is not None and i not in case.shared]
    outputs = [name for name in clean if name.startswith("output")]
    for name in outputs + rowwise:
        assert torch.equal(dirty[name].index_fill(0, row, 0), clean[name].index_fill(0, row, 0)), name
    for name in outputs if math.isnan(poison) else ():
        varies = (clean[name] != clean[name][0]).any(0)
        assert dirty[name][4][varies].isnan().all(), name


@every_case
def test_results_repeat_bit_for_bit(case, backend):
    rows = 131 if backend == ("triton", "cpu") else 300  # Triton's interpreter is slow.
    module, inputs = build(case, backend, torch.float32), sample(case, backend, (rows,), torch.float32)
    assert_close(derivatives(module, inputs), derivatives(module, inputs), 0)


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_half_precision_rounds_only_the_results(case, backend, dtype):
    module, inputs = build(case, backend, dtype), sample(case, backend, dtype=dtype)
    got = derivatives(module, inputs)
    assert {y.dtype for y in got.values()} == {dtype}
    exact = derivatives(module.float(), on_reals(torch.Tensor.float, inputs))
    outputs = [name for name in got if name.startswith("output")]
    assert_close([got[name] for name in outputs], [exact[name] for name in outputs], torch.finfo(dtype).eps)
    assert_close(got, exact, 4 * torch.finfo(dtype).eps)  # The cotangents are rounded too.


@every_case
def test_autocast_keeps_float32_forward_and_backward(case, backend):
    module, narrow = build(case, backend, torch.float32), sample(case, backend, dtype=torch.bfloat16)
    inputs = on_reals(torch.Tensor.float, narrow)
    expected = derivatives(module, inputs, 2)
    with torch.autocast(torch.device(backend.device).type, torch.bfloat16):
        assert_close(derivatives(module, inputs, 2), expected, 2e-5)
        mixed = present(module(*narrow))
    if any(weight.numel() for weight in module.parameters()):
        assert {y.dtype for y in mixed} == {torch.float32}
        assert_close(mixed, module(*inputs), 0)


def test_stacked_glus_train_on_forces_through_zero_copies(backend):
    small = "32x0e+16x1o+8x2e"
    stack = nn.Sequential(o3.EquivariantGLU(small, REFERENCE), o3.EquivariantGLU(REFERENCE)).to(backend.device).double()
    x = normal("x", (4, 120)).to(backend.device).requires_grad_()
    assert (stack[0](x)[:, 80:128] == 0).all()

    def loss():
        (forces,) = torch.autograd.grad(stack(x).square().sum(), x, create_graph=True)
        return forces.square().sum()

    weights = dict(stack.named_parameters())
    found = torch.autograd.grad(loss(), [w for w in weights.values() if w.numel()])
    steps = {name: normal(name, w.shape, w) for name, w in weights.items() if w.numel()}
    ends = []
    for size in (1e-6, -2e-6):
        for name, step in steps.items():
            weights[name].data += size * step
        ends.append(loss().item())
    slope = sum((g * step).sum() for g, step in zip(found, steps.values(), strict=True)).item()
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)


def row_errors(y, truth):
    return (y.cpu() - truth).abs().flatten(1).mean(1)


@pytest.mark.parametrize("case", [x for x in CASES if x.shapes[0][1:] == (16,)], ids=lambda case: case.name)
def test_massless_momenta_up_to_a_tev_lose_no_more_than_in_lgatr(case, backend):
    """A row's error is measured against how far rounding its momenta moves it, or one row would decide the mean."""
    rows = 2000
    module, inputs = build(case, backend, torch.float32), sample(case, backend, (rows,), torch.float32)
    direction = nn.functional.normalize(normal("p", (rows, case.shapes[0][0], 3)), dim=-1)
    energy = 1000 * torch.rand(*direction.shape[:-1], 1)
    inputs[0] = lorentz.embed_vector(torch.cat([energy, energy * direction], -1)).to(inputs[0])
    reference, on_host = oracle(case, module), [x if x is None else x.cpu() for x in inputs]
    with torch.no_grad():
        momenta, *others = [x if x is None else x.double() for x in on_host]
        exact = present(reference(momenta, *others))
        nudged = [present(reference(momenta * (1 + 2**-24 * normal(i, momenta.shape)), *others)) for i in range(4)]
        ours, theirs = present(module(*inputs)), present(copy.deepcopy(reference).float()(*on_host))
    for truth, y, peer, *moved in zip(exact, ours, theirs, *nudged, strict=True):
        sensitivity = sum(row_errors(z, truth) for z in moved) + 2**-24 * truth.abs().mean()
        weights = 1 / sensitivity.clamp(min=max(sensitivity.median().item(), 1e-30))
        assert weights @ row_errors(y, truth) <= 2 * weights @ row_errors(peer, truth)
