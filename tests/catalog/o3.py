"""The O(3) layers, on small layouts that are unsorted, repeat an irrep and hold empty terms."""

from functools import partial

import torch
from torch import nn

from equifuse import o3
from references import on_e3nn
from references.on_e3nn import Terms
from tests.catalog.case import Case, Function

IN = "2x1o+3x0e+0x1e+2x0o+1x2e+1x1o"
HIDDEN = "1x0o+3x1o+2x0e+1x2e"
OUT = "2x1o+1x1e+2x0e+1x0o"
DIM = o3.Irreps(IN).dim


def case(name, layer, *args, shapes=((DIM,),), shared=(), **options):
    build, reference = (partial(getattr(home, layer), *args, **options) for home in (o3, on_e3nn))
    return Case(f"o3.{name}", build, reference, shapes, shared)


def e3mlp(variant, **options):
    return case(f"E3MLP-{variant}", "E3MLP", IN, HIDDEN, OUT, variant=variant, **options)


def expanded_on_e3nn(values):
    return Terms(IN).scale_copies(values.new_ones(*values.shape[:-1], DIM), values)


EDGE = "3x0e+3x1o", "1x0e+1x1o", "3x0e+3x1o+3x1e+3x2e"
EDGE_PATHS = [(*terms, "uvu", True) for terms in [(0, 0, 0), (1, 1, 0), (0, 1, 1), (1, 1, 2), (1, 1, 3)]]
MIXED = "3x1o+2x0o", "3x1o+2x1e", "3x1e+2x0e+6x1o+3x0e"
# No u<v mode: a deep copy of such an e3nn module gains keys that e3nn itself does not load.
MIXED_PATHS = [
    (0, 0, 0, "uuu", True),
    (0, 0, 1, "uuw", True, 0.5),
    (0, 1, 2, "uvuv", False),
    (1, 0, 0, "uvv", True),
]

CASES = [
    case("Linear", "Linear", IN, OUT, biases=True),
    case("Linear-row-weights", "Linear", IN, OUT, shared_weights=False, shapes=((DIM,), (14,))),
    case("EquivariantGLU", "EquivariantGLU", IN, hidden=5),
    case("EquivariantGLU-smooth", "EquivariantGLU", IN, OUT, 3, invariants="smooth"),
    case(
        "EquivariantGLU-bilinear",
        "EquivariantGLU",
        "2x1o+1x0e",
        OUT,
        3,
        bilinear=True,
        bilinear_width=2,
        shapes=((7,),),
    ),
    case("GLUFeedForward", "GLUFeedForward", IN, HIDDEN, 4),
    e3mlp("basic", nonlinearity="gate_scalars_mlp", gate_hidden=3, biases=True),
    e3mlp("normact"),
    e3mlp("gate"),
    e3mlp("gatemagnitudes", norm_activation="tanh", scalar_activation="gelu"),
    e3mlp("film", film_hidden=5),
    e3mlp("resnormact", pre_norm=True),
    e3mlp("resgatemagnitudes", layers=1, activate_last=True),
    case("E3MLP-bilinear", "E3MLP", IN, "2x1o+1x0e+1x1e", OUT, variant="bilinear", bilinear_width=2),
    e3mlp("glu", gate_hidden=3),
    case(
        "Gate",
        "Gate",
        *("2x0e+1x0o+1x0o", [nn.functional.silu, torch.tanh, torch.abs]),
        *("2x0e+1x0o", [torch.sigmoid, torch.tanh], "1x2e+2x1o"),
        shapes=((18,),),
    ),
    case("NormActivation", "NormActivation", o3.Irreps(IN), nn.functional.silu),
    case("RMSNorm", "RMSNorm", IN),
    Case("o3.Dropout-eval", lambda: o3.Dropout(IN, 0.5).eval(), lambda: on_e3nn.Dropout(IN, 0.5).eval(), ((DIM,),)),
    case(
        "TensorProduct-row-weights",
        "TensorProduct",
        *EDGE,
        EDGE_PATHS,
        shared_weights=False,
        shapes=((12,), (4,), (15,)),
    ),
    case(
        "TensorProduct-shared-weights",
        "TensorProduct",
        *MIXED,
        MIXED_PATHS,
        internal_weights=False,
        shapes=((11,), (15,), (15,)),
        shared=(2,),
    ),
    case("FullyConnectedTensorProduct", "FullyConnectedTensorProduct", HIDDEN, "2x0e+1x1o", OUT, shapes=((17,), (5,))),
    Case(
        "o3.copy_invariants",
        lambda: Function(partial(o3.copy_invariants, irreps=IN)),
        lambda: on_e3nn.CopyInvariants(IN, "norm"),
        ((DIM,),),
        layouts={"x": o3.Layout(IN)},
        outputs=("9x0e",),
    ),
    Case(
        "o3.expand_per_copy",
        lambda: Function(partial(o3.expand_per_copy, irreps=IN)),
        lambda: Function(expanded_on_e3nn),
        ((9,),),
        layouts={"values": o3.Layout("9x0e")},
    ),
]
