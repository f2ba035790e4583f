"""Lorentz-equivariant layers on multivectors ``(..., channels, 16)``, with lgatr's names and state dicts."""

from equifuse.lorentz import lab
from equifuse.lorentz.attention import CrossAttention, SelfAttention
from equifuse.lorentz.bilinear import GeometricBilinear
from equifuse.lorentz.config import CrossAttentionConfig, MLPConfig, PrimitivesConfig, SelfAttentionConfig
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
from equifuse.lorentz.networks import ConditionalLGATr, ConditionalLGATrBlock, LGATr, LGATrBlock
from equifuse.lorentz.nonlinearity import ScalarGatedNonlinearity
from equifuse.lorentz.norm import EquiLayerNorm
from equifuse.lorentz.slim.attention import SlimCrossAttention, SlimSelfAttention
from equifuse.lorentz.slim.features import VectorLayout, Vectors
from equifuse.lorentz.slim.layers import SlimDropout, SlimGLU, SlimLinear, SlimMLP, SlimRMSNorm
from equifuse.lorentz.slim.networks import ConditionalLGATrSlim, ConditionalSlimBlock, LGATrSlim, SlimBlock
from equifuse.lorentz.spurions import get_num_spurions, get_spurions

__all__ = [
    "ConditionalLGATr",
    "ConditionalLGATrBlock",
    "ConditionalLGATrSlim",
    "ConditionalSlimBlock",
    "CrossAttention",
    "CrossAttentionConfig",
    "EquiLayerNorm",
    "EquiLinear",
    "EquivariantGLU",
    "GeoMLP",
    "GeometricBilinear",
    "GradeDropout",
    "LGATr",
    "LGATrBlock",
    "LGATrSlim",
    "Layout",
    "MLPConfig",
    "Multivectors",
    "PrimitivesConfig",
    "ScalarGatedNonlinearity",
    "SelfAttention",
    "SelfAttentionConfig",
    "SlimBlock",
    "SlimCrossAttention",
    "SlimDropout",
    "SlimGLU",
    "SlimLinear",
    "SlimMLP",
    "SlimRMSNorm",
    "SlimSelfAttention",
    "VectorLayout",
    "Vectors",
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
    "get_num_spurions",
    "get_spurions",
    "lab",
]
