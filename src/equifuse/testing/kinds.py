"""How each input and output transforms: as the caller states, or as the module says of itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn

from equifuse.lorentz.slim.features import VectorLayout
from equifuse.testing.groups import GroupElement, normal
from equifuse.tracing.features import Layout, SharedLayout
from equifuse.tracing.opaque import OpaqueLayout
from equifuse.tracing.rules import Equation, Traceable, equation_of
from equifuse.tracing.tape import Expected
from equifuse.tracing.tracer import result_layouts

if TYPE_CHECKING:
    from equifuse.o3.irreps import Irreps

#: How one tensor transforms: irreps, ``(channels, 16)``, ``(channels, 4)``, a number of invariants, or a layout.
Description: TypeAlias = "Irreps | str | tuple[int, int] | int | Layout | None"
#: One description, a list of them for several arguments or results, or a dict for named ones.
Descriptions: TypeAlias = "Description | Sequence[Description] | Mapping[str, Description]"

_OPEN_CHANNELS = 3  # For a layer that takes any number.


class _Undeclared(TypeError):
    pass


@dataclass(frozen=True)
class Kind:
    """A trailing shape that holds ``irreps``, four-vectors, multivectors if it has two axes, or else invariants."""

    shape: tuple[int, ...]
    irreps: Irreps | None = None
    per_row: bool = True
    vector_axis: int | None = None  # The axis of a four-vector's components.
    ir_mul: bool = False
    index: Expected | None = None  # If it holds integers, which nothing transforms.

    def drawn(self, generator: torch.Generator, rows: int) -> Tensor:
        if self.vector_axis == -1:  # Four-momenta, whose mass and energy have a logarithm.
            p = normal(generator, rows, *self.shape)
            return torch.cat([p.norm(dim=-1, keepdim=True), p[..., 1:]], -1)
        if self.index is None:
            shape = (rows, *self.shape) if self.per_row else self.shape
            return normal(generator, *shape)
        if self.index.ends or self.index.into == self.index.rows == "edges":
            edges, reverse = paired_edges(generator, rows, rows)
            return edges if self.index.ends else reverse
        count = self.index.into if isinstance(self.index.into, int) else rows
        return torch.randint(count, (rows,), generator=generator, device="cpu")

    @property
    def is_lorentz(self) -> bool:
        return self.per_row and len(self.shape) == 2 and self.irreps is None

    def transformed(self, x: Tensor, element: GroupElement) -> Tensor:
        if self.index is not None:
            return x
        x = x.double()
        if self.irreps is not None and len(self.shape) == 3:
            return element.on_spinor_blocks(x, self.irreps)
        if self.irreps is not None and len(self.shape) == 2:  # A block of a matrix.
            return element.on_irreps(element.on_irreps(x, self.irreps).mT, self.irreps).mT
        if self.irreps is not None:
            return element.on_irreps(x, self.irreps, self.ir_mul)
        if self.vector_axis is not None:
            return (x.movedim(self.vector_axis, -1) @ element.lorentz.T).movedim(-1, self.vector_axis)
        return element.on_multivectors(x) if self.is_lorentz else x


def paired_edges(generator: torch.Generator, nodes: int, edges: int) -> tuple[Tensor, Tensor]:
    """Random edges, each followed by the one that runs back, and their ``reverse``. An odd one out is a loop."""
    reverse = (torch.arange(edges, device="cpu") ^ 1).clamp(max=edges - 1)
    sources = torch.randint(max(nodes, 1), (edges,), generator=generator, device="cpu")
    return torch.stack([sources, sources[reverse]]), reverse


def kind_of(stated: Any) -> Kind | None:
    if stated is None:
        return None
    if isinstance(stated, int):
        return Kind((stated,))
    if isinstance(stated, Layout):
        layout = _closed(stated)
        if isinstance(layout, VectorLayout):
            return Kind(layout.argument.shape, vector_axis=-2 if layout.channels_last else -1)
        if layout.argument.is_index:
            return Kind((), index=layout.expected(""))
        irreps, ir_mul = getattr(layout, "irreps", None), getattr(layout, "ir_mul", False)
        return Kind(layout.argument.shape, irreps, layout.argument.per_row, ir_mul=ir_mul)
    if isinstance(stated, str) or hasattr(stated, "num_irreps"):
        from equifuse.o3.irreps import Irreps

        return Kind((Irreps(stated).dim,), Irreps(stated))
    if isinstance(stated, tuple) and len(stated) == 2 and isinstance(stated[0], int) and stated[1] == 16:
        return Kind(stated)
    if isinstance(stated, tuple) and len(stated) == 2 and isinstance(stated[0], int) and stated[1] == 4:
        return Kind(stated, vector_axis=-1)
    raise TypeError(
        "A tensor is described by irreps such as '4x0e+2x1o', by (channels, 16) for multivectors, by (channels, 4) "
        "for four-vectors, by a number of invariant channels, by a layout or by None, and several by a list or a dict "
        f"of those, but got {stated!r}."
    )


def kinds_of(stated: Any) -> dict[int | str, Kind | None]:
    """The kind of each tensor described: by position for one description or a list, and by name for a mapping."""
    if isinstance(stated, Mapping):
        return {name: kind_of(x) for name, x in stated.items()}
    return dict(enumerate(map(kind_of, stated if isinstance(stated, list) else [stated])))


def declared_inputs(function: Any) -> list[Any]:
    if isinstance(function, nn.Sequential) and len(function):
        return declared_inputs(function[0])
    if (equation := _equation(function)) and equation.layouts:
        layouts = list(equation.layouts.values())
        # Weights that are passed in would take the place of the module's own, which are the ones to test.
        while len(layouts) > 1 and layouts[-1].optional:
            if not (isinstance(layouts[-1], SharedLayout | OpaqueLayout) or 0 in layouts[-1].shape):
                break
            layouts.pop()
        return layouts
    if hasattr(function, "irreps_in1"):
        return [function.irreps_in1, function.irreps_in2]
    if hasattr(function, "irreps_in"):
        return [function.irreps_in]
    if hasattr(function, "_in_mv_channels"):
        return [(function._in_mv_channels, 16), function._in_s_channels or None]
    raise TypeError(f"{_name(function)} does not say what it takes. Pass inputs=, such as '4x0e+2x1o' or [(4, 16), 8].")


def declared_outputs(function: Any, inputs: list[Kind], results: Mapping[int | str, Any]) -> Any:
    if hasattr(function, "irreps_out") and len(results) == 1:
        return dict.fromkeys(results, function.irreps_out)
    if not any(kind.irreps is not None for kind in inputs):
        # There is one axis of rows, so a result's rank tells multivectors from scalars.
        axis = next((kind.vector_axis for kind in inputs if kind.vector_axis), None)
        return {key: _by_rank(y, axis) for key, y in results.items()}
    # Members that say nothing, such as activations, are taken to keep the layout.
    for member in reversed(function) if isinstance(function, nn.Sequential) else ():
        with suppress(_Undeclared):
            return declared_outputs(member, inputs, results)
    if isinstance(function, nn.Linear):
        return function.out_features
    if (equation := _equation(function)) and equation.layouts:
        layouts = result_layouts(function, equation, map(_closed, equation.layouts.values()))
        return list(layouts) if isinstance(layouts, tuple) else layouts
    raise _Undeclared(f"{_name(function)} does not say what it returns. Pass outputs=, such as '4x0e+2x1o'.")


def declares_subgroup(function: Any, inputs: Any) -> bool:
    """Whether to test only the connected group. The layers' ``primitives`` decide, or without any, the layouts."""
    modules = function.modules() if isinstance(function, nn.Module) else ()
    configs: list[Any] = [getattr(module, "primitives", None) for module in modules]
    flags = [config.subgroup for config in configs if hasattr(config, "subgroup")]
    if flags:
        return any(flags)
    if isinstance(inputs, Mapping):
        inputs = list(inputs.values())
    stated = inputs if isinstance(inputs, list) else [inputs]
    return all(getattr(layout, "subgroup", True) for layout in stated)


def _by_rank(y: Any, vector_axis: int | None) -> Any:
    if not isinstance(y, Tensor):
        return None
    if y.ndim == 3 and vector_axis and y.shape[vector_axis] == 4:
        return VectorLayout(channels_last=vector_axis == -2).closed(y.shape[1:])
    return tuple(y.shape[1:]) if y.ndim == 3 else y.shape[-1]


def _closed(layout: Layout) -> Layout:
    return layout.closed((_OPEN_CHANNELS,) * len(layout.shape))


def _equation(function: Any) -> Equation | None:
    if isinstance(function, Traceable):
        return function.equation()
    return equation_of(function) if isinstance(function, nn.Module) else None


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
