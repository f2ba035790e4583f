"""The options of the Lorentz layers, with lgatr's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from equifuse.tracing.options import check_count, check_flag

H = TypeVar("H", bound="_Heads")


class Dataclass(Protocol):
    """An instance of any dataclass, such as one of lgatr's configs."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


#: What a layer takes in the place of one of the configs below: lgatr's config of that name, or a mapping of its fields.
ConfigLike = Dataclass | Mapping[str, object]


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
    def cast(cls, config: ConfigLike) -> PrimitivesConfig:
        """Copy this config, lgatr's, or a mapping of their fields. lgatr's ``sparse_*`` fields are ignored."""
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
    def cast(cls, config: ConfigLike) -> MLPConfig:
        """Copy this config, lgatr's, or a mapping of their fields."""
        return cls(**_options(cls, config))


@dataclass(kw_only=True)
class _Heads:
    """The options that both kinds of attention have.

    The heads share ``attn_ratio`` times the queries' channels. Each head gets at least one multivector, and at least
    four scalars if there are any.
    """

    out_mv_channels: int | None = None
    out_s_channels: int = 0
    output_init: str = "default"
    dropout_prob: float | None = None
    num_heads: int = 8
    multi_query: bool = False
    attn_ratio: int = 1
    head_scale: bool = False

    def _share(self, name: str, least: int) -> int:
        """One head's share of the channels that the field ``name`` counts."""
        channels = check_count(name, getattr(self, name), least=0)
        total = check_count("attn_ratio", self.attn_ratio) * channels
        return max(total // check_count("num_heads", self.num_heads), least)

    @classmethod
    def cast(cls: type[H], config: ConfigLike) -> H:
        """Copy this config, lgatr's, or a mapping of their fields."""
        return cls(**_options(cls, config))


@dataclass(kw_only=True)
class SelfAttentionConfig(_Heads):
    """The sizes and options of a ``SelfAttention``. A block or a network fills in the channels."""

    in_mv_channels: int | None = None
    in_s_channels: int = 0
    additional_qk_mv_channels: int = 0
    additional_qk_s_channels: int = 0

    @property
    def hidden_mv_channels(self) -> int:
        """The multivector channels of one head."""
        return self._share("in_mv_channels", 1)

    @property
    def hidden_s_channels(self) -> int:
        """The scalar channels of one head."""
        return self._share("in_s_channels", 4) if self.in_s_channels else 0


@dataclass(kw_only=True)
class CrossAttentionConfig(_Heads):
    """The sizes and options of a ``CrossAttention``. A block or a network fills in the channels."""

    q_mv_channels: int | None = None
    kv_mv_channels: int | None = None
    q_s_channels: int = 0
    kv_s_channels: int = 0

    @property
    def hidden_mv_channels(self) -> int:
        """The multivector channels of one head."""
        return self._share("q_mv_channels", 1)

    @property
    def hidden_s_channels(self) -> int:
        """The scalar channels of one head."""
        return self._share("q_s_channels", 4) if self.q_s_channels else 0


def _options(kind: type[Dataclass], config: object, ignored: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keywords that build a config of this kind from the one given. An unknown field is refused."""
    names = list(kind.__dataclass_fields__)
    if is_dataclass(config) and not isinstance(config, type):
        config = {field.name: getattr(config, field.name) for field in fields(config)}
    if not isinstance(config, Mapping):
        raise TypeError(f"Expected a {kind.__name__}, lgatr's, or a mapping of its fields, but got {config!r}.")
    if unknown := [name for name in config if name not in (*names, *ignored)]:
        raise ValueError(f"{kind.__name__} has no field {unknown[0]!r}. The choices are {', '.join(names)}.")
    return {name: config[name] for name in names if name in config}
