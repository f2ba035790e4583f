"""MACE's functions of an edge's length: the radial embedding and the ZBL repulsion."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from equifuse.hosts import Adapter, Equation, adapts, attempt, is_a, plain
from equifuse.hosts.buffers import read, required, unchanged
from equifuse.hosts.mace.examples import example_graph
from equifuse.o3.radial import bessel, constants, gaussian, polynomial_cutoff, power
from equifuse.tracing.indices import EdgeIndex, Edges
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter

_BESSEL, _GAUSSIAN = "mace.modules.BesselBasis", "mace.modules.GaussianBasis"
_AGNESI, _SOFT = "mace.modules.AgnesiTransform", "mace.modules.SoftTransform"
_LENGTHS = ScalarLayout(1, rows="edges")

# The screening function of Ziegler, Biersack and Littmark, in ångström and electronvolts, as MACE rounds them.
_SCREENING_RATES = (3.2, 0.9423, 0.4028, 0.2016)
_BOHR, _COULOMB = 0.529, 14.3996


def _number(module: Any, name: str) -> Scalars:
    return Scalars.of(parameter(module, name, ()))


def _exponent(module: Any, name: str) -> int | None:
    return read(module, name, int)


def embedding(block: Any, r: Scalars, radii: Scalars | None) -> tuple[Scalars, Scalars | None]:
    """A ``RadialEmbeddingBlock``. A distance transform needs ``radii``, the sum of the two ends' covalent radii."""
    p = required(_exponent(block, "cutoff_fn.p"), "cutoff_fn.p")
    cutoff = polynomial_cutoff(r / _number(plain(block, "cutoff_fn", "mace.modules.PolynomialCutoff"), "r_max"), p)
    if radii is not None:
        transform = plain(block, "distance_transform", _AGNESI, _SOFT)
        r = (_agnesi if is_a(transform, _AGNESI) else _soft)(transform, r, radii)
    basis = plain(block, "bessel_fn", _BESSEL, _GAUSSIAN)
    if is_a(basis, _BESSEL):
        radial = bessel(r, parameter(basis, "bessel_weights")) * _number(basis, "prefactor")
    else:
        radial = gaussian(r, parameter(basis, "gaussian_weights"), float(basis.coeff))
    return (radial * cutoff, None) if getattr(block, "apply_cutoff", True) else (radial, cutoff)


def _agnesi(transform: Any, r: Scalars, radii: Scalars) -> Scalars:
    """``1 / (1 + a y^q / (1 + y^(q − p)))``, in a form that has no negative power for the usual ``p > q``."""
    a, p, q = (_number(transform, name) for name in "apq")
    y = r / (radii * 0.5)
    return 1 / (1 + a * power(y, p) / (1 + power(y, p - q)))


def _soft(transform: Any, r: Scalars, radii: Scalars) -> Scalars:
    low, high = radii * (3 / 4), radii * (4 / 3)
    step = (_number(transform, "alpha") * (r - (low + high) * 0.5) / (high - low)).apply("tanh")
    return low + (r - low) * (1 + step) * 0.5


def repulsion(zbl: Any, r: Scalars, charges: tuple[Scalars, Scalars], radii: Scalars) -> Scalars:
    """An edge's energy in a ``ZBLBasis``, from its ends' atomic numbers and the sum of their covalent radii."""
    first, second = (power(z, _number(zbl, "a_exp")) for z in charges)
    x = r * (first + second) / (_number(zbl, "a_prefactor") * _BOHR)
    screening = ((-x * constants(_SCREENING_RATES)).apply("exp") * parameter(zbl, "c", (4,))).sum()
    envelope = polynomial_cutoff(r / radii, required(_exponent(zbl, "p"), "p"))
    return charges[0] * charges[1] / r * screening * envelope * (0.5 * _COULOMB)


class _OfPairs(Adapter):
    """A module that is called with lengths, one-hot species, the edges, and each species' atomic number."""

    exponent = ""  # The buffer that holds the exponent of its cutoff.

    def assumptions(self) -> list[Callable[[], bool]]:
        return [unchanged(partial(_exponent, self, self.exponent))]

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        node_attrs, edge_index = example_graph(random, 3)
        return 0.5 + random(edge_index.shape[1], 1).abs(), node_attrs, edge_index, torch.tensor([8, 14, 26])


def _elements(node_attrs: Tensor, atomic_numbers: Tensor) -> Tensor:
    return atomic_numbers[node_attrs.argmax(dim=1)].long()[:, None]


@adapts("mace.modules.RadialEmbeddingBlock")
class RadialEmbeddingBlock(_OfPairs):
    ranks = (1, 1, 0)
    exponent = "cutoff_fn.p"

    def forward(self, edge_lengths: Tensor, node_attrs: Tensor, edge_index: Tensor, atomic_numbers: Tensor) -> Any:
        transform = getattr(self, "distance_transform", None)
        if transform is None:
            result = attempt(self, edge_lengths, None, None)
        elif is_a(transform, _AGNESI, _SOFT):
            radii = transform.covalent_radii[_elements(node_attrs, atomic_numbers)]
            result = attempt(self, edge_lengths, radii, edge_index)
        else:
            result = None
        return super().forward(edge_lengths, node_attrs, edge_index, atomic_numbers) if result is None else result

    def equation(self) -> Equation:
        plain(self, "bessel_fn", _BESSEL, _GAUSSIAN)

        def equation(r: Scalars, radii: Scalars | None, edges: Edges) -> tuple[Scalars, Scalars | None]:
            return embedding(self, r, None if radii is None else sum_of_ends(radii, edges))

        absent = not hasattr(self, "distance_transform")
        layouts = {"lengths": _LENGTHS, "radii": ScalarLayout(1, optional=absent), "edges": EdgeIndex(optional=absent)}
        return Equation(equation, layouts)


@adapts("mace.modules.ZBLBasis")
class ZBLBasis(_OfPairs):
    ranks = (1, 1, 1, 0)
    exponent = "p"

    def forward(self, x: Tensor, node_attrs: Tensor, edge_index: Tensor, atomic_numbers: Tensor) -> Tensor:
        elements = _elements(node_attrs, atomic_numbers)
        energies = attempt(self, x, elements.to(x.dtype), self.covalent_radii[elements], edge_index)
        return super().forward(x, node_attrs, edge_index, atomic_numbers) if energies is None else energies.squeeze(-1)

    def equation(self) -> Equation:
        def equation(r: Scalars, charges: Scalars, radii: Scalars, edges: Edges) -> Scalars:
            ends = edges.source.gather(charges), edges.target.gather(charges)
            return edges.target.sum(repulsion(self, r, ends, sum_of_ends(radii, edges)))

        layouts = {"x": _LENGTHS, "charges": ScalarLayout(1), "radii": ScalarLayout(1), "edges": EdgeIndex()}
        return Equation(equation, layouts)


def sum_of_ends(x: Scalars, edges: Edges) -> Scalars:
    return edges.source.gather(x) + edges.target.gather(x)
