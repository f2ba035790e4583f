"""Layers for O(3) irreps, on flat features ``(..., irreps.dim)`` in e3nn's order."""

from equifuse.o3.features import Features, Layout
from equifuse.o3.glu import EquivariantGLU, GLUFeedForward
from equifuse.o3.irreps import Irrep, Irreps
from equifuse.o3.linear import Linear
from equifuse.o3.per_copy import copy_invariants, expand_per_copy
from equifuse.o3.tensor_product import FullyConnectedTensorProduct, TensorProduct

__all__ = [
    "EquivariantGLU",
    "Features",
    "FullyConnectedTensorProduct",
    "GLUFeedForward",
    "Irrep",
    "Irreps",
    "Layout",
    "Linear",
    "TensorProduct",
    "copy_invariants",
    "expand_per_copy",
]
