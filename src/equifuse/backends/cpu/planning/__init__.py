"""Planning: from a program to tables of commands. Each planner puts another axis in the vector lanes."""
