"""What the files of the shared suite have in common."""

import functools
import math
import zlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import equifuse
from equifuse.testing.kinds import paired_edges
from references.precision import default_dtype
from tests.catalog import composed, esen, graphs, hamiltonians, lorentz, o3
from tests.catalog.case import Integers

CASES = [*o3.CASES, *lorentz.CASES, *composed.CASES, *graphs.CASES, *hamiltonians.CASES, *esen.CASES]

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_pointwise_case = pytest.mark.parametrize("case", [x for x in CASES if not x.is_graph], ids=lambda case: case.name)


def some_cases(test):
    """For costly checks: every eighth case, from a start that differs between tests. ``--exhaustive`` runs all."""
    start = zlib.crc32(test.__name__.encode())
    marks = [[pytest.mark.exhaustive] if (start + i) % 8 else [] for i in range(len(CASES))]
    cases = [pytest.param(case, id=case.name, marks=mark) for case, mark in zip(CASES, marks, strict=True)]
    return pytest.mark.parametrize("case", cases)(test)


def normal(label, shape, like=None):
    """Numbers that depend only on the label and shape, and are exact in float32."""
    generator = torch.Generator().manual_seed(zlib.crc32(str(label).encode()))
    x = torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")
    return x.double() if like is None else x.to(like.device, like.dtype)


def integers(label, count, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(str(label).encode()))
    return torch.randint(max(count, 1), tuple(shape), generator=generator, device="cpu")


def build(case, backend, dtype=torch.float64):
    """Our module in evaluation mode, built in float32, with parameters off their initial values."""
    torch.manual_seed(0)
    module = case.build().eval()
    for name, weight in module.named_parameters():
        weight.data += 0.1 * normal(name, weight.shape, weight)
    return module.to(backend.device, dtype)


@functools.cache
def _reference(case):
    try:
        with default_dtype(torch.float64):
            return case.reference().double().eval()
    except ModuleNotFoundError as error:
        if error.name != "lgatr":
            raise
        pytest.skip("The Lorentz oracle needs lgatr.")


def oracle(case, module):
    """The float64 reference on the CPU, with the module's weights."""
    reference, state = _reference(case), module.state_dict()
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            weight.copy_(state[name])
    return reference


def sample(case, backend, leading=(5,), dtype=torch.float64):
    """Inputs that require gradients. A graph has one leading axis, and as many edges as nodes."""
    leading = (math.prod(leading),) if case.is_graph else leading

    def drawn(i, shape):
        if isinstance(shape, Integers) and shape.is_paired:
            edges, reverse = paired_edges(torch.Generator().manual_seed(0), leading[0], leading[0])
            return (edges if shape.ends else reverse).to(backend.device)
        if isinstance(shape, Integers):
            return integers(i, shape.count or leading[0], (*shape.ends, *leading)).to(backend.device)
        return normal(i, shape if i in case.shared else (*leading, *shape)).to(backend.device, dtype)

    return leaves([None if shape is None else drawn(i, shape) for i, shape in enumerate(case.shapes)])


def is_real(x):
    return x is not None and x.is_floating_point()


def leaves(inputs):
    return [x.detach().requires_grad_() if is_real(x) else x for x in inputs]


def on_reals(function, inputs):
    """New inputs, with a function applied to all but the indices."""
    return leaves([function(x.detach()) if is_real(x) else x for x in inputs])


def on_rows(case, function, inputs):
    """New inputs, with a function applied to the real ones that have rows."""
    return leaves([function(x.detach()) if is_real(x) and i not in case.shared else x for i, x in enumerate(inputs)])


def present(result):
    return [y for y in tree_leaves(result) if y is not None]


def trainable(module, inputs):
    """The tensors that require gradients, by name."""
    named = {f"input {i}": x for i, x in enumerate(inputs) if x is not None} | dict(module.named_parameters())
    return {name: x for name, x in named.items() if x.requires_grad and (x.numel() or name.startswith("input"))}


def project(named):
    """A fixed random linear function of some tensors."""
    return sum((y * normal(name, y.shape, y)).sum() for name, y in named.items())


def gradients(loss, named, **options):
    if not loss.requires_grad:
        return {name: torch.zeros_like(x) for name, x in named.items()}
    found = torch.autograd.grad(loss, list(named.values()), materialize_grads=True, **options)
    return dict(zip(named, found, strict=True))


def derivatives(module, inputs, order=1, call=None):
    """The outputs, and gradients of the orders up to ``order`` for all inputs and parameters, by name."""
    named = trainable(module, inputs)
    level = {f"output {i}": y for i, y in enumerate(present((module if call is None else call)(*inputs)))}
    found = dict(level)
    for n in range(1, order + 1):
        level = gradients(project(level), named, create_graph=n < order)
        level = {f"gradient {n} of {name}": g for name, g in level.items()}
        found |= level
    return {name: y.detach() for name, y in found.items()}


def assert_close(got, expected, tolerance=1e-10):
    """Each tensor is within the tolerance, relative to its largest entry or to 1."""
    if not all(isinstance(x, dict) and all(map(torch.is_tensor, x.values())) for x in (got, expected)):
        got, expected = dict(enumerate(present(got))), dict(enumerate(present(expected)))
    assert got.keys() == expected.keys()
    for name, y in expected.items():
        x, y = got[name].detach().cpu().double(), y.detach().cpu().double()
        assert x.shape == y.shape, name
        if y.numel():
            error = float((x - y).abs().max() / y.abs().max().clamp(min=1))
            assert error <= tolerance, f"{name} is off by {error:.3g}"


def assert_finite(named):
    assert [name for name, y in named.items() if not y.isfinite().all()] == []


def unforced():
    """For calls that only the torch back end can serve: a forced back end would rightly refuse them."""
    return equifuse.backend(None)
