"""Whole models of other libraries, before and after ``accelerate``: ``python -m benchmarks.hosts``."""
