"""Recipes: point-wise stages wired together in YAML, with their contracts checked when they are loaded."""

from equifuse.pipeline.errors import RecipeError
from equifuse.pipeline.loader import load
from equifuse.pipeline.module import Pipeline
from equifuse.pipeline.specs import FeatureSpec, MultivectorSpec, global_irreps
from equifuse.pipeline.transforms.registry import register_o3_transforms, register_transform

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
