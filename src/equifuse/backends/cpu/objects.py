"""Object files, which need only the C library. One holds code for several levels of processor, and its data once."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import ir

from equifuse.backends.cpu import jit
from equifuse.backends.cpu.assembly import Assembly, Symbol
from equifuse.backends.cpu.codegen.emit import POINTER, Function, Pointer, Variable
from equifuse.backends.cpu.codegen.launcher import MOST_ROWS, Launcher, Status
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.levels import Level, baseline, counter
from equifuse.backends.cpu.tables import Tables
from equifuse.backends.cpu.target import Tile
from equifuse.backends.script import Script

MOST_DATA_BYTES = 1 << 30  # A program's code and constants must lie within 2 GiB of each other.


class Exported(NamedTuple):
    """The paths of an object file and of its C header."""

    object: Path
    header: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Exported:
        """From a path without a suffix, whose last part is fit to name things in C."""
        path = Path(path)
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", path.name):
            raise ValueError(
                f"The last part of the path names a C function, so it must be a letter followed by letters, digits or "
                f"underscores, with no suffix, but got {path.name!r}."
            )
        return cls(path.with_suffix(".o"), path.with_suffix(".h"))

    @property
    def name(self) -> str:
        return self.object.stem

    def write(self, code: bytes, header: str) -> None:
        self.object.parent.mkdir(parents=True, exist_ok=True)
        self.object.write_bytes(code)
        self.header.write_text(header, encoding="ascii")


class ObjectFile:
    """Collects constants and functions. Constants are known by their names in LLVM's text, which start with ``@``."""

    def __init__(self, levels: Sequence[Level], itemsize: int) -> None:
        self.baseline = baseline(levels[0])
        self.code = ir.Module()
        self.code.triple = self.baseline.target.triple
        self.variants = [Variant(self, level, itemsize) for level in levels]
        self.lines = [counter(levels)]
        self.stored: dict[bytes, str] = {}
        self.visible: list[str] = []

    def data(self, data: bytes) -> str:
        """Add constant bytes. Equal bytes are stored once."""
        if data not in self.stored:
            self.stored[data] = name = f"@data.{len(self.stored)}"
            spelled = "\\" + data.hex("\\") if data else ""
            self.lines.append(f'{name} = internal constant [{len(data)} x i8] c"{spelled}", align 64')
        return self.stored[data]

    def words(self, words: Sequence[int | str]) -> str:
        """Add a constant array of 64-bit words. The name of a constant or a function stands for its address."""
        name = f"@words.{len(self.lines)}"
        self.lines.append(f"{name} = internal constant {_spelled(words)}")
        return name

    def export_words(self, name: str, words: Sequence[int | str], weak_alias: str) -> None:
        """Add visible words. Any number of objects that are linked together may define the same ``weak_alias``."""
        self.visible.append(name)
        self.lines.append(f"@{name} = constant {_spelled(words)}")
        self.lines.append(f"@{weak_alias} = weak alias [{len(words)} x i64], ptr @{name}")

    def export(self, function: str, signature: str, define: Callable[[Variant, Function], None]) -> None:
        """Add a :meth:`function` that is visible."""
        self.visible.append(function)
        self.function(function, signature, define)

    def function(self, function: str, signature: str, define: Callable[[Variant, Function], None]) -> str:
        """Add a function that returns a status, as an ``int``. It runs the best variant that the processor has.

        ``signature`` is that of a :class:`Function`. ``define`` writes and finishes the body, once for each variant.
        """
        arguments = ", ".join(f"{'ptr' if kind == 'p' else 'i64'} %argument.{i}" for i, kind in enumerate(signature))
        cases, bodies = [], []
        for count, variant in enumerate(self.variants, 1):
            name, first = f"{variant.level.name}.{function}", len(self.code.globals)
            define(variant, Function(self.code, name, signature, variant.tile, returns=True))
            self._set_level(first, variant.level)
            cases.append(f"i32 {count}, label %run.{count}")
            bodies.append(f"""run.{count}:
  %status.{count} = call i64 @{name}({arguments})
  %code.{count} = trunc i64 %status.{count} to i32
  ret i32 %code.{count}
""")
        self.lines.append(f"""define i32 @{function}({arguments}) nounwind {self.baseline.attributes} {{
  %count = call i32 @fitting()
  switch i32 %count, label %refuse [{" ".join(cases)}]
{"".join(bodies)}refuse:
  ret i32 {Status.WRONG_PROCESSOR.value}
}}""")
        return f"@{function}"

    def _set_level(self, first: int, level: Level) -> None:
        """Compile the functions from this position on with the instructions of the level."""
        for function in list(self.code.globals.values())[first:]:
            if isinstance(function, ir.Function) and not function.is_declaration:
                function.attributes.update([level.attributes])  # llvmlite's ``add`` knows no target features.

    def compile(self) -> bytes:
        return jit.object_file("\n".join([str(self.code), *self.lines]), self.baseline.target, self.visible)


def _spelled(words: Sequence[int | str]) -> str:
    """An array of words in LLVM's text."""
    entries = ", ".join(f"i64 ptrtoint (ptr {x} to i64)" if isinstance(x, str) else f"i64 {int(x)}" for x in words)
    return f"[{len(words)} x i64] [{entries}]"


class Variant:
    """The code and plans of an object file for one level. Each symbol is defined when it is first named."""

    def __init__(self, file: ObjectFile, level: Level, itemsize: int) -> None:
        self.file, self.level, self.tile = file, level, Tile(level.target, itemsize)
        self.names: dict[Code | int, tuple[str, Symbol]] = {}  # Tables are kept, so that their ``id`` stays theirs.

    def name(self, symbol: Symbol) -> str:
        key = symbol if isinstance(symbol, Code) else id(symbol)
        if key not in self.names:
            name = self._tables(symbol) if isinstance(symbol, Tables) else self._code(symbol)
            self.names[key] = name, symbol
        return self.names[key][0]

    def words(self, words: Sequence[int | str | Symbol]) -> str:
        """As :meth:`ObjectFile.words`, where symbols also stand for their addresses."""
        return self.file.words([word if isinstance(word, int | str) else self.name(word) for word in words])

    def pointer(self, f: Function, what: str | Symbol) -> Pointer:
        """The address of a constant or a symbol, for use in a function."""
        return Pointer(f, ir.FormattedConstant(POINTER, what if isinstance(what, str) else self.name(what)))

    def _tables(self, tables: Tables) -> str:
        words: list[Any] = tables.words.tolist()
        for position in tables.calls:
            words[position] = tables.routines[words[position]]
        return self.words(words)

    def _code(self, code: Code) -> str:
        name = f"{self.level.name}.{type(code).__name__}.{len(self.names)}"
        code.define(self.file.code, name, self.tile)
        return f"@{name}"


def build(script: Script, weights: Mapping[int, bytes], function: str, levels: Sequence[Level], itemsize: int) -> bytes:
    """An object file whose one function runs a script. ``weights`` are the last arrays of ``script.outside``.

    The function takes the counts of ``script.counted`` and the addresses of the other arrays, and returns a ``Status``.
    """
    file = ObjectFile(levels, itemsize)
    addresses = file.words([file.data(data) for data in weights.values()])
    given = script.outside[: len(script.outside) - len(weights)]

    def define(variant: Variant, f: Function) -> None:
        assembly = Assembly(script, variant.tile, {})
        counted, pointers = dict(zip(script.counted, f.args, strict=False)), f.args[len(script.counted) :]
        counts = dict(zip(script.kinds, script.counts(counted), strict=True))
        wrong = [flag for count in counts.values() for flag in (count.compare("<", 0), count.compare(">", MOST_ROWS))]
        for array, pointer in zip((script.arrays[i] for i in given), pointers, strict=True):
            rows = f.integer(1) if array.rows is None else counts[array.rows] + array.extra_rows
            wrong.append(pointer.address().compare("==", 0).binary("and_", rows.compare(">", 0)))
        status = Variable(f.integer(Status.OK))
        for flag in wrong:
            status.set(flag.select(Status.BAD_ARGUMENT, status.get(), status.get()))
        with f.when(status.get().compare("==", Status.OK)):
            words = [*counts.values(), *map(Pointer.address, pointers)]
            count = len(words) + len(weights)
            registers = f.words(count)
            for position, word in enumerate(words):
                registers[position] = word
            for i in f.range(len(weights)):
                registers[i + len(words)] = variant.pointer(f, addresses)[i]
            table = variant.pointer(f, variant.words(assembly.words))
            status.set(variant.pointer(f, Launcher()).result(table, registers, f.integer(count)))
        f.finish(status.get())

    file.export(function, "i" * len(script.counted) + "p" * len(given), define)
    return file.compile()
