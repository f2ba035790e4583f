"""The report of ``equifuse transforms``, as plain data."""

from __future__ import annotations

from typing import Any

from equifuse.pipeline.transforms.factory import BuiltIn
from equifuse.pipeline.transforms.registry import category_of, origin, transforms


def catalogue() -> list[dict[str, Any]]:
    """Every transform as plain data. The options of a plugin are unknown, so they are ``None``."""
    return [
        {
            "name": name,
            "summary": (factory.__doc__ or "").strip().partition("\n")[0],
            "origin": "built in" if isinstance(factory, BuiltIn) else origin(factory),
            "category": category_of(name),
            "options": _options(factory) if isinstance(factory, BuiltIn) else None,
        }
        for name, factory in transforms().items()
    ]


def _options(factory: BuiltIn) -> list[dict[str, Any]]:
    fields = factory.options.model_fields
    return [
        {"name": name, "type": field.description, "default": "required" if field.is_required() else field.default}
        for name, field in fields.items()
    ]
