"""Lorentz-equivariant layers on multivectors ``(..., channels, 16)``, with lgatr's names and state dicts."""

from equifuse.lorentz.bilinear import GeometricBilinear
from equifuse.lorentz.config import MLPConfig, PrimitivesConfig
from equifuse.lorentz.dropout import GradeDropout
from equifuse.lorentz.features import Layout, Multivectors
from equifuse.lorentz.functional import equi_linear, geometric_product
from equifuse.lorentz.glu import EquivariantGLU
from equifuse.lorentz.interface import (
    embed_axialvector,
    embed_bivector,
    embed_pseudoscalar,
    embed_scalar,
    embed_vector,
    extract_axialvector,
    extract_bivector,
    extract_pseudoscalar,
    extract_scalar,
    extract_vector,
)
from equifuse.lorentz.linear import EquiLinear
from equifuse.lorentz.mlp import GeoMLP
from equifuse.lorentz.nonlinearity import ScalarGatedNonlinearity
from equifuse.lorentz.norm import EquiLayerNorm

__all__ = [
    "EquiLayerNorm",
    "EquiLinear",
    "EquivariantGLU",
    "GeoMLP",
    "GeometricBilinear",
    "GradeDropout",
    "Layout",
    "MLPConfig",
    "Multivectors",
    "PrimitivesConfig",
    "ScalarGatedNonlinearity",
    "embed_axialvector",
    "embed_bivector",
    "embed_pseudoscalar",
    "embed_scalar",
    "embed_vector",
    "equi_linear",
    "extract_axialvector",
    "extract_bivector",
    "extract_pseudoscalar",
    "extract_scalar",
    "extract_vector",
    "geometric_product",
]
