"""Rows that an equation adds to each jet, such as the beams or a token that gathers the jet's score."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from equifuse.program.builtin import Builtin
from equifuse.program.ops import Read
from equifuse.program.program import view_of
from equifuse.program.sharing import rebuilt
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.features import Features, refuse_array
from equifuse.tracing.indices import Pointer
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.state import current
from equifuse.tracing.symbols import Returned, Symbol
from equifuse.tracing.tape import Apply

F = TypeVar("F", bound=Features)


class Tokens:
    """Inside a block's ``trace``: ``count`` more rows in each jet of a ``Batch``, before its particles.

    :meth:`join` moves features to these longer jets, in which an attention then stays. :meth:`read` and
    :meth:`particles` bring results back. ``batch`` is the index that gives each of the longer jets' rows its jet.
    """

    def __init__(self, batch: Pointer, count: int) -> None:
        if not isinstance(batch, Pointer):
            raise TypeError(f"Tokens takes an input whose layout is equifuse.Batch(), but got {type(batch).__name__}.")
        self.count, self._jets = check_count("count", count), batch
        tracer, particles, jets = current(), batch.layout.rows, batch.layout.into
        rows = f"{particles} with {count} tokens for each of the {jets}"
        blank = Apply(Builtin.TOKEN_ROWS, (tracer.symbols.counters[particles], batch.counter()), (self.count, rows))
        tracer.symbols.counters[rows] = tracer.symbols.applied(blank, ScalarLayout(0).argument, rows)
        self.batch = self._index(Builtin.TOKEN_BATCH, rows, jets)
        self._particle_places = self._index(Builtin.PARTICLE_PLACES, particles, rows)
        self._token_places = [self._index(Builtin.TOKEN_PLACES, jets, rows, i) for i in range(self.count)]
        tracer.groupings.append(self.batch)

    def join(self, particles: F, tokens: Sequence[F | View | None] | View) -> F:
        """The features of the tokens and the particles of each jet.

        Each token is features like the particles', which are constant or have one row for each jet, or ``None`` for
        zeros. For scalars, the tokens may also be a parameter or buffer of shape ``(count, channels)``.
        """
        refuse_array(tokens)
        if isinstance(tokens, View):
            tokens = [tokens[i] for i in range(tokens.shape[0])] if len(tokens.shape) > 1 else [tokens]
        if len(tokens) != self.count:
            raise ValueError(f"There are {self.count} tokens in each jet, but join got features for {len(tokens)}.")
        joined: Any = self._particle_places.sum(particles)
        for places, token in zip(self._token_places, tokens, strict=True):
            if token is not None:
                features = _like(particles, token)
                _expect_rows(features, places.layout.rows, "A token is a constant or has one row for each jet")
                joined = joined + places.sum(features)
        current().place(joined, self.batch.layout.rows)
        return joined

    def read(self, x: F, token: int = 0) -> F:
        """For each jet, the features of one of its tokens. What follows the last attention is computed for it alone."""
        if token not in range(-self.count, self.count):
            raise IndexError(f"There are {self.count} tokens in each jet, but read got the number {token!r}.")
        places, tracer = self._token_places[token], current()
        _expect_rows(x, places.layout.into, "read takes what join gave, or features computed from that")
        gathered = places.gather(x)  # This checks the type. What no result reads costs nothing.
        attentions = [i for i in tracer.symbols.reads(x.values) if _is_attention(tracer.symbols[i])]
        if not attentions:
            return gathered
        y = x.map_blocks(lambda block: _gathered_early(block, places.position, max(attentions)))
        tracer.place(y, places.layout.rows)
        return y

    def particles(self, x: F) -> F:
        """The features of the particles alone, in the order in which they came."""
        return self._particle_places.gather(x)

    def _index(self, function: Builtin, rows: str, into: str, *settings: int) -> Pointer:
        """An index from ``rows`` into ``into``, which the function computes from the batch."""
        sources = self._jets.position, self._jets.counter()
        position = current().symbols.integers(function, sources, rows, self.count, rows, *settings)
        return Pointer.at(position, rows, into)


def _expect_rows(x: object, rows: str, rule: str) -> None:
    if isinstance(x, Features) and (given := current().symbols.rows_of(x.values)) not in (None, rows):
        raise ValueError(f"{rule}, but got {x.layout} on {given}.")


def _is_attention(symbol: Symbol) -> bool:
    step = symbol.origin.step if isinstance(symbol.origin, Returned) else None
    return isinstance(step, Apply) and step.function == Builtin.ATTENTION


def _gathered_early(x: Value, index: int, attention: int) -> Value:
    """A value read through an index, where all that depends on this attention is computed after the reading."""
    symbols = current().symbols

    def gathered(y: Value) -> Value | None:
        reads, view = symbols.reads([y]), view_of(y)
        if not reads:
            return y
        is_per_row = isinstance(y.op, Read) or (view is not None and view.choice is not None)
        return symbols.gather(y, index) if is_per_row or attention not in reads else None

    return rebuilt([x], gathered)[x]


def _like(particles: F, token: F | View) -> F:
    """A token's features in the layout of the particles'."""
    refuse_array(token)
    given = Scalars.of(token) if isinstance(token, View) else token
    if (accepted := particles.layout.accept(given)) is None:
        got = given.layout if isinstance(given, Features) else type(given).__name__
        raise ValueError(
            f"A token must hold {particles.layout}, as the particles do, but got {got}. Constant four-vectors come "
            "from lorentz.lab."
        )
    return accepted
