"""Orders the tasks, and fuses those that read the same numbers into loops."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from equifuse.backends.cpu.codegen.arithmetic import cost
from equifuse.backends.cpu.planning.channels.tasks import (
    Assign,
    Block,
    Multiply,
    Pick,
    Task,
    Tasks,
    Write,
    is_broadcast,
    is_in_tensor,
    owner,
)
from equifuse.backends.strips import Accumulation, Polynomial, Strip
from equifuse.program.ops import Map
from equifuse.program.program import in_order

_LOOP_COST = 250  # LLVM's time grows faster than a loop's length, and a longer one spills its registers anyway.


@dataclass
class Loop:
    """Strips to compute, each after its operands, and assignments."""

    members: list[Strip | Assign] = field(default_factory=list)


Work = Loop | Multiply | Pick | Block | Accumulation


@dataclass(eq=False)
class _Node:
    task: Task
    reads: list[Strip]  # From memory.
    computes: list[Strip]
    args: list[_Node] = field(default_factory=list)
    readers: list[_Node] = field(default_factory=list)
    bit: int = 0
    upstream: int = 0  # The bits of all that must run before it.
    shared: list[Strip] = field(default_factory=list)  # What it could share with others in a loop.


def schedule(tasks: Tasks) -> list[Work]:
    """Depth first from the outputs. What lets go of memory runs as soon as it can."""
    return _Scheduler(tasks).work


def operands(task: Task | Strip) -> list[Strip]:
    match task:
        case Strip():
            return list(task.args)
        case Assign():
            return [x for _, x in task.terms]
        case Multiply():
            return [task.x]
        case Pick():
            return [task.source] if isinstance(task.source, Strip) else []
        case Block():
            return list(task.components.values()) if task.store else []
    return [x for _, *pair in task.terms for x in pair]


def _cost(strips: Iterable[Strip]) -> int:
    return sum(cost(strip.op) for strip in strips if isinstance(strip.op, Polynomial | Map))


class _Scheduler:
    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self.work: list[Work] = []
        self.computed: set[Strip] = set()
        self.started = self.finished = 0
        results = self._graph()
        for result in results:
            stack = [self._run(result)]  # Deep stacks of layers would overflow a recursion.
            while stack:
                if (following := next(stack[-1], None)) is None:
                    stack.pop()
                else:
                    stack.append(self._run(following))

    def _graph(self) -> list[_Node]:
        tasks = self.tasks
        everything = [*tasks.results, *tasks.zeroing.values(), *(x for each in tasks.writers.values() for x in each)]
        nodes = {id(task): self._node(task) for task in {id(task): task for task in everything}.values()}
        for node in nodes.values():
            before = [writer for x in node.reads for writer in tasks.writers.get(owner(x), ())]
            if isinstance(node.task, Write) and tasks.zeroing.get(node.task.target, node.task) is not node.task:
                before.append(tasks.zeroing[node.task.target])
            node.args = list(dict.fromkeys(nodes[id(task)] for task in before))
        results = [nodes[id(task)] for task in tasks.results]
        ordered = in_order(results)
        uses = Counter(x for node in ordered for x in node.computes)
        self.sharing: dict[Strip, list[_Node]] = defaultdict(list)
        self.mixed = Counter(owner(node.task.x) for node in ordered if isinstance(node.task, Multiply))
        for number, node in enumerate(ordered):
            node.bit = 1 << number
            for arg in node.args:
                node.upstream |= arg.upstream | arg.bit
                arg.readers.append(node)
            if isinstance(node.task, Assign):
                node.shared = [x for x in node.reads if not is_broadcast(x)]
                node.shared += [x for x in node.computes if uses[x] > 1 and x.args]
                for x in node.shared:
                    self.sharing[x].append(node)
        return results

    def _node(self, task: Task) -> _Node:
        is_inline = self.tasks.is_inline
        strips = in_order(operands(task), enters=is_inline)
        return _Node(task, [x for x in strips if not is_inline(x)], [x for x in strips if is_inline(x)])

    def _run(self, node: _Node) -> Iterator[_Node]:
        """Runs a task, with others in the same loop. It yields each task that must, or should, run at that point."""
        if node.bit & self.started:
            return
        group = self._group(node) if isinstance(node.task, Assign) else [node]
        bits = sum(member.bit for member in group)
        self.started |= bits
        for member in group:
            yield from member.args
        self.work += self._loops(group) if isinstance(node.task, Assign) else [node.task]
        self.finished |= bits
        for reader in (reader for member in group for reader in member.readers):
            if self._frees_memory(reader.task) and not reader.upstream & ~self.finished:
                yield reader

    def _frees_memory(self, task: Task) -> bool:
        if isinstance(task, Multiply):
            return self.mixed[owner(task.x)] == 1 or is_in_tensor(task.target)
        return not isinstance(task, Assign)

    def _group(self, first: _Node) -> list[_Node]:
        """The tasks to run in one loop with this one. Each finds half of its operands there, and waits for no other."""
        group: list[_Node] = []
        overlap = {first: len(first.shared)}  # For each candidate, how many of its operands the loop has.
        inside: set[Strip] = set()
        waiting = self.started & ~self.finished  # The bits of the unfinished tasks, and then of the members too.
        upstream = 0  # The bits of all that must run before the members.
        work = 0
        while overlap and work < _LOOP_COST:
            best = max(overlap, key=lambda node: overlap[node] / max(len(node.shared), 1))
            found = overlap.pop(best)
            if 2 * found < len(best.shared):
                break
            needs_waiting_task = best.upstream & waiting
            is_needed_or_started = best.bit & (upstream | waiting)
            if group and (needs_waiting_task or is_needed_or_started):
                continue
            group.append(best)
            waiting |= best.bit
            upstream |= best.upstream
            new_strips = [x for x in best.computes if x not in inside and x not in self.computed]
            work += 1 + _cost(new_strips)
            new_operands = [x for x in best.shared if x not in inside]
            taken = self.started | waiting
            for other in (other for x in new_operands for other in self.sharing[x]):
                if not other.bit & taken:
                    overlap[other] = overlap.get(other, 0) + 1
            inside.update(best.shared, best.computes)
        return group

    def _loops(self, group: list[_Node]) -> list[Work]:
        """One loop, unless it is very long. Assignments to the same copies become one, at the place of the last."""
        assigns = [node.task for node in group if isinstance(node.task, Assign)]
        last = {(task.target, task.positions): task for task in assigns}
        terms: dict[Assign, list[tuple[float, Strip]]] = defaultdict(list)
        loops, work = [Loop()], 0
        for node, task in zip(group, assigns, strict=True):
            for strip in node.computes:
                if strip not in self.computed and not self._is_cheap(strip):
                    if work > 2 * _LOOP_COST:
                        loops, work = [*loops, Loop()], 0
                    loops[-1].members.append(strip)
                    self.computed.add(strip)
                    work += _cost([strip])
            terms[last[task.target, task.positions]] += task.terms
            if task in terms:
                loops[-1].members.append(Assign(task.target, task.positions, terms[task]))
        return list(loops)

    def _is_cheap(self, strip: Strip) -> bool:
        """Whether computing it again in another loop costs no more than keeping it."""
        return _cost([strip]) <= 1 and not any(map(self.tasks.is_inline, strip.args))
