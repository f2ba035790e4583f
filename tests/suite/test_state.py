"""A module's state is its tensors and options: it can be saved, copied, moved and changed at any time."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from tests.suite.support import assert_close, build, derivatives, every_case, oracle, present, sample


@every_case
def test_state_dicts_load_strictly_both_ways(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    reference = copy.deepcopy(oracle(case, case.build()))
    reference.load_state_dict(module.state_dict(), strict=True)
    other = case.build().eval().to(backend.device, torch.float64)
    other.load_state_dict(reference.state_dict(), strict=True)
    assert_close(other(*inputs), module(*inputs), 0)


@every_case
def test_copies_are_independent_and_hold_no_kernel(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    size = len(pickle.dumps(module))
    expected = derivatives(module, inputs)
    saved = pickle.dumps(module)
    assert b"Tape" not in saved
    assert len(saved) < size + 200
    clones = [copy.deepcopy(module), pickle.loads(saved)]
    for weight in module.parameters():
        weight.data.fill_(torch.nan)
    for clone in clones:
        assert_close(derivatives(clone, inputs), expected, 0)


@every_case
def test_built_on_meta_then_loaded_with_weights_only(case, backend):
    module, inputs, file = build(case, backend), sample(case, backend), io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    with torch.device("meta"):
        late = case.build().eval().double()
    late.to_empty(device=backend.device).load_state_dict(torch.load(file, weights_only=True))
    assert_close(late(*inputs), module(*inputs), 0)


@every_case
def test_meta_tensors_give_shapes(case):
    module = case.build().to("meta")
    if "batch" in getattr(module, "layouts", ()):
        pytest.skip("The number of graphs is in the data.")
    inputs = sample(case, torch.empty(0), dtype=torch.float32)
    results = present(module(*[x if x is None else x.to("meta") for x in inputs]))
    assert all(y.is_meta for y in results)
    assert [y.shape for y in results] == [y.shape for y in present(case.build()(*inputs))]


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@every_case
def test_the_next_call_sees_changed_weights(case, backend):
    module, inputs = build(case, backend), sample(case, backend)
    doubled = build(case, backend)
    for weight in doubled.parameters():
        weight.data *= 2
    before, after = derivatives(module, inputs, 0), derivatives(doubled, inputs, 0)
    weights = list(module.parameters())

    for weight in weights:
        weight.grad = -weight.detach()
    if weights:
        torch.optim.SGD(weights, lr=1).step()
    assert_close(derivatives(module, inputs, 0), after, 0)

    for weight in weights:
        weight.data = weight.data / 2
    assert_close(derivatives(module.float().double(), inputs, 0), before, 0)

    for child in list(module.modules()):
        for name, _ in list(child.named_parameters(recurse=False)):
            parametrize.register_parametrization(child, name, Doubled())
    assert_close(derivatives(module, inputs, 0), after, 0)
