"""The planner with rows in the vector lanes. A tile is transposed, computed in scratch memory, and transposed back.

A *strip* is one component of a value (see :mod:`equifuse.backends.strips`). One copy of it, for all rows of the tile,
is a *line*. Planning has three stages:

1. ``fusion`` groups the elementwise strips into loops.
2. ``schedule`` orders those loops among the loads, the matrix products and the stores.
3. ``planner`` writes the commands, with the help of the other modules here.
"""
