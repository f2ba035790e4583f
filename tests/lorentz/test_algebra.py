"""The functional forms and embeddings, against Dirac matrices and lgatr."""

import lgatr
import pytest
import torch

import equifuse
from equifuse import lorentz
from tests.lorentz import dirac
from tests.lorentz.compare import close, derivatives

KINDS = ["identity", "parity", "time reversal"]
OBJECTS = {"scalar": 1, "vector": 4, "bivector": 6, "axialvector": 4, "pseudoscalar": 1}


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_geometric_product_is_the_product_of_dirac_matrices(backend):
    def oracle(x, y):
        return dirac.components(dirac.matrix(x) @ dirac.matrix(y))

    with equifuse.backend(backend):
        for shapes in ((16,), (16,)), ((3, 1, 16), (5, 16)), ((2, 1, 4, 16), (3, 1, 16)):
            factors = [torch.randn(shape) for shape in shapes]
            close(derivatives(lorentz.geometric_product, factors), derivatives(oracle, factors))


@pytest.mark.parametrize("maps", [5, 10])
def test_equi_linear_weighs_grades_and_their_duals(maps):
    x, coeffs = torch.randn(4, 3, 16), torch.randn(2, 3, maps)
    grades = dirac.matrix(lgatr.primitives.grade_project(x))
    terms = dirac.components(torch.cat([grades, grades @ dirac.BASIS[15]], -3))[..., :maps, :]
    close(lorentz.equi_linear(x, coeffs), torch.einsum("jik,rikm->rjm", coeffs, terms))

    config = lgatr.PrimitivesConfig(subgroup=maps == 10)
    ours, oracle = (
        derivatives(lambda x, w, f=f: f(x, w, config=config), (x, coeffs))
        for f in (lorentz.equi_linear, lgatr.primitives.equi_linear)
    )
    close(ours, oracle)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_functions_compile_to_one_graph_for_all_row_counts(backend):
    config = lgatr.PrimitivesConfig()

    def function(x, coeffs):
        y = lorentz.equi_linear(x, coeffs, config=config)
        return lorentz.extract_axialvector(lorentz.geometric_product(y, x[:, :1], config=config))

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with equifuse.backend(backend), torch._dynamo.config.patch(error_on_recompile=True):
        for rows in 7, 33:
            args = torch.randn(rows, 3, 16, requires_grad=True), torch.randn(2, 3, 10, requires_grad=True)
            results = compiled(*args), function(*args)
            close(*results)
            close(*(torch.autograd.grad(y.square().sum(), args) for y in results))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OBJECTS)
def test_embeddings_are_covariant(name, kind):
    action = dirac.transformation(kind)
    on_vectors = action[1:5, 1:5]
    sign = on_vectors.det()
    assert sign == pytest.approx(1 if kind == "identity" else -1)
    x = torch.randn(3, OBJECTS[name])
    if name == "bivector":
        rows, columns = torch.triu_indices(4, 4, 1)
        upper = torch.zeros(3, 4, 4)
        upper[:, rows, columns] = x
        transformed = (on_vectors @ (upper - upper.mT) @ on_vectors.T)[:, rows, columns]
    else:
        transformed = (x @ on_vectors.T if OBJECTS[name] == 4 else x) * (1 if name in ("scalar", "vector") else sign)
    embed, extract = getattr(lorentz, f"embed_{name}"), getattr(lorentz, f"extract_{name}")
    close(embed(transformed), embed(x) @ action.T)
    close(extract(embed(x) @ action.T), transformed)


def test_embeddings_are_lgatrs_but_for_one_sign():
    for name, width in OBJECTS.items():
        x = torch.randn(2, 3, width)
        expected = getattr(lgatr, f"embed_{name}")(x)
        expected[..., 12] *= -1
        assert torch.equal(getattr(lorentz, f"embed_{name}")(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lorentz.embed_vector(torch.ones(2, 3)), r"vectors of shape \(..., 4\), but got \(2, 3\)"),
        (lambda: lorentz.embed_scalar(torch.tensor(1.0)), r"scalars of shape \(..., 1\), but got \(\)"),
        (lambda: lorentz.extract_vector(torch.ones(4)), r"multivectors of shape \(..., 16\)"),
        (lambda: lorentz.geometric_product(torch.ones(16), torch.ones(2, 1)), r"y of shape \(..., 16\)"),
        (lambda: lorentz.geometric_product(torch.ones(3, 16), torch.ones(2, 16)), "axes that broadcast"),
        (lambda: lorentz.equi_linear(torch.ones(7, 16), torch.ones(2, 1, 5)), r"x of shape \(..., 1, 16\)"),
        (lambda: lorentz.equi_linear(torch.ones(3, 16), torch.ones(2, 3, 7)), r"\(out, in, 10 or 5\)"),
        (lambda: lorentz.equi_linear(torch.ones(3, 16), torch.ones(1, 2, 3, 5)), r"but got \(1, 2, 3, 5\)"),
        (lambda: lorentz.equi_linear(torch.ones(3, 16), torch.ones(2, 3, 10), config={"subgroup": False}), "in, 5"),
    ],
)
def test_wrong_shapes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
