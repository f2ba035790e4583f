"""Recipes: point-wise stages wired together in YAML, with their contracts checked when they are loaded."""

from equifuse.pipeline.errors import RecipeError
from equifuse.pipeline.loader import load
from equifuse.pipeline.module import Pipeline
from equifuse.pipeline.registry import register_o3_transforms, register_transform
from equifuse.pipeline.specs import FeatureSpec, MultivectorSpec, global_irreps

__all__ = [
    "FeatureSpec",
    "MultivectorSpec",
    "Pipeline",
    "RecipeError",
    "global_irreps",
    "load",
    "register_o3_transforms",
    "register_transform",
]
