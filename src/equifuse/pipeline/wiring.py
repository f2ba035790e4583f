"""Which stage reads and writes which slot. It holds no module, and never changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from equifuse.pipeline.specs import MultivectorSpec, Spec, is_index, layouts_of, rows_of
from equifuse.tracing.features import Layout
from equifuse.tracing.tape import Expected

Part = tuple[int, ...]  # The positions of some stages, in order.


class Stage(NamedTuple):
    id: str
    transform: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    role: str = "feature"
    enabled: bool = True


class Wiring:
    """The stages of a recipe, and the slots that connect them.

    A slot is one tensor, or for multivectors two. A stage takes and returns the tensors of its slots as a flat tuple.
    """

    def __init__(
        self, inputs: Iterable[str], stages: Iterable[Stage], outputs: Mapping[str, str], specs: Mapping[str, Spec]
    ) -> None:
        self.inputs, self.stages, self.outputs, self.specs = tuple(inputs), tuple(stages), dict(outputs), dict(specs)
        self.whole: Part = tuple(range(len(self.stages)))
        self.counts = {slot: 2 if isinstance(spec, MultivectorSpec) else 1 for slot, spec in specs.items()}
        on_graph = any(map(is_index, specs.values()))
        found = {slot: layouts_of(spec, on_graph) for slot, spec in specs.items()}
        self.layouts = {slot: layouts for slot, layouts in found.items() if layouts}
        self.expected = {
            slot: tuple(Expected(name, x.argument.shape, True, str(x)) for name, x in self.named([slot]).items())
            for slot in self.layouts
            if not is_index(specs[slot])
        }
        used = {*self.reads(self.whole), *outputs.values()}
        self.required = tuple(slot for slot in self.inputs if slot in used)

        # A pipeline with one input has a short way through `forward`, which uses the following.
        places = self.places(self.writes(self.whole))
        is_direct = len(self.inputs) == 1 and places.keys() >= set(outputs.values())
        self.direct = 1 if is_direct else -1  # The number of arguments of a call that can take it.
        self.sole = self.inputs[0] if is_direct else ""  # The name of that input.
        # Where each output is among the program's results, and the name of the output if it is the only tensor.
        self.picks = tuple((name, places[slot]) for name, slot in outputs.items()) if is_direct else ()
        self.lone = self.picks[0][0] if [place for _, place in self.picks] == [0] else ""

    def reads(self, part: Part) -> tuple[str, ...]:
        """The slots that these stages take from outside."""
        inner = {slot for i in part for slot in self.stages[i].outputs}
        read = dict.fromkeys(slot for i in part for slot in self.stages[i].inputs)
        return tuple(slot for slot in read if slot not in inner)

    def writes(self, part: Part) -> tuple[str, ...]:
        """The slots of these stages that another stage or the caller needs."""
        others = tuple(set(self.whole).difference(part))
        needed = {*self.outputs.values(), *self.reads(others)}
        return tuple(slot for i in part for slot in self.stages[i].outputs if slot in needed)

    def places(self, slots: Sequence[str]) -> dict[str, int | slice]:
        """Where each slot's tensor or pair lies among the tensors of all."""
        places: dict[str, int | slice] = {}
        start = 0
        for slot in slots:
            places[slot] = start if self.counts[slot] == 1 else slice(start, start + 2)
            start += self.counts[slot]
        return places

    def named(self, slots: Iterable[str]) -> dict[str, Layout]:
        """The layouts of the slots' tensors, under the names that errors give them."""
        titles = {1: ("",), 2: ("the multivectors of ", "the scalars of ")}
        return {
            f"{title}{slot!r}": layout
            for slot in slots
            for title, layout in zip(titles[self.counts[slot]], self.layouts[slot], strict=True)
        }

    def has_index(self, slots: Iterable[str]) -> bool:
        return any(is_index(self.specs[slot]) for slot in slots)

    def has_known_rows(self, stage: Stage) -> bool:
        """Whether all slots of a stage have known layouts, and either the same rows or an index that links them."""
        slots = stage.inputs + stage.outputs
        known = all(slot in self.layouts for slot in slots)
        linked = self.has_index(stage.inputs) or len({rows_of(self.specs[slot]) for slot in slots}) == 1
        return bool(stage.inputs) and known and linked

    def connected(self, part: Part) -> list[Part]:
        """The groups of these stages that share slots. Different groups may have different numbers of rows."""
        groups: list[tuple[set[str], list[int]]] = []
        for i in part:
            slots, members = {*self.stages[i].inputs, *self.stages[i].outputs}, [i]
            for group in [group for group in groups if not slots.isdisjoint(group[0])]:
                groups.remove(group)
                slots, members = slots | group[0], members + group[1]
            groups.append((slots, members))
        return sorted(tuple(sorted(members)) for _, members in groups)
