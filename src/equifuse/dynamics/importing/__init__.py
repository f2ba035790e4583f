"""Turns a model of any library into a :class:`equifuse.Potential`. Nothing outside this folder knows the libraries."""

from equifuse.dynamics.importing import allegro, mace, nequip, nequix, sevennet, uma  # noqa: F401  (they register themselves)
from equifuse.dynamics.importing.affine import Affine
from equifuse.dynamics.importing.imported import Imported
from equifuse.dynamics.importing.loading import Source, load
from equifuse.dynamics.importing.reading import choose_head, expect
from equifuse.dynamics.importing.registry import imports, opens

__all__ = ["Affine", "Imported", "Source", "choose_head", "expect", "imports", "load", "opens"]
