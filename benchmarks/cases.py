"""What is measured: layers and their sizes, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

import equifuse

LAYOUTS = {
    "reference": "32x0e+16x1o+16x1e+8x2e+8x2o+8x3o+8x3e+4x4e",
    "wide": "128x0e+128x1o+128x2e",
    "deep": "128x0e+16x0o+8x1e+64x1o+24x2e+8x2o+8x3e+24x3o+16x4e+4x4o+4x5e+12x5o+8x6e",
    "huge": "512x0e+512x1o+512x2e",
    "toy": "2x0e+1x1o",
}
CHANNELS = {"tagging": (16, 32), "amplitude": (32, 32), "huge": (128, 128), "toy": (1, 2)}  # Multivector and scalar.
NAMED_SIZES = ("reference", "wide", "deep", "tagging", "amplitude")
VARIANTS = ("basic", "normact", "gate", "gatemagnitudes", "film", "resnormact", "resgatemagnitudes", "bilinear", "glu")

Shapes = tuple[tuple[int, ...] | None, ...]


class UnknownCaseError(ValueError):
    """A selection names no case."""


@dataclass(frozen=True)
class Case:
    """The class ``layer`` of ``equifuse.<group>``. Its peers take the same ``options``."""

    kind: str
    size: str
    group: str
    layer: str
    options: dict[str, Any]
    shapes: Shapes  # Of one row of each input.
    is_block: bool = False  # Several layers in one.
    stackable: bool = True  # Its results have the layouts of its inputs.
    depth: int = 0  # If not zero, this many in a Sequential.

    @property
    def name(self) -> str:
        return f"{self.kind}@{self.size}"

    @property
    def is_random(self) -> bool:
        return "Dropout" in self.layer

    def stacked(self, depth: int) -> Case:
        return replace(self, depth=depth if self.stackable else 1)

    def build(self) -> nn.Module:
        library = getattr(equifuse, self.group)
        primitives = library.PrimitivesConfig() if self.group == "lorentz" else None
        return self.build_from(library, equifuse.Sequential, primitives)

    def build_from(self, library: Any, container: Callable[..., nn.Module], primitives: Any = None) -> nn.Module:
        options = dict(self.options)
        if self.layer == "GeoMLP":
            options["config"] = library.MLPConfig(**options["config"])
        if "primitives" in options:
            options["primitives"] = primitives
        layers = [getattr(library, self.layer)(**options) for _ in range(self.depth or 1)]
        return container(*layers) if self.depth else layers[0]

    def inputs(self, rows: int, **placement: Any) -> list[torch.Tensor | None]:
        return [shape and torch.randn(rows, *shape, **placement) for shape in self.shapes]  # type: ignore[misc]


def o3_cases(layout: str, size: str | None = None) -> dict[str, Case]:
    """Every O(3) layer, on one layout."""
    irreps = equifuse.o3.Irreps(layout)
    harmonics = equifuse.o3.Irreps("1x0e+1x1o+1x2e")

    def case(kind: str, layer: str, *inputs: Any, flags: Any = None, **options: Any) -> Case:
        shapes = tuple((x if isinstance(x, int) else x.dim,) for x in inputs or (irreps,))
        return Case(kind, size or layout, "o3", layer, options, shapes, **flags or {})

    block, open_ended = {"is_block": True}, {"stackable": False}
    scalars = "+".join(str(term) for term in irreps if term.ir.is_scalar())
    gated = equifuse.o3.Irreps([term for term in irreps if not term.ir.is_scalar()])
    # As in a NequIP convolution: each copy meets the harmonics of an edge, with a weight for each row and path.
    paths = [
        (i, j, (mul, ir))
        for i, (mul, first) in enumerate(irreps)
        for j, (_, second) in enumerate(harmonics)
        for ir in first * second
        if ir in irreps
    ]
    cases = [
        case("linear", "Linear", irreps_in=layout, irreps_out=layout),
        case("glu", "EquivariantGLU", flags=block, irreps_in=layout),
        case("glu-bilinear", "EquivariantGLU", flags=block, irreps_in=layout, bilinear=True),
        case("feedforward", "GLUFeedForward", flags=block, irreps=layout),
        *(case(f"e3mlp-{variant}", "E3MLP", flags=block, irreps_in=layout, variant=variant) for variant in VARIANTS),
        case("normactivation", "NormActivation", irreps_in=layout, scalar_nonlinearity=torch.sigmoid),
        case("rmsnorm", "RMSNorm", irreps=layout),
        case("dropout", "Dropout", irreps=layout, p=0.1),
        case(
            "gate",
            "Gate",
            irreps.dim + gated.num_irreps,
            flags=open_ended,
            irreps_scalars=scalars,
            act_scalars=[nn.functional.silu] * scalars.count("x"),
            irreps_gates=f"{gated.num_irreps}x0e",
            act_gates=[torch.sigmoid],
            irreps_gated=str(gated),
        ),
        case(
            "edge-product",
            "TensorProduct",
            irreps,
            harmonics,
            sum(mul for *_, (mul, _) in paths),
            flags=open_ended,
            irreps_in1=layout,
            irreps_in2=str(harmonics),
            irreps_out=str(equifuse.o3.Irreps([term for *_, term in paths])),
            instructions=[(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)],
            internal_weights=False,
            shared_weights=False,
        ),
        case(
            "skip-product",
            "FullyConnectedTensorProduct",
            irreps,
            4,
            flags=open_ended,
            irreps_in1=layout,
            irreps_in2="4x0e",
            irreps_out=layout,
        ),
    ]
    return {case.kind: case for case in cases}


def lorentz_cases(channels: tuple[int, int], size: str | None = None) -> dict[str, Case]:
    """Every Lorentz layer, on this many multivector and scalar channels."""
    mv, s = channels

    def case(kind: str, layer: str, is_block: bool = False, **options: Any) -> Case:
        shapes = ((mv, 16), (s,) if s else None)
        return Case(kind, size or f"{mv}mv+{s}s", "lorentz", layer, options, shapes, is_block)

    square: dict[str, Any] = {"in_mv_channels": mv, "out_mv_channels": mv, "in_s_channels": s, "out_s_channels": s}
    square["primitives"] = None  # Each library puts its own here.
    cases = [
        case("equilinear", "EquiLinear", **square),
        case("geomlp", "GeoMLP", True, config={"mv_channels": mv, "s_channels": s, "mlp_ratio": 2}, primitives=None),
        case("multivector-glu", "EquivariantGLU", True, **square),
        case("geometric-bilinear", "GeometricBilinear", True, **square),
        case("layernorm", "EquiLayerNorm"),
        case("scalar-gate", "ScalarGatedNonlinearity"),
        case("grade-dropout", "GradeDropout", p=0.1),
    ]
    return {case.kind: case for case in cases}


def named(name: str) -> Case:
    """The case ``kind@size``, such as ``glu@reference`` or ``geomlp@tagging``."""
    kind, _, size = name.partition("@")
    if size in CHANNELS and kind in (cases := lorentz_cases(CHANNELS[size], size)):
        return cases[kind]
    if size in LAYOUTS and kind in (cases := o3_cases(LAYOUTS[size], size)):
        return cases[kind]
    raise UnknownCaseError(
        f"A case is kind@size, but got {name!r}. The choices are {', '.join(o3_cases(LAYOUTS['toy']))} at "
        f"{', '.join(LAYOUTS)}; and {', '.join(lorentz_cases(CHANNELS['toy']))} at {', '.join(CHANNELS)}."
    )


def at_sizes(sizes: Sequence[str]) -> list[Case]:
    """Every layer at each of these named sizes that suits it."""
    tables = [o3_cases(LAYOUTS[size], size) for size in sizes if size in LAYOUTS]
    tables += [lorentz_cases(CHANNELS[size], size) for size in sizes if size in CHANNELS]
    return [case for table in tables for case in table.values()]
