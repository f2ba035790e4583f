"""Seeded random programs that use every operation, tensors to run them on, and a check of the results."""

import random

import torch

from equifuse.backends import torch as interpreter
from equifuse.program import functions as f
from equifuse.program import value as v
from equifuse.program.derive import backward
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.view import View

SIZES = (1, 2, 3, 5, 8, 13, 16, 17, 33)

FUNCTIONS = (
    f.sigmoid,
    f.tanh,
    f.softplus,
    f.asinh,
    f.erf,
    f.absolute,
    f.norm,
    lambda x: f.exp(f.tanh(x)),
    lambda x: f.log(1 + x * x),
    lambda x: f.rsqrt(2 + x * x),
    lambda x: f.where(x - 0.1, x, x * 0.25),
)


class _Builder:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.arguments, self.pool = [], []
        for _ in range(self.rng.randint(1, 3)):
            blocks = tuple((self.size(), self.rng.randint(1, 4)) for _ in range(self.rng.randint(1, 3)))
            self.arguments.append(Argument((sum(copies * dim for copies, dim in blocks),), blocks))
            self.pool += self.arguments[-1].read(len(self.arguments) - 1)

    def size(self):
        return self.rng.choice(SIZES)

    def pick(self):
        return self.rng.choice(self.pool[-4:] if self.rng.random() < 0.7 else self.pool)

    def matrix(self, rows, columns):
        """A dense, transposed or interleaved view of a new shared argument."""
        depth, flipped = self.rng.choice((1, 1, 3)), self.rng.random() < 0.5
        shape = (columns, rows, depth) if flipped else (rows, columns, depth)
        self.arguments.append(Argument(shape))
        view = View.whole(len(self.arguments) - 1, shape)[:, :, self.rng.randrange(depth)]
        return view.T if flipped else view

    def mixed(self, x, copies):
        return v.mix(self.matrix(x.copies, copies), x) * x.copies**-0.5

    def index(self, count, limit):
        start = self.rng.randrange(limit)
        if self.rng.random() < 0.5 and start + count <= limit:
            return range(start, start + count)
        return [start] * count if self.rng.random() < 0.3 else [self.rng.randrange(limit) for _ in range(count)]

    def with_copies(self, x, copies):
        if x.copies == copies:
            return x
        return self.mixed(x, copies) if self.rng.random() < 0.6 else v.take(x, self.index(copies, x.copies))

    def with_dim(self, x, dim):
        return x if x.dim == dim else v.components(x, [self.rng.randrange(x.dim) for _ in range(dim)])

    def table(self, *limits):
        coefficients = (1.0, -1.0, 0.5, self.rng.uniform(-1, 1))
        count = self.rng.randint(1, 3 * limits[0])
        return [(*map(self.rng.randrange, limits), self.rng.choice(coefficients)) for _ in range(count)]

    def step(self):
        rng, x, y, dim = self.rng, self.pick(), self.pick(), self.rng.randint(1, 4)
        match rng.randrange(10):
            case 0:
                return self.mixed(x, self.size())
            case 1:
                return self.mixed(x, y.copies) - self.with_dim(y, x.dim) * rng.choice((1.0, 0.3))
            case 2:
                return v.product(self.table(dim, x.dim, y.dim), f.tanh(x), self.with_copies(y, x.copies), dim)
            case 3:
                entries = self.table(dim, 2, min(x.dim, y.dim))
                return v.project(entries, [x, self.with_copies(y, x.copies)], dim)
            case 4:
                return v.take(x, self.index(self.size(), x.copies))
            case 5:
                copies, y = self.size(), self.with_dim(y, x.dim)
                return v.put([(self.index(z.copies, copies), z) for z in (x, y)], copies) * 0.3
            case 6:
                return v.concat([x, self.with_dim(y, x.dim), v.fill(rng.choice((0, 2)), 2, x.dim)])
            case 7:
                numbers = v.shared(self.matrix(1, x.copies)[0])
                return x * numbers if rng.random() < 0.5 else self.mixed(x, x.copies) + numbers
            case 8:
                return x * f.sigmoid(v.sum_copies(v.dot(y, y)) * (1 / y.copies))
        return rng.choice(FUNCTIONS)(x)


def random_program(seed, steps=10):
    builder = _Builder(seed)
    for _ in range(steps):
        builder.pool.append(builder.step())
    outputs = []
    for _ in range(builder.rng.randint(1, 2)):
        values = (builder.pool[-1], *(builder.pick() for _ in range(builder.rng.randint(0, 2))))
        outputs.append(Rows((sum(x.copies * x.dim for x in values),), values))
    return Program(tuple(builder.arguments), tuple(outputs))


def derivatives(program, order):
    """The program and its backward programs up to this order, each for all arguments."""
    programs = [program]
    for _ in range(order):
        last = programs[-1]
        programs.append(backward(last, range(len(last.arguments)), range(len(last.outputs))))
    return programs


def random_tensors(program, leading, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(*leading, *x.shape) if x.per_row else x.shape for x in program.arguments]
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes]


def dense_program(width_in, width_out):
    x = Argument((width_in,), ((width_in, 1),))
    y = v.mix(View.whole(1, (width_in, width_out)), *x.read(0))
    return Program((x, Argument((width_in, width_out))), (Rows((width_out,), (y,)),))


def assert_matches(got, program, tensors):
    """In float32, the error is measured against the interpreter's own."""
    exact = interpreter.run(program, [x.double() for x in tensors])
    for y, rounded, expected in zip(got, interpreter.run(program, tensors), exact, strict=True):
        assert y.shape == expected.shape
        if y.numel():
            scale = 1 + expected.abs().max()
            bound = 1e-11 * scale if y.dtype == torch.float64 else 1e-5 * scale + 10 * (rounded - expected).abs().max()
            assert (y - expected).abs().max() <= bound
