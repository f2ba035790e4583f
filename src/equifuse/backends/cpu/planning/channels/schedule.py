"""Orders the tasks, and fuses those that read the same numbers into loops."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from equifuse.backends.cpu.codegen.arithmetic import cost
from equifuse.backends.cpu.planning.channels.tasks import (
    Assign,
    Interleaved,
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


Work = Loop | Multiply | Pick | Interleaved | Accumulation


@dataclass(eq=False)
class _Node:
    """A task in the graph of what must run before what. A set of nodes is an integer, with one bit for each."""

    task: Task
    reads: list[Strip]  # From memory.
    computes: list[Strip]  # The inline strips that it needs.
    args: list[_Node] = field(default_factory=list)  # The tasks that must run just before it.
    readers: list[_Node] = field(default_factory=list)  # The tasks that have it among their args.
    bit: int = 0
    upstream: int = 0  # The bits of all that must run before it.
    shared: list[Strip] = field(default_factory=list)  # The strips that it could share with others in a loop.


def schedule(tasks: Tasks) -> list[Work]:
    """The tasks in order: depth first from the outputs, except that one which frees memory runs as soon as it can."""
    return _Scheduler(tasks).run()


def operands(task: Task | Strip) -> list[Strip]:
    """The strips that a task or a strip reads."""
    match task:
        case Strip():
            return list(task.args)
        case Assign():
            return [x for _, x in task.terms]
        case Multiply():
            return [task.x]
        case Pick():
            return [task.source] if isinstance(task.source, Strip) else []
        case Interleaved():
            return list(task.components.values()) if task.store else []
    return task.operands


def _cost(strips: Iterable[Strip]) -> int:
    return sum(cost(strip.op) for strip in strips if isinstance(strip.op, Polynomial | Map))


def _find_shared_strips(nodes: list[_Node]) -> dict[Strip, list[_Node]]:
    """Fill in ``shared`` for each assignment, and return the assignments that could share each strip."""
    times_computed = Counter(x for node in nodes for x in node.computes)
    sharing = defaultdict(list)
    for node in nodes:
        if isinstance(node.task, Assign):
            node.shared = [x for x in node.reads if not is_broadcast(x)]
            node.shared += [x for x in node.computes if times_computed[x] > 1 and x.args]
            for x in node.shared:
                sharing[x].append(node)
    return sharing


class _Scheduler:
    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self.work: list[Work] = []
        self.computed: set[Strip] = set()  # The inline strips that some loop has computed.
        self.started = self.finished = 0  # Bits of nodes.
        self.results = self._linked_results()
        nodes = in_order(self.results)
        for number, node in enumerate(nodes):
            node.bit = 1 << number
            for arg in node.args:
                node.upstream |= arg.upstream | arg.bit
                arg.readers.append(node)
        self.sharing = _find_shared_strips(nodes)
        self.times_mixed = Counter(owner(node.task.x) for node in nodes if isinstance(node.task, Multiply))

    def run(self) -> list[Work]:
        for result in self.results:
            stack = [self._run(result)]  # Deep stacks of layers would overflow a recursion.
            while stack:
                following = next(stack[-1], None)
                if following is None:
                    stack.pop()
                else:
                    stack.append(self._run(following))
        return self.work

    def _linked_results(self) -> list[_Node]:
        """Make a node of each task, with its ``args``, and return those that write outputs."""
        tasks = self.tasks
        nodes: dict[int, _Node] = {}
        for task in chain(tasks.results, tasks.zeroing.values(), *tasks.writers.values()):
            if id(task) not in nodes:
                nodes[id(task)] = self._node(task)
        for node in nodes.values():
            node.args = list(dict.fromkeys(nodes[id(task)] for task in self._prerequisites(node)))
        return [nodes[id(task)] for task in tasks.results]

    def _prerequisites(self, node: _Node) -> Iterator[Task]:
        """The tasks that write what this one reads, and the one that zeroes its target."""
        for strip in node.reads:
            yield from self.tasks.writers.get(owner(strip), ())
        if isinstance(node.task, Write):
            zeroing = self.tasks.zeroing.get(node.task.target)
            if zeroing is not None and zeroing is not node.task:
                yield zeroing

    def _node(self, task: Task) -> _Node:
        is_inline = self.tasks.is_inline
        strips = in_order(operands(task), enters=is_inline)
        reads = [x for x in strips if not is_inline(x)]
        computes = [x for x in strips if is_inline(x)]
        return _Node(task, reads, computes)

    def _run(self, node: _Node) -> Iterator[_Node]:
        """Add a task to the work, with any others that can share its loop.

        In place of calling itself, it yields each task that must run before this one, or should run right after it.
        """
        if node.bit & self.started:
            return
        group = self._group(node) if isinstance(node.task, Assign) else [node]
        bits = sum(member.bit for member in group)
        self.started |= bits
        for member in group:
            yield from member.args
        self.work += self._loops(group) if isinstance(node.task, Assign) else [node.task]
        self.finished |= bits
        for member in group:
            for reader in member.readers:
                is_ready = not reader.upstream & ~self.finished
                if is_ready and self._frees_memory(reader.task):
                    yield reader

    def _frees_memory(self, task: Task) -> bool:
        """Whether running the task is likely to release more scratch memory than it takes."""
        if isinstance(task, Multiply):
            return self.times_mixed[owner(task.x)] == 1 or is_in_tensor(task.target)
        return not isinstance(task, Assign)

    def _group(self, first: _Node) -> list[_Node]:
        """The assignments to run in one loop with this one.

        Another joins if the loop already has half of its operands, and if neither it nor a member needs the other.
        """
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
            for x in new_operands:
                for other in self.sharing[x]:
                    if not other.bit & taken:
                        overlap[other] = overlap.get(other, 0) + 1
            inside.update(best.shared, best.computes)
        return group

    def _loops(self, group: list[_Node]) -> list[Work]:
        """The loop for a group, or several if it is very long.

        Assignments to the same copies become one, at the place of the last.
        """
        assigns = [node.task for node in group if isinstance(node.task, Assign)]
        last = {(task.target, task.positions): task for task in assigns}
        terms: dict[Assign, list[tuple[float, Strip]]] = defaultdict(list)
        loops, work = [Loop()], 0
        for node, task in zip(group, assigns, strict=True):
            for strip in node.computes:
                if strip not in self.computed and not self._is_cheap(strip):
                    if work > 2 * _LOOP_COST:
                        loops.append(Loop())
                        work = 0
                    loops[-1].members.append(strip)
                    self.computed.add(strip)
                    work += _cost([strip])
            terms[last[task.target, task.positions]] += task.terms
            if last[task.target, task.positions] is task:
                loops[-1].members.append(Assign(task.target, task.positions, terms[task]))
        return list(loops)

    def _is_cheap(self, strip: Strip) -> bool:
        """Whether computing the strip again in another loop costs no more than keeping it."""
        return _cost([strip]) <= 1 and not any(map(self.tasks.is_inline, strip.args))
