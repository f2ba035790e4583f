"""Per-row programs: the operations, the builder, derivatives and cost. Nothing here knows a tensor or a group."""
