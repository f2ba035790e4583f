"""Tracing: from the equation of a module to a tape of programs. Nothing here computes with tensors."""
