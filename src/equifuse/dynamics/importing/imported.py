"""The base class of potentials that stand for another library's model, and their check against that model."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.importing.affine import Affine
from equifuse.dynamics.samples import sample_graph
from equifuse.hosts.survey import adapt
from equifuse.potential import InfoValue, Potential
from equifuse.runtime.choice import backend
from equifuse.structures import Graph

_ONE_AT_A_TIME = threading.RLock()
_SPECIES = 3  # In the molecule of the check.
_AGREEMENT = 1e-4  # Of the largest energy or force. Hosts keep some constants, and some steps, in float32.


@contextmanager
def calling_host() -> Iterator[None]:
    """Let this thread alone run other libraries' code, without TorchScript's optimiser.

    Loading a model can change PyTorch's default dtype for a while, and copying one patches the call of every module.
    The optimiser would take seconds over e3nn's code, for the few calls that it gets.
    """
    with _ONE_AT_A_TIME, torch.jit.optimized_execution(False), torch.inference_mode(False):
        yield


class Imported(Potential):
    """A potential that reads another library's model. It keeps that model's kinks.

    The library's modules that its equation traces, or whose weights it reads, must be its submodules.
    """

    must_be_smooth = False

    def reference(self, graph: Graph) -> Tensor | None:
        """The energy of each atom of a molecule, or their sum, from the library's own code.

        It must be differentiable in ``graph.positions``, as ``graph.vectors`` are. With ``None``, nothing is checked.
        """
        return None

    def prepare(self, counts: Tensor, info: Mapping[str, InfoValue]) -> None:
        """Find the weights of the species that are present, in each :class:`Affine` that has weights by species."""
        present = counts.nonzero()[:, 0].tolist()
        with calling_host():
            for module in self.modules():
                if isinstance(module, Affine):
                    module.include(present)

    def check(self) -> None:
        """Compare energies and forces with the :meth:`reference`.

        Another version of the library can have other code under the same names, and a hook can do anything.
        """
        graph = sample_graph(self, _SPECIES)
        positions = graph.positions.clone().requires_grad_()
        with torch.enable_grad():
            energies = self.reference(replace(graph, positions=positions, vectors=graph.vectors_at(positions)))
            if energies is None:
                return
            (gradient,) = torch.autograd.grad(energies.sum(), positions)
        adapt(self)  # Only now, since the reference must run the library's own layers.
        with backend("torch"), torch.no_grad():  # One call does not pay for kernels.
            found = self(graph)
        constants = self.constants[graph.species]
        own_size = (found.energies - constants).abs().max() + 1e-7 * constants.abs().max()
        ours = found.energies if energies.numel() > 1 else found.energy
        for name, error, size in (
            ("energies", ours - energies.detach().flatten(), own_size),
            ("forces", found.forces + gradient, gradient.abs().max()),
        ):
            if not error.abs().max() <= _AGREEMENT * size + 1e-12:
                raise UnsupportedModelError(
                    f"its own code gives other {name} than its parts suggest, by {error.abs().max():.2g}"
                )
