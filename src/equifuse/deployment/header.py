"""The C header of an exported model. Names from the model become identifiers and comments, and never code."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from equifuse import __version__
from equifuse.backends.cpu.codegen.launcher import MOST_ROWS, Status
from equifuse.backends.script import Array
from equifuse.deployment.interface import JETS, Interface

_MEANINGS = {
    Status.OK: "the outputs are written",
    Status.BAD_INDEX: "an index or a species is out of range, or offsets do not rise from 0 to the count",
    Status.NO_MEMORY: "malloc failed",
    Status.BAD_ARGUMENT: f"a count is negative or above {MOST_ROWS}, or an array that has rows is null",
    Status.WRONG_PROCESSOR: "this processor lacks the instructions that the object file was built for",
}
_ONE_JET = "/* All the particles of a call attend to each other, so give it one jet. */"
_LONGEST = 200  # Characters of a name that are kept.


def header(interface: Interface, name: str, model: str, level: str) -> str:
    script, macro = interface.script, name.upper()
    words = {kind: kind.removesuffix(", None)") for kind in script.counted}  # A recipe's domain may have no support.
    if "graphs" in interface.jets:
        words["graphs"] = JETS
    has_jets = JETS in words.values()
    if has_jets or len(words) == 1:  # Rows are called nodes unless a layout says otherwise.
        words["nodes"] = "particles" if has_jets else "rows"
    counts = dict(zip(script.counted, _identifiers(f"n_{words[kind]}" for kind in script.counted), strict=True))
    names = _identifiers(f"{x.role}_{words[x.name] if x.role == 'offsets' else x.name}" for x in interface.arguments)
    real = "double" if interface.dtype.itemsize == 8 else "float"

    parameters, sizes = [(f"int64_t {count}", "") for count in counts.values()], []
    for argument, identifier in zip(interface.arguments, names, strict=True):
        array = script.arrays[argument.array]
        kind = ("const " if argument.role in ("in", "offsets") else "") + ("int64_t" if array.is_index else real)
        parameters.append((f"{kind} *{identifier}", f"  /* {_shape(array, counts)} {_text(argument.meaning)} */"))
        if not array.is_index:
            sizes.append(f"#define {macro}_{identifier.upper()}_SIZE {math.prod(array.shape)}")
    ends = [","] * (len(parameters) - 1) + [""]
    lines = [
        f"/* {_text(model)}, exported by equifuse {__version__} for the target {level}. Link with {name}.o and -lm. */",
        f"#ifndef EQUIFUSE_MODEL_{name}",
        f"#define EQUIFUSE_MODEL_{name}",
        "\n#include <stdint.h>",
        "\n#ifndef EQUIFUSE_STATUS\n#define EQUIFUSE_STATUS\nenum {",
        *(f"    EQUIFUSE_{status.name} = {status.value},  /* {meaning} */" for status, meaning in _MEANINGS.items()),
        "};\n#endif",
        "\n/* The numbers in one row of each array. */",
        *sizes,
        '\n#ifdef __cplusplus\nextern "C"\n#endif',
        "/* Returns a status. Arrays are dense, last axis fastest, and no output may overlap another array.",
        "   It runs on the calling thread, and any number of threads may call it at once. */",
        *([_ONE_JET] if interface.is_one_jet else []),
        f"int {name}_run(",
        *(f"    {text}{end}{comment}" for (text, comment), end in zip(parameters, ends, strict=True)),
        ");\n\n#endif\n",
    ]
    return "\n".join(lines)


def _shape(array: Array, counts: dict[str, str]) -> str:
    lengths = [str(length) for length in array.shape]
    if array.rows is not None:
        count = counts[array.rows]
        lengths.insert(0, f"{count} + {array.extra_rows}" if array.extra_rows else count)
    return "".join(f"[{length}]" for length in lengths)


def _identifiers(names: Iterable[str]) -> list[str]:
    """Distinct even in capitals. Each name has a prefix of ours, so none is a keyword."""
    found: list[str] = []
    for name in names:
        stem = identifier = "_".join(re.findall("[a-z0-9]+", name[:_LONGEST].lower()))
        while identifier in found:
            identifier = f"{stem}_{len(found)}" if identifier == stem else identifier + "x"
        found.append(identifier)
    return found


def _text(name: str) -> str:
    """A name made safe for a comment in C: with nothing that could end a comment, join lines or form a trigraph."""
    return re.sub(r"[^A-Za-z0-9 _.,:;+'()-]", "_", name[:_LONGEST])
