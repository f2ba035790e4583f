"""Transforms by name: the built-in ones, users' and those of installed packages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

from torch import nn

from equifuse.pipeline.specs import Spec
from equifuse.pipeline.transforms import (  # noqa: F401  (they fill BUILT_IN)
    built_in,
    envelopes,
    graph_stages,
    messages,
    products,
)
from equifuse.pipeline.transforms.factory import BUILT_IN

ENTRY_POINT_GROUP = "equifuse.transforms"

#: From a stage's options, the specs of its inputs and the ``mapper``, to its module and the specs of its outputs.
Factory = Callable[[dict[str, Any], list[Spec], Any], tuple[nn.Module, Sequence[Spec]]]
F = TypeVar("F", bound=Factory)

_REGISTERED: dict[str, Factory] = {}
_CATEGORIES: dict[str, str] = {}


def register_transform(name: str, *, category: str = "custom") -> Callable[[F], F]:
    """Decorate a factory ``(options, inputs, mapper) -> (module, output specs)``, so that recipes can name it.

    It may take the place of a built-in transform, but not of another registration. ``category`` is a label, which
    ``equifuse transforms`` shows.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'A transform needs a name, as in @register_transform("name"), but got {name!r}.')
    if not isinstance(category, str):
        raise TypeError(f"A category is a name, such as 'mlp', but got {category!r}.")

    def register(factory: F) -> F:
        if not callable(factory):
            raise TypeError(f"The transform {name!r} needs a function as its factory, but got {factory!r}.")
        if name in _REGISTERED:
            raise ValueError(
                f"The transform {name!r} is already registered by {origin(_REGISTERED[name])}. Choose another name."
            )
        _REGISTERED[name], _CATEGORIES[name] = factory, category
        return factory

    return register


def register_o3_transforms(
    decorator: Callable[[str], Callable[[Factory], object]], prefix: str = "equifuse_"
) -> list[str]:
    """Register the built-in O(3) transforms in another framework, such as MANDALA, and return their names there.

    Args:
        decorator: that framework's own ``register_transform``.
        prefix: put before each transform's name.
    """
    factories = {prefix + name: factory for name, factory in BUILT_IN.items() if factory.takes_irreps}
    for name, factory in factories.items():
        decorator(name)(factory)
    return list(factories)


def transforms() -> dict[str, Factory]:
    _load_entry_points()
    return {**BUILT_IN, **_REGISTERED}


def category_of(name: str) -> str | None:
    """The category under which a transform was registered. A built-in transform has none."""
    return _CATEGORIES[name] if name in _REGISTERED else None


def origin(factory: Factory) -> str:
    return f"{getattr(factory, '__module__', '?')}.{getattr(factory, '__name__', type(factory).__name__)}"


@cache
def _load_entry_points() -> None:
    """Load every installed plugin, whatever a recipe names, so that a recipe never decides which code is imported."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            target = entry.load()
            if callable(target) and _REGISTERED.get(entry.name) is not target:
                register_transform(entry.name)(target)
        except Exception as error:
            raise ImportError(
                f"The entry point {entry.name} = {entry.value} of the group {ENTRY_POINT_GROUP} failed: {error} "
                "Repair or uninstall its package."
            ) from error
