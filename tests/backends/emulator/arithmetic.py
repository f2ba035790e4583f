"""The PTX instructions that compute a register from registers, on one array element for each thread."""

import functools

import numpy as np
import torch

TYPES = {"pred": np.dtype(bool), "bf16": np.dtype("u2"), "tf32": np.dtype("f4")} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)[letter == "f" :]
}

_SIMPLE = {
    "mov": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": lambda a: np.exp2(a.astype("f8")).astype(a.dtype),
    "copysign": lambda a, b: np.copysign(b, a),
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@functools.cache
def operation(opcode):
    """The function, and the types of as many operands as it may take."""
    name, *options = opcode.split(".")
    kind = TYPES[options[-1]]
    if {"rm", "rp", "rz", "sat", "hi", "cc", "NaN"} & set(options):
        raise NotImplementedError(opcode)
    if "wide" in options:
        wide = np.dtype(f"{kind.kind}{2 * kind.itemsize}")
        return lambda a, b, c=0: a.astype(wide) * b + c, (kind, kind, wide)
    match name:
        case "fma":
            exact = np.float64 if kind.itemsize == 4 else np.longdouble
            return lambda a, b, c: (a.astype(exact) * b + c).astype(kind), (kind,) * 3
        case "div" if kind.kind == "f":
            return np.divide, (kind, kind)
        case "shl":
            return lambda a, n: a << n.astype(kind), (kind, TYPES["u32"])
        case "shr":
            return lambda a, n: a >> n.astype(kind), (kind, TYPES["u32"])
        case "bfe":
            top = 8 * kind.itemsize
            return lambda a, start, length: a << (top - start - length) >> (top - length), (kind,) * 3
        case "selp":
            return lambda a, b, test: np.where(test, a, b), (kind, kind, TYPES["pred"])
        case "setp" if options[0] in _COMPARISONS:
            return _COMPARISONS[options[0]], (kind, kind)
        case "setp":  # Also true if the operands are unordered.
            return lambda a, b: _COMPARISONS[options[0][:-1]](a, b) | _COMPARISONS["nan"](a, b), (kind, kind)
        case "cvt":
            return functools.partial(_convert, options), (kind, kind)
        case "prmt" if len(options) == 1:
            return _permute, (kind,) * 3
    return _SIMPLE[name], (kind,) * 3


def _convert(options, *operands):
    *modes, target, source = options
    if len(operands) == 2:  # Into the upper and the lower half of one register.
        high, low = (_convert([target[:-2], source], x).view("u2").astype("u4") for x in operands)
        return high << 16 | low
    (x,) = operands
    if source == "bf16":
        x = (x.astype("u4") << 16).view("f4")
    if target == "bf16":
        return torch.tensor(x).bfloat16().view(torch.int16).numpy()
    if modes and modes[0] in _ROUNDINGS:
        x = _ROUNDINGS[modes[0]](x)
    return x.astype(TYPES[target])


def _permute(a, b, selector):
    both, result = b.astype("u8") << np.uint64(32) | a, np.zeros_like(a)
    assert not (selector & 0x8888).any()
    for byte in range(4):
        result |= (both >> (8 * (selector >> 4 * byte & 7))).astype("u1").astype("u4") << 8 * byte
    return result


def multiply_tiles(opcode, a, b, c):
    """``mma``: each warp's ``a @ b + c``, from and to the registers over which its lanes hold the tiles."""
    group, member = np.divmod(np.arange(32), 4)
    halves = len(c) // 2
    in_a = [(group + 8 * (i % halves), member + 4 * (i // halves)) for i in range(len(a))]
    in_b = [(member + 4 * i, group) for i in range(len(b))]
    in_c = [(group + 8 * (i // 2), 2 * member + i % 2) for i in range(len(c))]
    if ".tf32" in opcode:
        a, b = ([(x.view("u4") & 0xFFFFE000).view("f4") for x in operand] for operand in (a, b))

    def tile(registers, places, shape):
        whole = np.zeros((len(registers[0]) // 32, *shape))
        for x, (rows, columns) in zip(registers, places, strict=True):
            whole[:, rows, columns] = x.reshape(-1, 32)
        return whole

    height, depth = 8 * halves, 4 * len(b)
    result = tile(a, in_a, (height, depth)) @ tile(b, in_b, (depth, 8)) + tile(c, in_c, (height, 8))
    return [result[:, rows, columns].ravel().astype(c[0].dtype) for rows, columns in in_c]
