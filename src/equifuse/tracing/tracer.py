"""Tracing: runs a module's equation on symbolic features, and records the programs that compute it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from equifuse.program.program import Argument
from equifuse.program.view import View
from equifuse.tracing.cutting import cut
from equifuse.tracing.features import Features, Indices, Layout, ScalarLayout, Scalars
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.opaque import Opaque, OpaqueLayout
from equifuse.tracing.parameters import Weight
from equifuse.tracing.refusals import NoValues, frozen_draw
from equifuse.tracing.rules import Equation, Traceable, equation_of, is_fusable, trimmed
from equifuse.tracing.settings import Settings
from equifuse.tracing.symbols import Returned, Symbols
from equifuse.tracing.tape import Apply, Call, Parameter, Path, Piece, Tape

Like = Layout | tuple[Layout | None, ...]
_ABSENT = Argument(())


def trace(module: nn.Module, *inputs: Any, like: Like | None = None) -> Any:
    """Apply a child module to symbolic features, inside a block's ``trace``.

    The child's equation becomes part of the caller's program. A child that is hooked, or has no equation, is called
    as usual between two programs. ``like`` is then the layout of its result; without it, the child's own
    description (``irreps_out``, ``out_features``) is expected, or that of the one module it wraps, or else the layout
    of its inputs.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"trace takes a submodule, but got {module!r}. For a function of invariants, use .apply(name).")
    return current().child(module, inputs, like)


def parameter(module: nn.Module, name: str, shape: Sequence[int] | None = None) -> View:
    """A parameter, buffer or property of a module, read anew at every call. It must have ``shape``, if given."""
    if not isinstance(name, str):
        raise TypeError(f'parameter takes a name, as in parameter(self, "weight"), but got a {type(name).__name__}.')
    *path, name = name.split(".")
    module = module.get_submodule(".".join(path)) if path else module
    return current().parameter(module, name, shape)


def dropout_mask(probability: float, width: int) -> Scalars:
    """Per row, ``width`` numbers from PyTorch's generator: 0 with this probability, else ``1 / (1 - probability)``."""
    tracer, layout = current(), ScalarLayout(width)
    counter, rank = tracer.counter(tracer.latest_rows)
    step = Apply("dropout", (counter,), (rank, width, probability))
    return tracer.effect(step, [counter], [replace(layout, rows=tracer.latest_rows)])[0]


def watch(*modules: nn.Module) -> None:
    """Trace again when these modules change. For those that an equation reads without tracing through them."""
    current().traced += modules


def assume(*conditions: Callable[[], bool]) -> None:
    """Trace again once one of these is false. For what an equation has read from the values of tensors."""
    current().assumed += conditions


def record(root: nn.Module, equation: Equation, layouts: dict[str, Layout | None]) -> tuple[Guard, Tape]:
    """Trace a call whose inputs have these layouts, or are absent."""
    tracer = Tracer(root)
    result = tracer.apply(equation, layouts.values())
    written = [None if y is None else tracer.tensor(y) for y in _as_tuple(result)]
    memo = memo_of(root)
    history = memo.history if memo else None  # Most modules are traced once, and need none.
    steps = cut(tracer.symbols, tracer.given, [position for position in written if position is not None], history)
    slots = tuple(None if position is None else steps.slot(position) for position in written)
    tape = Tape(
        type(root).__name__,
        tuple(layout.expected(name) if layout else None for name, layout in layouts.items()),
        tuple(steps),
        slots if isinstance(result, tuple) else slots[0],
        tracer.is_graph,
    )
    read = [part for module in tracer.traced if _is_users(module) for part in _parts(module, tracer.called)]
    if tracer.settings.found:
        tracer.assumed.append(tracer.settings.unchanged(root))
    return Guard(root, [*tracer.traced, *read], tracer.called, tracer.assumed), tape


def result_layouts(root: nn.Module, equation: Equation, layouts: Iterable[Layout | None]) -> Like:
    """The layouts of the results of a call, without running it."""
    tracer = Tracer(root)
    return tracer.layouts(tracer.apply(equation, layouts))


class Tracer:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.paths = {module: tuple(filter(None, name.split("."))) for name, module in root.named_modules()}
        self.symbols = Symbols(type(root).__name__)
        self.given: list[int] = []  # The inputs and parameters, each of which gets a gradient even if it is unread.
        self.is_graph = False
        self.latest_rows = "nodes"  # For what reads no rows: a constant result, or a random draw.
        self.traced: list[nn.Module] = [root]
        self.called: list[nn.Module] = []
        self.assumed: list[Callable[[], bool]] = []
        self.settings = Settings()
        self.running: nn.Module | None = None  # The module whose equation is the innermost.

    def apply(self, equation: Equation, layouts: Iterable[Layout | None]) -> Any:
        token = _CURRENT.set(self)
        try:
            with torch.enable_grad():
                return self.run(self.root, equation, self.inputs(list(layouts)))
        finally:
            _CURRENT.reset(token)

    def run(self, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> Any:
        """An equation's result. A user's may read nothing that a tape would keep without watching it."""
        with self.within(module):
            if not _is_users(module):
                return equation.trace(*inputs)
            self.settings.search(module)
            states = self.settings.random_states()
            with NoValues(module, lambda: self.running is module):
                result = equation.trace(*inputs)
        if self.settings.random_states()[: len(states)] != states:
            raise frozen_draw(module)
        if result is None:
            raise TypeError(
                f"{type(module).__name__}.trace must return features or a tuple of them, but returned None."
            )
        return result

    @contextmanager
    def within(self, module: nn.Module | None) -> Iterator[None]:
        outer, self.running = self.running, module
        try:
            yield
        finally:
            self.running = outer

    def inputs(self, layouts: Sequence[Layout | None]) -> tuple[Any, ...]:
        symbols = self.symbols
        for slot, layout in enumerate(layouts):
            argument = layout.argument if layout else _ABSENT
            symbols.add(argument, layout.rows if layout and argument.per_row else None, slot)
            if layout and not argument.is_index and not isinstance(layout, OpaqueLayout):
                self.given.append(slot)
        inputs = tuple(layout and layout.read(slot) for slot, layout in enumerate(layouts))
        indices = [position for position in range(len(layouts), len(symbols)) if symbols[position].argument.is_index]
        for position in (*self.given, *indices):
            if (rows := symbols[position].rows) is not None:
                symbols.counters.setdefault(rows, position)
        self.latest_rows = next(iter(symbols.counters), "nodes")
        self.is_graph = bool(indices) or len(symbols.counters) > 1
        if indices:
            self.count_rows(indices)
        return inputs

    def count_rows(self, indices: Sequence[int]) -> None:
        """Give each kind of rows an empty tensor of floats. Graphs that no input counts are counted by their index."""
        symbols = self.symbols
        weights = (parameter(self.root, name).argument for name, _ in self.root.named_parameters())
        like = next(chain(self.given, weights, indices))
        counted = {rows: (position, False) for rows, position in symbols.counters.items()}
        for index in indices:
            if symbols.targets.get(index) == "graphs":
                counted.setdefault("graphs", (index, True))
        for rows, (position, is_target) in counted.items():
            step = Apply("blank", (like, position), (is_target,))
            symbols.counters[rows] = symbols.applied(step, ScalarLayout(0).argument, rows)

    def counter(self, rows: str) -> tuple[int, int]:
        """A symbol that has these rows, and the rank of one row of it."""
        position = self.symbols.counters[rows]
        return position, len(self.symbols[position].argument.shape)

    def rows_of(self, x: Any) -> str | None:
        if isinstance(x, Indices) and not isinstance(x, Opaque):
            return x.layout.rows
        return self.symbols.rows_of(x.values) if self.is_graph and isinstance(x, Features) else None

    def note_rows(self, features: Sequence[Any]) -> None:
        kinds = [self.rows_of(x) for x in features]
        self.latest_rows = next(filter(None, kinds), self.latest_rows)

    def layouts(self, result: Any) -> Like:
        layouts = tuple(
            None if y is None else replace(y.layout, rows=self.rows_of(y) or self.latest_rows)
            for y in _as_tuple(result)
        )
        return layouts if isinstance(result, tuple) else layouts[0]  # type: ignore[return-value]

    def tensor(self, x: Any, rows: str | None = None) -> int:
        """The symbol of a tensor that holds these features and nothing else. ``rows`` places a constant."""
        if not isinstance(x, Features):
            raise TypeError(f"The equation of {self.symbols.owner} must pass on features, but gave {type(x).__name__}.")
        return self.symbols.tensor(x.layout.argument, x.values, self.rows_of(x) or rows or self.latest_rows)

    def effect(self, step: Apply | Call, needs: Iterable[int], layouts: Sequence[Layout | None]) -> tuple[Any, ...]:
        """The results of a step that must happen, and after every such step before it."""
        symbols = self.symbols
        origin, needs = Returned(step, len(symbols)), [*needs, *symbols.effects[-1:]]
        for layout in layouts:
            symbols.add(layout.argument if layout else _ABSENT, layout.rows if layout else None, origin, needs)
        symbols.effects.append(origin.first)
        return tuple(layout and layout.read(position) for position, layout in enumerate(layouts, origin.first))

    def path(self, module: nn.Module) -> Path:
        if module not in self.paths:
            raise ValueError(f"{type(self.root).__name__} uses a {type(module).__name__} that is not its submodule.")
        return self.paths[module]

    def parameter(self, module: nn.Module, name: str, shape: Sequence[int] | None) -> View:
        if shape is None:
            with self.within(None), torch.no_grad():  # A property is plain PyTorch.
                tensor = getattr(module, name)
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{type(module).__name__}.{name} must be a tensor, but is {type(tensor).__name__}.")
            shape = tensor.shape
        source = Parameter(self.path(module), name, tuple(map(operator.index, shape)))
        position = self.symbols.once(source, lambda: self.symbols.add(Argument(source.shape), None, source))
        if position not in self.given:
            self.traced.append(module)
            self.given.append(position)
        return Weight.whole(position, source.shape)

    def child(self, module: nn.Module, inputs: tuple[Any, ...], like: Like | None) -> Any:
        equation = equation_of(module)
        if equation is not None and is_fusable(module):
            self.traced.append(module)
            return self.through(module, equation, inputs)
        self.called.append(module)
        if equation is None and any(isinstance(x, Features) and x.as_scalars() is None for x in inputs):
            self.check_symmetry(module, inputs)
        return self.call(module, inputs, self.placed(like, inputs) or self.result_layouts(module, equation, inputs))

    def call(self, module: nn.Module, inputs: tuple[Any, ...], like: Like) -> Any:
        path, layouts = self.path(module), _as_tuple(like)
        sources = tuple(map(self.operand, inputs, chain(_declared_rows(module), repeat(None))))
        expected = tuple(layout and layout.expected(f"the result of {'.'.join(path)}") for layout in layouts)
        counters = tuple(layout and self.counter(layout.rows) for layout in layouts)
        needs = [x for x in sources if isinstance(x, int)] + [x[0] for x in counters if x]
        results = self.effect(Call(path, sources, expected, counters), needs, layouts)
        self.note_rows(results)
        return results if isinstance(like, tuple) else results[0]

    def operand(self, x: Any, rows: str | None) -> int | Piece | None:
        if isinstance(x, View):
            if x.choice is not None:
                raise TypeError(
                    f"{self.symbols.owner} gives weights chosen by species to a child that is hooked or has no "
                    "equation. No tensor holds those: give it the species, or Scalars.of(weights)."
                )
            return Piece(x.argument, x.shape, x.strides, x.offset)
        if isinstance(x, Indices):
            return x.position
        return None if x is None else self.tensor(x, rows)

    def placed(self, like: Like | None, inputs: tuple[Any, ...]) -> Like | None:
        """The layouts of a called child's results, on the rows of its inputs unless it may move them."""
        kinds = {self.rows_of(x) for x in inputs} - {None} or {self.latest_rows}
        if not like or len(kinds) > 1 or any(isinstance(x, Indices) for x in inputs):
            return like
        layouts = tuple(layout and replace(layout, rows=next(iter(kinds))) for layout in _as_tuple(like))
        return layouts if isinstance(like, tuple) else layouts[0]

    def through(self, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> Any:
        self.note_rows(inputs)
        result = self.run(module, equation, self.accepted(module, equation, inputs))
        results = tuple(y.returned_to(inputs) if isinstance(y, Features) else y for y in _as_tuple(result))
        self.note_rows(results)
        return results if isinstance(result, tuple) else results[0]

    def result_layouts(self, module: nn.Module, equation: Equation | None, inputs: tuple[Any, ...]) -> Like:
        if equation is None and (inner := _wrapped(module)) is not None:
            with suppress(ValueError, TypeError):  # Then the child reads something else, and is not merely wrapped.
                return self.result_layouts(inner, equation_of(inner), inputs)
        if equation is None and isinstance(module, nn.Embedding):
            return ScalarLayout(module.embedding_dim, rows=self.rows_of(inputs[0]) or self.latest_rows)
        if equation is None:
            features = [x for x in inputs if not isinstance(x, View | Indices)]
            layouts = tuple(
                None if x is None else replace(x.layout_after(module), rows=self.rows_of(x) or self.latest_rows)
                for x in features
            )
            return layouts[0] if len(layouts) == 1 and layouts[0] else layouts
        with self.unrecorded():
            return self.layouts(self.through(module, equation, inputs))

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
        """Symbols that nothing reads cost nothing. Only effects and parameters must be taken back."""
        given, effects = len(self.given), len(self.symbols.effects)
        try:
            yield
        finally:
            del self.given[given:], self.symbols.effects[effects:]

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
                got = x.layout if isinstance(x, Features | Indices) else x
                raise ValueError(f"{owner} expects {name} to hold {layout}, but got {got}.")
        return tuple(accepted)


_CURRENT: ContextVar[Tracer] = ContextVar("tracer")


def current() -> Tracer:
    tracer = _CURRENT.get(None)
    if tracer is None:
        raise RuntimeError("This function only works while a block is traced. Call the block, not its trace method.")
    return tracer


def _is_users(module: nn.Module) -> bool:
    """Whether a block's equation was written outside this library, whose own say what they read with ``watch``."""
    method = getattr(type(module), "trace", None) if isinstance(module, Traceable) else None
    return method is not None and not getattr(method, "__module__", "").startswith("equifuse.")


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


def _declared_rows(module: nn.Module) -> list[str]:
    """The rows of each input, if a module tells several kinds apart."""
    equation = equation_of(module)
    kinds = [layout.rows for layout in ((equation and equation.layouts) or {}).values()]
    return kinds if len(set(kinds)) > 1 else []


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)
