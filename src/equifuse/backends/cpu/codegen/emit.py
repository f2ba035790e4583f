"""A thin typed layer over llvmlite's builder, so that code generation reads like the loops it emits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from llvmlite import ir

from equifuse.backends.cpu.target import Tile

I32, I64, POINTER, VOID = ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()

T = TypeVar("T", bound="Register")


class Register:
    """A value that the generated code computes. Operators on it emit instructions into the function ``f``."""

    def __init__(self, f: Function, value: ir.Value) -> None:
        self.f, self.value = f, value

    def operand(self, other: Register | float) -> ir.Value:
        """Another value as LLVM takes it. A Python number becomes a constant of this value's type."""
        if isinstance(other, Register):
            return other.value
        kind = self.value.type
        if isinstance(kind, ir.VectorType):
            return _Splat(kind, other)
        return kind(+other)  # + makes an enum a number.

    def binary(self: T, operation: str, other: Register | float, *flags: str) -> T:
        """Emit the builder's instruction of this name."""
        instruction = getattr(self.f.builder, operation)
        return type(self)(self.f, instruction(self.value, self.operand(other), flags=flags))

    def intrinsic(self: T, name: str, *others: Register | float) -> T:
        """Call the LLVM intrinsic of this name, whose operands and result all have this value's type."""
        kind = self.value.type
        result = self.f.call(f"llvm.{name}.{_mangle(kind)}", kind, self, *map(self.operand, others))
        return type(self)(self.f, result)


class Flag(Register):
    """A boolean, or a vector of booleans."""

    def __and__(self, other: Flag) -> Flag:
        return self.binary("and_", other)

    def __or__(self, other: Flag) -> Flag:
        return self.binary("or_", other)

    def __invert__(self) -> Flag:
        return self.binary("xor", 1)

    def select(self, yes: T | float, no: T | float, like: T) -> T:
        """``yes if self else no``. Python numbers get the type of ``like``."""
        return type(like)(self.f, self.f.builder.select(self.value, like.operand(yes), like.operand(no)))


class Int(Register):
    """A 64-bit integer, or a vector of integers as wide as the reals."""

    def __add__(self, other: Int | int) -> Int:
        return self.binary("add", other)

    def __sub__(self, other: Int | int) -> Int:
        return self.binary("sub", other)

    def __mul__(self, other: Int | int) -> Int:
        return self.binary("mul", other)

    def __floordiv__(self, other: Int | int) -> Int:
        return self.binary("sdiv", other)

    def __mod__(self, other: Int | int) -> Int:
        return self.binary("srem", other)

    def min(self, other: Int | int) -> Int:
        return self.intrinsic("smin", other)

    def max(self, other: Int | int) -> Int:
        return self.intrinsic("smax", other)

    def units(self, unit: Int | int) -> Int:
        """How many of this size it takes to cover it."""
        return (self + unit - 1) // unit

    def aligned(self, unit: int) -> Int:
        """Rounded up to a multiple of a power of two."""
        return (self + (unit - 1)).binary("and_", -unit)

    def compare(self, relation: str, other: Int | int) -> Flag:
        return Flag(self.f, self.f.builder.icmp_signed(relation, self.value, self.operand(other)))

    def pointer(self) -> Pointer:
        return Pointer(self.f, self.f.builder.inttoptr(self.value, POINTER))

    def as_real(self) -> Real:
        """The same bits."""
        return Real(self.f, self.f.builder.bitcast(self.value, self.f.vector))


class Real(Register):
    """A vector of reals, or one real. A product and a sum may fuse; nothing is reordered."""

    def __add__(self, other: Real | float) -> Real:
        return self.binary("fadd", other, "contract")

    def __sub__(self, other: Real | float) -> Real:
        return self.binary("fsub", other, "contract")

    def __mul__(self, other: Real | float) -> Real:
        return self.binary("fmul", other, "contract")

    def __truediv__(self, other: Real | float) -> Real:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Real:
        return self.f.constant(other) / self

    def __neg__(self) -> Real:
        return Real(self.f, self.f.builder.fneg(self.value))

    def __abs__(self) -> Real:
        return self.intrinsic("fabs")

    def where(self, relation: str, bound: float, yes: Real | float, no: Real | float) -> Real:
        """``yes if self <relation> bound else no``. No relation holds for NaN."""
        holds = Flag(self.f, self.f.builder.fcmp_ordered(relation, self.value, self.operand(bound)))
        return holds.select(yes, no, like=self)

    def any_above(self, bound: float) -> Flag:
        """Whether some lane is greater."""
        above = self.f.builder.fcmp_ordered(">", self.value, self.operand(bound))
        return Flag(self.f, self.f.call(f"llvm.vector.reduce.or.{_mangle(above.type)}", ir.IntType(1), above))

    def differs(self, number: float) -> Flag:
        return Flag(self.f, self.f.builder.fcmp_unordered("!=", self.value, self.operand(number)))

    def clamp(self, low: float, high: float) -> Real:
        raised = self.where("<", low, low, self)
        return raised.where(">", high, high, raised)

    def shuffle(self, other: Real, lanes: Sequence[int]) -> Real:
        """The chosen lanes of this vector followed by the other."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Real(self.f, self.f.builder.shuffle_vector(self.value, other.value, mask))

    def lane(self, number: int) -> Real:
        return Real(self.f, self.f.builder.extract_element(self.value, I32(number)))

    def sum(self) -> Real:
        """The sum of the lanes, as one real."""
        x, lanes = self, self.f.tile.lanes
        for step in range(1, lanes.bit_length()):
            x += x.shuffle(x, [lane ^ (lanes >> step) for lane in range(lanes)])
        return x.lane(0)

    def as_int(self) -> Int:
        """The same bits."""
        return Int(self.f, self.f.builder.bitcast(self.value, self.f.bits))


class Pointer(Register):
    """An address. Offsets count bytes, and nothing is assumed about alignment."""

    def __add__(self, offset: Int | int) -> Pointer:
        index = offset.value if isinstance(offset, Int) else I64(offset)
        return Pointer(self.f, self.f.builder.gep(self.value, [index], source_etype=ir.IntType(8)))

    def __getitem__(self, index: Int | int) -> Int:
        """The word at this index of a table of 64-bit integers."""
        return Int(self.f, (self + index * 8).read(I64))

    def __setitem__(self, index: Int | int, word: Int | int) -> None:
        (self + index * 8).store(self.f.integer(word))

    def address(self) -> Int:
        return Int(self.f, self.f.builder.ptrtoint(self.value, I64))

    def read(self, kind: ir.Type) -> ir.Value:
        return self.f.builder.load(self.value, typ=kind, align=1)

    def load(self, lanes: int | None = None) -> Real:
        """A vector. If ``lanes`` is given, memory past that many numbers is not touched."""
        f = self.f
        if lanes is None or lanes == f.tile.lanes:
            return Real(f, self.read(f.vector))
        if lanes.bit_count() == 1:  # A narrower vector needs no mask, which some processors are slow to follow.
            short = Real(f, self.read(ir.VectorType(f.real, lanes)))
            zeros = Real(f, ir.Constant(short.value.type, None))
            return short.shuffle(zeros, [min(lane, lanes) for lane in range(f.tile.lanes)])
        name = f"llvm.masked.load.{_mangle(f.vector)}.p0"
        return Real(f, f.call(name, f.vector, self, I32(1), f.mask(lanes), f.constant(0.0)))

    def store(self, x: Register, lanes: int | None = None) -> None:
        """Store a value. If ``lanes`` is given, only that many numbers of a vector are written."""
        f = self.f
        if lanes is None or lanes == f.tile.lanes:
            f.builder.store(x.value, self.value, align=1)
        elif isinstance(x, Real) and (lanes.bit_count() == 1 or f.tile.target.vector_bytes < 64):
            first = 0  # Before AVX-512, a store under a mask can take as long as twenty plain ones.
            while first < lanes:
                count = 2 ** ((lanes - first).bit_length() - 1)
                narrow = x.shuffle(x, range(first, first + count))
                f.builder.store(narrow.value, (self + first * f.tile.itemsize).value, align=1)
                first += count
        else:
            f.call(f"llvm.masked.store.{_mangle(f.vector)}.p0", VOID, x, self, I32(1), f.mask(lanes))

    def scalar(self) -> Real:
        return Real(self.f, self.read(self.f.real))

    def splat(self) -> Real:
        """The real at this address, in every lane."""
        return self.f.spread(self.scalar())

    def prefetch(self, level: int = 2) -> None:
        """Fetch this address into the cache of this level. Any address is safe."""
        self.f.call("llvm.prefetch.p0", VOID, self, I32(0), I32(4 - level), I32(1))

    def clear(self, size: Int) -> None:
        """Zero this many bytes."""
        self.f.call("llvm.memset.p0.i64", VOID, self, ir.IntType(8)(0), size, ir.IntType(1)(0))

    def invoke(self, *args: Register) -> None:
        """Call the function at this address."""
        self._call(VOID, args)

    def result(self, *args: Register) -> Int:
        """Call the function at this address, and give the integer that it returns."""
        return Int(self.f, self._call(I64, args))

    def _call(self, result: ir.Type, args: Sequence[Register]) -> ir.Value:
        values = [arg.value for arg in args]
        kind = ir.PointerType(ir.FunctionType(result, [value.type for value in values]))
        return self.f.builder.call(self.f.builder.inttoptr(self.address().value, kind), values)


class Variable(Generic[T]):
    """A mutable local. The compiler keeps it in a register."""

    def __init__(self, initial: T) -> None:
        self.initial = initial
        with initial.f.builder.goto_entry_block():
            self.slot = initial.f.builder.alloca(initial.value.type)
        self.slot.type = POINTER  # Older versions of llvmlite would spell a pointer to a pointer wrongly.
        self.set(initial)

    def get(self) -> T:
        return type(self.initial)(self.initial.f, self.initial.f.builder.load(self.slot, typ=self.initial.value.type))

    def set(self, x: T) -> None:
        self.initial.f.builder.store(x.value, self.slot)


class Function:
    """A function under construction, whose vectors are those of ``tile``.

    ``signature`` has a ``p`` for each pointer and an ``i`` for each integer. If it ``returns``, it returns an integer.
    """

    def __init__(self, module: ir.Module, name: str, signature: str, tile: Tile, returns: bool = False) -> None:
        self.tile = tile
        self.real = ir.FloatType() if tile.itemsize == 4 else ir.DoubleType()
        self.vector = ir.VectorType(self.real, tile.lanes)
        self.bits = ir.VectorType(ir.IntType(8 * tile.itemsize), tile.lanes)
        kinds = [POINTER if letter == "p" else I64 for letter in signature]
        self.function = ir.Function(module, ir.FunctionType(I64 if returns else VOID, kinds), name)
        self.function.attributes.add("nounwind")
        self.args: list[Any] = [(Pointer if x.type is POINTER else Int)(self, x) for x in self.function.args]
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        body = self.builder.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def finish(self, result: Int | None = None) -> Pointer:
        """End the function, and give its address."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.value)
        return Pointer(self, self.function)

    def words(self, count: Int | int) -> Pointer:
        """Room on the stack. Ask for a count that is known only at run time outside all loops."""
        if isinstance(count, Int):
            room = self.builder.alloca(I64, count.value)
        else:
            with self.builder.goto_entry_block():
                room = self.builder.alloca(I64, count)
        room.type = POINTER
        return Pointer(self, room)

    def constant(self, number: float) -> Real:
        return Real(self, _Splat(self.vector, float(number)))

    def integer(self, number: Int | int) -> Int:
        return number if isinstance(number, Int) else Int(self, I64(+number))

    def mask(self, lanes: int) -> ir.Value:
        """A constant that is true in this many first lanes."""
        kind = ir.VectorType(ir.IntType(1), self.tile.lanes)
        return ir.Constant(kind, [int(i < lanes) for i in range(self.tile.lanes)])

    def lanes_below(self, count: Int) -> Flag:
        """The same mask, for a count that is known only at run time."""
        bound = self.spread(Register(self, self.builder.sitofp(count.value, self.real)))
        lanes = ir.Constant(self.vector, list(map(float, range(self.tile.lanes))))
        return Flag(self, self.builder.fcmp_ordered("<", lanes, bound.value))

    def spread(self, number: Register) -> Real:
        """One real, in every lane."""
        first = Real(self, self.builder.insert_element(ir.Constant(self.vector, None), number.value, I32(0)))
        return first.shuffle(first, [0] * self.tile.lanes)

    def call(self, name: str, result: ir.Type, *args: Register | ir.Value) -> ir.Value:
        """Call an intrinsic, or a function of the C library. The first call declares it."""
        values = [arg.value if isinstance(arg, Register) else arg for arg in args]
        module = self.builder.module
        callee = module.globals.get(name)
        if callee is None:
            callee = ir.Function(module, ir.FunctionType(result, [x.type for x in values]), name)
        return self.builder.call(callee, values)

    def range(self, stop: Int | int, start: Int | int = 0, step: Int | int | Callable[[], Int] = 1) -> Iterator[Int]:
        """A run-time loop: the body of the ``for`` statement is emitted once. The body may decide the step."""
        builder, index = self.builder, Variable(self.integer(start))
        body, end = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(index.get().compare("<", stop).value, body, end)
        builder.position_at_end(body)
        current = index.get()
        yield current
        following = current + (step() if callable(step) else step)
        index.set(following)
        builder.cbranch(following.compare("<", stop).value, body, end)
        builder.position_at_end(end)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Flag]) -> Iterator[None]:
        """A run-time ``while`` loop around the body of the ``with`` statement."""
        body, end = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(end)

    @contextmanager
    def when(self, condition: Flag) -> Iterator[None]:
        """A run-time ``if`` around the body of the ``with`` statement."""
        with self.builder.if_then(condition.value):
            yield


class _Splat(ir.Value):
    """A constant vector, spelled once and not lane by lane."""

    def __init__(self, kind: ir.VectorType, number: float) -> None:
        self.type, self.text = kind, f"splat ({kind.element(number)})"

    def get_reference(self) -> str:
        return self.text


def _mangle(kind: ir.Type) -> str:
    """A type as the names of intrinsics spell it, such as ``v8f32``."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
