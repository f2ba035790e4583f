"""Makes shared libraries with the system's compilers."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path


def compiler(variable: str, default: str) -> list[str]:
    """The command in an environment variable such as ``CXX``, or else the default."""
    command = shlex.split(os.environ.get(variable) or default)
    if not shutil.which(command[0]):
        raise ValueError(f"The compiler {command[0]} is not installed. The variable {variable} can name another.")
    return command


def shared_library(command: Sequence[str | Path]) -> bytes:
    """Run a compiler's command, which lacks only its output."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so")
        words = [*map(str, command), "-shared", "-fPIC", "-o", str(output)]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"This failed: {shlex.join(words)}\n{done.stderr[:4000]}")
        return output.read_bytes()


def install(library: bytes, path: Path) -> None:
    """Replace a file in one move. Writing into it would crash a job that has the old library open."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        written = Path(folder, path.name)
        written.write_bytes(library)
        written.replace(path)
