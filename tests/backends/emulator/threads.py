"""Reads PTX, and runs the threads of each block side by side."""

import functools
import re
from typing import NamedTuple

import numpy as np

from tests.backends.emulator.arithmetic import TYPES, multiply_tiles, operation
from tests.backends.emulator.memory import FaultError, Memory

_SHARED_START = 1024
_TOGETHER = ("bar", "shfl", "mma", "ldmatrix", "stmatrix", "call")
_FUNCTION = re.compile(r"\.(?:func|entry) ([\w$]+)\(([^)]*)\)[^{;]*\{(.*?)\n\}", re.DOTALL)
_STATEMENT = re.compile(r"[\s{}]*((?:[\w$]+:[\s{}]+)*)(?:@(!?%?\w+)\s+)?(\S+)(.*)", re.DOTALL)


class Instruction(NamedTuple):
    """An operand is a name or literal, or a list of them. An address is the list of its base and its offset."""

    name: str
    opcode: str
    guard: str | None
    operands: list


class Function(NamedTuple):
    parameters: list[str]
    code: list[Instruction]
    labels: dict[str, int]


def parse(text):
    functions = {}
    for name, parameters, body in _FUNCTION.findall(re.sub(r"//.*|\.loc\s.*", "", text)):
        function = functions[name] = Function([x.split()[-1] for x in parameters.split(",") if x.strip()], [], {})
        for statement in body.split(";")[:-1]:
            if not statement.strip("{} \t\n"):
                continue
            labels, guard, opcode, rest = _STATEMENT.match(statement).groups()
            function.labels.update(dict.fromkeys(re.findall(r"[\w$]+", labels), len(function.code)))
            if not opcode.startswith((".", "createpolicy")):
                parts = re.findall(r"[\[{(].*?[\]})]|[^\s,]+", rest, re.DOTALL)
                operands = [re.findall(r"[^\s,+]+", x[1:-1]) if x[0] in "[{(" else x for x in parts]
                function.code.append(Instruction(opcode.partition(".")[0], opcode, guard, operands))
    return functions


def launch(functions, name, blocks, threads, arguments, spans, shared_bytes):
    memory = Memory("global", spans)
    for block in range(blocks):
        cells = np.full(shared_bytes, 0xFF, "u1")  # NaN in every format.
        shared = Memory("shared", [(cells.ctypes.data, shared_bytes)], cells.ctypes.data - _SHARED_START)
        given = {"%ctaid.x": block, "%nctaid.x": blocks, "%ntid.x": threads, "global_smem": _SHARED_START}
        special = {key: np.full(threads, number, "u4") for key, number in given.items()}
        special["%tid.x"] = np.arange(threads, dtype="u4")
        frame = _Frame(functions, {"global": memory, "shared": shared}, special)
        frame.run(name, [np.full(threads, x, "i8") for x in arguments])
        shared.barrier()
        memory.end_block()
    memory.end_launch()


@functools.cache
def _literal(text, dtype, threads):
    """A register that was never written has all its bits set."""
    bits = -1 if text.startswith("%") else int(re.sub("^0[fd]", "0x", text).rstrip("U"), 0)
    x = np.full(threads, bits % 2**64, "u8")
    return x != 0 if dtype.kind == "b" else x.astype(f"u{dtype.itemsize}").view(dtype)


class _Frame:
    """One call of a function. ``active`` lists the threads that run the current instruction."""

    def __init__(self, functions, memories, special):
        self.functions, self.memories, self.special = functions, memories, special
        self.registers = dict(special)
        self.active = self.everyone = np.arange(len(special["%tid.x"]))

    def run(self, name, arguments):
        """Threads that branch apart take turns, and wait for each other where they must act together."""
        parameters, code, labels = self.functions[name]
        self.registers.update(zip(parameters, arguments, strict=False))  # Triton adds two that these kernels ignore.
        waiting = {0: self.everyone}

        def send(threads, to):
            if len(threads):
                waiting[to] = np.union1d(waiting[to], threads) if to in waiting else threads

        while waiting:
            ready = [i for i, x in waiting.items() if len(x) == len(self.everyone) or code[i].name not in _TOGETHER]
            if not ready:
                raise FaultError("Only some threads reach a barrier.")
            kind, opcode, guard, operands = code[at := min(ready)]
            self.active = threads = waiting.pop(at)
            if guard:
                chosen = self.get(guard.lstrip("!"), TYPES["pred"])[threads] != guard.startswith("!")
                self.active = threads[chosen]
            if kind in ("bra", "ret"):
                send(threads[~chosen] if guard else (), at + 1)
                send(self.active if kind == "bra" else (), operands and labels[operands[0]])
                continue
            if len(self.active):
                getattr(self, kind, self.compute)(opcode, *operands)
            send(threads, at + 1)

    def get(self, name, dtype):
        x = self.registers.get(name)
        if x is None:
            return _literal(name, dtype, len(self.everyone))
        if x.itemsize != dtype.itemsize:
            x = (x.view(f"u{x.itemsize}") if x.dtype.kind == "f" else x).astype(f"u{dtype.itemsize}")
        return x.view(dtype)

    def set(self, name, values):
        """``values`` has an element for each active thread."""
        if len(values) < len(self.everyone):
            some, values = values, self.get(name, values.dtype).copy()
            values[self.active] = some
        self.registers[name] = values

    def compute(self, opcode, target, *sources):
        function, types = operation(opcode)
        result = function(*map(self.get, sources, types))
        self.set(target, result if len(self.active) == len(result) else result[self.active])

    def mov(self, opcode, target, source):
        """It can also join registers into a wider one, or split one."""
        dtype = TYPES[opcode.rpartition(".")[2]]
        if isinstance(source, list):
            parts = [self.get(x, np.dtype(f"u{dtype.itemsize // len(source)}")) for x in source]
            self.set(target, np.stack(parts, 1).view(dtype)[self.active, 0])
        elif isinstance(target, list):
            parts = self.get(source, dtype)[self.active].view(f"u{dtype.itemsize // len(target)}")
            for i, name in enumerate(target):
                self.set(name, parts[i :: len(target)].copy())
        else:
            self.compute(opcode, target, source)

    def address(self, space, operand):
        base = self.get(operand[0], TYPES["s64" if space == "global" else "s32"]).astype("i8")
        return base + sum(map(int, operand[1:]))

    def ld(self, opcode, targets, source, policy=None):
        _, space, *_, kind = opcode.replace("::cta", "").split(".")
        if space == "param":
            (name,) = source
            return self.set(targets, self.get(name, TYPES[kind])[self.active])
        targets = targets if isinstance(targets, list) else [targets]
        addresses = self.address(space, source)[self.active]
        for name, x in zip(
            targets, self.memories[space].load(addresses, self.active, TYPES[kind], len(targets)), strict=True
        ):
            self.set(name, x)

    def st(self, opcode, target, sources, policy=None):
        _, space, *_, kind = opcode.replace("::cta", "").split(".")
        values = np.stack([self.get(x, TYPES[kind]) for x in (sources if isinstance(sources, list) else [sources])])
        if space == "param":
            (name,), (self.registers[name],) = target, values
        else:
            self.memories[space].store(self.address(space, target)[self.active], self.active, values[:, self.active])

    def matrix_halves(self, opcode, operand, matrix):
        """Lanes ``8 matrix`` onwards point at the rows of an 8 × 8 matrix. Each lane holds two of its 16-bit cells."""
        warp, lane = np.divmod(self.everyone, 32)
        for half in range(2):
            row, column = (lane // 4, 2 * (lane % 4) + half)[:: -1 if ".trans" in opcode else 1]
            yield self.address("shared", operand)[32 * warp + 8 * matrix + row] + 2 * column

    def ldmatrix(self, opcode, targets, source):
        load = self.memories["shared"].load
        for i, name in enumerate(targets):
            halves = [load(at, self.everyone, TYPES["b16"], 1)[0] for at in self.matrix_halves(opcode, source, i)]
            self.set(name, np.stack(halves, 1).view("u4").ravel())

    def stmatrix(self, opcode, target, sources):
        for i, name in enumerate(sources):
            for half, at in enumerate(self.matrix_halves(opcode, target, i)):
                self.memories["shared"].store(at, self.everyone, self.get(name, TYPES["b32"]).view("u2")[None, half::2])

    def mma(self, opcode, targets, *tiles):
        types = [TYPES[kind] for kind in opcode.split(".")[-3:]]
        operands = [[self.get(x, dtype) for x in tile] for tile, dtype in zip(tiles, types, strict=True)]
        for name, x in zip(targets, multiply_tiles(opcode, *operands), strict=True):
            self.set(name, x)

    def shfl(self, opcode, target, source, lane, clamp, members):
        assert (clamp, members) == ("31", "-1")
        lane = self.get(lane, TYPES["s32"]) % 32
        other = {"idx": self.everyone // 32 * 32 + lane, "bfly": self.everyone ^ lane}[opcode.split(".")[2]]
        self.set(target, self.get(source, TYPES["b32"])[other])

    def bar(self, opcode, which):
        for memory in self.memories.values():
            if ".warp" in opcode:
                memory.warp_barriers += 1
            else:
                memory.barrier()

    def call(self, opcode, name, arguments=()):
        _Frame(self.functions, self.memories, self.special).run(name, [self.registers[x] for x in arguments])
