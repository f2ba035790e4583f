"""Compiles code through LLVM and the kernel cache, and loads it into this process."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
from llvmlite import ir

from equifuse.backends import cache as disk
from equifuse.backends.cpu import sources
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.target import Target, Tile, this_processor

_SILENT_SECONDS = 5
_LOCK = threading.Lock()

if hasattr(os, "register_at_fork"):  # A child must not inherit the lock, or LLVM, in the middle of a build.
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


@dataclass(eq=False)
class Loaded:
    """Code that can be called for as long as this object lives. What was loaded together is freed together."""

    address: int
    engine: llvm.ExecutionEngine


_LOADED: WeakValueDictionary[tuple[Code, Tile], Loaded] = WeakValueDictionary()


def load(codes: Sequence[Code], tile: Tile) -> list[Loaded]:
    """Each code in this process's memory. What is not there yet comes from the kernel cache, or is built."""
    with _LOCK:
        found = {code: _LOADED.get((code, tile)) for code in codes}
        missing = {code: name_of(type(code).__module__, code, tile) for code in codes if found[code] is None}
        if missing:  # The engine owns its machine.
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(this_processor()))
            for binary in _binaries(missing, tile):
                engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
            engine.finalize_object()
            for code, name in missing.items():
                found[code] = _LOADED[code, tile] = Loaded(engine.get_function_address(name), engine)
    return [loaded for code in codes if (loaded := found[code])]


def _binaries(names: dict[Code, str], tile: Tile) -> Iterator[bytes]:
    """The object file of each code. If building them takes long, it logs one warning that says so."""
    patience = time.monotonic() + _SILENT_SECONDS
    for done, (code, name) in enumerate(names.items()):
        if time.monotonic() > patience:
            patience = math.inf
            message = "equifuse is building a large kernel: %d of %d routines are done. They are kept in %s."
            logging.getLogger("equifuse").warning(message, done, len(names), disk.folder())
        yield disk.fetch(name, partial(build, code, tile, name))


def name_of(module: str, *description: object) -> str:
    """A name in the kernel cache for what this module makes of a description. It covers the module's source too."""
    return "k" + hashlib.sha256(repr((description, _generator(module))).encode()).hexdigest()[:40]


def build(code: Code, tile: Tile, name: str) -> bytes:
    """Compile one code to an object file, in which its function has this name."""
    source = ir.Module()
    source.triple = tile.target.triple
    code.define(source, name, tile)
    return _compiled(str(source), _machine(tile.target))


def object_file(source: str, target: Target, functions: Sequence[str]) -> bytes:
    """Compile LLVM text to an object file for a linker. Only these functions can be seen from outside."""
    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmparser()  # For the instructions that ask what the processor has.
        return _compiled(source, _new_machine(target, reloc="pic", codemodel="small", jit=False), functions)


def _compiled(source: str, machine: llvm.TargetMachine, only: Sequence[str] = ()) -> bytes:
    with llvm.parse_assembly(source, llvm.create_context()) as module:
        if only:
            for function in module.functions:
                if not function.is_declaration and function.name not in only:
                    function.linkage = "internal"
        # The code is emitted as it should run, so the only pass promotes variables to registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
        return machine.emit_object(module)


def _generator(module: str) -> str:
    """Identifies the source of a module that generates code, and the LLVM that compiles it."""
    return f"{module} {sources.digest(module, __name__)} {llvm.llvm_version_info}"


def _new_machine(target: Target, jit: bool = True, **options: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, jit=jit, **options)


_machine = cache(_new_machine)
