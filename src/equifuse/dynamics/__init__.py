"""From a model to a step of dynamics, in one direction: ``importing``, ``freezing``, ``compiling``, ``running``.

The names here are for teaching equifuse a force field of another library, and for tables of your own.
"""

from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing import Affine, Imported, choose_head, expect, imports, load, opens
from equifuse.dynamics.splines.table import Table

__all__ = ["Affine", "Imported", "Table", "UnsupportedModelError", "choose_head", "expect", "imports", "load", "opens"]
