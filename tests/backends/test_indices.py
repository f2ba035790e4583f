"""Indices on the back ends that gather before a program and sum after it."""

import pytest
import torch
from torch import func

from equifuse.backends import torch as backend
from equifuse.backends.indices import run_with_indices
from equifuse.backends.torch import chunks
from equifuse.program import value as v
from equifuse.program.program import INDEX, Argument, Program, Rows
from equifuse.program.view import View
from tests.backends.random_programs import assert_matches, derivatives, random_program, random_tensors

NODES = Argument((6,), ((2, 3),), index=1)
MESSAGES = v.mix(View.whole(4, (2, 3, 4)).chosen(1, 3), *NODES.read(0))
CONVOLUTION = Program(
    (NODES, INDEX, INDEX, INDEX, Argument((2, 3, 4)), Argument((0,), (), index=2)), (Rows((12,), (MESSAGES,), 2),)
)


def convolve(x, senders, receivers, species, weight):
    return backend.run(CONVOLUTION, [x, senders, receivers, species, weight, x[:, :0].detach()])[0]


def by_hand(x, senders, receivers, species, weight):
    messages = torch.einsum("uev,euk->evk", weight[:, species], x[senders].reshape(-1, 2, 3)).flatten(1)
    return torch.eye(len(x), dtype=x.dtype)[:, receivers] @ messages


def graph(nodes=5, edges=9):
    indices = [torch.randint(count, (edges,)) for count in (nodes, nodes, 3)]
    return [torch.randn(nodes, 6).double(), *indices, torch.randn(2, 3, 4).double()]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_to_second_order(seed):
    for program in derivatives(random_program(seed, 6, indices=True), 2):
        tensors = random_tensors(program, [(7,), (2, 3), (1,), (0,)][seed % 4], seed)
        assert_matches(backend.run(program, tensors), program, tensors)


@pytest.mark.parametrize("seed", range(12, 24))
def test_random_programs_in_chunks(seed):
    for program in derivatives(random_program(seed, 6, indices=True), 2):
        tensors = random_tensors(program, [(7,), (2, 5), (37,)][seed % 3], seed)
        assert_matches(chunks.run_in_chunks(backend._run, program, tensors, 3), program, tensors)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_with_a_copy_of_the_weights_in_each_row(seed):
    """As Triton gets them."""
    for program in derivatives(random_program(seed, 6, indices=True), 2):
        tensors = random_tensors(program, [(7,), (2, 3), (1,), (0,)][seed % 4], seed)
        assert_matches(run_with_indices(backend.run, program, tensors), program, tensors)


@pytest.mark.parametrize("edges", [1, 2, 9, 100, 1000])
@pytest.mark.parametrize("shares", [(1, 1, 1), (0, 1, 0), (1, 0, 50)])
def test_any_shares_of_species(edges, shares):
    x, senders, receivers, _, weight = graph(edges=edges)
    species = torch.tensor(shares, dtype=torch.float).multinomial(edges, replacement=True)
    tensors = x.requires_grad_(), senders, receivers, species, weight.requires_grad_()
    got, expected = ((y := f(*tensors), torch.autograd.grad(y.sin().sum(), [x, weight])) for f in (convolve, by_hand))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("position", [1, 2, 3])
@pytest.mark.parametrize("entry", [-1, 5, 2**40])
def test_an_index_out_of_range_raises(position, entry):
    tensors = graph()
    tensors[position][4] = entry
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        convolve(*tensors)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        func.vmap(lambda x: convolve(x, *tensors[1:]))(tensors[0][None])


@pytest.mark.parametrize("transform", [func.jacfwd, func.jacrev])
def test_transforms_see_through_indices(transform):
    tensors = graph()
    torch.testing.assert_close(transform(convolve, (0, 4))(*tensors), transform(by_hand, (0, 4))(*tensors))


def test_a_batch_of_graphs():
    graphs = [graph() for _ in range(3)]
    got = func.vmap(convolve)(*map(torch.stack, zip(*graphs, strict=True)))
    torch.testing.assert_close(got, torch.stack([by_hand(*each) for each in graphs]))


def test_an_export_takes_other_graphs():
    class Convolution(torch.nn.Module):
        forward = staticmethod(convolve)

    nodes, edges = ({0: torch.export.Dim(name)} for name in ("nodes", "edges"))
    exported = torch.export.export(Convolution(), tuple(graph()), dynamic_shapes=(nodes, edges, edges, edges, None))
    for other in (graph(8, 20), graph(3, 200)):
        torch.testing.assert_close(exported.module()(*other), by_hand(*other))
