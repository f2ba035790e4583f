"""The planner with rows in the lanes: a tile of rows is transposed, computed in scratch memory, and transposed back."""
