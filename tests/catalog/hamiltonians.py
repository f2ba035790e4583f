"""The layers of Hamiltonian networks."""

from functools import partial

from equifuse import o3
from references import on_e3nn
from tests.catalog.case import Case, Integers
from tests.catalog.o3 import DIM, IN, OUT


def case(name, *args, shapes, **options):
    homes, layer = (o3, on_e3nn), name.partition("-")[0]
    return Case(f"o3.{name}", *(partial(getattr(home, layer), *args, **options) for home in homes), shapes)


BLOCKS = "2x1o+2x0e+1x2e+1x1e", [[1, 0], [0]]
EDGES_AND_REVERSE = Integers(ends=(2,), is_paired=True), Integers(is_paired=True)

CASES = [
    case("SO2Convolution", IN, OUT, 2, shapes=((DIM,), (3,), (2,))),
    case("FactoredTensorProduct", "2x1o+0x1e+3x0e", "0e+1o", OUT, shapes=((9,), (4,))),
    case("GraphNorm", IN, shapes=((DIM,), Integers(3))),
    case("OrbitalHead", *BLOCKS, shapes=((16,), Integers(2), *EDGES_AND_REVERSE)),
]
