"""The builder's values against NumPy, so that no simplification changes a result, and what it simplifies."""

import random

import numpy as np
import pytest
import torch

from equifuse.backends import torch as interpreter
from equifuse.program import functions as f
from equifuse.program import value as v
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.view import View

ROW = Argument((24,), ((4, 3), (4, 3)))
X, Y = ROW.read(0)


def random_step(rng, pool):
    """A new value of shape (4, 3), and the same on arrays."""
    (x, a), (y, b) = rng.choice(pool), rng.choice(pool)
    copies, components, cut = rng.choices(range(4), k=4), rng.choices(range(3), k=3), rng.randrange(5)
    c = rng.choice((0.0, 1.0, -1.0, 0.5))
    scattered = np.zeros((4, 3))
    np.add.at(scattered, copies, a)
    return rng.choice(
        [
            (x + y * c, a + b * c),
            (c - x, c - a),
            (f.tanh(x) * y, np.tanh(a) * b),
            (x * v.dot(f.sigmoid(y), v.fill(c, 4, 3)), a * c * (1 / (1 + np.exp(-b))).sum(1, keepdims=True)),
            (v.take(x, copies), a[copies]),
            (v.put([(copies, x)], 4) * c, scattered * c),
            (v.components(x, components), a[:, components]),
            (v.stack([v.components(x, [2]), v.components(y, [0, 1])]), np.hstack([a[:, 2:], b[:, :2]])),
            (v.concat([v.split(x, [cut, 4 - cut])[0], v.split(y, [cut, 4 - cut])[1]]), np.vstack([a[:cut], b[cut:]])),
            (x - v.sum_copies(y), a - b.sum(0)),
            (f.where(v.fill(c), x, y), a if c > 0 else b),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_values_equal_numpy(seed):
    rng, row = random.Random(seed), np.random.default_rng(seed).normal(size=(2, 4, 3))
    pool = [(X, row[0]), (Y, row[1])]
    for _ in range(14):
        pool.append(random_step(rng, pool[-4:]))
    program = Program((ROW,), tuple(Rows((4, 3), (x,)) for x, _ in pool))
    for got, (_, expected) in zip(interpreter.run(program, [torch.from_numpy(row.ravel())]), pool, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-12)


def test_simplifications():
    assert X * Y is X * Y
    assert (X - X).is_zero
    assert (X * 2) * 0.5 is X
    assert v.mix(View.whole(1, (4, 2)), X * 0).is_zero
    assert v.concat(v.split(X, [1, 3])) is X
    assert v.split(v.concat([X, Y]), [4, 4]) == [X, Y]
    assert v.stack([v.components(X, [k]) for k in range(3)]) is X


@pytest.mark.parametrize(
    "build",
    [
        lambda: X + v.take(Y, [0, 1]),
        lambda: v.take(X, [4]),
        lambda: v.put([([0, 1, 2, 9], X)], 4),
        lambda: v.components(X, [3]),
        lambda: v.product([(0, 0, 3, 1.0)], X, Y, 1),
        lambda: v.mix(View.whole(1, (5, 2)), X),
        lambda: View.whole(1, (5, 2)).T.reshape(10),
        lambda: View.whole(1, (5, 2))[::-1],
        lambda: Argument((5,), ((2, 2),)),
    ],
)
def test_nothing_out_of_bounds_can_be_built(build):
    with pytest.raises(ValueError, match=r"\w"):
        build()


@pytest.mark.parametrize("key", [1, -1, np.s_[1:], np.s_[:, ::2, 3], np.s_[2, None, 1:99], np.s_[5:, 0]])
def test_views_index_like_arrays(key):
    array, view = np.arange(60).reshape(3, 4, 5), View.whole(0, (3, 4, 5))[key].T
    positions = view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)
    np.testing.assert_array_equal(positions, array[key].T)
