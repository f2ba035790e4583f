"""Seeded random programs that use every operation, tensors to run them on, and a check of the results.

A program is first *written* node by node, and then *simplified* by the builder, so the oracle can judge both.
"""

import random

import torch

from equifuse.program import functions as f
from equifuse.program import ops
from equifuse.program import value as v
from equifuse.program.derive import backward
from equifuse.program.program import INDEX, Argument, Program, Rows
from equifuse.program.view import View
from tests.backends import oracle

SIZES = (1, 2, 3, 5, 8, 13, 16, 17, 33)
CHANNELS = (1, 8, 16, 19, 32, 48)


def _sum(*terms):
    coefficients, values = zip(*terms, strict=True)
    return v.node(ops.Sum(coefficients), values, *values[0].shape)


def _shifted(x, number):
    return _sum((1.0, x), (1.0, v.node(ops.Fill(number), (), *x.shape)))


def _map(function, *operands):
    return v.node(ops.Map(function), operands, *operands[0].shape)


def _take(x, positions):
    return v.node(ops.Take(tuple(positions)), (x,), len(positions), x.dim)


def _put(parts, copies):
    targets, values = zip(*parts, strict=True)
    return v.node(ops.Put(tuple(map(tuple, targets))), values, copies, values[0].dim)


def _project(table, parts, dim):
    return v.node(ops.Project(tuple(table)), parts, parts[0].copies, dim)


def _components(x, chosen):
    return _project([(k, 0, i, 1.0) for k, i in enumerate(chosen)], [x], len(chosen))


def _product(table, a, b, dim):
    """``b`` may have one copy."""
    b = b if b.copies == a.copies else _take(b, [0] * a.copies)
    return v.node(ops.Product(tuple(table)), (a, b), a.copies, dim)


def _times(a, b):
    return _product([(k, k, k % b.dim, 1.0) for k in range(a.dim)], a, b, a.dim)


def _squared_norm(x):
    return _product([(0, k, k, 1.0) for k in range(x.dim)], x, x, 1)


def _sum_copies(x):
    return _sum((1 / x.copies, _put([([0] * x.copies, x)], 1)))


FUNCTIONS = (
    *(lambda x, name=name: _map(name, x) for name in ("sigmoid", "tanh", "softplus", "asinh", "erf", "absolute")),
    lambda x: _map("root", _squared_norm(x)),
    lambda x: _map("exp", _map("tanh", x)),
    lambda x: _map("log", _shifted(_times(x, x), 1.0)),
    lambda x: _map("reciprocal", _map("sqrt", _shifted(_times(x, x), 2.0))),
    lambda x: _map("where", _shifted(x, -0.1), x, _sum((0.25, x))),
)


class _Writer:
    """Programs on rows alone."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.arguments, self.pool = [], []

    def program(self, steps):
        self.inputs()
        for _ in range(steps):
            self.pool.append(self.step())
        outputs = []
        for _ in range(self.rng.randint(1, 2)):
            outputs.append(self.output((self.pool[-1], *(self.pick() for _ in range(self.rng.randint(0, 2))))))
        return Program(tuple(self.arguments), tuple(outputs))

    def inputs(self):
        for _ in range(self.rng.randint(1, 3)):
            self.pool += self.read([(self.size(), self.rng.randint(1, 4)) for _ in range(self.rng.randint(1, 3))])

    def read(self, blocks, index=None):
        self.arguments.append(Argument((sum(copies * dim for copies, dim in blocks),), tuple(blocks), index))
        return self.arguments[-1].read(len(self.arguments) - 1)

    def output(self, values, index=None):
        return Rows((sum(x.copies * x.dim for x in values),), tuple(values), index)

    def size(self):
        return self.rng.choice(SIZES)

    def pick(self):
        return self.rng.choice(self.pool[-4:] if self.rng.random() < 0.7 else self.pool)

    def matrix(self, rows, columns):
        """A dense, transposed or interleaved view of a new shared argument."""
        depth, flipped = self.rng.choice((1, 1, 3)), self.rng.random() < 0.5
        shape = (columns, rows, depth) if flipped else (rows, columns, depth)
        view = self.parameter(shape)[:, :, self.rng.randrange(depth)]
        return view.T if flipped else view

    def parameter(self, shape):
        self.arguments.append(Argument(shape))
        return View.whole(len(self.arguments) - 1, shape)

    def mixed(self, x, copies):
        return _sum((x.copies**-0.5, v.node(ops.Mix(self.matrix(x.copies, copies)), (x,), copies, x.dim)))

    def positions(self, count, limit):
        start = self.rng.randrange(limit)
        if self.rng.random() < 0.5 and start + count <= limit:
            return range(start, start + count)
        return [start] * count if self.rng.random() < 0.3 else [self.rng.randrange(limit) for _ in range(count)]

    def with_copies(self, x, copies):
        if x.copies == copies:
            return x
        return self.mixed(x, copies) if self.rng.random() < 0.6 else _take(x, self.positions(copies, x.copies))

    def with_dim(self, x, dim):
        return x if x.dim == dim else _components(x, [self.rng.randrange(x.dim) for _ in range(dim)])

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
                x, y = self.mixed(x, y.copies), self.with_dim(y, x.dim)
                return _sum((1.0, x), (-rng.choice((1.0, 0.3)), y))
            case 2:
                return _product(self.table(dim, x.dim, y.dim), _map("tanh", x), self.with_copies(y, x.copies), dim)
            case 3:
                return _project(self.table(dim, 2, min(x.dim, y.dim)), [x, self.with_copies(y, x.copies)], dim)
            case 4:
                return _take(x, self.positions(self.size(), x.copies))
            case 5:
                copies, y = self.size(), self.with_dim(y, x.dim)
                return _sum((0.3, _put([(self.positions(z.copies, copies), z) for z in (x, y)], copies)))
            case 6:
                y, padding = self.with_dim(y, x.dim), v.node(ops.Fill(rng.choice((0.0, 2.0))), (), 2, x.dim)
                end = x.copies + y.copies
                return _put([(range(x.copies), x), (range(x.copies, end), y), ((end, end + 1), padding)], end + 2)
            case 7:
                numbers = v.node(ops.Shared(self.matrix(1, x.copies)[0]), (), x.copies, 1)
                if rng.random() < 0.5:
                    return _times(x, numbers)
                return _sum((1.0, self.mixed(x, x.copies)), (1.0, _components(numbers, [0] * x.dim)))
            case 8:
                return _times(x, _map("sigmoid", _sum_copies(_squared_norm(y))))
        return rng.choice(FUNCTIONS)(x)


class _GraphWriter(_Writer):
    """Programs like a convolution: wide blocks that lie component by component, indices, and weights by species."""

    def inputs(self):
        rng = self.rng
        self.channels = rng.sample(CHANNELS, 2)
        self.senders, self.receivers, self.species, self.options = 1, 2, 3, rng.randint(1, 5)
        self.features(rng.choice((self.senders, self.senders, None)))
        self.arguments += [INDEX] * 3
        self.read([], self.receivers)
        self.harmonics = self.read([(1, rng.choice((1, 3, 5))) for _ in range(2)])
        for index in rng.sample((None, None, self.senders, self.receivers), rng.randint(1, 2)):
            self.features(index)

    def features(self, index):
        shapes = [(self.size(), self.rng.choice((1, 1, 3, 5))) for _ in range(self.rng.randint(1, 2))]
        if self.rng.random() < 0.2:
            self.pool += self.read(shapes, index)
            return
        lines = iter(self.read([(copies, 1) for copies, dim in shapes for _ in range(dim)], index))
        for _, dim in shapes:
            self.pool.append(_project([(k, k, 0, 1.0) for k in range(dim)], [next(lines) for _ in range(dim)], dim))

    def output(self, values):
        if self.rng.random() < 0.8:
            values = [_components(x, [k]) for x in values for k in range(x.dim)]
        pointing = sorted({x.index for x in self.arguments} - {None})
        return super().output(values, self.rng.choice([None, self.receivers, *pointing]))

    def size(self):
        return self.rng.choice(self.channels)

    def parameter(self, shape):
        if self.rng.random() < 0.5:
            return super().parameter(shape)
        axis = self.rng.randrange(len(shape))
        return super().parameter((*shape[:axis], self.options, *shape[axis:])).chosen(axis, self.species)

    def step(self):
        rng, x, dim = self.rng, self.pick(), self.rng.choice((1, 3, 5))
        narrow = rng.choice(self.harmonics)
        match rng.randrange(8):
            case 0 | 1:
                return _product(self.table(dim, x.dim, narrow.dim), x, narrow, dim)
            case 2:
                return _times(x, self.read([(x.copies, 1)])[0])
            case 3:
                self.harmonics += (_map("tanh", _sum_copies(x)),)
                return _times(x, _project(self.table(1, 1, narrow.dim), [narrow], 1))
            case 4:
                return self.mixed(x, self.size())
        return super().step()


def written_program(seed, steps=10, indices=False):
    """A program as it was drawn, with nothing simplified. Only the oracle need be able to run it."""
    return (_GraphWriter if indices else _Writer)(seed).program(steps)


def simplified(program):
    """The same program through the builder."""
    new = {}
    for x in program.values:
        args = [new[arg] for arg in x.args]
        match x.op:
            case ops.Mix(matrix):
                new[x] = v.mix(matrix, *args)
            case ops.Sum(coefficients):
                new[x] = v.combine(list(zip(coefficients, args, strict=True)))
            case ops.Project(table):
                new[x] = v.project(table, args, x.dim)
            case ops.Product(table):
                new[x] = v.product(table, *args, x.dim)
            case ops.Map(function):
                new[x] = getattr(f, function)(*args)
            case ops.Take(positions):
                new[x] = v.take(*args, positions)
            case ops.Put(targets):
                new[x] = v.put(list(zip(targets, args, strict=True)), x.copies)
            case _:
                new[x] = x
    outputs = (Rows(y.shape, tuple(new[x] for x in y.values), y.index) for y in program.outputs)
    return Program(program.arguments, tuple(outputs))


def random_program(seed, steps=10, indices=False):
    return simplified(written_program(seed, steps, indices))


def derivatives(program, order):
    """The program and its backward programs up to this order, each for all arguments but the indices."""
    programs = [program]
    for _ in range(order):
        last = programs[-1]
        wanted = [position for position, x in enumerate(last.arguments) if not x.is_index]
        programs.append(backward(last, wanted, range(len(last.outputs))))
    return programs


def random_tensors(program, leading, seed, dtype=torch.float64):
    """An index points to a few rows or to many, and is sorted for one seed in three."""
    generator, rng = torch.Generator().manual_seed(seed), random.Random(seed)
    rows = torch.Size(leading).numel()
    counts = {index: rng.choice((1, 3, rows // 4 + 1, rows + 2)) for index in program.indices}
    tensors = []
    for position, x in enumerate(program.arguments):
        if x.is_index:
            index = torch.randint(program.options.get(position, counts[position]), (rows,), generator=generator)
            tensors.append((index if seed % 3 else index.sort().values).reshape(leading))
        else:
            shape = x.shape_at(tuple(leading) if x.index is None else (counts[x.index],))
            tensors.append(torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype))
    return tensors


def dense_program(width_in, width_out):
    x = Argument((width_in,), ((width_in, 1),))
    y = v.mix(View.whole(1, (width_in, width_out)), *x.read(0))
    return Program((x, Argument((width_in, width_out))), (Rows((width_out,), (y,)),))


def by_oracle(program, tensors, dtype=torch.float64):
    """The oracle's outputs, computed in this dtype."""
    arrays = [(x.to(dtype) if x.is_floating_point() else x).detach().numpy() for x in tensors]
    return [torch.from_numpy(y) for y in oracle.evaluate(program, arrays)]


def assert_matches(got, program, tensors):
    """In float32, the bound allows for the program's conditioning: the error of the oracle itself in float32."""
    exact = by_oracle(program, tensors)
    rounded = exact if tensors[0].dtype == torch.float64 else by_oracle(program, tensors, torch.float32)
    for y, near, wanted in zip(got, rounded, exact, strict=True):
        assert y.shape == wanted.shape
        if y.numel():
            scale = 1 + wanted.abs().max()
            bound = 1e-11 * scale if y.dtype == torch.float64 else 1e-5 * scale + 10 * (near - wanted).abs().max()
            assert (y - wanted).abs().max() <= bound
