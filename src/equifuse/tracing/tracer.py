"""Tracing: runs a module's equation on symbolic features, and records the programs that compute it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from equifuse.program import registry
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.view import View
from equifuse.tracing.features import Features, Layout, ScalarLayout, Scalars
from equifuse.tracing.guard import Guard
from equifuse.tracing.rules import Equation, Traceable, equation_of, is_fusable, trimmed
from equifuse.tracing.tape import Call, Draw, Expected, Parameter, Path, Piece, Run, Tape
from equifuse.tracing.values import NoValues

Like = Layout | tuple[Layout | None, ...]


def trace(module: nn.Module, *inputs: Any, like: Like | None = None) -> Any:
    """Apply a child module to symbolic features, inside a block's ``trace``.

    The child's equation becomes part of the caller's program. A child that is hooked, or has no equation, is called
    as usual between two programs. ``like`` is then the layout of its result; without it, the child's own
    description (``irreps_out``, ``out_features``) is expected, or that of the one module it wraps, or else the layout
    of its inputs.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"trace takes a submodule, but got {module!r}. For a function of invariants, use .apply(name).")
    return _tracer().child(module, inputs, like)


def parameter(module: nn.Module, name: str, shape: Sequence[int] | None = None) -> View:
    """A parameter or buffer of a module, read anew at every call. It must have ``shape``, if that is given."""
    if not isinstance(name, str):
        raise TypeError(f'parameter takes a name, as in parameter(self, "weight"), but got a {type(name).__name__}.')
    *path, name = name.split(".")
    module = module.get_submodule(".".join(path)) if path else module
    return _tracer().parameter(module, name, shape)


def dropout_mask(probability: float, width: int) -> Scalars:
    """Per row, ``width`` numbers from PyTorch's generator: 0 with this probability, else ``1 / (1 - probability)``."""
    tracer = _tracer()
    tracer.steps.append(Draw(probability, width))
    return tracer.new_slot(ScalarLayout(width)) * (1 / (1 - probability) if probability < 1 else 0.0)


def watch(*modules: nn.Module) -> None:
    """Trace again when these modules change. For those that an equation reads without tracing through them."""
    _tracer().traced += modules


def assume(*conditions: Callable[[], bool]) -> None:
    """Trace again once one of these is false. For what an equation has read from the values of tensors."""
    _tracer().assumed += conditions


def record(root: nn.Module, equation: Equation, layouts: dict[str, Layout | None]) -> tuple[Guard, Tape]:
    """Trace a call whose inputs have these layouts, or are absent."""
    tracer = _Tracer(root)
    result = tracer.apply(equation, layouts.values())
    slots = tracer.compute(_as_tuple(result), last=True)
    tape = Tape(
        type(root).__name__,
        tuple(_expected(name, layout) for name, layout in layouts.items()),
        tuple(tracer.steps),
        slots if isinstance(result, tuple) else slots[0],
    )
    read = [part for module in tracer.traced if _is_users(module) for part in _parts(module, tracer.called)]
    return Guard(root, [*tracer.traced, *read], tracer.called, tracer.assumed), tape


def result_layouts(root: nn.Module, equation: Equation, layouts: Iterable[Layout | None]) -> Like:
    """The layouts of the results of a call, without running it."""
    return _layouts(_Tracer(root).apply(equation, layouts))


class _Tracer:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.paths = {module: tuple(filter(None, name.split("."))) for name, module in root.named_modules()}
        self.arguments: list[Argument] = []
        self.sources: list[int | Parameter] = []  # Where each argument's tensor comes from.
        self.slots = 0
        self.steps: list[Run | Call | Draw] = []
        self.traced: list[nn.Module] = [root]
        self.called: list[nn.Module] = []
        self.assumed: list[Callable[[], bool]] = []

    def apply(self, equation: Equation, layouts: Iterable[Layout | None]) -> Any:
        token = _CURRENT.set(self)
        try:
            return _apply(self.root, equation, tuple(map(self.new_slot, layouts)))
        finally:
            _CURRENT.reset(token)

    def new_slot(self, layout: Layout | None) -> Any:
        self.slots += 1
        if layout is None:
            return None
        self.arguments.append(layout.argument)
        self.sources.append(self.slots - 1)
        return layout.read(len(self.arguments) - 1)

    def path(self, module: nn.Module) -> Path:
        if module not in self.paths:
            raise ValueError(f"{type(self.root).__name__} uses a {type(module).__name__} that is not its submodule.")
        return self.paths[module]

    def parameter(self, module: nn.Module, name: str, shape: Sequence[int] | None) -> View:
        if shape is None:
            tensor = getattr(module, name)
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{type(module).__name__}.{name} must be a tensor, but is {type(tensor).__name__}.")
            shape = tensor.shape
        source = Parameter(self.path(module), name, tuple(map(operator.index, shape)))
        if source not in self.sources:
            self.traced.append(module)
            self.arguments.append(Argument(source.shape))
            self.sources.append(source)
        return View.whole(self.sources.index(source), source.shape)

    def child(self, module: nn.Module, inputs: tuple[Any, ...], like: Like | None) -> Any:
        equation = equation_of(module)
        if equation is not None and is_fusable(module):
            self.traced.append(module)
            return self.through(module, equation, inputs)
        self.called.append(module)
        if equation is None and any(isinstance(x, Features) and x.as_scalars() is None for x in inputs):
            self.check_symmetry(module, inputs)
        like = like or self.result_layouts(module, equation, inputs)
        name = ".".join(self.path(module))
        expected = tuple(_expected(f"the result of {name}", layout) for layout in _as_tuple(like))
        slots = self.compute(tuple(None if isinstance(x, View) else x for x in inputs), last=False)
        sources = tuple(
            Piece(self.sources[x.argument], x.shape, x.strides, x.offset) if isinstance(x, View) else slot
            for x, slot in zip(inputs, slots, strict=True)
        )
        self.steps.append(Call(self.path(module), sources, expected))
        results = tuple(map(self.new_slot, _as_tuple(like)))
        return results if isinstance(like, tuple) else results[0]

    def through(self, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> Any:
        result = _apply(module, equation, self.accepted(module, equation, inputs))
        results = tuple(y.returned_to(inputs) if isinstance(y, Features) else y for y in _as_tuple(result))
        return results if isinstance(result, tuple) else results[0]

    def result_layouts(self, module: nn.Module, equation: Equation | None, inputs: tuple[Any, ...]) -> Like:
        if equation is None and (inner := _wrapped(module)) is not None:
            with suppress(ValueError, TypeError):  # Then the child reads something else, and is not merely wrapped.
                return self.result_layouts(inner, equation_of(inner), inputs)
        if equation is None:
            layouts = tuple(None if x is None else x.layout_after(module) for x in inputs if not isinstance(x, View))
            return layouts[0] if len(layouts) == 1 and layouts[0] else layouts
        with self.unrecorded():
            return _layouts(self.through(module, equation, inputs))

    def check_symmetry(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Refuse what can be told of a child with no equation: in a sequence, up to its first such member."""
        is_plain = type(module) is nn.Sequential and "forward" not in vars(module)
        with self.unrecorded():
            for member in module._modules.values() if is_plain else [module]:
                assert member is not None
                if (equation := equation_of(member)) is None:
                    for position, x in enumerate(inputs):
                        if isinstance(x, Features):
                            x.check_reader(member, position)
                    return
                inputs = _as_tuple(self.through(member, equation, inputs))

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        arguments, slots, steps = len(self.arguments), self.slots, len(self.steps)
        try:
            yield
        finally:
            del self.arguments[arguments:], self.sources[arguments:], self.steps[steps:]
            self.slots = slots

    def accepted(self, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """A child's inputs, in the layouts that it declares."""
        if equation.layouts is None:
            return inputs
        owner = f"{type(module).__name__} ({'.'.join((type(self.root).__name__, *self.paths.get(module, ())))})"
        inputs = tuple(trimmed(inputs, len(equation.layouts)))
        missing = len(equation.layouts) - len(inputs)
        if missing < 0:
            raise TypeError(f"{owner} takes {', '.join(equation.layouts)}, but got {len(inputs)} inputs.")
        accepted = []
        for (name, layout), x in zip(equation.layouts.items(), inputs + (None,) * missing, strict=True):
            accepted.append(None if x is None else layout.accept(x))
            if accepted[-1] is None and not (x is None and layout.optional):
                got = x.layout if isinstance(x, Features) else x
                raise ValueError(f"{owner} expects {name} to hold {layout}, but got {got}.")
        return tuple(accepted)

    def unread(self) -> set[int]:
        """The arguments that no step has taken. The last program takes them, so that each gets a gradient."""
        taken = {source for step in self.steps if not isinstance(step, Draw) for source in step.sources}
        return {position for position, source in enumerate(self.sources) if source not in taken}

    def compute(self, features: tuple[Any, ...], last: bool) -> tuple[int | None, ...]:
        """Record a program that puts these features in slots."""
        present = [x for x in features if x is not None]
        if not all(isinstance(x, Features) for x in present):
            kinds = ", ".join(type(x).__name__ for x in present)
            raise TypeError(f"The equation of {type(self.root).__name__} must pass on features, but gave {kinds}.")
        if not present:
            return (None,) * len(features)
        outputs = tuple(Rows(x.layout.argument.shape, x.values) for x in present)
        whole = Program(tuple(self.arguments), outputs)
        kept = sorted(whole.used | self.unread() if last else whole.used)
        if not any(self.arguments[i].per_row for i in kept):
            kept.append(whole.first_row_argument)
        program = whole.restricted(kept)
        self.steps.append(Run(registry.register(program), tuple(self.sources[i] for i in kept)))
        slots = iter(range(self.slots, self.slots + len(present)))
        self.slots += len(present)
        return tuple(None if x is None else next(slots) for x in features)


_CURRENT: ContextVar[_Tracer] = ContextVar("tracer")


def _tracer() -> _Tracer:
    tracer = _CURRENT.get(None)
    if tracer is None:
        raise RuntimeError("This function only works while a block is traced. Call the block, not its trace method.")
    return tracer


def _is_users(module: nn.Module) -> bool:
    """Whether a block's equation was written outside this library, whose own say what they read with ``watch``."""
    method = getattr(type(module), "trace", None) if isinstance(module, Traceable) else None
    return method is not None and not getattr(method, "__module__", "").startswith("equifuse.")


def _apply(module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> Any:
    with NoValues(module) if _is_users(module) else nullcontext():
        result = equation.trace(*inputs)
    if result is None and _is_users(module):
        raise TypeError(f"{type(module).__name__}.trace must return features or a tuple of them, but returned None.")
    return result


def _parts(module: nn.Module, called: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The descendants that an equation may have read or looped over. Called ones may change at every call."""
    for child in module.children():
        if child not in called and not isinstance(child, ScriptModule):
            yield child
            yield from _parts(child, called)


def _wrapped(module: nn.Module) -> nn.Module | None:
    """The only child of a module that does not describe its own result."""
    children = list(module.children())
    described = hasattr(module, "irreps_out") or hasattr(module, "out_features")
    return children[0] if len(children) == 1 and not described and equation_of(children[0]) else None


def _layouts(result: Any) -> Like:
    return tuple(None if x is None else x.layout for x in result) if isinstance(result, tuple) else result.layout


def _expected(name: str, layout: Layout | None) -> Expected | None:
    return None if layout is None else Expected(name, layout.argument.shape, layout.argument.per_row, str(layout))


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)
