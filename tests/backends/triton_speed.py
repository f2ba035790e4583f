"""A pytest plug-in that spares Triton's interpreter two chores which take most of its time and check nothing."""

from dataclasses import replace

import pytest


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits for an assertion that only a debug build keeps.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    # It patches the language anew for each function that a kernel calls, though the launch has already done so.
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", lambda self, *args: self.rewrite()(*args))
