"""What the hosts' models are read with, and why one may be refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.dynamics.potential import Harmonics
from equifuse.dynamics.tables import Group
from equifuse.hosts import is_a
from equifuse.o3.features import Features
from equifuse.o3.harmonics import spherical_harmonics
from equifuse.o3.irreps import as_irreps


class UnsupportedModelError(ValueError):
    """A model has a part that cannot be run as one tape."""

    def __init__(self, part: str) -> None:
        super().__init__(
            f"equifuse cannot run this model whole: {part}. Use the model's own calculator with "
            "equifuse.accelerate, which fuses the parts that it knows and leaves the others as they are."
        )


class HeadError(ValueError):
    """The head that was asked for is not one of the model's."""


def expect(parent: nn.Module, name: str, *kinds: str) -> Any:
    """A submodule that must be of one of these classes."""
    child = parent.get_submodule(name)
    if not is_a(child, *kinds):
        raise UnsupportedModelError(f"its part {name} is a {type(child).__name__}")
    return child


def choose(kind: str, name: str | None, names: Sequence[str]) -> int:
    """The position of a model's head or modality."""
    if name is None and len(names) <= 1:
        return 0
    if name not in names:
        advice = f"Pass head= one of {list(names)}." if names else "It has none: leave head out."
        problem = f"several {kind}" if name is None else f"no {name!r} among its {kind}"
        raise HeadError(f"This model has {problem}. {advice}")
    return names.index(name)


def split_last(layers: Sequence[Any], width: int, sizes: Sequence[int]) -> tuple[Callable[[Tensor], Tensor], Group]:
    """A network with inputs of this width, as its hidden layers and the matrix of its last one, which is linear."""
    body, last = nn.Sequential(*layers[:-1]), layers[-1]
    width = body(torch.zeros(1, width, dtype=torch.float64)).shape[1]
    images = last(torch.eye(width + 1, width, dtype=torch.float64))
    matrix, bias = images[:-1] - images[-1], images[-1:]
    if not bias.any():
        return body.forward, Group(matrix, tuple(sizes))
    return lambda x: nn.functional.pad(body(x), (0, 1), value=1.0), Group(torch.cat([matrix, bias]), tuple(sizes))


def path_sizes(product: Any) -> list[int]:
    """The weights of each path of a channel-wise product."""
    return [ins.path_shape[0] for ins in product.instructions]


def read_harmonics(parent: nn.Module, name: str, sign: float = 1.0) -> Harmonics:
    """e3nn's harmonics, of the vectors times ``sign``. A model without parity has even ones, of the same numbers."""
    module = expect(parent, name, "e3nn.o3.SphericalHarmonics")
    irreps = as_irreps(str(module.irreps_out))
    proper = as_irreps([(mul, (ir.l, (-1) ** ir.l)) for mul, ir in irreps])

    def harmonics(vectors: Features) -> Features:
        y = spherical_harmonics(vectors * sign, proper, module.normalize, module.normalization)
        return Features(irreps, y.blocks)

    return harmonics
