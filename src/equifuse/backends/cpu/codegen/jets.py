"""The steps of a script that follow from jets which lie end to end.

*Groups* are an attention's: for each jet, where its queries start and stop, then its keys. The steps for tokens read
the particles' groups, and their first setting counts the tokens in a jet.
"""

from __future__ import annotations

from dataclasses import dataclass

from equifuse.backends.cpu.codegen.attention import GROUP_WORDS
from equifuse.backends.cpu.codegen.emit import Function, Variable
from equifuse.backends.cpu.codegen.steps import SmallStep, StepFrame


@dataclass(frozen=True)
class GroupsOfBatch(SmallStep):
    """The groups, from each query's jet and each key's. It refuses a batch that is not sorted."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        groups, jets = frame.address(2), frame.rows(2)
        groups.clear(jets * (8 * GROUP_WORDS))
        for side in range(2):
            batch, rows = frame.address(side), frame.rows(side)
            starts, stops = groups + 16 * side, groups + (16 * side + 8)
            latest, total = Variable(f.integer(0)), Variable(f.integer(0))
            for row in f.range(rows):  # The stops first hold the sizes.
                jet = batch[row]
                with f.when(frame.require(jet.compare(">=", latest.get()).binary("and_", jet.compare("<", jets)))):
                    latest.set(jet)
                    stops[jet * GROUP_WORDS] = stops[jet * GROUP_WORDS] + 1
            for jet in f.range(jets):
                starts[jet * GROUP_WORDS] = total.get()
                total.set(total.get() + stops[jet * GROUP_WORDS])
                stops[jet * GROUP_WORDS] = total.get()


@dataclass(frozen=True)
class TokenBatch(SmallStep):
    """The jet of each row, once the tokens are added. With no tokens, it is each particle's jet."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        groups, jets, batch = frame.address(0), frame.rows(0), frame.address(1)
        for jet in f.range(jets):
            start, stop = groups[jet * GROUP_WORDS], groups[jet * GROUP_WORDS + 1]
            for row in f.range(stop + (jet + 1) * frame.setting(0), start=start + jet * frame.setting(0)):
                batch[row] = jet


@dataclass(frozen=True)
class ParticlePlaces(SmallStep):
    """The row of each particle, once the tokens are added."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        groups, jets, places = frame.address(0), frame.rows(0), frame.address(1)
        for jet in f.range(jets):
            for row in f.range(groups[jet * GROUP_WORDS + 1], start=groups[jet * GROUP_WORDS]):
                places[row] = row + (jet + 1) * frame.setting(0)


@dataclass(frozen=True)
class TokenPlaces(SmallStep):
    """The row of one token of each jet. The second setting says which."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        groups, jets, places = frame.address(0), frame.rows(0), frame.address(1)
        for jet in f.range(jets):
            places[jet] = groups[jet * GROUP_WORDS] + jet * frame.setting(0) + frame.setting(1)


@dataclass(frozen=True)
class Numbering(SmallStep):
    """``y[row] = row``."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        y, rows = frame.address(0), frame.rows(0)
        for row in f.range(rows):
            y[row] = row


@dataclass(frozen=True)
class Zeros(SmallStep):
    """An array of zeros. The setting counts the numbers in a row."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        y, rows = frame.address(0), frame.rows(0)
        y.clear(rows * frame.setting(0) * f.tile.itemsize)
