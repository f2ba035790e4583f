"""The convolution, the contraction and the order ir_mul, beyond their cases in the catalogue."""

import pytest
import torch

import equifuse
from equifuse import o3
from equifuse.o3.polynomials import spanning
from equifuse.testing import assert_equivariant
from references import on_e3nn
from tests.suite.support import assert_close, derivatives, integers, leaves, normal


@pytest.mark.parametrize(
    ("irreps_in", "irreps_out", "correlation"),
    [("2x0e+2x1o+2x2e+2x3o", "2x2e", 2), ("1x1o+1x0o+1x1o+1x1e", "1x0o+1x3e", 3), ("3x0e+3x1o", "3x1o+3x1e", 4)],
)
def test_contractions_equal_their_dense_tensors(irreps_in, irreps_out, correlation):
    ours, theirs = (home.SymmetricContraction(irreps_in, irreps_out, correlation).double() for home in (o3, on_e3nn))
    theirs.load_state_dict(ours.state_dict())
    x = leaves([normal("x", (4, ours.irreps_in.dim))])
    with equifuse.backend("torch"):
        assert_close(derivatives(ours, x), derivatives(theirs, x), 1e-13)


def test_the_paths_are_as_many_as_the_characters_say():
    """The copies of an irrep among the polynomials of degree n, by the character of the n-th symmetric power."""
    layer = o3.SymmetricContraction("1x0e+1x1o+1x2e+1x3o", "1x0e+1x1o+1x2e+1x3o+1x1e", 3)
    angle, expected = (torch.arange(64, dtype=torch.float64) + 0.5) * torch.pi / 64, []

    def character(irreps, angle, sign):
        return sum(torch.sin(ir.dim * angle / 2) / torch.sin(angle / 2) * (ir.p if sign < 0 else 1) for ir in irreps)

    for _, ir in layer.irreps_out:
        count = 0
        for sign in (1, -1):
            a, b, c = (character([x for _, x in layer.irreps_in], n * angle, sign**n) for n in (1, 2, 3))
            powers = a + (a**2 + b) / 2 + (a**3 + 3 * a * b + 2 * c) / 6
            count += (powers * character([ir], angle, sign) * (1 - angle.cos())).mean() / 2
        expected.append(round(float(count)))
    assert layer.paths == expected


def test_polynomials_span_any_tensor():
    """With paths that repeat, vanish or mix terms, and that are not symmetric."""
    paths = normal("paths", (3, 2, 4, 4, 4)) * (normal("kept", (3, 2, 4, 4, 4)) > 0.5)
    paths, x = torch.cat([paths, paths[:1] - 2 * paths[2:], 0 * paths[:1]]), normal("x", (4,))
    terms, found = x.split([1, 3]), torch.zeros(5, 2, dtype=x.dtype)
    for factors, table, shares in spanning(paths.numpy(), [1, 3], 1e-13):
        first, second, last = (terms[i] for i in factors)
        pairs = [a * b for i, a in enumerate(first) for j, b in enumerate(second) if factors[0] < factors[1] or i <= j]
        for p, share in shares:
            for k, i, j, c in table:
                found[p, k] += share * c * pairs[i] * last[j]
    assert_close(found, torch.einsum("pkabc,a,b,c->pk", paths, x, x, x), 1e-13)


@pytest.mark.parametrize(("source", "target"), [("0x1o", "0x0e+0x2e"), ("1x1o", ""), ("2x1o", "2x1e"), ("", "2x0e")])
def test_empty_layouts_and_unreachable_irreps(source, target):
    x, species = normal("x", (4, o3.Irreps(source).dim)), integers(0, 2, (4,))
    on_edges = normal("y", (5, 1)), normal("r", (5, 3)), integers(0, 4, (2, 5))
    for layer, others in [
        (o3.SpeciesLinear(source, target, 2), [species]),
        (o3.SymmetricContraction(source, target, 2, 2), [species]),
        (o3.Convolution(source, "0e", target, [3]), on_edges),
    ]:
        with equifuse.backend("torch"):
            y = layer.double()(x, *others)
        assert y.shape == (4, layer.irreps_out.dim)
        assert not y.any()
        assert all(weight.numel() for weight in layer.parameters() if weight.requires_grad)


def test_ir_mul_serves_sequences_products_and_graphs():
    irreps = "2x0e+3x1o"
    pair = equifuse.Sequential(o3.IrMul(o3.EquivariantGLU(irreps)), o3.IrMul(o3.Linear(irreps, "2x1o+2x1o")))
    x = normal("x", (4, 11))
    with equifuse.backend("torch"):
        assert_close(pair(x), pair[1](pair[0](x)))
        assert_close(o3.IrMul(equifuse.Sequential(pair[0].layer, pair[1].layer))(x), pair(x), 0)
        assert_equivariant(o3.IrMul(o3.FullyConnectedTensorProduct(irreps, "2x1o", "2x1e+2x2e")))
        assert_equivariant(o3.IrMul(o3.Convolution(irreps, "0e+1o", "1o+2e", [2])))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: o3.SymmetricContraction("2x0e+3x1o", "2x0e", 2), "one multiplicity"),
        (lambda: o3.SymmetricContraction("2x0e+2x6e", "2x0e", 5), "at most 3, but got 5"),
        (lambda: o3.SpeciesLinear("2x0e", "2x0e", 0), "at least 1"),
        (lambda: o3.Convolution("2x0e", "2x1o", "1o", [4]), "one copy in each term"),
        (lambda: o3.Convolution("2x0e", "1o", "1o", 4), "widths"),
        (lambda: o3.IrMul(torch.nn.Tanh()), "takes a block"),
        (lambda: o3.IrMul(o3.IrMul(o3.RMSNorm("2x1o"))), "already"),
        (lambda: equifuse.Sequential(o3.IrMul(o3.RMSNorm("2x1o")), o3.RMSNorm("2x1o")), "got 2x1o in the order ir_mul"),
        (lambda: equifuse.Sequential(o3.RMSNorm("2x1o"), o3.IrMul(o3.RMSNorm("2x1o"))), "order ir_mul, but got 2x1o"),
        (lambda: equifuse.Sequential(*(o3.IrMul(o3.RMSNorm(x)) for x in ("4x1o", "2x1o+2x1o"))), "but got 4x1o"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
