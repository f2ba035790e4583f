"""The layers of eSEN and UMA. On a grid only a polynomial is exactly equivariant: see tests/o3/test_esen.py."""

from functools import partial

from equifuse import o3
from references import on_e3nn
from tests.catalog.case import Case
from tests.catalog.o3 import DIM, IN


def case(name, *args, shapes):
    return Case(f"o3.{name}", *(partial(getattr(home, name), *args) for home in (o3, on_e3nn)), shapes)


CASES = [
    case("DegreeNorm", IN, shapes=((DIM,),)),
    case("GridActivation", "2x0e+2x1o", "square", shapes=((8,),)),
    case("GridMLP", "2x0e+2x1o", [3], "square", shapes=((8,),)),
    case("SO2GatedConvolution", "2x1o+2x0e+1x1e", "1x1e+2x0e+2x1o", "2x0e+1x1o+1x0o", 2, shapes=((11,), (3,), (2,))),
]
