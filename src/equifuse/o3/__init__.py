"""Layers for O(3) irreps, on flat features ``(..., irreps.dim)`` in e3nn's order."""

from equifuse.o3.contraction import SymmetricContraction
from equifuse.o3.convolution import Convolution
from equifuse.o3.degree_norm import DegreeNorm
from equifuse.o3.dropout import Dropout
from equifuse.o3.e3mlp import E3MLP
from equifuse.o3.features import Features, Layout
from equifuse.o3.functional import copy_invariants, expand_per_copy
from equifuse.o3.gate import Gate
from equifuse.o3.glu import EquivariantGLU, GLUFeedForward
from equifuse.o3.graph_norm import GraphNorm
from equifuse.o3.grid import GridActivation, GridMLP
from equifuse.o3.harmonics import SphericalHarmonics
from equifuse.o3.ir_mul import IrMul
from equifuse.o3.irreps import Irrep, Irreps
from equifuse.o3.linear import Linear
from equifuse.o3.norm_activation import NormActivation
from equifuse.o3.orbitals import OrbitalHead, Orbitals, reverse_edges
from equifuse.o3.products.factored import FactoredTensorProduct
from equifuse.o3.products.layers import FullyConnectedTensorProduct, TensorProduct
from equifuse.o3.radial import BesselBasis, CosineCutoff, GaussianBasis, PolynomialCutoff, XPLORCutoff
from equifuse.o3.rms_norm import RMSNorm
from equifuse.o3.so2 import Frame, SO2Convolution, SO2GatedConvolution
from equifuse.o3.species import SpeciesLinear

__all__ = [
    "E3MLP",
    "BesselBasis",
    "Convolution",
    "CosineCutoff",
    "DegreeNorm",
    "Dropout",
    "EquivariantGLU",
    "FactoredTensorProduct",
    "Features",
    "Frame",
    "FullyConnectedTensorProduct",
    "GLUFeedForward",
    "Gate",
    "GaussianBasis",
    "GraphNorm",
    "GridActivation",
    "GridMLP",
    "IrMul",
    "Irrep",
    "Irreps",
    "Layout",
    "Linear",
    "NormActivation",
    "OrbitalHead",
    "Orbitals",
    "PolynomialCutoff",
    "RMSNorm",
    "SO2Convolution",
    "SO2GatedConvolution",
    "SpeciesLinear",
    "SphericalHarmonics",
    "SymmetricContraction",
    "TensorProduct",
    "XPLORCutoff",
    "copy_invariants",
    "expand_per_copy",
    "reverse_edges",
]
