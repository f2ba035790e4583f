"""The other ways to compute a case, from whichever libraries are installed, on our module's weights."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import channel_last
from benchmarks.cases import Case

OWN_LAYOUT = ", own layout"
CHANNEL_LAST = ("linear", "glu", "feedforward")  # The kinds with a peer in its own layout.


@dataclass(frozen=True)
class Peer:
    """If it has an ``order``, it takes and gives ``x[:, order]``. Those conversions are left out of its time."""

    name: str
    build: Callable[[], nn.Module]
    compiles: bool = True
    order: Tensor | None = None


class Chain(nn.Sequential):
    """``nn.Sequential`` for layers of several inputs."""

    def forward(self, *inputs: Any) -> Any:
        for layer in self:
            result = layer(*inputs)
            inputs = result if isinstance(result, tuple) else (result,)
        return result


def peers(case: Case, weights: dict[str, Tensor], device: torch.device) -> list[Peer]:
    """The first one is the host library as it comes."""
    return _o3_peers(case, weights, device) if case.group == "o3" else _lorentz_peers(case, weights, device)


def _o3_peers(case: Case, weights: dict[str, Tensor], device: torch.device) -> list[Peer]:
    import e3nn

    from references import on_e3nn

    def build(jit_mode: str = "eager") -> nn.Module:
        with e3nn_jit(jit_mode):
            return _loaded(case.build_from(on_e3nn, Chain), weights)

    stock = build()
    kinds = {type(module) for module in stock.modules()}
    is_product = case.layer == "FullyConnectedTensorProduct"

    def converted(linear: Callable[..., nn.Module], native: bool, full: Any = None) -> nn.Module:
        rules: dict[Any, Any] = {on_e3nn.Linear: partial(linear, native=native)}
        rules |= {on_e3nn.EquivariantGLU: channel_last.GLU} if native else {}
        rules |= {on_e3nn.FullyConnectedTensorProduct: full} if full else {}
        return _replaced(copy.deepcopy(stock), rules)

    found = [Peer("e3nn", partial(copy.deepcopy, stock))]
    if any(issubclass(kind, e3nn.util.codegen.CodeGenMixin) for kind in kinds):
        found.append(Peer("e3nn, TorchScript", partial(build, "script"), compiles=False))
    order = None
    if case.kind in CHANNEL_LAST:
        order = channel_last.order(e3nn.o3.Irreps(next(iter(case.options.values())))).to(device)
    if on_e3nn.Linear in kinds:
        found.append(Peer("channel-last", partial(converted, channel_last.Linear, False)))
        if order is not None:
            found.append(Peer("channel-last" + OWN_LAYOUT, partial(converted, channel_last.Linear, True), order=order))
    if find_spec("cuequivariance_torch") and (on_e3nn.Linear in kinds or is_product):
        has_kernels = device.type == "cuda" and find_spec("cuequivariance_ops_torch")
        for method in ("naive", "fused_tp") if has_kernels else ("naive",):
            linear = partial(channel_last.CuEquivarianceLinear, method=method)
            full = partial(channel_last.CuEquivarianceProduct, method=method)
            name = "cuEquivariance" if method == "naive" else "cuEquivariance, fused"
            if order is not None:
                name += OWN_LAYOUT
            found.append(Peer(name, partial(converted, linear, order is not None, full), order=order))
    return found


def _lorentz_peers(case: Case, weights: dict[str, Tensor], device: torch.device) -> list[Peer]:
    if not find_spec("lgatr"):
        return []
    import lgatr.layers
    from lgatr.primitives.compile import warmup_caches

    from references import on_lgatr

    def build(**switches: bool) -> nn.Module:
        library = on_lgatr if case.layer == "EquivariantGLU" else lgatr.layers
        return _loaded(case.build_from(library, Chain, lgatr.PrimitivesConfig(**switches)), weights)

    warmup_caches(device, torch.get_default_dtype())
    # A switch that the layer never reads would only enter the same peer twice.
    switches = {"sparse_linear": (False, True)} if "primitives" in case.options else {}
    switches |= {"sparse_gp": (True, False)} if case.layer in ("GeoMLP", "GeometricBilinear") else {}
    found = []
    for flags in product(*switches.values()):
        chosen = dict(zip(switches, flags, strict=True))
        found.append(Peer(", ".join(["lgatr", *filter(chosen.get, chosen)]), partial(build, **chosen)))
    return found


def _loaded(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    module.load_state_dict(weights)
    return module


def _replaced(module: nn.Module, rules: dict[Any, Any]) -> nn.Module:
    for name, child in list(module.named_children()):
        setattr(module, name, _replaced(child, rules))
    return rules[type(module)](module) if type(module) in rules else module


@contextmanager
def e3nn_jit(mode: str) -> Iterator[None]:
    import e3nn

    previous = e3nn.get_optimization_defaults()["jit_mode"]
    e3nn.set_optimization_defaults(jit_mode=mode)
    try:
        yield
    finally:
        e3nn.set_optimization_defaults(jit_mode=previous)
