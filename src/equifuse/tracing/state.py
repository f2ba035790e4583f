"""What is known of a call while its equation runs on symbolic features."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.program.builtin import Builtin
from equifuse.program.program import Argument
from equifuse.program.view import View
from equifuse.tracing.autograd_modes import Modes, are_asked_for
from equifuse.tracing.features import GRAPHS, Features, Indices, Layout
from equifuse.tracing.opaque import Opaque, OpaqueLayout
from equifuse.tracing.parameters import Weight
from equifuse.tracing.refusals import NoValues, frozen_draw, frozen_write
from equifuse.tracing.rules import Equation, Traceable
from equifuse.tracing.scalars import ScalarLayout
from equifuse.tracing.settings import Settings
from equifuse.tracing.symbols import Returned, Symbols
from equifuse.tracing.tape import Apply, CallChild, Parameter, Path

Like = Layout | tuple[Layout | None, ...]
_ABSENT = Argument(())


class Tracer:
    """Runs the equations of one call, and collects its symbols and all that the call's guard must watch."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.paths = {module: tuple(filter(None, name.split("."))) for name, module in root.named_modules()}
        self.symbols = Symbols(type(root).__name__)
        self.given: list[int] = []  # The inputs and parameters, each of which gets a gradient even if it is unread.
        self.is_graph = False  # Whether the call has an index, or several kinds of rows.
        self.latest_rows = "nodes"  # For what reads no rows: a constant, or a random draw.
        self.placed: dict[int, tuple[Features, str]] = {}  # The rows of some features, even if those are constant.
        self.traced: list[nn.Module] = [root]  # The modules whose equations or parameters were read.
        self.called: list[nn.Module] = []  # The children that are called as usual, between two programs.
        self.assumed: list[Callable[[], bool]] = []  # The tape is valid while all of these hold.
        self.settings = Settings()
        self.modes = Modes.now()  # The caller's.
        self.groupings: list[Any] = []  # The indices that put rows into groups, such as particles into jets.
        self.scopes: dict[str, Any] = {}  # What an attention takes if it is given no scope.
        self.running: nn.Module | None = None  # The module whose equation is the innermost.

    def apply(self, equation: Equation, layouts: Iterable[Layout | None]) -> Any:
        """The symbolic result of the root's equation, on inputs of these layouts."""
        token = _CURRENT.set(self)
        try:
            with torch.enable_grad():
                return self.run(self.root, equation, self.inputs(list(layouts)))
        finally:
            _CURRENT.reset(token)

    def run(self, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> Any:
        """The symbolic result of one module's equation."""
        if is_users(module):
            return self._run_watched(module, equation, inputs)
        with self.within(module):
            if isinstance(module, Traceable):
                self.settings.search_overrides(module)
            return equation.trace(*inputs)

    def _run_watched(self, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> Any:
        """Run a user's equation. What it can read is watched, and what would stay fixed in the tape is refused."""
        with self.within(module):
            self.settings.search(module, _method_name(module))
            states = self.settings.random_states()
            numbers = {name: x for name, x in vars(module).items() if type(x) in (int, float)}
            no_values = NoValues(module, self.settings.found.values(), lambda: self.running is module, self.assumed)
            asks_for_modes = are_asked_for(self.settings.found)
            if asks_for_modes:
                self.assumed.append(self.modes.still_hold)
            modes = self.modes.shown() if asks_for_modes else nullcontext()
            with modes, no_values:
                result = equation.trace(*inputs)
        for name, before in numbers.items():
            now = vars(module).get(name)
            if now is not before and now != before:  # NaN differs from itself.
                raise frozen_write(module, name)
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
        """Give each input a symbol, and return the symbolic inputs. An absent one is ``None``."""
        symbols = self.symbols
        for slot, layout in enumerate(layouts):
            argument = layout.argument if layout else _ABSENT
            rows = layout.rows if layout and argument.per_row else None
            symbols.add(argument, rows, slot)
            if layout and not argument.is_index and not isinstance(layout, OpaqueLayout):
                self.given.append(slot)
        inputs = tuple(layout and layout.read(slot) for slot, layout in enumerate(layouts))
        for layout, x in zip(layouts, inputs, strict=True):
            if layout:
                self.place(x, layout.rows)
        # Reading an index has added a symbol for each of its columns.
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
        """Give each kind of rows an empty tensor of floats, whose first axis says how many there are.

        Graphs that no input counts are counted by their index.
        """
        symbols = self.symbols
        held = ((module, name) for module in self.paths for name, _ in module.named_parameters(recurse=False))
        weights = (self.parameter(module, name, None).argument for module, name in held)
        like = next(chain(self.given, weights, indices))  # Gives those tensors their dtype and device.
        counted = {rows: (position, False) for rows, position in symbols.counters.items()}
        for index in indices:
            if symbols.targets.get(index) == GRAPHS:
                counted.setdefault(GRAPHS, (index, True))
        for rows, (position, is_target) in counted.items():
            step = Apply(Builtin.BLANK, (like, position), (is_target,))
            symbols.counters[rows] = symbols.applied(step, ScalarLayout(0).argument, rows)

    def counter(self, rows: str) -> tuple[int, int]:
        """A symbol that has these rows, and the rank of one row of it."""
        position = self.symbols.counters[rows]
        return position, len(self.symbols[position].argument.shape)

    def rows_of(self, x: object) -> str | None:
        """The kind of rows that features or an index are on, or ``None`` if that is open or does not matter."""
        if isinstance(x, Indices) and not isinstance(x, Opaque):
            return x.layout.rows
        if not self.is_graph or not isinstance(x, Features):
            return None
        _, placed_on = self.placed.get(id(x), (x, None))
        return self.symbols.rows_of(x.values) or placed_on

    def place(self, x: object, rows: str) -> None:
        """Note the rows of these features, in case their values are constant and so cannot tell."""
        if isinstance(x, Features):
            self.placed[id(x)] = x, rows

    def result(self, y: Any) -> int:
        """The symbol of one of the call's results."""
        is_ambiguous = isinstance(y, Features) and y.layout.argument.size and len(self.symbols.counters) > 1
        if is_ambiguous and self.rows_of(y) is None and is_users(self.root):
            raise ValueError(
                f"A result of {self.symbols.owner} ({y.layout}) depends on no input, so it could be on "
                f"{' or on '.join(self.symbols.counters)}. Keep a factor that may be 0 in a buffer, and read it with "
                "equifuse.parameter."
            )
        return self.tensor(y)

    def note_rows(self, features: Sequence[object]) -> None:
        """Let ``latest_rows`` follow the first of these features whose rows are known."""
        kinds = [self.rows_of(x) for x in features]
        self.latest_rows = next(filter(None, kinds), self.latest_rows)

    def layouts(self, result: Any) -> Like:
        """The layouts of an equation's result, with their rows."""
        layouts = tuple(None if y is None else self._layout_with_rows(y) for y in as_tuple(result))
        return layouts if isinstance(result, tuple) else layouts[0]  # type: ignore[return-value]

    def _layout_with_rows(self, y: Features) -> Layout:
        return replace(y.layout, rows=self.rows_of(y) or self.latest_rows)

    def tensor(self, x: Any, rows: str | None = None) -> int:
        """The symbol of a tensor that holds these features and nothing else. ``rows`` places a constant."""
        if not isinstance(x, Features):
            raise TypeError(f"The equation of {self.symbols.owner} must pass on features, but gave {type(x).__name__}.")
        own_rows = self.symbols.rows_of(x.values) if self.is_graph else None
        rows = own_rows or rows or self.rows_of(x) or self.latest_rows
        return self.symbols.tensor(x.layout.argument, x.values, rows)

    def effect(
        self, step: Apply | CallChild, needs: Iterable[int], layouts: Sequence[Layout | None]
    ) -> tuple[Any, ...]:
        """Add a step that has an effect, such as a random draw or a child's call, and return its symbolic results.

        It runs even if nothing reads those, and after every such step before it.
        """
        symbols = self.symbols
        origin = Returned(step, len(symbols))
        needs = [*needs, *symbols.effects[-1:]]
        for layout in layouts:
            symbols.add(layout.argument if layout else _ABSENT, layout.rows if layout else None, origin, needs)
        symbols.effects.append(origin.first)
        return tuple(layout and layout.read(position) for position, layout in enumerate(layouts, origin.first))

    def path(self, module: nn.Module) -> Path:
        if module not in self.paths:
            raise ValueError(f"{type(self.root).__name__} uses a {type(module).__name__} that is not its submodule.")
        return self.paths[module]

    def parameter(self, module: nn.Module, name: str, shape: Sequence[int] | None) -> View:
        """A view of the whole of a module's tensor. The first request gives it a symbol."""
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
        if name in module._buffers:
            self.symbols.buffers.add(position)
        return Weight.whole(position, source.shape)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """What is traced in this context does not reach the tape.

        Its effects and parameters are taken back. Its other symbols stay, since those that nothing reads cost nothing.
        """
        given, effects = len(self.given), len(self.symbols.effects)
        try:
            yield
        finally:
            del self.given[given:], self.symbols.effects[effects:]


_CURRENT: ContextVar[Tracer] = ContextVar("tracer")


def current() -> Tracer:
    tracer = _CURRENT.get(None)
    if tracer is None:
        raise RuntimeError("This function only works while a block is traced. Call the block, not its trace method.")
    return tracer


def is_users(module: nn.Module) -> bool:
    """Whether a module's equation was written outside this library.

    Only such code is searched for settings. The library's own equations say what they read, with ``watch``.
    """
    method = getattr(type(module), _method_name(module), None)
    return method is not None and not getattr(method, "__module__", "").startswith("equifuse.")


def _method_name(module: nn.Module) -> str:
    """The name of the method that holds the equation of a block, or else of an adapter."""
    return "trace" if isinstance(module, Traceable) else "equation"


def as_tuple(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)
