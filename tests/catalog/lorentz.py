"""The Lorentz layers, each beside its counterpart on lgatr."""

from dataclasses import is_dataclass
from functools import partial

from equifuse import lorentz
from equifuse.lorentz import MLPConfig, PrimitivesConfig
from equifuse.tracing.features import SharedLayout
from tests.catalog.case import Case, Function

CONNECTED = PrimitivesConfig()
FULL = PrimitivesConfig(subgroup=False)


def case(name, layer, args, mv_channels, s_channels, **options):
    """Both libraries take the same arguments, each with its own config classes."""

    def reference():
        import lgatr  # Only the comparisons need it installed.

        from references import on_lgatr

        oracle = on_lgatr.EquivariantGLU if layer == "EquivariantGLU" else getattr(lgatr.layers, layer)
        theirs = [getattr(lgatr, type(x).__name__)(**vars(x)) if is_dataclass(x) else x for x in args]
        constants = {key: options[key] for key in ("epsilon", "gain") if key in options}
        return on_lgatr.unrounded(oracle(*theirs, **options), **constants)

    shapes = (4, mv_channels) if layer.startswith("Slim") else (mv_channels, 16), (s_channels,) if s_channels else None
    return Case(f"lorentz.{layer}-{name}", lambda: getattr(lorentz, layer)(*args, **options), reference, shapes)


def function(name, shared=(), **layouts):
    def reference():
        import lgatr

        return Function(partial(getattr(lgatr.primitives, name), config=lgatr.PrimitivesConfig()))

    shapes = tuple(layout.shape for layout in layouts.values())
    return Case(f"lorentz.{name}", partial(Function, getattr(lorentz, name)), reference, shapes, shared, layouts)


CASES: list[Case] = [
    case("connected", "EquiLinear", (3, 2, CONNECTED, 5, 3), 3, 5),
    case("full-no-scalars-in", "EquiLinear", (2, 3, FULL, 0, 1), 2, 0),
    case("connected-skips", "EquivariantGLU", (2, 2, CONNECTED, 3, 3, 7), 2, 3),
    case("full", "EquivariantGLU", (3, 1, FULL, 1, 2, 5), 3, 1),
    case("full-no-bivector", "GeometricBilinear", (2, 3, PrimitivesConfig(False, False), 1, 3, 0), 2, 3),
    case("affine", "EquiLayerNorm", (3, 5), 3, 5, epsilon=0.3, gain=1.7, elementwise_affine=True),
    case("gelu", "ScalarGatedNonlinearity", (), 3, 2),
    case("evaluation", "GradeDropout", (0.3,), 2, 3),
    case("connected", "GeoMLP", (MLPConfig(2, 3, mlp_ratio=2), CONNECTED), 2, 3),
    case("default", "SlimLinear", (3, 2, 5, 3), 3, 5),
    case("affine", "SlimRMSNorm", (3, 2), 3, 2),
    case("silu", "SlimGLU", (2, 1, 3, 2, "silu", None), 2, 3),
    case("evaluation", "SlimDropout", (0.3,), 2, 3),
    case("default", "SlimMLP", (1, 2), 1, 2),
    function("equi_linear", (1,), x=lorentz.Layout(2), coeffs=SharedLayout((3, 2, 10))),
    function("geometric_product", x=lorentz.Layout(2), y=lorentz.Layout(2)),
]
