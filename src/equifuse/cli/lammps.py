"""The command ``equifuse lammps``."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from equifuse.cli.mistakes import mistakes


def lammps(
    model: Annotated[Path, typer.Argument(help="A model's file, as the calculator takes it.", show_default=False)],
    output: Annotated[
        Path, typer.Argument(help="The .so file to write. The plugin goes beside it.", show_default=False)
    ],
    elements: Annotated[
        str | None, typer.Option(metavar="Mg,O", help="The element of each atom type. By default, the structure's.")
    ] = None,
    structure: Annotated[
        Path | None, typer.Option(help="A file that ASE reads. It is also written as OUTPUT's name with .data.")
    ] = None,
    info: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An input for the whole structure, such as charge=1.")
    ] = None,
    head: Annotated[str | None, typer.Option(help="The head or modality, if there are several.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="float32|float64", help="[default: float32]")] = None,
    tolerance: Annotated[float | None, typer.Option(help="The radial tables' relative error; 0 for none.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An option of the calculator for this kind of model.")
    ] = None,
    lone_atoms_at_zero: Annotated[
        bool, typer.Option("--lone-atoms-at-zero", help="Count energies from those of lone atoms, for fix gcmc.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(help="sse2, avx2, avx512, neon or native.  [default: avx2,avx512]")
    ] = None,
    lmp: Annotated[str, typer.Option(help="The LAMMPS program to build the plugin for.")] = "lmp",
    headers: Annotated[Path | None, typer.Option(help="That LAMMPS's source, or where its C++ headers are.")] = None,
    download_headers: Annotated[
        bool, typer.Option("--download-headers", help="Take them from the lammps package on PyPI instead.")
    ] = False,
    into_source: Annotated[
        Path | None, typer.Option(help="Build no plugin, but copy the pair style into this source of LAMMPS.")
    ] = None,
    no_plugin: Annotated[bool, typer.Option("--no-plugin", help="Only compile the model.")] = False,
) -> None:
    """Compile a force field for LAMMPS, build the plugin that runs it, and print the lines that load both."""
    with mistakes(as_json=False):
        from equifuse.lammps import build_plugin, compile_model, copy_source, script
        from equifuse.lammps.models import checked_path

        atoms = structure and _read(structure)
        types = _types(elements, atoms)
        lines = script.model_lines(checked_path(output), types)
        if not model.is_file():
            raise ValueError(f"There is no model file {model}.")
        settings, options = _by_name("--info", info), _by_name("--option", option)
        data = output.with_suffix(".data")
        if structure and data.resolve() == structure.resolve():
            raise ValueError(f"{data} would be overwritten. Give the compiled model another name.")

        plugin = None
        if into_source:
            copy_source(into_source)
            print(f"The pair style is now in {into_source}. Build that LAMMPS again.")
        elif not no_plugin:
            plugin = build_plugin(output.parent, lmp, headers, download_headers)
        known = [symbol for symbol in types if symbol != "NULL"]
        options |= {"info": settings, "dtype": dtype, "head": head, "tolerance": tolerance, "target": target}
        compile_model(model, output, known, atoms, lone_atoms_at_zero=lone_atoms_at_zero, **options)
        if atoms:
            lines = script.write_data(data, atoms, types) + lines
        if plugin:
            lines.insert(0, script.plugin_line(plugin))
    print("\n".join(lines))


def _read(path: Path) -> Any:
    from ase.io import read

    atoms: Any = read(path.absolute(), do_not_split_by_at_sign=True)
    for symbol, indices in atoms.symbols.indices().items():
        if len(set(atoms.get_masses()[indices])) > 1:
            raise ValueError(
                f"The atoms of {symbol} in {path} differ in mass, but an atom type has only one. Write a data file "
                f"with a type for each isotope, and name {symbol} for each of them in --elements."
            )
    return atoms


def _types(elements: str | None, atoms: Any) -> list[str]:
    """The element of each atom type."""
    from equifuse.structures.elements import atomic_number

    present = list(dict.fromkeys(atoms.symbols)) if atoms else []
    types = elements.replace(",", " ").split() if elements else present
    if not types:
        raise ValueError("Name the element of each atom type, as in --elements Mg,O, or give a --structure.")
    for symbol in types:
        if symbol != "NULL" or atoms:
            atomic_number(symbol)
    if atoms and (len(set(types)) < len(types) or not set(present) <= set(types)):
        raise ValueError(
            f"With --structure, --elements must name each of {', '.join(present)} once, but got {elements}."
        )
    return types


def _by_name(flag: str, entries: list[str] | None) -> dict[str, Any]:
    values = {}
    for entry in entries or ():
        name, equals, text = entry.partition("=")
        if not equals:
            raise ValueError(f"{flag} takes NAME=VALUE, but got {entry!r}.")
        values[name] = _number_or_text(text)
    return values


def _number_or_text(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text
