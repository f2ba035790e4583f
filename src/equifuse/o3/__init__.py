"""Layers for O(3) irreps, on flat features ``(..., irreps.dim)`` in e3nn's order."""

from equifuse.o3.contraction import SymmetricContraction
from equifuse.o3.convolution import Convolution
from equifuse.o3.dropout import Dropout
from equifuse.o3.e3mlp import E3MLP
from equifuse.o3.features import Features, Layout
from equifuse.o3.functional import copy_invariants, expand_per_copy
from equifuse.o3.gate import Gate
from equifuse.o3.glu import EquivariantGLU, GLUFeedForward
from equifuse.o3.harmonics import SphericalHarmonics
from equifuse.o3.ir_mul import IrMul
from equifuse.o3.irreps import Irrep, Irreps
from equifuse.o3.linear import Linear
from equifuse.o3.norm_activation import NormActivation
from equifuse.o3.products.layers import FullyConnectedTensorProduct, TensorProduct
from equifuse.o3.radial import BesselBasis, CosineCutoff, GaussianBasis, PolynomialCutoff, XPLORCutoff
from equifuse.o3.rms_norm import RMSNorm
from equifuse.o3.species import SpeciesLinear

__all__ = [
    "E3MLP",
    "BesselBasis",
    "Convolution",
    "CosineCutoff",
    "Dropout",
    "EquivariantGLU",
    "Features",
    "FullyConnectedTensorProduct",
    "GLUFeedForward",
    "Gate",
    "GaussianBasis",
    "IrMul",
    "Irrep",
    "Irreps",
    "Layout",
    "Linear",
    "NormActivation",
    "PolynomialCutoff",
    "RMSNorm",
    "SpeciesLinear",
    "SphericalHarmonics",
    "SymmetricContraction",
    "TensorProduct",
    "XPLORCutoff",
    "copy_invariants",
    "expand_per_copy",
]
