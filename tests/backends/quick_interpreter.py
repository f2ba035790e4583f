"""Spares Triton's interpreter the bookkeeping that takes most of its time and checks nothing."""

import functools
from dataclasses import replace

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from equifuse.backends.triton import routines, tuning

_INTEGERS = ("int32", "int64")
_TYPES = {np.dtype(np.int32): tl.int32, np.dtype(np.int64): tl.int64, np.dtype(bool): tl.int1}
_OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "lt": np.less, "gt": np.greater, "eq": np.equal}
_OPERATORS["radd"] = np.add


def install():
    """For the rest of this process, which must then build no kernel for a GPU."""
    # It pays by the operation, whatever its size. The emulator runs the real sizes.
    tuning.BLOCK, tuning.PARTS = 2048, 2
    routines.BLOCK, routines.PARTS = tl.constexpr(tuning.BLOCK), tl.constexpr(tuning.PARTS)
    if not triton.__version__.startswith("3.6."):
        return
    # It repeats each integer operation in 64 bits for an assertion that only a debug build keeps.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches the language anew at each launch, and again for each function that the kernel calls.
    interpreter._patch_lang(install)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    # It parses each function again to make tensors of the numbers that it assigns. Generated functions assign none.
    rewrite = interpreter.InterpretedFunction.rewrite
    interpreter.InterpretedFunction.rewrite = lambda x: x.fn if x.fn.__code__.co_filename[0] == "<" else rewrite(x)
    _remember_types()
    tl.load, tl.store, tl.tensor.__getitem__ = _load, _store, _with_new_axes
    for name, operation in _OPERATORS.items():
        setattr(tl.tensor, f"__{name}__", _quick(getattr(tl.tensor, f"__{name}__"), operation))


def _remember_types():
    """It derives each value's type, shape and NumPy dtype anew, and compares shapes slowly."""
    blocks, shapes, tensors, dtypes = {}, {}, {}, {}
    init_block, init_tensor, equal = tl.block_type.__init__, tl.tensor.__init__, tl.tuple.__eq__
    numpy_dtype = interpreter._get_np_dtype

    def block(self, element, shape):
        if (key := (element.name, *shape)) not in blocks:
            init_block(self, element, shape)
            self.shape = shapes.setdefault(key[1:], self.shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def tensor(self, handle, kind):
        if kind.name not in tensors:
            init_tensor(self, None, kind)
            tensors[kind.name] = vars(self)
        self.__dict__ = {**tensors[kind.name], "handle": handle}

    def dtype(kind):
        if kind.name not in dtypes:
            dtypes[kind.name] = numpy_dtype(kind)
        return dtypes[kind.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, dtype
    tl.tuple.__eq__ = lambda a, b: a is b or equal(a, b)


def _quick(method, operation):
    """NumPy's own broadcasting, wherever no float is converted. Integers keep their width, and overflow as on a GPU."""

    def quick(a, b):
        b = b.value if type(b) is tl.constexpr else b
        if type(b) is int and -(2**31) <= b < 2**31:
            other, name, is_block = np.array([b], np.int32), "int32", False
        elif type(b) is tl.tensor:
            other, name, is_block = b.handle.data, b.dtype.name, b.type.is_block()
        else:
            return method(a, b)
        kind = a.dtype
        if name in _INTEGERS and kind.is_ptr() and operation is np.add:
            data = a.handle.data + (other.astype(np.int64) * (kind.element_ty.primitive_bitwidth // 8)).view(np.uint64)
        elif (name in _INTEGERS and kind.name in _INTEGERS) or (name == kind.name and name in ("fp32", "fp64")):
            data = operation(a.handle.data, other)
            kind = _TYPES.get(data.dtype, kind)
        else:
            return method(a, b)
        return _tensor(data, kind, is_block or a.type.is_block())

    return quick


def _with_new_axes(x, axes):
    return _tensor(x.handle.data[axes], x.dtype, True)


def _load(pointer, mask=None, other=0, eviction_policy=""):
    addresses, active, others = _operands(pointer, mask, other)
    data = interpreter._interpreter.load(addresses, active, others, others.dtype)
    return _tensor(data, pointer.dtype.element_ty, pointer.type.is_block())


def _store(pointer, value, mask=None, eviction_policy=""):
    addresses, active, values = _operands(pointer, mask, value)
    interpreter._interpreter.store(addresses, values, active)


def _operands(pointer, mask, value):
    addresses, data = np.array(pointer.handle.data), _stored(value, pointer.dtype.element_ty)
    return addresses, np.full(addresses.shape, mask is None or mask.handle.data), np.full(addresses.shape, data)


def _stored(value, kind):
    """Triton's own conversion, since NumPy has no bfloat16."""
    if type(value) is tl.tensor:
        return (value if value.dtype.name == kind.name else value.to(kind)).handle.data
    return _constant(value, kind)


@functools.cache
def _constant(number, kind):
    return interpreter.interpreter_semantic.to_tensor(number).to(kind).handle.data


def _tensor(data, kind, is_block):
    return tl.tensor(interpreter.TensorHandle(data, kind), tl.block_type(kind, list(data.shape)) if is_block else kind)
