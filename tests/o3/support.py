"""Random layouts, and the comparison with an oracle."""

import torch

import equifuse
from equifuse import o3
from tests.suite.support import assert_close, derivatives, leaves

REFERENCE = "32x0e+16x1o+16x1e+8x2e+8x2o+8x3o+8x3e+4x4e"


def random_irreps(rng, lmax=2, fewest=0):
    """Unsorted, with repeats and maybe empty terms, but with at least one copy."""
    muls = [rng.randint(1, 4), *(rng.randint(fewest, 4) for _ in range(rng.randint(1, 4)))]
    rng.shuffle(muls)
    return o3.Irreps([(mul, (rng.randint(0, lmax), rng.choice((1, -1)))) for mul in muls])


def exchange(ours, theirs):
    """Move the oracle's weights off their initial values, and load them strictly both ways."""
    for weight in theirs.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-14)
    theirs.load_state_dict(ours.state_dict())


def assert_same(ours, theirs, *inputs, order=2):
    """Outputs and derivatives agree to 1e-10, on both back ends."""
    exchange(ours, theirs)
    expected = derivatives(theirs, leaves(inputs), order)
    for backend in ("torch", "cpu"):
        with equifuse.backend(backend):
            assert_close(derivatives(ours, leaves(inputs), order), expected)


def rows(irreps, count=3):
    return torch.randn(count, o3.Irreps(irreps).dim)
