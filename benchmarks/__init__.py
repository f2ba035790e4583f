"""Measurements of speed and memory. Run ``python -m benchmarks --help`` in the repository's root."""
