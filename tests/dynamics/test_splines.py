import numpy as np
import pytest
import torch

from equifuse.dynamics import splines, tables
from equifuse.dynamics.neighbours import Pairs


def evaluate(pieces, piece, x):
    """Values and slopes of the first group, by the formula in the docstring of Pieces."""
    offsets, j = (x - pieces.starts[piece])[:, None], torch.arange(splines.ORDER)
    c = pieces.coefficients[0][pieces.rows[piece, None] + j]
    coefficients = pieces.powers[piece] @ (c[:, 1:] - c[:, :1])
    coefficients[:, 0] += c[:, 0]
    powers = offsets**j, j * offsets ** (j - 1).clamp(min=0)
    return [torch.einsum("nj,njc->nc", p, coefficients) for p in powers]


def lengths(start, end, count=5000):
    return start + (end - start) * torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("tolerance", [1e-4, 1e-7, 1e-10])
def test_values_and_slopes_meet_the_tolerance_between_the_measured_points(tolerance):
    def functions(x):
        return (torch.cat([torch.sin(7 * x), 1 / x, (3.3 - x).clamp(min=0) ** 2], dim=1),)

    pieces, x = splines.fit(functions, [0.5, 3.3, 6.0], tolerance), lengths(0.5, 6.0)
    values, slopes = evaluate(pieces, torch.bucketize(x, pieces.starts[1:], right=True), x)
    expected = torch.stack([7 * torch.cos(7 * x), -(x**-2), -2 * (3.3 - x).clamp(min=0)], dim=1)
    assert (values - functions(x[:, None])[0]).abs().max() < 20 * tolerance
    assert tolerance < (slopes - expected).abs().max() < 20 * tolerance


@pytest.mark.parametrize("function", [lambda x: (x - 2.1).abs(), lambda x: (x - 2.1).log(), lambda x: (1e4 * x).sin()])
def test_a_rough_function_gets_no_table(function):
    assert splines.fit(lambda x: (function(x),), [0.5, 6.0], 1e-6) is None


def waves(pairs="ordered"):
    def hidden(x, senders, receivers):
        return [torch.sin(x * (1 + senders + 0.3 * receivers)[:, None]) / x]

    return tables.Tables(tables.Radial(hidden, [tables.ONE_NUMBER], pairs), 6.0, 5, 1e-8, torch.float64)


def test_each_pair_reads_its_own_table_and_close_pairs_are_exact():
    table, species, x = waves(), torch.tensor([4, 0, 2]), lengths(0.01, 6.0, 900)
    senders, receivers = torch.arange(900) % 3, torch.arange(900) // 300
    table.serve(frozenset(species.tolist()))
    piece, row, polynomials, rows = table.lookup(Pairs(senders, receivers, None, x), species)
    start, powers = polynomials[piece, :1], polynomials[piece, 1:].view(-1, 6, 5)
    monomials, differences = (x[:, None] - start) ** torch.arange(6), rows[row, 1:] - rows[row, :1]
    found = rows[row, 0] + torch.einsum("nj,njk,nk->n", monomials, powers, differences)
    expected = torch.sin(x * (1 + species[senders] + 0.3 * species[receivers].double())) / x
    np.testing.assert_allclose(found, expected, atol=1e-7)
    np.testing.assert_allclose(found[x < 0.5], expected[x < 0.5], rtol=1e-14)


def test_tables_stay_within_their_memory(monkeypatch):
    monkeypatch.setattr(tables, "_TABLE_BYTES", 12_000)
    table = waves()
    for species in ({0, 1}, {0, 1, 2, 3, 4}, {2}, {3}, {4}, {0}):
        table.serve(frozenset(species))
        assert (table.pieces is None) == (len(species) == 5)
        assert sum(part.coefficients[0].nbytes for part in table.fitted.values()) < 2.5 * 12_000
