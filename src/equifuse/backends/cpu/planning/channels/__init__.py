"""The planner with channels in the lanes: rows are read where they lie, and a tile's strips keep each row together.

``tasks`` says what must be written to memory, ``schedule`` orders that and fuses it into loops, and ``planner``, with
``places``, ``mixes`` and ``gradients``, writes the commands.
"""
