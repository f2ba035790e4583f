"""Random equations over nodes, edges and graphs give what plain PyTorch gives, however they are cut."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import Batch, EdgeIndex, Species, o3, parameter, stored, trace
from equifuse.program import keeping, phases, sharing
from tests.tracing.test_graphs import to_second_order

IRREPS = "2x1o"  # As a tensor, (rows, 2, 3).
COUNTS = {"nodes": 6, "edges": 11, "graphs": 3}
INDICES = {"source": ("edges", "nodes"), "target": ("edges", "nodes"), "batch": ("nodes", "graphs")}
COMMON = ["linear", "add", "gather", "sum"]
STEPS = [*COMMON, *COMMON, "hooked", "gate", "swap", "store", "detach", "species", "mean", "softmax"]


class Random(equifuse.Block):
    def __init__(self, seed):
        features = {rows: o3.Layout(IRREPS, rows=rows) for rows in COUNTS}
        super().__init__(**features, edge_index=EdgeIndex(), batch=Batch(), species=Species(3))
        self.linear, self.hooked = o3.Linear(IRREPS, IRREPS), o3.Linear(IRREPS, IRREPS)
        self.hooked.register_forward_hook(lambda _, given, y: 2 * y)
        self.gains = nn.Parameter(torch.randn(3, 2))
        self.script = script(random.Random(seed))

    def trace(self, nodes, edges, graphs, edge_index, batch, species):
        indices = {"source": edge_index.source, "target": edge_index.target, "batch": batch}
        steps = {
            "linear": lambda x, y, i: trace(self.linear, x),
            "hooked": lambda x, y, i: trace(self.hooked, x),
            "add": lambda x, y, i: x - 0.5 * y,
            "gate": lambda x, y, i: x * x.dot(y).apply("tanh"),
            "swap": lambda x, y, i: o3.Features.from_heads([x.heads(2)[1], y.heads(2)[0]]),
            "store": lambda x, y, i: stored(x),
            "detach": lambda x, y, i: x + y.detach(),
            "species": lambda x, y, i: x * species.choose(parameter(self, "gains")),
            "gather": lambda x, y, i: i.gather(x),
            "sum": lambda x, y, i: i.sum(x),
            "mean": lambda x, y, i: i.mean(x),
            "softmax": lambda x, y, i: x * i.softmax(x.dot(y)),
        }
        return play(self.script, steps, [nodes, edges, graphs], indices)

    def plain(self, nodes, edges, graphs, edge_index, batch, species):
        """An index is a matrix of zeros and ones."""

        def times(matrix, x):
            return torch.einsum("ab,buk->auk", matrix, x)

        def softmax(logits, i):
            return logits.exp() / times(i @ i.T, logits.exp())

        indices = {"source": edge_index[0], "target": edge_index[1], "batch": batch}
        matrices = {name: torch.eye(COUNTS[INDICES[name][1]]).double()[i] for name, i in indices.items()}
        steps = {
            "linear": lambda x, y, i: self.linear.weight.view(2, 2).T @ x / 2**0.5,
            "hooked": lambda x, y, i: self.hooked.weight.view(2, 2).T @ x * 2**0.5,
            "add": lambda x, y, i: x - 0.5 * y,
            "gate": lambda x, y, i: x * (x * y).sum(2, keepdim=True).tanh(),
            "swap": lambda x, y, i: torch.stack([x[:, 1], y[:, 0]], 1),
            "store": lambda x, y, i: x,
            "detach": lambda x, y, i: x + y.detach(),
            "species": lambda x, y, i: x * self.gains[species, :, None],
            "gather": lambda x, y, i: times(i, x),
            "sum": lambda x, y, i: times(i.T, x),
            "mean": lambda x, y, i: times((i / i.sum(0).clamp(min=1)).T, x),
            "softmax": lambda x, y, i: x * softmax((x * y).sum(2, keepdim=True), i),
        }
        results = play(self.script, steps, [x.view(-1, 2, 3) for x in (nodes, edges, graphs)], matrices)
        return tuple(y.flatten(1) for y in results)


def script(rng, length=14):
    """Steps, each with two earlier values on the same rows and an index."""
    rows, steps = list(COUNTS), []
    for step in rng.choices(STEPS, k=length):
        index = rng.choice(list(INDICES))
        near, far = INDICES[index]
        moves = {"gather": (far, near), "sum": (near, far), "mean": (near, far), "softmax": (near, near)}
        given, result = moves.get(step, ["nodes" if step == "species" else rows[-1]] * 2)
        candidates = [i for i, kind in enumerate(rows) if kind == given]
        steps.append((step, rng.choice(candidates[-2:]), rng.choice(candidates), index))
        rows.append(result)
    return steps


def play(script, steps, values, indices):
    for step, x, y, index in script:
        values.append(steps[step](values[x], values[y], indices[index]))
    return values[-1], values[-2], values[-5]


def check(seed):
    block = Random(seed).double()
    features = [(torch.randn(count, 6, dtype=torch.float64) / 2).requires_grad_() for count in COUNTS.values()]
    inputs = [*features, torch.randint(6, (2, 11)), torch.randint(3, (6,)), torch.randint(3, (6,))]
    assert_close(to_second_order(block, block, inputs), to_second_order(block.plain, block, inputs))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_equation(seed):
    with equifuse.backend("torch"):
        check(seed)


@pytest.mark.parametrize("seed", [40, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(41, 50))])
def test_a_random_equation_in_kernels(seed):
    check(seed)


@pytest.fixture
def eager_to_store(monkeypatch):
    """Memory costs nothing, and values prefer either kind of lanes at random. So even tiny programs are split."""
    for name in ("MOVE", "HOLD", "_VALUE"):
        monkeypatch.setattr(sharing, name, 0)
    monkeypatch.setattr(keeping, "MOVE", 0)
    rng = random.Random(0)
    monkeypatch.setattr(phases, "_extra_with_copies", lambda x: rng.choice([0, 0, 10_000]))
    monkeypatch.setattr(phases, "_extra_with_rows", lambda x, indexed: rng.choice([0, 0, 10_000]))


@pytest.mark.parametrize("seed", range(50, 70))
def test_a_random_equation_at_other_costs(seed, eager_to_store):
    with equifuse.backend("torch"):
        check(seed)


@pytest.mark.parametrize("seed", [70, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(71, 80))])
def test_a_random_equation_at_other_costs_in_kernels(seed, eager_to_store):
    check(seed)
