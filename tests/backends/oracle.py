"""What a program means, in NumPy, one operation at a time. It shares no code with any back end or with the builder."""

import math

import numpy as np

from equifuse.program import ops
from equifuse.program.program import Rows

FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(0, x),
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "absolute": np.abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": np.sqrt,
    "inverse": lambda x: np.where(x == 0, 0, 1 / x),
    "root": lambda x: np.where(x < np.finfo(x.dtype).tiny / np.finfo(x.dtype).eps, 0, np.sqrt(x)),
    "detach": lambda x: x,
    "where": lambda condition, positive, otherwise: np.where(condition <= 0, otherwise, positive),
}


@np.errstate(all="ignore")
def evaluate(program, arrays):
    """The outputs, in the dtype of the first array. A value is an array of shape ``(rows, copies, dim)``."""
    leading = program.leading(arrays[program.first_row_argument].shape)
    rows, dtype = math.prod(leading), arrays[0].dtype

    def positions(view):
        """For each row, where the view's elements lie in their flat array."""
        start = np.full(rows, view.offset)
        if view.choice is not None:
            start += arrays[view.choice.argument].ravel() * view.choice.stride
        return np.add.outer(start, np.tensordot(view.strides, np.indices(view.shape), 1))

    values = {}
    for value in program.values:
        x = [values[arg] for arg in value.args]
        y = values[value] = np.zeros((rows, value.copies, value.dim), dtype)
        match value.op:
            case ops.Read(position, start):
                argument, array = program.arguments[position], arrays[position]
                if argument.index is not None:
                    array = array[arrays[argument.index].ravel()]
                y[:] = array.reshape(rows, argument.size)[:, start : start + value.copies * value.dim].reshape(y.shape)
            case ops.Shared(vector):
                y[:, :, 0] = arrays[vector.argument].ravel()[positions(vector)]
            case ops.Fill(number):
                y[:] = number
            case ops.Mix(matrix):
                y[:] = np.einsum("ruv,ruk->rvk", arrays[matrix.argument].ravel()[positions(matrix)], x[0])
            case ops.Sum(coefficients):
                for c, term in zip(coefficients, x, strict=True):
                    y += c * term
            case ops.Project(table):
                for k, p, i, c in table:
                    y[:, :, k] += c * x[p][:, :, i]
            case ops.Product(table):
                for k, i, j, c in table:
                    y[:, :, k] += c * x[0][:, :, i] * x[1][:, :, j]
            case ops.Map(function):
                y[:] = FUNCTIONS[function](*x)
            case ops.Take(sources):
                y[:] = x[0][:, list(sources)]
            case ops.Put(targets):
                for places, part in zip(targets, x, strict=True):
                    for u, place in enumerate(places):
                        y[:, place] += part[:, u]
            case _:
                raise NotImplementedError(value.op)

    def result(output):
        if not isinstance(output, Rows):
            total = np.zeros(math.prod(output.shape), dtype)
            for term in output.terms:
                np.add.at(total, positions(term.matrix), np.einsum("ruk,rvk->ruv", values[term.a], values[term.b]))
            return total.reshape(output.shape)
        blocks = [values[x].reshape(rows, x.copies * x.dim) for x in output.values]
        joined = np.concatenate([np.zeros((rows, 0), dtype), *blocks], axis=1).reshape(rows, *output.shape)
        if output.index is None:
            return joined.reshape((*leading, *output.shape))
        total = np.zeros((len(arrays[program.counters[output.index]]), *output.shape), dtype)
        np.add.at(total, arrays[output.index].ravel(), joined)
        return total

    return [result(output) for output in program.outputs]
