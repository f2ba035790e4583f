"""MACE's blocks. Each adapter's equation is a plain function of the host's module, for whole models to compose."""

from equifuse.hosts.mace import interactions, products, radial  # noqa: F401  (they register their adapters)
