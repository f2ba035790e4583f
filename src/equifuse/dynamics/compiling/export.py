"""Writes a compiled step as an object file that describes itself, and a header that declares it."""

from __future__ import annotations

import hashlib
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import torch

from equifuse import __version__
from equifuse.backends.cpu.codegen.emit import Function
from equifuse.backends.cpu.levels import Level, levels_for
from equifuse.backends.cpu.objects import MOST_DATA_BYTES, Exported, ObjectFile, Variant
from equifuse.dynamics.compiling.interface import ATOMIC_NUMBERS, MESSAGES, VERSION, Status
from equifuse.dynamics.compiling.model import bits, encoded, model_words
from equifuse.dynamics.compiling.network import ScriptedNetwork
from equifuse.dynamics.compiling.routines.entry import Compute, Release
from equifuse.dynamics.freezing import Frozen
from equifuse.potential import InfoValue, Potential
from equifuse.program.program import Program
from equifuse.structures.elements import Element, atomic_number, symbols_of

_ANY_FIELD = "equifuse_exported_field"  # The header's EQUIFUSE_FIELD_SYMBOL.


def export(
    frozen: Frozen,
    path: str | os.PathLike[str],
    elements: Iterable[Element] | None,
    info: Mapping[str, InfoValue],
    target: str | None,
) -> Exported:
    """The arguments are those of :meth:`CompiledStep.export`."""
    written, levels, potential = Exported.at(path), levels_for(target), frozen.potential
    if written.name in ("equifuse", "equifuse_exported"):
        raise ValueError(f"The name {written.name}_field is taken by the header. Choose another name for the model.")
    counts, defaults = _counts(potential, elements), encoded(potential, info)
    given = zip(potential.info.items(), defaults, strict=True)
    values = {name: entry.decode(number) for (name, entry), number in given if not np.isnan(number)}
    if potential.needs_composition and (missing := potential.info.keys() - values.keys()):
        raise ValueError(f"This model's weights follow its info, so export needs a value for {min(missing)}.")
    frozen.prepare(torch.from_numpy(counts[list(potential.numbers)]), values)

    field = _Field(frozen, counts, defaults, ObjectFile(levels, frozen.dtype.itemsize))
    field.file.export_words(f"{written.name}_field", field.description(written.name), weak_alias=_ANY_FIELD)
    written.write(field.file.compile(), _header(written.name, field, levels))
    return written


def _counts(potential: Potential, elements: Iterable[Element] | None) -> np.ndarray:
    """How often each atomic number is named."""
    if elements is None and potential.needs_composition:
        raise ValueError("This model's weights follow the composition, so export needs the element of each atom.")
    if isinstance(elements, str):
        raise TypeError(f"elements must be a list of symbols or atomic numbers, but got the string {elements!r}.")
    numbers = [atomic_number(element) for element in (potential.numbers if elements is None else elements)]
    if not numbers:
        raise ValueError("An exported force field needs at least one element.")
    if missing := sorted(set(numbers) - set(potential.numbers)):
        lacks, has = ", ".join(symbols_of(missing)), ", ".join(potential.elements)
        raise ValueError(f"The model lacks the element {lacks}. It has {has}.")
    return np.bincount(numbers, minlength=ATOMIC_NUMBERS).astype(np.int64)


class _Field:
    """Adds a frozen force field to an object file."""

    def __init__(self, frozen: Frozen, counts: np.ndarray, defaults: np.ndarray, file: ObjectFile) -> None:
        self.frozen, self.potential, self.defaults, self.file = frozen, frozen.potential, defaults, file
        self.numbers = np.flatnonzero(counts).tolist()
        self.composition = counts if self.potential.needs_composition else None
        blocks = {name: block for name in ("exact", "tabulated") if (block := getattr(frozen, name)) is not None}
        self.networks = {name: ScriptedNetwork(x, self.potential, frozen.dtype) for name, x in blocks.items()}
        self.weights = {name: [x.numpy() for x in each.weights() or ()] for name, each in self.networks.items()}
        size = sum({x.ctypes.data: x.nbytes for arrays in self.weights.values() for x in arrays}.values())
        if size > MOST_DATA_BYTES:
            raise ValueError(
                f"The weights and tables take {size >> 20} MiB, and an object file holds {MOST_DATA_BYTES >> 20}."
            )
        self.addresses = {name: file.words([*map(self._store, arrays)]) for name, arrays in self.weights.items()}

    def description(self, name: str) -> list[int | str]:
        """The words of an ``equifuse_field``."""
        file, potential = self.file, self.potential
        ghosts = [network.ghosts for network in self.networks.values()]
        obstacle = ghosts[0].obstacle
        info: list[int | str] = []
        for (input_name, entry), default in zip(potential.info.items(), self.defaults, strict=True):
            choices = [str(choice) for choice in entry.choices or ()]
            info += [self._text(input_name), self._text(str(entry.key)), bits(default), *self._texts(choices)]
        return [
            VERSION,
            *map(self._text, (name, __version__, self._hash(), "Angstrom", "eV")),
            bits(potential.cutoff),
            len(self.numbers),
            file.words(self.numbers),
            self._texts(symbols_of(self.numbers))[1],
            0 if self.composition is None else self._store(self.composition[self.numbers]),
            len(potential.info),
            file.words(info),
            self.frozen.dtype.itemsize,
            max(each.widest_row for each in ghosts),
            0 if obstacle is None else self._text(obstacle),
            *self._texts([MESSAGES[status] for status in Status]),
            file.function("compute", "pp", self._define_compute),
            file.function("release", "p", self._define_release),
        ]

    def _define_compute(self, variant: Variant, f: Function) -> None:
        tables = {
            name: (variant.words(network.assembly(variant.tile).words), len(self.weights[name]), self.addresses[name])
            for name, network in self.networks.items()
        }
        exact = self.networks["exact"]
        words = model_words(self.frozen, exact, self.numbers, self.defaults, self.composition, self._store, tables)
        f.finish(variant.pointer(f, Compute()).result(variant.pointer(f, self.file.words(words)), *f.args))

    def _define_release(self, variant: Variant, f: Function) -> None:
        f.finish(variant.pointer(f, Release()).result(*f.args))

    def _store(self, array: np.ndarray) -> str:
        return self.file.data(array.tobytes())

    def _text(self, text: str) -> str:
        return self.file.data(text.encode(errors="replace") + b"\0")

    def _texts(self, texts: Sequence[str]) -> tuple[int, str]:
        """Their count, and an array of them."""
        return len(texts), self.file.words([self._text(text) for text in texts])

    def _hash(self) -> str:
        """Of the exact network, so it does not depend on the tables, the processor or the name."""
        steps: list[Any] = [
            step._replace(work=step.work.digest) if isinstance(step.work, Program) else step
            for step in self.networks["exact"].script.steps
        ]
        digest = hashlib.sha256(repr((steps, self.potential.cutoff, self.potential.numbers)).encode())
        for array in (self.potential.constants.numpy(), *self.weights["exact"]):
            digest.update(array.tobytes())
        return digest.hexdigest()


def _header(name: str, field: _Field, levels: Sequence[Level]) -> str:
    """It holds no text of the model's own, which could end a comment. That is in the description."""
    summary = (
        f"A force field, exported by equifuse {__version__} for {' and '.join(level.name for level in levels)}. It "
        f"gives the energy in eV, the forces and the virial, for the elements {' '.join(symbols_of(field.numbers))}, "
        f"with a cutoff of {field.potential.cutoff:g} Angstrom. Link with {name}.o and -lm."
    )
    interface = files(__package__).joinpath("equifuse_field.h").read_text(encoding="ascii")
    comment = textwrap.fill(summary, 116, initial_indent="/* ", subsequent_indent="   ")
    return f"""\
{comment} */

{interface}
#ifdef __cplusplus
extern "C" const equifuse_field {name}_field;
#else
extern const equifuse_field {name}_field;
#endif
"""
