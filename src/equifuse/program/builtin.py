"""The steps of a call that are no programs, since a row of their result depends on other rows, or holds integers."""

from __future__ import annotations

from enum import Enum, auto


class Builtin(Enum):
    """A function of whole tensors.

    ``runtime/steps.py`` has each in PyTorch, for tapes. ``backends/cpu/codegen/builtin.py`` has them as generated
    code, for scripts. The comments give the arguments, and after a semicolon the settings that a tape holds.
    """

    # In tapes and in scripts.
    LOOKUP = auto()  # table, index: the integers ``table[index]``.
    PAIR = auto()  # first, second; how many of each: the number of each ordered pair of species.
    REVERSE = auto()  # reverse, sources, targets: 1 for an edge that is its own reverse, else 0.
    SPLINE_PIECE = auto()  # keys, [table,] spans, starts; an error's words: the piece in which each key lies.
    LARGEST = auto()  # x, index, the rows that it names: the largest ``x`` that goes to each of those.
    ATTENTION = auto()  # queries, keys, values, scope.
    NUMBERING = auto()  # rows: 0, 1, 2 and so on.
    TOKEN_BATCH = auto()  # batch, jets; tokens in a jet, kind of rows: each row's jet, once tokens are added.
    PARTICLE_PLACES = auto()  # The same: each particle's row among those.
    TOKEN_PLACES = auto()  # The same, and which token: its row in each jet.

    # Only in tapes. A script has an array in the place of each, but cannot draw a mask.
    COLUMN = auto()  # index; which end, if it has two: that column as int64.
    BLANK = auto()  # like, index; whether to count what the index names: no numbers, for each row.
    TOKEN_ROWS = auto()  # particles, jets; tokens in a jet, kind of rows: no numbers, for each particle and token.
    NUMBERS = auto()  # like; the numbers: a vector of them.
    SCOPE = auto()  # each query's jet, each key's; the jets' kind of rows: who attends to whom.
    DROPOUT = auto()  # like; the rank of its rows, width, probability: a random mask.

    # Only in scripts. An attention's groups say where each jet's queries and keys start and stop.
    GROUPS_OF_BATCH = auto()  # each query's jet, each key's.
    GROUPS_OF_OFFSETS = auto()  # the queries' offsets, the keys'.
    ONE_GROUP = auto()  # All attend to all.
    ZEROS = auto()
