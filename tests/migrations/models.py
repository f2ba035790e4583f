"""Small models of every kind that release 0.1.0 could store.

With that release installed, ``python -m tests.migrations.models`` wrote ``0.1.0.pickle.xz``. It is never written again.
"""

import io
import lzma
import pickle
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import equifuse
from equifuse import lorentz, o3

FILE = Path(__file__).with_name("0.1.0.pickle.xz")

A, B = "2x0e+1x0o+2x1o", "2x0e+1x1o"
X, PAIR, GROUP = [(9,)], [(2, 16), (3,)], lorentz.PrimitivesConfig()

IRREPS_RECIPE = {
    "inputs": {"a": {"domain": "node", "irreps": A}, "b": {"domain": "node", "irreps": B}},
    "stages": [
        {"id": "join", "transform": "concat", "inputs": ["a", "b"], "outputs": ["c"]},
        {"id": "norm", "transform": "rms_norm", "inputs": ["c"], "outputs": ["d"]},
        {"id": "mlp", "transform": "e3mlp", "inputs": ["d"], "outputs": ["e"], "options": {"variant": "gate"}},
        {"id": "glu", "transform": "equivariant_glu", "inputs": ["e"], "outputs": ["f"], "options": {"hidden": 2}},
        {"id": "out", "transform": "irrep_linear", "inputs": ["f"], "outputs": ["g"], "options": {"irreps_out": B}},
        {"id": "skip", "transform": "add", "inputs": ["b", "g"], "outputs": ["h"]},
    ],
}
LORENTZ_RECIPE = {
    "inputs": {"jet": {"domain": "particle", "mv_channels": 2}},
    "stages": [{"id": "norm", "transform": "equi_layer_norm", "inputs": ["jet"], "outputs": ["normed"]}],
}


class Own(equifuse.Block):
    def __init__(self):
        super().__init__(x=o3.Layout(B), s=equifuse.ScalarLayout(3))
        self.dense = nn.Linear(3, 3)

    def trace(self, x, s):
        return x * equifuse.trace(self.dense, s).apply("tanh")


def e3nn_layers():
    from e3nn import nn as e3nn_nn
    from e3nn import o3 as e3nn_o3

    gate = e3nn_nn.Gate("1x0e", [torch.tanh], "1x0e", [torch.sigmoid], "1x1o")
    norm = e3nn_nn.NormActivation(gate.irreps_out, torch.tanh)
    square = e3nn_o3.TensorSquare(gate.irreps_out, "2x0e")
    net = e3nn_nn.FullyConnectedNet([2, 3, 1], torch.tanh)
    return nn.Sequential(e3nn_o3.Linear(A, gate.irreps_in), gate, norm, square, net)


def e3nn_product(name, *irreps):
    from e3nn import o3 as e3nn_o3

    return getattr(e3nn_o3, name)(*irreps)


def lgatr_network(is_slim):
    import lgatr

    if is_slim:
        return lgatr.LGATrSlim(1, 2, 1, 2, 3, 1, 2, num_heads=1, dropout_prob=0.1)
    return lgatr.LGATr(1, 2, 1, 2, 3, 1, 2, attention={"num_heads": 1}, mlp={}, dropout_prob=0.1)


def accelerated(build, *arguments):
    model = build(*arguments)
    assert equifuse.accelerate(model).fused
    return model


def e3mlp(variant):
    return partial(o3.E3MLP, A, B, B, variant=variant, layers=2), X


VARIANTS = ("basic", "normact", "gate", "gatemagnitudes", "film", "resnormact", "resgatemagnitudes", "bilinear", "glu")

#: How each is built, and the trailing shapes of its inputs.
MODELS = {
    "sequence": (lambda: equifuse.Sequential(o3.Dropout(A, 0.1), o3.RMSNorm(A), o3.Linear(A, B, biases=True)), X),
    "glu": (partial(o3.EquivariantGLU, A, B, 2, bilinear=True, bilinear_width=2), X),
    "feed forward": (partial(o3.GLUFeedForward, A, B, 2), X),
    "gate": (partial(o3.Gate, "1x0e", [torch.tanh], "1x0e", [torch.sigmoid], "1x1o"), [(5,)]),
    "norm activation": (partial(o3.NormActivation, A, nn.functional.silu), X),
    "product": (partial(o3.FullyConnectedTensorProduct, B, "1x2e", "1x1o"), [(5,), (5,)]),
    "shared weights": (partial(o3.Linear, B, B, internal_weights=False), [(5,), [5]]),
    "row weights": (partial(o3.Linear, B, B, shared_weights=False), [(5,), (5,)]),
    **{f"e3mlp {variant}": e3mlp(variant) for variant in VARIANTS},
    "own block": (Own, [(5,), (3,)]),
    "lorentz": (
        lambda: equifuse.Sequential(
            lorentz.EquiLayerNorm(),
            lorentz.GeoMLP(lorentz.MLPConfig(2, 3, dropout_prob=0.1), GROUP),
            lorentz.EquivariantGLU(2, 1, GROUP, 3, 1, 2),
        ),
        PAIR,
    ),
    "recipe": (lambda: equifuse.pipeline.load(IRREPS_RECIPE), [(9,), (5,)]),
    "lorentz recipe": (lambda: equifuse.pipeline.load(LORENTZ_RECIPE), [(2, 16)]),
    "e3nn": (partial(accelerated, e3nn_layers), X),
    "e3nn connected": (partial(accelerated, e3nn_product, "FullyConnectedTensorProduct", B, B, B), [(5,), (5,)]),
    "e3nn elementwise": (partial(accelerated, e3nn_product, "ElementwiseTensorProduct", B, B), [(5,), (5,)]),
    "e3nn full": (partial(accelerated, e3nn_product, "FullTensorProduct", B, B), [(5,), (5,)]),
    "lgatr": (partial(accelerated, lgatr_network, False), PAIR),
    "lgatr slim": (partial(accelerated, lgatr_network, True), [(2, 4), (3,)]),
}


def results(model, inputs):
    with torch.no_grad():
        return [y for y in tree_leaves(model(*inputs)) if y is not None]


def saved(x):
    torch.save(x, file := io.BytesIO())
    return file.getvalue()


def drawn(shape):
    """A shape in a list has no rows, and a tensor stands for itself."""
    if isinstance(shape, torch.Tensor):
        return shape
    return torch.randn(shape) if isinstance(shape, list) else torch.randn(3, *shape)


def record(build, shapes):
    """The model is stored after a call, as a trained one is."""
    model = build().eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    inputs = list(map(drawn, shapes))
    data = saved((inputs, results(model, inputs)))
    return {"data": data, "model": saved(model), "state": saved(model.state_dict())}


if __name__ == "__main__":
    from tests.migrations.models import MODELS, record  # So that no pickle names `__main__`.

    assert equifuse.__version__ == "0.1.0"
    torch.manual_seed(0)
    FILE.write_bytes(lzma.compress(pickle.dumps({name: record(*model) for name, model in MODELS.items()})))
