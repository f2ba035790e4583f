"""The layers of ``equifuse.o3`` on e3nn and plain PyTorch, as oracles and as peers to time against.

Each takes the constructor arguments of its namesake and has the same state dict. None uses equifuse.
"""

from e3nn.nn import Gate, NormActivation
from e3nn.o3 import FullyConnectedTensorProduct, Linear, SphericalHarmonics, TensorProduct

from references.on_e3nn.esen import DegreeNorm, GridActivation, GridMLP, SO2GatedConvolution
from references.on_e3nn.glu import CopyInvariants, Terms
from references.on_e3nn.graphs import (
    BesselBasis,
    Convolution,
    CosineCutoff,
    GaussianBasis,
    IrMul,
    PolynomialCutoff,
    SpeciesLinear,
    SymmetricContraction,
    XPLORCutoff,
)
from references.on_e3nn.hamiltonians import FactoredTensorProduct, GraphNorm, OrbitalHead, SO2Convolution
from references.on_e3nn.layers import ACTIVATIONS, E3MLP, Dropout, EquivariantGLU, GLUFeedForward, Radial, RMSNorm

__all__ = [
    "ACTIVATIONS",
    "E3MLP",
    "BesselBasis",
    "Convolution",
    "CopyInvariants",
    "CosineCutoff",
    "DegreeNorm",
    "Dropout",
    "EquivariantGLU",
    "FactoredTensorProduct",
    "FullyConnectedTensorProduct",
    "GLUFeedForward",
    "Gate",
    "GaussianBasis",
    "GraphNorm",
    "GridActivation",
    "GridMLP",
    "IrMul",
    "Linear",
    "NormActivation",
    "OrbitalHead",
    "PolynomialCutoff",
    "RMSNorm",
    "Radial",
    "SO2Convolution",
    "SO2GatedConvolution",
    "SpeciesLinear",
    "SphericalHarmonics",
    "SymmetricContraction",
    "TensorProduct",
    "Terms",
    "XPLORCutoff",
]
