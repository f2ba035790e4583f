"""The planner with channels in the vector lanes. It reads rows where they lie, with no transposition.

A *strip* is one component of a value (see :mod:`equifuse.backends.strips`). In scratch memory, the copies of each of
its rows lie side by side. Planning has three stages:

1. ``tasks`` lists what must be written to memory.
2. ``schedule`` orders those tasks, and fuses the elementwise ones into loops.
3. ``planner`` writes the commands, with the help of ``places``, ``mixes`` and ``gradients``.
"""
