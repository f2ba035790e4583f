"""Code generation: the routines that plans call, and the driver that calls them."""
