"""Equivariant polynomials of one copy of each term, in the sparse form that programs evaluate.

A *path* couples ``ν`` factors to one irrep. All factors are the same features, so only a path's symmetric part counts:
a coefficient for each monomial. Many paths then depend on one another, and a few sparse polynomials span them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, combinations_with_replacement, permutations, product
from typing import NamedTuple

import numpy as np

from equifuse.o3.clebsch_gordan import wigner_3j
from equifuse.o3.irreps import Irrep
from equifuse.program import value as v
from equifuse.program.ops import Coefficients
from equifuse.program.value import Value

Factors = tuple[int, ...]  # The term of the input that each factor comes from, in rising order.
Monomial = tuple[tuple[int, int], ...]  # The term and the component of each factor, in rising order.

_EXACT = 1e-12  # What is below this in a float64 table is rounding.


class Polynomial(NamedTuple):
    """``P[k] = Σ c Q[i] x[j]`` over entries ``(k, i, j, c)``: ``x`` is the last factor, ``Q`` monomials of the rest.

    Each pair ``(p, t)`` of ``shares`` says that path ``p`` holds ``t P``.
    """

    factors: Factors
    table: Coefficients
    shares: tuple[tuple[int, float], ...]

    def __call__(self, blocks: Sequence[Value], dim: int) -> Value:
        return v.product(self.table, _monomial_values(self.factors[:-1], blocks), blocks[self.factors[-1]], dim)


def spanning(tensor: np.ndarray, dims: Sequence[int], noise: float) -> tuple[Polynomial, ...]:
    """Polynomials that span the paths ``tensor[p, k, i_1, ..., i_ν]``, whose ``i`` run over terms of these dimensions.

    Coefficients below ``noise`` count as rounding.
    """
    spans = [slice(end - dim, end) for dim, end in zip(dims, accumulate(dims), strict=True)]
    found: list[Polynomial] = []
    for factors in combinations_with_replacement(range(len(dims)), tensor.ndim - 2):
        paths = 0
        for order in sorted(set(permutations(factors))):
            block = tensor[(slice(None), slice(None), *(spans[term] for term in order))]
            paths = paths + _symmetrised(block, order, tuple(dims))
        found += _sparse_basis(np.asarray(paths), factors, tuple(dims), noise, 0)
    return tuple(found)


@cache
def independent(irreps: tuple[Irrep, ...], target: Irrep, correlation: int) -> tuple[Polynomial, ...]:
    """Polynomials that span all paths of up to ``correlation`` factors. There are as many paths as polynomials.

    Paths come by their number of factors, then by those factors, then by the degrees coupled on the way. One that
    depends on earlier ones is left out. The others have the norm ``√dim`` as symmetric tensors.
    """
    dims = tuple(ir.dim for ir in irreps)
    found: list[Polynomial] = []
    for order in range(1, correlation + 1):
        for factors in combinations_with_replacement(range(len(irreps)), order):
            chains = [chain for ir, chain in _chains([irreps[term] for term in factors], target.l) if ir == target]
            if not chains:
                continue
            paths = _symmetrised(np.array(chains), factors, dims)
            paths = paths[_independent_rows(paths.reshape(len(paths), -1))]
            orderings = np.array([len(set(permutations(monomial))) for monomial in _monomials(factors, dims)])
            norms = np.sqrt((paths**2 / orderings).sum((1, 2)) / target.dim)
            found += _sparse_basis(paths / norms[:, None, None], factors, dims, _EXACT, len(found))
    return tuple(found)


def _chains(irreps: Sequence[Irrep], degree: int, later: int = 0) -> Iterator[tuple[Irrep, np.ndarray]]:
    """The couplings ``((x_1 ⊗ x_2) ⊗ x_3) ...`` that factors of total degree ``later`` can still take to ``degree``."""
    *others, last = irreps
    if not others:
        yield last, np.eye(last.dim)
        return
    for left, chain in _chains(others, degree, later + last.l):
        for ir in left * last:
            if abs(ir.l - degree) <= later:
                yield ir, np.einsum("i...,ijk->k...j", chain, wigner_3j(left.l, last.l, ir.l), optimize=True)


@cache
def _monomials(factors: Factors, dims: tuple[int, ...]) -> dict[Monomial, int]:
    """The distinct products of one component of each factor, numbered."""
    ordered = [choice for choice in _choices(factors, dims) if list(choice) == sorted(choice)]
    return {monomial: n for n, monomial in enumerate(ordered)}


def _choices(terms: Sequence[int], dims: tuple[int, ...]) -> Iterator[Monomial]:
    """Every way to choose one component ``(term, i)`` from each of these terms."""
    components = [[(term, i) for i in range(dims[term])] for term in terms]
    return product(*components)


def _monomial_values(factors: Factors, blocks: Sequence[Value]) -> Value:
    """The monomials of these factors, as one value. Equal values are one object, so all polynomials share it."""
    if len(factors) < 2:
        return blocks[factors[0]] if factors else v.fill(1.0)
    dims = tuple(x.dim for x in blocks)
    shorter, monomials = _monomials(factors[:-1], dims), _monomials(factors, dims)
    table = [(n, shorter[monomial[:-1]], monomial[-1][1], 1.0) for monomial, n in monomials.items()]
    return v.product(table, _monomial_values(factors[:-1], blocks), blocks[factors[-1]], len(monomials))


def _symmetrised(block: np.ndarray, terms: Sequence[int], dims: tuple[int, ...]) -> np.ndarray:
    """``[path, k, monomial]`` from ``[path, k, i_1, ..., i_ν]``, whose factors come from these terms in any order."""
    numbers = _monomials(tuple(sorted(terms)), dims)
    choices = _choices(terms, dims)
    paths = np.zeros((len(numbers), *block.shape[:2]))
    if block.any():
        entries = np.moveaxis(block.reshape(*block.shape[:2], -1), -1, 0)
        np.add.at(paths, [numbers[tuple(sorted(m))] for m in choices], entries)
    return np.moveaxis(paths, 0, -1)


def _independent_rows(matrix: np.ndarray) -> list[int]:
    """The rows that the earlier ones do not span. No rounding decides this, so weights mean the same everywhere."""
    kept, rest = [], matrix.copy()
    for n, row in enumerate(rest):
        if (norm := np.linalg.norm(row)) > 1e-8:
            kept.append(n)
            rest[n + 1 :] -= np.outer(rest[n + 1 :] @ row, row / norm**2)
    return kept


def _sparse_basis(
    paths: np.ndarray, factors: Factors, dims: tuple[int, ...], noise: float, first: int
) -> list[Polynomial]:
    """The reduced row echelon form of ``paths[p, k, monomial]``, which are numbered from ``first``."""
    matrix = paths.reshape(len(paths), paths.shape[1] * paths.shape[2])
    rest, rows, pivots, sizes = matrix.copy(), np.zeros((0, matrix.shape[1])), [], []
    while (size := np.abs(rest).max(initial=0)) > noise:
        path, pivot = np.argwhere(np.abs(rest) > 0.999 * size)[0]  # Among equal entries, rounding shall not choose.
        row = rest[path] / rest[path, pivot]
        rest -= np.outer(rest[:, pivot], row)
        rows = np.vstack([rows - np.outer(rows[:, pivot], row), row])
        pivots.append(pivot)
        sizes.append(np.abs(matrix[:, pivot]).max())
    monomials, shorter = list(_monomials(factors, dims)), _monomials(factors[:-1], dims)
    basis = []
    for row, pivot, size in zip(rows.reshape(-1, *paths.shape[1:]), pivots, sizes, strict=True):
        entries = np.argwhere(np.abs(row) * size > noise).tolist()
        table = tuple((k, shorter[monomials[n][:-1]], monomials[n][-1][1], float(row[k, n])) for k, n in entries)
        shares = tuple((first + p, share) for p, share in enumerate(matrix[:, pivot].tolist()) if abs(share) > noise)
        basis.append(Polynomial(factors, table, shares))
    return basis
