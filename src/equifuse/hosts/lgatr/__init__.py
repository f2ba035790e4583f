"""lgatr's layers. Importing this package registers their conversions."""

from equifuse.hosts.lgatr import multivectors, slim  # noqa: F401
