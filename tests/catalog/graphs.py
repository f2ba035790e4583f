"""The layers of message passing."""

from functools import partial

from equifuse import o3
from tests.catalog.case import Case
from tests.o3 import graph_references


def case(name, *args, shapes=((1,),), **options):
    layer = name.partition("-")[0]
    build, reference = (partial(getattr(home, layer), *args, **options) for home in (o3, graph_references))
    return Case(f"o3.{name}", build, reference, shapes)


CASES = [
    case("SphericalHarmonics", [0, 1, 3, 2], False, "component", shapes=((3,),)),
    case("BesselBasis", 4, 3.0, trainable=True),
    case("GaussianBasis", 4, 3.0),
    case("PolynomialCutoff", 1.5, 3),
    case("CosineCutoff", 1.2),
    case("XPLORCutoff", 1.2, 0.3),
]
