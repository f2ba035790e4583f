"""Compiles code through LLVM and the kernel cache, and loads it into this process."""

from __future__ import annotations

import hashlib
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from equifuse.backends import cache as disk
from equifuse.backends.cpu.codegen.driver import Code
from equifuse.backends.cpu.target import Target, Tile, host

_LOCK = threading.Lock()
_ADDRESSES: dict[tuple[Code, Tile], int] = {}

if hasattr(os, "register_at_fork"):  # A child must not inherit the lock, or LLVM, in the middle of a build.
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


def address(code: Code, tile: Tile) -> int:
    """Where the code can be called, for as long as the process lives."""
    if (known := _ADDRESSES.get((code, tile))) is not None:
        return known
    with _LOCK:
        if (code, tile) not in _ADDRESSES:
            name = "k" + hashlib.sha256(repr((code, tile, _generator())).encode()).hexdigest()[:40]
            binary = disk.fetch(name, lambda: build(code, tile, name))
            _engine().add_object_file(llvm.ObjectFileRef.from_data(binary))
            _engine().finalize_object()
            _ADDRESSES[code, tile] = _engine().get_function_address(name)
        return _ADDRESSES[code, tile]


def build(code: Code, tile: Tile, name: str) -> bytes:
    """An object file. The code is emitted as it should run, so only variables need promoting to registers."""
    source = ir.Module()
    source.triple = tile.target.triple
    code.define(source, name, tile)
    machine, context = _machine(tile.target), llvm.create_context()
    with llvm.parse_assembly(str(source), context) as module:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
        return machine.emit_object(module)


@cache
def _generator() -> str:
    """Identifies everything that turns a description into code."""
    package = Path(__file__).parents[2]
    sources = [*sorted((package / "backends" / "cpu").rglob("*.py")), package / "program" / "functions.py"]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest() + str(llvm.llvm_version_info)


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host()))  # The engine owns its machine.
