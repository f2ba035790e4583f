"""The contract of a slot: what its rows are, and how its columns transform."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from equifuse import lorentz, o3
from equifuse.o3 import Irreps
from equifuse.o3.irreps import IrrepsLike
from equifuse.o3.orbitals import MatrixLayout
from equifuse.pipeline import limits
from equifuse.pipeline.errors import brief
from equifuse.tracing.features import Layout
from equifuse.tracing.indices import Batch, EdgeIndex, Index, Species
from equifuse.tracing.options import check_count, check_flag
from equifuse.tracing.scalars import ScalarLayout

#: A ``FeatureSpec``, a ``MultivectorSpec``, or another framework's dataclass with the fields of a ``FeatureSpec``.
Spec = Any

_TERM = re.compile(r"(?:[0-9]{1,18}\s*x\s*)?[0-9]{1,18}[eoy]")
_FLAT = ("irreps", "scalar")  # The representations whose columns are in e3nn's order.
_BLOCKS = ("blocks", "spinor_blocks")
_ROWS: dict[tuple[str, str | None], str] = {("node", None): "nodes", ("edge", None): "edges"}
# The representations that hold integers, each with its domain and its layout.
_INDICES: dict[str, tuple[str, Callable[[Spec], Layout]]] = {
    "species": ("node", lambda spec: Species(spec.width)),
    "batch": ("node", lambda spec: Batch()),
    "edge_index": ("edge", lambda spec: EdgeIndex()),
    "reverse": ("edge", lambda spec: Index(rows="edges", into="edges")),
}


@dataclass(frozen=True)
class FeatureSpec:
    """Describes a slot that holds a tensor ``(..., irreps.dim)``.

    It has a row for each member of ``domain``, such as ``"node"``, or of the subset that ``support`` names.
    ``irreps`` is kept in e3nn's spelling, so equal layouts give equal specs. ``width`` is ``None`` or the dimension.
    """

    domain: str
    representation: str = "irreps"
    irreps: str | None = None
    frame: str = "global"
    width: int | None = None
    support: str | None = None

    def __post_init__(self) -> None:
        if self.irreps is None:
            return
        irreps = parse_irreps(self.irreps)
        object.__setattr__(self, "irreps", str(irreps))
        if self.width not in (None, irreps.dim):
            raise ValueError(f"width must be None or {irreps.dim}, the dimension of {irreps}, but got {self.width!r}.")

    @property
    def dim(self) -> int | None:
        """The numbers in one row: from ``irreps``, or without them ``width``."""
        return self.width if self.irreps is None else width_of(self)


@dataclass(frozen=True)
class MultivectorSpec:
    """Describes a slot that holds a pair: multivectors ``(..., mv_channels, 16)``, and scalars ``(..., s_channels)``.

    Without scalar channels, the second is ``None``.

    ``subgroup=True`` is the connected group SO⁺(1,3), and ``False`` the full Lorentz group.
    """

    domain: str
    mv_channels: int
    s_channels: int = 0
    subgroup: bool = True
    support: str | None = None

    def __post_init__(self) -> None:
        check_count("mv_channels", self.mv_channels, least=0)
        check_count("s_channels", self.s_channels, least=0)
        check_flag("subgroup", self.subgroup)


def global_irreps(spec: Spec, domain: str | None = None) -> Irreps:
    """The layout of O(3) features in the global frame, which must be on ``domain`` if that is given."""
    if not has_global_irreps(spec):
        raise ValueError(f"Expected irreps features in the global frame, but got {describe(spec)}.")
    if domain is not None and spec.domain != domain:
        raise ValueError(f"Expected features on the domain {domain!r}, but got {spec.domain!r}.")
    return parse_irreps(spec.irreps)


def has_global_irreps(spec: Spec) -> bool:
    return getattr(spec, "irreps", None) is not None and spec.frame == "global" and spec.representation in _FLAT


def parse_irreps(layout: IrrepsLike) -> Irreps:
    """e3nn's parser, with an error that names the term at fault."""
    return _parsed(layout) if isinstance(layout, str) else Irreps(layout)


@lru_cache(maxsize=256)  # Specs hold text, which each stage would otherwise parse several times.
def _parsed(layout: str) -> Irreps:
    for term in map(str.strip, layout.split("+") if layout.strip() else ()):
        if not _TERM.fullmatch(term):
            raise ValueError(
                f"Malformed layout {brief(layout)}: a term is multiplicity, x, degree and parity (e or o), "
                f"as in 32x0e+16x1o, but got {brief(term)}."
            )
    return Irreps(layout)


def is_spec(x: object) -> bool:
    fields = getattr(x, "__dataclass_fields__", {})
    return isinstance(x, MultivectorSpec) or (not isinstance(x, type) and fields.keys() >= _FIELDS)


def rows_of(spec: Spec) -> tuple[str, str | None]:
    """What a slot's rows stand for. Two slots have the same rows only if they agree in this."""
    return spec.domain, spec.support


def layouts_of(spec: Spec, on_graph: bool = False) -> tuple[Layout, ...] | None:
    """The layout of each tensor of a slot, or ``None`` if only a plugin knows what the slot holds.

    In a recipe ``on_graph``, each layout also says which rows it is on.
    """
    layouts: tuple[Layout, ...]
    if isinstance(spec, MultivectorSpec):
        scalars = ScalarLayout(spec.s_channels, optional=not spec.s_channels)
        layouts = lorentz.Layout(spec.mv_channels, subgroup=spec.subgroup), scalars
    elif is_index(spec):
        _, layout_of = _INDICES[spec.representation]
        return (layout_of(spec),)
    elif spec.representation in _BLOCKS and spec.irreps is not None:
        layouts = (MatrixLayout(parse_irreps(spec.irreps), spin=spec.representation == "spinor_blocks"),)
    elif has_global_irreps(spec):
        layouts = (o3.Layout(spec.irreps),)
    else:
        return None
    rows = _ROWS.get(rows_of(spec), str(rows_of(spec)))
    return tuple(replace(layout, rows=rows) for layout in layouts) if on_graph else layouts


def is_index(spec: Spec) -> bool:
    return getattr(spec, "representation", None) in _INDICES


def width_of(spec: Spec) -> int:
    """The numbers in one row."""
    if isinstance(spec, MultivectorSpec):
        return 16 * spec.mv_channels + spec.s_channels
    if spec.irreps is None:
        return spec.width or 0
    if spec.representation in _BLOCKS:
        return sum(layout.argument.size for layout in layouts_of(spec) or ())
    return parse_irreps(spec.irreps).dim


def check_irreps(irreps: Irreps) -> Irreps:
    limits.TERMS.check(len(irreps))
    limits.DEGREE.check(max((ir.l for _, ir in irreps), default=0))
    limits.WIDTH.check(irreps.dim)
    return irreps


def check_spec(spec: Spec) -> None:
    if isinstance(spec, MultivectorSpec):
        limits.WIDTH.check(width_of(spec))
    elif is_index(spec):
        _check_index(spec)
    elif spec.irreps is not None:
        check_irreps(parse_irreps(spec.irreps))
        limits.WIDTH.check(width_of(spec))


def _check_index(spec: Spec) -> None:
    name, domain = spec.representation, _INDICES[spec.representation][0]
    if rows_of(spec) != (domain, None) or spec.irreps is not None:
        raise ValueError(f"The representation {name} holds integers on the domain {domain}, with no irreps or support.")
    if name == "species":
        if not spec.width:
            raise ValueError("The representation species needs a width: the number of species.")
        limits.SPECIES.check(spec.width)


def describe(spec: Spec) -> str:
    if isinstance(spec, MultivectorSpec):
        group = "" if spec.subgroup else " (full Lorentz group)"
        return f"{spec.mv_channels} multivectors + {spec.s_channels} scalars{group}"
    if has_global_irreps(spec):
        return spec.irreps or "an empty layout"
    if is_index(spec):
        return f"{spec.width} species" if spec.representation == "species" else spec.representation
    if layouts := layouts_of(spec):
        return str(layouts[0])
    content = "no irreps" if spec.irreps is None else spec.irreps
    return f"{content} (representation {spec.representation}, frame {spec.frame})"


_FIELDS = FeatureSpec.__dataclass_fields__.keys()
