"""A script as an object file, with its plans, its weights and one function. It needs only the C library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir

from equifuse.backends.cpu import jit, levels
from equifuse.backends.cpu.assembly import MOST_ROWS, Assembly, Symbol
from equifuse.backends.cpu.codegen.driver import Code
from equifuse.backends.cpu.codegen.emit import Function, Pointer, Variable
from equifuse.backends.cpu.codegen.launcher import Launcher, Status
from equifuse.backends.cpu.tables import Tables
from equifuse.backends.cpu.target import Tile
from equifuse.backends.script import Script

_ESCAPES = [f"\\{byte:02X}" for byte in range(256)]


def build(script: Script, weights: Mapping[int, bytes], function: str, level: levels.Level, itemsize: int) -> bytes:
    """``weights`` are the last arrays of ``script.outside``.

    The function takes the counts of ``script.kinds`` and the addresses of the other arrays, and returns a ``Status``.
    """
    tile = Tile(levels.target_of(level), itemsize)
    assembly, module = Assembly(script, tile, {}), _Module(tile)
    table = module.words("table", assembly.words)
    addresses = module.words("weights", [module.data(f"weight.{array}", data) for array, data in weights.items()])
    given = script.outside[: len(script.outside) - len(weights)]
    _define_checked(module, assembly, given, len(weights))
    kinds = ["i64"] * len(script.kinds) + ["ptr"] * len(given)
    arguments = ", ".join(f"{kind} %argument.{i}" for i, kind in enumerate(kinds))
    entry = f"""
define i32 @{function}({arguments}) {levels.baseline(level)} {{
  %fits = call i1 @fits()
  br i1 %fits, label %run, label %refuse
run:
  %status = call i64 @checked(ptr {table}, ptr {addresses}, {arguments})
  %code = trunc i64 %status to i32
  ret i32 %code
refuse:
  ret i32 {Status.WRONG_PROCESSOR.value}
}}"""
    return jit.object_file(
        "\n".join([str(module.code), *module.lines, levels.fits(level), entry]), tile.target, function
    )


class _Module:
    """Code, and the text of constant data. Each symbol is defined when it is first named."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self.code = tile, ir.Module()
        self.code.triple = tile.target.triple
        self.lines: list[str] = []
        self.names: dict[Code | int, str] = {}

    def name(self, symbol: Symbol) -> str:
        key = symbol if isinstance(symbol, Code) else id(symbol)
        if key not in self.names:
            self.names[key] = name = f"{type(symbol).__name__}.{len(self.names)}"
            if isinstance(symbol, Tables):
                words: list[Any] = symbol.words.tolist()
                for position in symbol.calls:
                    words[position] = symbol.routines[words[position]]
                self.words(name, words)
            else:
                symbol.define(self.code, name, self.tile)
        return self.names[key]

    def words(self, name: str, words: Sequence[int | str | Symbol]) -> str:
        spelled = ", ".join(f"i64 {self._word(word)}" for word in words)
        self.lines.append(f"@{name} = internal constant [{len(words)} x i64] [{spelled}]")
        return f"@{name}"

    def data(self, name: str, data: bytes) -> str:
        spelled = "".join(map(_ESCAPES.__getitem__, data))
        self.lines.append(f'@{name} = internal constant [{len(data)} x i8] c"{spelled}", align 64')
        return f"@{name}"

    def _word(self, word: int | str | Symbol) -> str:
        if isinstance(word, int):
            return str(+word)
        return f"ptrtoint (ptr {word if isinstance(word, str) else '@' + self.name(word)} to i64)"


def _define_checked(module: _Module, assembly: Assembly, given: Sequence[int], weights: int) -> None:
    """``checked(table, weights, *counts, *addresses)`` refuses bad arguments, or else fills the registers and runs."""
    script, launcher = assembly.script, module.code.globals[module.name(Launcher())]
    f = Function(module.code, "checked", "pp" + "i" * len(script.kinds) + "p" * len(given), module.tile, returns=True)
    table, addresses, *arguments = f.args
    counts, pointers = dict(zip(script.kinds, arguments, strict=False)), arguments[len(script.kinds) :]
    wrong = [flag for count in counts.values() for flag in (count.compare("<", 0), count.compare(">", MOST_ROWS))]
    for array, pointer in zip((script.arrays[i] for i in given), pointers, strict=True):
        rows = f.integer(1) if array.rows is None else counts[array.rows] + array.extra_rows
        wrong.append(pointer.address().compare("==", 0).binary("and_", rows.compare(">", 0)))
    status = Variable(f.integer(Status.OK))
    for flag in wrong:
        status.set(flag.select(Status.BAD_ARGUMENT, status.get(), status.get()))
    with f.when(status.get().compare("==", Status.OK)):
        registers, words = f.words(assembly.registers), [0, *counts.values(), *map(Pointer.address, pointers)]
        for position, word in enumerate(words):
            registers[position] = word
        for i in f.range(weights):
            registers[i + len(words)] = addresses[i]
        status.set(Pointer(f, launcher).result(table, registers))
    f.finish(status.get())
