"""What a stage on a graph may ask of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from equifuse import o3
from equifuse.o3.irreps import EVEN, Irreps, distinct
from equifuse.pipeline.specs import Spec, describe, global_irreps, layouts_of, rows_of
from equifuse.pipeline.transforms import graph_blocks as blocks
from equifuse.pipeline.transforms.factory import built_in
from equifuse.tracing.features import Layout

graph_stage = partial(built_in, takes_irreps=False)

_NODES, _EDGES = ("node", None), ("edge", None)


def _irreps(spec: Spec) -> Irreps | None:
    return global_irreps(spec) if isinstance((layouts_of(spec) or [None])[0], o3.Layout) else None


def _is(representation: str) -> Callable[[Spec], bool]:
    return lambda spec: getattr(spec, "representation", None) == representation


# What a stage may ask of an input, under the words that its errors use.
_PORTS: dict[str, Callable[[Spec], bool]] = {
    "features": lambda spec: _irreps(spec) is not None,
    "node features": lambda spec: _irreps(spec) is not None and rows_of(spec) == _NODES,
    "edge features": lambda spec: _irreps(spec) is not None and rows_of(spec) == _EDGES,
    "vectors (1x1o)": lambda spec: _irreps(spec) == Irreps("1x1o"),
    "invariants (0e)": lambda spec: distinct(_irreps(spec) or Irreps()) == [EVEN],
    "one invariant (1x0e)": lambda spec: _irreps(spec) == Irreps("1x0e"),
    "features or blocks": lambda spec: getattr(spec, "irreps", None) is not None and layouts_of(spec) is not None,
    "any slot on nodes": lambda spec: len(layouts_of(spec) or ()) == 1 and rows_of(spec) == _NODES,
    **{name: _is(name) for name in ("species", "edge_index", "batch", "reverse")},
}


def expect(inputs: Sequence[Spec], *forms: Sequence[str]) -> None:
    """Refuse inputs that fit none of these lists of ports."""
    for form in forms:
        if len(form) == len(inputs) and all(_PORTS[port](spec) for port, spec in zip(form, inputs, strict=True)):
            return
    wanted = " or ".join(f"[{', '.join(form)}]" for form in forms)
    raise ValueError(f"The inputs are {wanted}, but got [{', '.join(f'{describe(x)} on {x.domain}' for x in inputs)}].")


def same_rows(inputs: Sequence[Spec]) -> None:
    if len(rows := dict.fromkeys(map(rows_of, inputs))) > 1:
        raise ValueError(f"The inputs need one domain and support, but got {' and '.join(map(str, rows))}.")


def by_index(build: Callable[[], nn.Module], inputs: Sequence[Spec]) -> Callable[[], nn.Module]:
    """A layer that takes an index of its rows. If the edges follow that input, it is applied to those."""
    if inputs[-1].representation != "edge_index":
        return build
    layouts: list[Layout] = []
    for spec in inputs[:-1]:
        layouts += layouts_of(spec, on_graph=True) or ()
    *features, index = layouts
    return lambda: blocks.OnEdges(build(), **dict(zip("x", features, strict=False)), index=index)
