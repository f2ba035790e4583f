"""The kernel cache on disk: one file for each plan or compiled routine. It can be deleted at any time.

There are no locks. Writes are atomic, and a file is used only if this user alone could have written it and its
checksum, which covers its name, is right.
"""

from __future__ import annotations

import gc
import hashlib
import itertools
import os
import random
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LIMIT = int(os.environ.get("EQUIFUSE_CACHE_MB", "256")) << 20
_BLOCK = 16 << 10  # The least that a file counts for, which also bounds their number.
_WRITES_PER_TRIM = 256
_writes = itertools.count(random.SystemRandom().randrange(_WRITES_PER_TRIM))  # Short processes take their turn too.
_SUFFIX = ".kernel"
_CHECKSUM = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("EQUIFUSE_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs  # Here, so that the GPU checks run where only PyTorch's own stack is installed.

    return platformdirs.user_cache_path("equifuse")


def entries() -> list[Path]:
    """The cache's files, those that a killed writer left half done included."""
    return sorted(folder().glob(f"*{_SUFFIX}"))


def clear() -> None:
    for path in entries():
        path.unlink(missing_ok=True)


def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under ``name``, which must identify everything that it depends on; else build and store it."""
    path = folder() / (name + _SUFFIX)
    with suppress(OSError), path.open("rb") as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, code = file.read(_CHECKSUM), file.read()
            if checksum == _checksum(name, code):
                return code
    with _no_collections():
        code = build()
    with suppress(OSError):  # A read-only or full cache only costs the next process a rebuild.
        _write(path, _checksum(name, code) + code)
        if next(_writes) % _WRITES_PER_TRIM == 0:
            _trim()
    return code


@contextmanager
def _no_collections() -> Iterator[None]:
    """Pause the garbage collector. A build makes millions of live objects, and searching them doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _trim() -> None:
    """Delete what was used longest ago, down to the limit."""
    files = []
    for path in entries():
        with suppress(FileNotFoundError):  # Another process may be doing the same.
            status = path.stat()
            files.append((max(status.st_atime, status.st_mtime), max(status.st_size, _BLOCK), path))
    excess = sum(size for _, size, _ in files) - LIMIT
    for _, size, path in sorted(files):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(suffix=_SUFFIX, prefix="partial-", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
