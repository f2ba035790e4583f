"""The kernel cache never blocks, never runs code that it cannot vouch for, and never fails a call."""

import errno
import gc
import os
import re
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from equifuse.backends import cache
from equifuse.backends.cpu import jit, sources
from equifuse.backends.cpu.codegen.moves import Clear
from equifuse.backends.cpu.codegen.sweeps import Zip
from equifuse.backends.cpu.tables import tables_for
from equifuse.backends.cpu.target import Tile, this_processor


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIFUSE_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_code_is_built_once_and_kept_private(folder):
    assert cache.fetch("a", lambda: b"first") == b"first"
    assert cache.fetch("a", lambda: b"second") == b"first"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *cache.entries())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"first", b"frost")),
        lambda path: path.with_stem("b").replace(path),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), path.mkdir()),
    ],
    ids=["empty", "cut short", "altered", "another's name", "writable by others", "a folder"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.fetch("a", lambda: b"first")
    cache.fetch("b", lambda: b"other")
    damage(cache.entries()[0])
    assert cache.fetch("a", lambda: b"rebuilt") == b"rebuilt"


def test_another_users_entry_is_not_run(folder, monkeypatch):
    cache.fetch("a", lambda: b"first")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.fetch("a", lambda: b"rebuilt") == b"rebuilt"


@pytest.mark.parametrize(("call", "code"), [("os.replace", errno.ENOSPC), ("tempfile.mkstemp", errno.EROFS)])
def test_a_full_or_read_only_cache_costs_only_time(folder, monkeypatch, call, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(call, fail)
    assert cache.fetch("a", lambda: b"built") == b"built"
    assert cache.entries() == []


def test_what_was_used_longest_ago_makes_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 350_000)
    monkeypatch.setattr(cache, "_WRITES_PER_TRIM", 1)
    for number, name in enumerate("abcde"):
        cache.fetch(name, lambda: bytes(100_000))
        os.utime(folder / f"{name}.kernel", (number, number))
    assert [path.stem for path in cache.entries()] == ["c", "d", "e"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_code_that_nothing_holds_is_unloaded():
    def is_executable(address):
        mappings = [line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [[int(end, 16) for end in span.split("-")] for span, rights in mappings if "x" in rights]
        return any(start <= address < end for start, end in spans)

    held = jit.load([Zip(211, 2, undo=True)], Tile(this_processor(), 4))
    address = held[0].address
    assert is_executable(address)
    held.clear()
    gc.collect()
    assert not is_executable(address)


def test_a_long_build_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(jit, "_SILENT_SECONDS", -1)
    jit.load([Zip(copies, 2, undo=True) for copies in (301, 302, 303)], Tile(this_processor(), 4))
    assert ["0 of 3 routines" in message for message in caplog.messages] == [True]


def test_clearing_leaves_other_files(folder):
    cache.fetch("a", lambda: b"first")
    (folder / "notes.txt").write_text("mine")
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_processors_and_versions_do_not_share_entries(folder, monkeypatch):
    tile = Tile(this_processor(), 4)
    for number, other in enumerate([tile, replace(tile, target=replace(this_processor(), features=""))] * 2):
        monkeypatch.setattr(jit, "_LOADED", {})
        monkeypatch.setattr(jit, "_generator", lambda _, version=number // 2: f"test version {version}")
        jit.load([Clear()], other)
    assert len(cache.entries()) == 4


WORKER = """
import os, signal, sys, torch
from equifuse.backends import cpu, torch as interpreter
from equifuse.backends.cpu import jit
from tests.backends.random_programs import random_program, random_tensors
program = random_program(1, steps=4)
tensors = random_tensors(program, (40,), 0)

def work():
    torch.set_num_threads(1)
    torch.testing.assert_close(cpu.kernel_for(program, tensors[0].dtype)(tensors), interpreter.run(program, tensors))

children = []
for number in range(8):
    if not (child := os.fork()):
        if number == 0:
            os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        work()
        os._exit(0)
    children.append(child)
    if number == 0:
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))
jit.build = sys.exit  # Everything must now come from the cache.
work()
"""


def test_eight_processes_start_on_an_empty_cache_and_one_is_killed_while_writing(folder, pytestconfig):
    command = [sys.executable, "-c", WORKER]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [str(-signal.SIGKILL), *"0000000"]
    assert sum(path.name.startswith("partial-") for path in cache.entries()) == 1


def test_an_edit_changes_the_digests_of_just_the_modules_that_import_it(monkeypatch):
    planners, routine = tables_for.__module__, Clear.__module__

    def digests(edited):
        monkeypatch.setattr(sources, "_text", lambda module: read(module) + "# More." * (module == edited))
        return [sources.digest.__wrapped__(module) for module in (planners, routine)]

    def changes(edited):
        return [a != b for a, b in zip(digests(None), digests(f"equifuse.{edited}"), strict=True)]

    read = sources._text
    assert changes("backends.cpu.codegen.emit") == changes("backends.cpu.codegen.shuffles") == [True, True]
    assert changes("program.view") == changes("backends.cpu.codegen.mathlib") == [True, False]
    assert changes("backends.cpu.kernel") == [False, False]


def test_generators_import_only_in_the_way_that_the_digest_follows():
    package = Path(sources.__file__).parents[2]
    for path in [*(package / "backends").rglob("*.py"), *(package / "program").glob("*.py")]:
        assert not re.search(r"^ *(import equifuse|from \.)", path.read_text(), re.MULTILINE), path
