"""Turns scheduled tasks into tables of steps: chooses the routines, and fills in their records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from equifuse.backends.cpu.driver import SCRATCH, Routine
from equifuse.backends.cpu.fusion import fuse, is_slice
from equifuse.backends.cpu.loops import Access, Instruction, Loop, cost
from equifuse.backends.cpu.matmul import ALL_ROWS, Matmul, blocks, encode
from equifuse.backends.cpu.moves import Clear, Copy, Locate, Transfer, Turn
from equifuse.backends.cpu.schedule import Chunk, Members, Start, Task, needs_zeros, schedule
from equifuse.backends.cpu.scratch import Scratch
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Accumulation, Mixes, Polynomial, Strip, lower
from equifuse.program.ops import Gather, Index, Map, Shared, progression
from equifuse.program.program import Program
from equifuse.program.view import View


class Step(NamedTuple):
    routine: Routine
    record: list[int]


@dataclass(frozen=True)
class Plan:
    before: list[Step]
    each_tile: list[Step]
    after: list[Step]
    scratch_bytes: int
    total_bytes: int
    work: int  # Vector operations for one tile, roughly.


class _Matrix(NamedTuple):
    """Where numbers lie: a tensor, an offset and two strides, in bytes."""

    tensor: int
    offset: int
    down: int
    across: int


class _Term(NamedTuple):
    """``coefficient · a @ b``. Successive blocks of ``a`` lie ``advance`` bytes apart."""

    coefficient: float
    a: _Matrix
    advance: int
    depth: int
    b: int


def plan(program: Program, tile: Tile, pack: bool) -> Plan:
    """With ``pack``, each thread first copies the weights into the order in which they are read."""
    return _Planner(program, tile, pack).plan()


class _Planner:
    def __init__(self, program: Program, tile: Tile, pack: bool) -> None:
        self.program, self.tile, self.pack = program, tile, pack
        self.tensors = [*program.arguments, *(output.argument for output in program.outputs)]
        self.fused = fuse(lower(program))
        self.scratch = Scratch()
        self.before: list[Step] = []
        self.steps: list[Step] = []
        self.after: list[Step] = []
        self.totals: dict[View, list[int]] = {}
        self.packed: dict[tuple[View, int], int] = {}
        self.addresses: dict[int, int] = {}
        self.work = 0

    def plan(self) -> Plan:
        tile, scratch = self.tile, self.scratch
        for number in range(len(self.program.arguments), len(self.tensors)):
            if not self.tensors[number].per_row and self.tensors[number].size:
                self.after.append(Step(Clear(), [number, 0, self.tensors[number].size * tile.itemsize]))
        tasks = schedule(self.fused, [tensor.size for tensor in self.tensors], tile)
        last_use: dict[Hashable, Task] = {}
        for task in tasks:
            last_use.update(dict.fromkeys(task.touches, task))
            if isinstance(task.work, Accumulation):
                task.work = self.oriented(task.work)
                self.reserve_total(task.work.matrix)
                last_use.update({(b, "panel"): task for _, _, b in task.work.terms})
        total_bytes, self.waste = scratch.size, scratch.reserve(tile.line)
        released = defaultdict(list)
        for key, task in last_use.items():
            released[task].append(key)

        for task in tasks:
            for strip in task.touches:
                scratch.acquire(strip, strip.copies * tile.line)
            match task.work:
                case Chunk() as chunk:
                    self.transfer(chunk)
                case Members(strips):
                    self.loop(strips)
                case Start(strip):
                    self.steps.append(Step(Clear(), [SCRATCH, self.line(strip), strip.copies * tile.line]))
                case Strip() as strip:
                    self.mixes(strip)
                case Accumulation() as accumulation:
                    self.accumulate(accumulation)
            for key in released[task]:
                scratch.release(key)
        scratch.reserve(tile.lanes * tile.line)  # Turning a strip reads whole squares, past its last line.
        return Plan(self.before, self.steps, self.after, scratch.size, total_bytes, self.work)

    def line(self, strip: Strip, copy: int = 0) -> int:
        while isinstance(strip.op, Gather):
            strip, copy = strip.args[0], strip.op.index[copy]
        return self.scratch.live[strip][0] + copy * self.tile.line

    def matrix(self, view: View) -> _Matrix:
        down, across = (stride * self.tile.itemsize for stride in view.strides)
        return _Matrix(view.argument, view.offset * self.tile.itemsize, down, across)

    def transfer(self, chunk: Chunk) -> None:
        tile = self.tile
        if chunk.tensor not in self.addresses:
            self.addresses[chunk.tensor] = self.scratch.reserve(8 * tile.rows)
            self.steps.append(Step(Locate(), [chunk.tensor, self.addresses[chunk.tensor]]))
        routine, addresses = Transfer(len(chunk.cells), chunk.store), self.addresses[chunk.tensor]
        if self.steps[-1].routine != routine or self.steps[-1].record[0] != addresses:
            self.steps.append(
                Step(routine, [addresses, tile.rows * self.tensors[chunk.tensor].size * tile.itemsize, 0])
            )
        record = self.steps[-1].record
        record[2] += 1
        record += [chunk.start * tile.itemsize, *(self.line(*cell) if cell else self.waste for cell in chunk.cells)]
        self.work += 4 * tile.rows

    def loop(self, strips: Sequence[Strip]) -> None:
        record, tables = [strips[0].copies], []
        code: list[Instruction] = []
        known: dict[Strip, int | Access] = {}

        def access(strip: Strip, index: Index | None) -> Access:
            step = 1 if index is None else (progression(index) or (0, None))[1]
            record.append(self.line(strip, index[0] if index else 0))
            if step not in (0, 1) and index:
                tables.append((len(record) - 1, [self.line(strip, u) for u in index]))
            return Access("lines" if step == 1 else "line" if step == 0 else "table", len(record) - 1)

        def operand(x: Strip) -> int | Access:
            if isinstance(x.op, Shared):
                record.extend(self.matrix(x.op.vector[:, None])[:3])
                return Access("numbers", len(record) - 3)
            if isinstance(x.op, Polynomial) and not x.args:
                code.append(Instruction(x.op, (), None, False))
                return len(code) - 1
            return access(x.args[0], x.op.index) if isinstance(x.op, Gather) and not is_slice(x) else access(x, None)

        for strip in strips:
            assert isinstance(strip.op, Polynomial | Map)
            for arg in strip.args:
                if arg not in known:
                    known[arg] = operand(arg)
            target, index = self.fused.parts.get(strip, (strip, None))
            store = access(target, index) if strip in self.fused.stored else None
            adds = index is not None and needs_zeros(target)
            code.append(Instruction(strip.op, tuple(known[arg] for arg in strip.args), store, adds))
            known[strip] = len(code) - 1
            self.work += (cost(strip.op) + 1) * strip.copies * self.tile.vectors
        for word, lines in tables:
            record[word] = len(record)
            record += lines
        self.steps.append(Step(Loop(tuple(code)), record))

    def mixes(self, strip: Strip) -> None:
        assert isinstance(strip.op, Mixes)
        tile, line = self.tile, self.tile.line
        for start, height, count in blocks(strip.copies, tile.vectors, tile):
            terms = [
                _Term(c, *self.weights(matrix.T, start, height, count), matrix.shape[0], self.line(x))
                for (c, matrix), x in zip(strip.op.terms, strip.args, strict=False)
            ]
            addend = None
            for x in strip.args[len(terms) :]:
                shared = isinstance(x.op, Shared) and self.matrix(x.op.vector[start:, None])
                addend = shared or _Matrix(SCRATCH, self.line(x, start), line, 0)
            self.matmul(self.line(strip, start), height, count, tile.vectors, terms, addend)

    def weights(self, view: View, start: int, height: int, count: int) -> tuple[_Matrix, int]:
        """Some blocks of rows of a matrix, and the distance between them."""
        source, depth, size = self.matrix(view[start:]), view.shape[1], self.tile.itemsize
        if not self.pack:
            return source, height * source.down
        advance = height * depth * size
        if (view, start) not in self.packed:
            self.packed[view, start] = offset = self.scratch.reserve(count * advance)
            for block in range(count):
                target = _Matrix(SCRATCH, offset + block * advance, size, height * size)
                self.before += self.copy(target, self.matrix(view[start + block * height :]), height, depth, add=False)
        return _Matrix(SCRATCH, self.packed[view, start], size, height * size), advance

    def matmul(
        self, y: int, height: int, count: int, vectors: int, terms: Sequence[_Term], addend: _Matrix | None
    ) -> None:
        terms = sorted(terms, key=lambda term: (term.a.down, term.coefficient == 1, term.coefficient))
        for stride, members in groupby(terms, lambda term: term.a.down):
            group = list(members)
            kind: Literal["lines", "numbers"] | None = None
            if addend is not None:
                kind = "lines" if addend.tensor == SCRATCH else "numbers"
            record = [y, count, *(addend[:3] if addend else (SCRATCH, 0, 0)), len(group)]
            # The sum is rescaled between terms, so that the inner loop needs no coefficient.
            for term, following in zip(group, [*(term.coefficient for term in group[1:]), 1.0], strict=True):
                factor = encode(term.coefficient / following, self.tile)
                record += [*term.a[:2], term.advance, term.a.across, term.depth, term.b, factor]
                self.work += height * count * vectors * (self.tile.rows if term.depth == ALL_ROWS else term.depth)
            self.steps.append(Step(Matmul(height, vectors, stride, kind), record))
            addend = _Matrix(SCRATCH, y, vectors * self.tile.target.vector_bytes, 0)

    def oriented(self, accumulation: Accumulation) -> Accumulation:
        """A weight gradient, transposed if that wastes fewer lanes. Its second axis will lie in the lanes."""
        view, lanes = accumulation.matrix, self.tile.lanes

        def price(view: View) -> tuple[int, int]:
            return (view.shape[0] + 4) * -(-view.shape[1] // lanes), view.strides[1]  # Turning costs about four rows.

        if price(view) <= price(view.T):
            return accumulation
        return Accumulation(view.T, tuple((c, b, a) for c, a, b in accumulation.terms))

    def panels(self, copies: int) -> list[tuple[int, int]]:
        """The first copy, and the width in vectors, of each panel of a turned strip."""
        tile = self.tile
        return [(first, min(tile.vectors, -(-(copies - first) // tile.lanes))) for first in range(0, copies, tile.rows)]

    def reserve_total(self, view: View) -> None:
        if view in self.totals:
            return
        (height, width), tile = view.shape, self.tile
        self.totals[view] = []
        for first, vectors in self.panels(width):
            pitch = vectors * tile.target.vector_bytes
            self.totals[view].append(offset := self.scratch.reserve(height * pitch))
            source, columns = _Matrix(SCRATCH, offset, pitch, tile.itemsize), min(tile.rows, width - first)
            self.after += self.copy(self.matrix(view[:, first:]), source, height, columns, add=True)

    def accumulate(self, accumulation: Accumulation) -> None:
        tile, view = self.tile, accumulation.matrix
        panels, square = self.panels(view.shape[1]), tile.rows * tile.line
        turned = {}
        for _, _, b in accumulation.terms:
            fresh = (b, "panel") not in self.scratch.live
            size = (len(panels) - 1) * square + panels[-1][1] * tile.lanes * tile.line
            turned[b] = self.scratch.acquire((b, "panel"), size)
            for number, (first, vectors) in enumerate(panels if fresh else ()):
                self.steps.append(Step(Turn(vectors), [self.line(b, first), turned[b] + number * square]))
        for number, ((_, vectors), total) in enumerate(zip(panels, self.totals[view], strict=True)):
            pitch = vectors * tile.target.vector_bytes
            for start, height, count in blocks(view.shape[0], vectors, tile):
                terms = []
                for c, a, b in accumulation.terms:
                    rows = _Matrix(SCRATCH, self.line(a, start), tile.line, tile.itemsize)
                    terms.append(_Term(c, rows, height * tile.line, ALL_ROWS, turned[b] + number * square))
                y = total + start * pitch
                self.matmul(y, height, count, vectors, terms, _Matrix(SCRATCH, y, pitch, 0))

    def copy(self, target: _Matrix, source: _Matrix, height: int, width: int, add: bool) -> list[Step]:
        """Whole vectors where both sides are dense, and single numbers for the rest."""
        size, vector = self.tile.itemsize, self.tile.target.vector_bytes
        whole = width // self.tile.lanes if target.across == source.across == size else 0
        done = whole * self.tile.lanes
        steps = [Step(Copy(add, True), [height, whole, *target[:3], vector, *source[:3], vector])] if whole else []
        if done < width:
            rest = [side._replace(offset=side.offset + done * size) for side in (target, source)]
            steps.append(Step(Copy(add, False), [height, width - done, *rest[0], *rest[1]]))
        return steps
