"""The module that a recipe becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from equifuse import o3
from equifuse.o3.irreps import EVEN
from equifuse.pipeline.errors import unknown
from equifuse.pipeline.specs import Spec
from equifuse.pipeline.wiring import Part, Stage, Wiring
from equifuse.runtime import checks
from equifuse.runtime.call import call, derived, known_tape
from equifuse.runtime.play import play
from equifuse.tracing.features import Features, Layout
from equifuse.tracing.guard import MEMO, Guard, memo_of
from equifuse.tracing.rules import Equation, Traceable, equation_of, is_fusable
from equifuse.tracing.scalars import ScalarLayout
from equifuse.tracing.tracer import trace

Slots = dict[str, tuple[Any, ...]]  # The tensors of each slot, or its symbolic features.


class StageGroup(NamedTuple):
    """Stages that are traced as one if ``fused``, and else a single stage that is called."""

    part: Part
    fused: bool
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    linked: bool = False  # Whether its inputs' rows cannot be broadcast: it has one input, or an index.


class PipelineStages(Traceable, nn.ModuleDict):
    """The stages' modules by id. Programs are traced from here, so a call has one level less to descend."""

    def __init__(self, wiring: Wiring, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(modules)
        self._wiring = wiring

    def equation(self, *part: int) -> Equation | None:
        if not part:
            return None
        wiring = self._wiring

        def through(*inputs: Any) -> Any:
            slots: Slots = {}
            store(wiring, slots, wiring.reads(part), inputs)
            for i in part:
                trace_stage(wiring, wiring.stages[i], self[wiring.stages[i].id], slots)
            results = gather(slots, wiring.writes(part))
            return results[0] if wiring.lone and part == wiring.whole else results

        return Equation(through, wiring.named(wiring.reads(part)))


class Pipeline(nn.Module):
    """The stages of a recipe, as :func:`load` builds them. ``pipeline(slot=x, ...)`` gives a dict of the outputs.

    Inputs may also be passed in the order of their declaration. A multivector slot is a pair ``(multivectors,
    scalars)``. Neighbouring blocks that are wired to each other run as one program; any other stage is called.
    """

    def __init__(self, wiring: Wiring, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.wiring = wiring
        self.transforms = PipelineStages(wiring, modules)

    @property
    def specs(self) -> Mapping[str, Spec]:
        """The spec of every slot, by name."""
        return MappingProxyType(self.wiring.specs)

    @property
    def programs(self) -> list[tuple[str, ...]]:
        """The ids of the stages in each fused program."""
        ids = [stage.id for stage in self.wiring.stages]
        fused = [group.part for group in _groups(self) if group.fused]
        return [tuple(ids[i] for i in part) for part in fused]

    def stages_with_role(self, role: str) -> dict[str, nn.Module]:
        """The modules of the stages that state this ``role``, by id."""
        return {stage.id: self.transforms[stage.id] for stage in self.wiring.stages if stage.role == role}

    def forward(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        wiring = self.wiring
        stages: Any = self._modules["transforms"]  # Attribute access to a submodule takes a microsecond.
        if not is_dynamo_compiling() and len(inputs) + len(named) == wiring.direct:
            x = inputs[0] if inputs else named.get(wiring.sole)
            given = x if type(x) is tuple else (x,)
            if tape := known_tape(stages, given, wiring.whole):  # The whole is one program, as in an earlier call.
                results = play(stages, tape, given)
                return {wiring.lone: results} if wiring.lone else {name: results[i] for name, i in wiring.picks}
        groups = derived(_groups, self) or [StageGroup((i,), False) for i in wiring.whole]
        slots = _bind(wiring, inputs, named)
        for part, fused, reads, writes, linked in groups:
            # One program would broadcast its inputs against each other, which no single stage may have asked for.
            if fused and (linked or _have_equal_rows(wiring, slots, reads)):
                if writes:
                    results = call(stages, gather(slots, reads), part)
                    store(wiring, slots, writes, results if isinstance(results, tuple) else (results,))
            else:
                for i in part:
                    self.call_stage(wiring.stages[i], slots)
        return {name: slots[slot] if len(slots[slot]) > 1 else slots[slot][0] for name, slot in wiring.outputs.items()}

    def call_stage(self, stage: Stage, slots: Slots) -> None:
        """Call a stage's module as PyTorch would, and add its outputs to the slots."""
        wiring = self.wiring
        for slot in stage.inputs:
            if slot in wiring.inputs:
                _check(wiring, slots, slot, None)
        result = self._modules["transforms"][stage.id](*gather(slots, stage.inputs))  # type: ignore[index]
        count = sum(map(wiring.counts.__getitem__, stage.outputs))
        # A slot without a layout may itself hold a tuple or a dict.
        if isinstance(result, (tuple, list, dict)) and (count > 1 or stage.outputs[0] in wiring.expected):
            results = list(result.values() if isinstance(result, dict) else result)
        else:
            results = [result]
        store(wiring, slots, stage.outputs, _counted(stage, results, count))
        for slot in stage.outputs:
            _check(wiring, slots, slot, stage)

    def extra_repr(self) -> str:
        return f"{', '.join(self.wiring.inputs)} -> {', '.join(self.wiring.outputs)}"


def trace_stage(wiring: Wiring, stage: Stage, module: nn.Module, slots: Slots) -> None:
    """Add the symbolic outputs of a stage to the slots, in the layouts that the recipe promises."""
    result = trace(module, *gather(slots, stage.inputs))
    layouts = wiring.named(stage.outputs)
    results = _counted(stage, result if isinstance(result, tuple) else (result,), len(layouts))
    accepted = [None if y is None else layout.accept(y) for layout, y in zip(layouts.values(), results, strict=True)]
    for (name, layout), y, kept in zip(layouts.items(), results, accepted, strict=True):
        if kept is None and not (y is None and layout.optional):
            got = y.layout if isinstance(y, Features) else y
            raise ValueError(f"The stage {stage.id!r} promises that {name} holds {layout}, but it gives {got}.")
    store(wiring, slots, stage.outputs, accepted)


def can_trace(wiring: Wiring, stage: Stage, module: nn.Module) -> bool:
    """Whether a stage is a block that reads the kinds of features that its slots hold."""
    equation = equation_of(module) if wiring.has_known_rows(stage) and is_fusable(module) else None
    if equation is None or not equation.layouts:
        return False
    given = [layout for slot in stage.inputs for layout in wiring.layouts[slot]]
    return all(map(_is_read_as, given, equation.layouts.values()))


def _is_read_as(given: Layout, declared: Layout) -> bool:
    is_invariant = isinstance(given, o3.Layout) and all(ir == EVEN for _, ir in given.irreps)
    return type(given) is type(declared) or (is_invariant and isinstance(declared, ScalarLayout))


def gather(slots: Slots, names: Sequence[str]) -> tuple[Any, ...]:
    """The tensors of these slots, one after another."""
    flat: tuple[Any, ...] = ()
    for name in names:
        flat += slots[name]
    return flat


def store(wiring: Wiring, slots: Slots, names: Sequence[str], flat: Sequence[Any]) -> None:
    """Deal a flat sequence of tensors out to these slots. It undoes :func:`gather`."""
    if len(names) == 1:
        slots[names[0]] = tuple(flat)
        return
    start = 0
    for name in names:
        stop = start + wiring.counts[name]
        slots[name], start = tuple(flat[start:stop]), stop


def is_free_id(name: str) -> bool:
    return name not in ("_wiring", MEMO) and not hasattr(PipelineStages, name) and not hasattr(nn.Module(), name)


def _groups(pipeline: Pipeline) -> tuple[StageGroup, ...]:
    """The stages in the groups that a call runs, one after another."""
    memo = memo_of(pipeline)
    if groups := memo.recall("groups", pipeline):
        return groups
    wiring = pipeline.wiring
    modules = [pipeline.transforms[stage.id] for stage in wiring.stages]
    is_own = isinstance(pipeline.transforms, PipelineStages)
    traced = [is_own and can_trace(wiring, *entry) for entry in zip(wiring.stages, modules, strict=True)]
    found: list[StageGroup] = []
    for fused, group in groupby(wiring.whole, traced.__getitem__):
        run = tuple(group)
        parts = wiring.connected(run) if fused else [(i,) for i in run]
        for part in parts:
            reads = wiring.reads(part)
            linked = len(reads) == 1 or wiring.has_index(reads)
            found.append(StageGroup(part, fused, reads, wiring.writes(part), linked))
    # The attributes of other modules, which may change at every call, decide nothing here.
    blocks = [module for module in modules if isinstance(module, Traceable)]
    others = [module for module in modules if not isinstance(module, Traceable)]
    memo.remember("groups", Guard(pipeline, blocks, [pipeline.transforms, *others]), tuple(found))
    return tuple(found)


def _bind(wiring: Wiring, inputs: Sequence[Any], named: Mapping[str, Any]) -> Slots:
    if len(inputs) > len(wiring.inputs):
        raise TypeError(f"Pipeline takes the inputs {', '.join(wiring.inputs)}, but got {len(inputs)} by position.")
    slots: Slots = {}
    by_position = zip(wiring.inputs, inputs, strict=False)
    for name, x in (*by_position, *named.items()):
        if name not in wiring.inputs:
            raise TypeError(unknown("input", name, wiring.inputs))
        if name in slots:
            raise TypeError(f"Pipeline got the input {name!r} both by position and by name.")
        if wiring.counts[name] == 1:
            slots[name] = (x,)
        elif not isinstance(x, (tuple, list)):
            slots[name] = (x, None)
        elif len(x) == 2:
            slots[name] = tuple(x)
        else:
            raise TypeError(f"Pipeline expects {name!r} to be a pair (multivectors, scalars), but got {len(x)} items.")
    for name in wiring.required:
        if name not in slots:
            raise TypeError(f"Pipeline needs the input {name!r}, but got {', '.join(slots) or 'none'}.")
    return slots


def _have_equal_rows(wiring: Wiring, slots: Slots, names: Sequence[str]) -> bool:
    leading = [
        tuple(x.shape)[: -len(expected.shape)]
        for name in names
        for expected, x in zip(wiring.expected[name], slots[name], strict=True)
        if isinstance(x, Tensor)
    ]
    return all(shape == leading[0] for shape in leading[1:])


def _check(wiring: Wiring, slots: Slots, slot: str, writer: Stage | None) -> None:
    for position, expected in enumerate(wiring.expected.get(slot, ())):
        x = slots[slot][position]
        if isinstance(x, Tensor) and tuple(x.shape)[-len(expected.shape) :] == expected.shape:
            continue
        if not (x is None and wiring.layouts[slot][position].optional):
            owner = "Pipeline" if writer is None else f"From the stage {writer.id!r}, Pipeline"
            raise checks.misfit(owner, expected, x)


def _counted(stage: Stage, results: Sequence[Any], count: int) -> Sequence[Any]:
    if len(results) != count:
        raise ValueError(f"The outputs of the stage {stage.id!r} are {count} tensors, but it gives {len(results)}.")
    return results
