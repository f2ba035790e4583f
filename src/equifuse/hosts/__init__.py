"""Runs the layers of other libraries, the hosts, on fused kernels. Adapters are written with the names here."""

from equifuse.hosts.adapter import Adapter, adapts, known, plain, species_of
from equifuse.hosts.calls import attempt, run
from equifuse.hosts.classes import is_a
from equifuse.tracing.rules import Equation

__all__ = ["Adapter", "Equation", "adapts", "attempt", "is_a", "known", "plain", "run", "species_of"]
