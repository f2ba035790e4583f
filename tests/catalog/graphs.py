"""The layers of message passing."""

from functools import partial

from equifuse import o3
from references import on_e3nn
from tests.catalog.case import Case, Integers
from tests.catalog.o3 import DIM, IN, OUT


def case(name, *args, shapes=((1,),), **options):
    layer = name.partition("-")[0]
    build, reference = (partial(getattr(home, layer), *args, **options) for home in (o3, on_e3nn))
    return Case(f"o3.{name}", build, reference, shapes)


CUBIC = "2x0e+2x1o+2x2e", "2x1o+2x0e", 3
CONVOLUTION = "2x1o+0x2e+3x0e", "0e+1o+2e", "0e+1o+1e", [4, 6]

CASES = [
    case("SphericalHarmonics", [0, 1, 3, 2], False, "component", shapes=((3,),)),
    case("BesselBasis", 4, 3.0, trainable=True),
    case("GaussianBasis", 4, 3.0),
    case("PolynomialCutoff", 1.5, 3),
    case("CosineCutoff", 1.2),
    case("XPLORCutoff", 1.2, 0.3),
    case("SpeciesLinear", IN, OUT, 3, shapes=((DIM,), Integers(3))),
    case("SymmetricContraction", *CUBIC, 3, shapes=((18,), Integers(3))),
    case("SymmetricContraction-fractional", "2x1o+2x0o", "2x0e+2x1e+2x2o", 2, 3, fractional=True, shapes=((8,), (3,))),
    case("Convolution", *CONVOLUTION, shapes=((9,), (9,), (4,), Integers(ends=(2,)))),
    Case(
        "o3.IrMul",
        lambda: o3.IrMul(o3.Linear(IN, OUT)),
        lambda: on_e3nn.IrMul(on_e3nn.Linear(IN, OUT)),
        ((DIM,),),
    ),
]
