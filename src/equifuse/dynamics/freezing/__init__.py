"""Fixes a potential's equation and weights, and replaces its functions of an edge's length by tables."""

from equifuse.dynamics.freezing.frozen import Frozen

__all__ = ["Frozen"]
