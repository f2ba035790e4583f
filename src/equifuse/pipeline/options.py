"""The types of the values in a recipe, checked by pydantic and reported in a recipe's terms."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from equifuse.o3 import Irreps, Orbitals
from equifuse.o3.orbitals.basis import degrees_of
from equifuse.pipeline import limits
from equifuse.pipeline.errors import OptionError, brief, unknown
from equifuse.pipeline.specs import check_irreps, parse_irreps


def _layout(x: Any) -> str:
    if not isinstance(x, Irreps) and not (isinstance(x, str) and x.strip()):
        fix = " Other YAML readers take 0x1e for a number: put it in quotes." if type(x) is int else ""
        raise ValueError(f"A layout is text such as 32x0e+16x1o, but got {brief(x)}.{fix}")
    limits.TERMS.check(str(x).count("+") + 1)
    return str(check_irreps(parse_irreps(x)))


def _number(x: Any) -> Any:
    """YAML 1.1 readers give ``1e-6`` as text."""
    with suppress(ValueError):
        return float(x) if isinstance(x, str) else x
    return x


def _channels(x: int) -> int:
    limits.WIDTH.check(x)
    return x


def _flags(x: Any) -> Any:
    if not all(isinstance(flag, bool) for flag in (x if isinstance(x, list) else [x])):
        raise ValueError(f"Expected true, false or a list of those, but got {brief(x)}.")
    return x


def _pre_norm(x: Any) -> Any:
    if not isinstance(x, bool) and x != "copy":
        raise ValueError(f"Expected true, false or copy, but got {brief(x)}.")
    return x


def _shells(x: Any) -> Orbitals:
    if not isinstance(x, list) or not all(isinstance(own, str | list) for own in x):
        raise ValueError(f"Expected each species' shells, as in [2s2p1d, 1s] or [[0, 1], [0]], but got {brief(x)}.")
    limits.SPECIES.check(len(x))
    for own in x:
        limits.ORBITALS.check(len(own))
        if isinstance(own, list) and any(type(degree) is not int for degree in own):
            raise ValueError(f"A list of shells holds degrees, such as [0, 0, 1], but got {brief(own)}.")
        limits.ORBITALS.check(len(degrees_of(own)))
    orbitals = Orbitals(x)
    limits.ORBITALS.check(orbitals.dim)
    limits.DEGREE.check(2 * max(orbitals.shells))
    return orbitals


# A description is what `equifuse transforms` shows as the type.
Layout = Annotated[str, BeforeValidator(_layout), Field(description="layout")]
Flag = Annotated[bool, Field(description="true or false")]
Flags = Annotated[Any, AfterValidator(_flags), Field(description="true, false or one per term")]
PreNorm = Annotated[Any, AfterValidator(_pre_norm), Field(description="true, false or copy")]
Shells = Annotated[Any, AfterValidator(_shells), Field(description="shells of each species")]
Channels = Annotated[int, Field(ge=0, description="integer from 0"), AfterValidator(_channels)]
Count = Annotated[int, Field(ge=1, description="integer from 1")]
Number = Annotated[float, Field(allow_inf_nan=False, description="number"), BeforeValidator(_number)]
Positive = Annotated[float, Field(allow_inf_nan=False, gt=0, description="number above 0"), BeforeValidator(_number)]
Probability = Annotated[float, Field(ge=0, le=1, description="number from 0 to 1"), BeforeValidator(_number)]


def choice(kind: str, choices: Collection[str]) -> Any:
    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(unknown(kind, name, choices))
        return name

    return Annotated[str, AfterValidator(check), Field(description=", ".join(choices))]


def model(*sources: Callable[..., Any], **types: Any) -> type[BaseModel]:
    """Options of these types. Each default is that of the first source that takes it, or follows its type in a pair.

    An option whose default is ``None`` may also be given as that.
    """
    parameters = {p.name: p for source in reversed(sources) for p in inspect.signature(source).parameters.values()}
    fields: dict[str, Any] = {}
    for name, kind in types.items():
        kind, default = kind if isinstance(kind, tuple) else (kind, parameters[name].default)
        fields[name] = (kind, ... if default is inspect.Parameter.empty else default)
    return create_model("Options", __config__=ConfigDict(strict=True, extra="forbid"), **fields)


def validated(options: type[BaseModel], given: Mapping[str, Any], kind: str = "option") -> dict[str, Any]:
    """The given values, checked and with the defaults filled in."""
    fields = options.model_fields
    for name in given:
        if name not in fields:
            raise OptionError(unknown(kind, name, fields), (name,))
    try:
        return dict(options(**{name: x for name, x in given.items() if not (x is None is fields[name].default)}))
    except ValidationError as failure:
        error = failure.errors()[0]
    name = str(error["loc"][0])
    if error["type"] == "missing":
        raise OptionError(f"The {kind} {name} is missing.")
    if error["type"] == "value_error":
        raise OptionError(f"{name}: {error['ctx']['error']}", (name,))
    raise OptionError(f"{name} {error['msg'].removeprefix('Input ')}, but got {brief(error['input'])}.", (name,))
