"""Planning: from a program to tables of steps. Each planner puts another axis in the vector lanes."""
