"""What the shared suite leaves out of eSEN's layers: other options, and the grid's approximate symmetry."""

import pytest
import torch
from e3nn import o3 as e3nn_o3

import equifuse
from equifuse import o3
from equifuse.pipeline import RecipeError, load
from references import on_e3nn
from tests.hosts.agreement import assert_close, derivatives, perturbed
from tests.pipeline.recipes import recipe, stage

SPHERE = "2x0e+2x1o+2x2e"


@pytest.fixture(autouse=True)
def _without_kernels():
    with equifuse.backend("torch"):
        yield


def assert_is_its_reference(name, args, options, *widths):
    ours, reference = (getattr(home, name)(*args, **options).double() for home in (o3, on_e3nn))
    reference.load_state_dict(perturbed(ours).state_dict())
    inputs = [torch.randn(4, width, dtype=torch.float64) for width in widths]
    assert_close(derivatives(ours, inputs), derivatives(reference, inputs), 1e-10)


@pytest.mark.parametrize(
    ("layouts", "options"),
    [
        (("2x0e+1x1o+1x2e", "2x0e+1x1o+2x2e", "1x1e+1x2e+1x0e"), {"reflections": False, "mmax": 1}),
        (("47x0e+2x1o", "1x0o+2x1o+1x0e", "1x0o+1x1o+1x2e"), {"reflections": False}),  # Wide enough to be stored.
        (("2x0e", "1x1o+1x1e", "2x0e"), {}),
    ],
)
def test_the_gated_convolution_with_other_options(layouts, options):
    assert_is_its_reference("SO2GatedConvolution", layouts, options, o3.Irreps(layouts[0]).dim, 3)


def test_other_grids_and_an_uncentred_norm():
    assert_is_its_reference("GridActivation", (SPHERE, "gelu"), {"resolution": (5, 6)}, 18)
    assert_is_its_reference("GridMLP", (SPHERE, [3, 4]), {"resolution": (6, 7)}, 18)
    assert_is_its_reference("DegreeNorm", ("2x1o+3x0e",), {"centre": False}, 9)
    assert_is_its_reference("DegreeNorm", ("2x1o+1x0e",), {}, 7)


def test_a_finer_grid_is_closer_to_equivariant():
    torch.manual_seed(0)
    x, turn = torch.randn(8, 18), o3.Irreps(SPHERE).D_from_matrix(e3nn_o3.rand_matrix()).T
    layers = [o3.GridActivation(SPHERE, resolution=(n, n)) for n in (5, 7, 14)]
    coarse, default, fine = ((layer(x @ turn) - layer(x) @ turn).abs().max() for layer in layers)
    assert fine < default / 30 < coarse / 100


@pytest.mark.parametrize(
    ("irreps", "resolution", "error", "words"),
    [
        ("2x0e+3x1o", None, equifuse.SymmetryError, "one multiplicity"),
        ("2x0e+2x1e", None, equifuse.SymmetryError, "parity"),
        (SPHERE, (4, 9), ValueError, "at least 5"),
        (SPHERE, (40, 40), ValueError, "at most 1024"),
        (SPHERE, 9, TypeError, "pair"),
    ],
)
def test_a_grid_that_cannot_be_is_refused(irreps, resolution, error, words):
    with pytest.raises(error, match=words):
        o3.GridActivation(irreps, resolution=resolution)


def test_a_recipe_has_the_grid():
    spec = {"domain": "node", "irreps": SPHERE}
    pipeline = load(recipe(stage("y", "grid_activation", "x", hidden=3, resolution=6), x=spec))
    layer, x = o3.GridMLP(SPHERE, [3, 3], resolution=(6, 6)), torch.randn(3, 18)
    layer.load_state_dict(pipeline.transforms["y"].state_dict())
    torch.testing.assert_close(pipeline(x)["y"], layer(x))
    with pytest.raises(RecipeError, match="one term for each degree"):
        load(recipe(stage("y", "grid_activation", "x")))
