"""The numbers and structs of C, in generated code."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from functools import reduce
from typing import Any

from llvmlite import ir

from equifuse.backends.cpu.codegen.emit import I32, I64, Flag, Function, Int, Pointer, Real, Register

_DOUBLE = ir.DoubleType()


class Double(Register):
    """One float64. No product fuses with a sum, so an expression gives the same bits wherever it is emitted."""

    @classmethod
    def of(cls, f: Function, x: float | Int | Real) -> Double:
        if isinstance(x, Int):
            return cls(f, f.builder.sitofp(x.value, _DOUBLE))
        return cls(f, f.builder.fpext(x.value, _DOUBLE) if isinstance(x, Real) else _DOUBLE(float(x)))

    def __add__(self, other: Double | float) -> Double:
        return self.binary("fadd", other)

    def __sub__(self, other: Double | float) -> Double:
        return self.binary("fsub", other)

    def __mul__(self, other: Double | float) -> Double:
        return self.binary("fmul", other)

    def __truediv__(self, other: Double | float) -> Double:
        return self.binary("fdiv", other)

    def compare(self, relation: str, other: Double | float) -> Flag:
        """No relation holds for NaN."""
        return Flag(self.f, self.f.builder.fcmp_ordered(relation, self.value, self.operand(other)))

    def is_finite(self) -> Flag:
        return self.intrinsic("fabs").compare("<", float("inf"))

    def truncated(self) -> Int:
        return Int(self.f, self.f.call("llvm.fptosi.sat.i64.f64", I64, self))

    def rounded(self) -> Real:
        """To the network's precision."""
        return Real(self.f, self.f.builder.fptrunc(self.value, self.f.real))


class Doubles:
    """An array of float64."""

    def __init__(self, start: Pointer) -> None:
        self.start = start

    def __getitem__(self, index: Int | int) -> Double:
        return Double(self.start.f, (self.start + index * 8).read(_DOUBLE))

    def __setitem__(self, index: Int | int, x: Double) -> None:
        (self.start + index * 8).store(x)


class Reals:
    """An array in the network's precision, which is read and written in float64."""

    def __init__(self, start: Pointer) -> None:
        self.start, self.size = start, start.f.tile.itemsize

    def __getitem__(self, index: Int | int) -> Double:
        return Double.of(self.start.f, (self.start + index * self.size).scalar())

    def __setitem__(self, index: Int | int, x: Double) -> None:
        (self.start + index * self.size).store(x.rounded())


class Int32s:
    """An array of int32, which is read and written in int64."""

    def __init__(self, start: Pointer) -> None:
        self.start, self.f = start, start.f

    def __getitem__(self, index: Int | int) -> Int:
        return Int(self.f, self.f.builder.sext((self.start + index * 4).read(I32), I64))

    def __setitem__(self, index: Int | int, x: Int) -> None:
        (self.start + index * 4).store(Register(self.f, self.f.builder.trunc(x.value, I32)))


class Struct:
    """The fields of a ``ctypes.Structure`` that lies at ``start``. An array in it is given by its address."""

    start: Pointer
    kind: Any

    def __init__(self, start: Pointer, kind: type[ctypes.Structure]) -> None:
        vars(self).update(start=start, kind=kind)

    def __getattr__(self, name: str) -> Any:
        place, kind = self._place(name), dict(self.kind._fields_)[name]
        if kind is ctypes.c_double:
            return Doubles(place)[0]
        if kind is ctypes.c_int64:
            return place[0]
        if kind is ctypes.c_void_p:
            return place[0].pointer()
        return Struct(place, kind) if issubclass(kind, ctypes.Structure) else place

    def __setattr__(self, name: str, x: Register | int) -> None:
        self._place(name).store(x if isinstance(x, Register) else self.start.f.integer(x))

    def _place(self, name: str) -> Pointer:
        return self.start + getattr(self.kind, name).offset


def triple(array: Doubles | Reals, row: Int | int) -> list[Double]:
    """A row of an array of shape ``(rows, 3)``."""
    return [array[row * 3 + axis] for axis in range(3)]


def dot(a: Iterable[Double], b: Iterable[Double | float]) -> Double:
    return reduce(Double.__add__, (x * y for x, y in zip(a, b, strict=True)))


def all_of(*flags: Flag) -> Flag:
    return reduce(Flag.__and__, flags)


def any_of(*flags: Flag) -> Flag:
    return reduce(Flag.__or__, flags)


def is_given(pointer: Pointer) -> Flag:
    return pointer.address().compare("!=", 0)


def is_null(pointer: Pointer) -> Flag:
    return pointer.address().compare("==", 0)
