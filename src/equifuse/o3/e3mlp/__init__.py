"""``E3MLP``, and the steps that only its variants use."""

from equifuse.o3.e3mlp.stack import DEFAULTS, E3MLP, NONLINEARITIES, PRODUCTS, VARIANTS, unread_options

__all__ = ["DEFAULTS", "E3MLP", "NONLINEARITIES", "PRODUCTS", "VARIANTS", "unread_options"]
