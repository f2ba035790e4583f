"""``E3MLP``, and the steps that only its variants use."""

from equifuse.o3.e3mlp.stack import E3MLP, NONLINEARITIES, VARIANTS

__all__ = ["E3MLP", "NONLINEARITIES", "VARIANTS"]
