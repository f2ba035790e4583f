"""What is measured: layers and their sizes, as plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
CHANNELS = {"tagging": (16, 32), "amplitude": (32, 32), "huge": (128, 128), "toy": (1, 2)}  # (Multi)vector and scalar.
NAMED_SIZES = ("reference", "wide", "deep", "tagging", "amplitude")
VARIANTS = ("basic", "normact", "gate", "gatemagnitudes", "film", "resnormact", "resgatemagnitudes", "bilinear", "glu")

_NEIGHBOURS = 30
_GRAPH_ROWS = 50


class Drawn(NamedTuple):
    """An input that is not one normal sample for each row."""

    kind: str  # "species", "batch", "edges" or "nodes".
    size: int = 1  # The number of species, or the width of a node.

    def sample(self, rows: int, **placement: Any) -> torch.Tensor:
        nodes, device = -(-rows // _NEIGHBOURS), placement.get("device")
        if self.kind == "nodes":
            return torch.randn(nodes, self.size, **placement)
        if self.kind == "batch":
            return torch.arange(rows, device=device) // _GRAPH_ROWS
        bound, shape = (nodes, (2, rows)) if self.kind == "edges" else (self.size, (rows,))
        return torch.randint(bound, shape, device=device)


Shapes = tuple[tuple[int, ...] | Drawn | None, ...]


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

    @property
    def has_index(self) -> bool:
        return any(isinstance(shape, Drawn) for shape in self.shapes)

    @property
    def width(self) -> int:
        """The numbers in a row of all inputs."""
        return sum(shape.size if isinstance(shape, Drawn) else math.prod(shape) for shape in self.shapes if shape)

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
        def sample(shape: Any) -> torch.Tensor:
            return (
                shape.sample(rows, **placement) if isinstance(shape, Drawn) else torch.randn(rows, *shape, **placement)
            )

        return [None if shape is None else sample(shape) for shape in self.shapes]


def o3_cases(layout: str, size: str | None = None) -> dict[str, Case]:
    """The O(3) layers, on one layout. The SO(2) convolution and the symmetric contraction race in whole models."""
    irreps = equifuse.o3.Irreps(layout)
    harmonics = equifuse.o3.Irreps("1x0e+1x1o+1x2e")

    def case(kind: str, layer: str, *inputs: Any, flags: Any = None, **options: Any) -> Case:
        shapes = tuple(x if isinstance(x, Drawn) else (getattr(x, "dim", x),) for x in inputs or (irreps,))
        return Case(kind, size or layout, "o3", layer, options, shapes, **flags or {})

    block, open_ended = {"is_block": True}, {"stackable": False}
    square: dict[str, Any] = {"irreps_in": layout, "irreps_out": layout}
    degrees = list(range(max(irreps.lmax, 1) + 1))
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
        case("linear", "Linear", **square),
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
        case("harmonics", "SphericalHarmonics", 3, flags=open_ended, irreps_out=degrees, normalize=True),
        case("gaussians", "GaussianBasis", 1, flags=open_ended, count=max(irreps[0].mul, 2), cutoff=3.0),
        case("graph-norm", "GraphNorm", irreps, Drawn("batch"), flags=open_ended, irreps=layout),
        case("species-linear", "SpeciesLinear", irreps, Drawn("species", 7), flags=open_ended, **square, species=7),
        case(
            "factored-product",
            "FactoredTensorProduct",
            irreps,
            harmonics,
            flags=open_ended,
            irreps_in1=layout,
            irreps_in2=str(harmonics),
            irreps_out=layout,
        ),
        case(
            "convolution",
            "Convolution",
            Drawn("nodes", irreps.dim),
            harmonics,
            8,
            Drawn("edges"),
            flags=block | open_ended,
            irreps_in=layout,
            irreps_edge=str(harmonics),
            keep=layout,
            radial=[8, 64],
        ),
    ]
    return {case.kind: case for case in cases}


def lorentz_cases(channels: tuple[int, int], size: str | None = None) -> dict[str, Case]:
    """Every Lorentz layer, on this many multivector and scalar channels."""
    mv, s = channels

    def case(kind: str, layer: str, is_block: bool = False, **options: Any) -> Case:
        shapes = ((4, mv), (s,)) if layer.startswith("Slim") else ((mv, 16), (s,) if s else None)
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
        case("slim-linear", "SlimLinear", in_v_channels=mv, out_v_channels=mv, in_s_channels=s, out_s_channels=s),
        case("slim-norm", "SlimRMSNorm", v_channels=mv, s_channels=s),
        case("slim-mlp", "SlimMLP", True, v_channels=mv, s_channels=s),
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
