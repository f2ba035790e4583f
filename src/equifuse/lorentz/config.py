"""The options of the Lorentz layers, with lgatr's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from equifuse.tracing.options import check_flag


@dataclass(frozen=True)
class PrimitivesConfig:
    """A layer's symmetry group, and two switches for ablations.

    ``subgroup=True`` is the connected group SO⁺(1,3), and ``False`` the full Lorentz group with parity and time
    reversal. ``bivector=False`` zeroes the bivectors of ``GeometricBilinear``'s product. ``geometric_product=False``
    builds ``GeoMLP`` without that product.
    """

    subgroup: bool = True
    bivector: bool = True
    geometric_product: bool = True

    def __post_init__(self) -> None:
        for name, flag in vars(self).items():
            object.__setattr__(self, name, check_flag(name, flag))

    @property
    def num_pin_linear_basis_elements(self) -> int:
        """The number of independent equivariant linear maps from one multivector to another."""
        return 10 if self.subgroup else 5

    @classmethod
    def cast(cls, config: Any) -> PrimitivesConfig:
        """From this class, lgatr's, or a mapping of their fields. lgatr's ``sparse_*`` fields change no result."""
        return cls(**_options(cls, config, ignored=("sparse_gp", "sparse_linear")))


@dataclass
class MLPConfig:
    """The sizes of a ``GeoMLP``: ``num_layers_mlp`` maps, with ``mlp_ratio`` times the channels between them."""

    mv_channels: int | None = None
    s_channels: int = 0
    dropout_prob: float | None = None
    nonlinearity: str = "gelu"
    mlp_ratio: int = 4
    num_layers_mlp: int = 2

    @classmethod
    def cast(cls, config: Any) -> MLPConfig:
        """From this class, lgatr's, or a mapping of their fields."""
        return cls(**_options(cls, config))


def _options(kind: Any, config: Any, ignored: tuple[str, ...] = ()) -> dict[str, Any]:
    names = list(kind.__dataclass_fields__)
    if is_dataclass(config) and not isinstance(config, type):
        config = {field.name: getattr(config, field.name) for field in fields(config)}
    if not isinstance(config, Mapping):
        raise TypeError(f"Expected a {kind.__name__}, lgatr's, or a mapping of its fields, but got {config!r}.")
    if unknown := [name for name in config if name not in (*names, *ignored)]:
        raise ValueError(f"{kind.__name__} has no field {unknown[0]!r}. The choices are {', '.join(names)}.")
    return {name: config[name] for name in names if name in config}
