"""The ways in which a user reaches a fused layer."""

from __future__ import annotations

import copy
import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

import equifuse
from benchmarks.cases import Case
from benchmarks.modes import outputs
from benchmarks.peers import CHANNEL_LAST, Peer

WAYS = ("module", "sequential", "recipe", "host", "compiled", "ir_mul", "exported")

_TRANSFORMS = {
    ("o3", "Linear"): "irrep_linear",
    ("o3", "EquivariantGLU"): "equivariant_glu",
    ("o3", "GLUFeedForward"): "glu_feed_forward",
    ("o3", "E3MLP"): "e3mlp",
    ("o3", "RMSNorm"): "rms_norm",
    ("o3", "Dropout"): "irrep_dropout",
    ("lorentz", "EquiLinear"): "equi_linear",
    ("lorentz", "EquivariantGLU"): "multivector_glu",
    ("lorentz", "GeoMLP"): "geo_mlp",
    ("lorentz", "EquiLayerNorm"): "equi_layer_norm",
}
_FROM_THE_WIRING = ("irreps", "irreps_in", "in_mv_channels", "in_s_channels", "mv_channels", "s_channels", "primitives")
_IN_E3NN = ("Linear", "TensorProduct", "FullyConnectedTensorProduct", "Gate", "NormActivation", "SphericalHarmonics")
_IN_LGATR = (
    "EquiLinear",
    "EquiLayerNorm",
    "ScalarGatedNonlinearity",
    "GeometricBilinear",
    "GeoMLP",
    "SlimLinear",
    "SlimRMSNorm",
    "SlimMLP",
)


def supports(way: str, case: Case) -> bool:
    if way == "host":
        return case.layer in _IN_E3NN or (case.layer in _IN_LGATR and find_spec("lgatr") is not None)
    if way == "ir_mul":
        return case.kind in CHANNEL_LAST
    if way == "exported":
        return not case.is_random and not case.has_index
    if way == "compiled":
        return case.kind != "graph-norm"  # The number of graphs is read from the data.
    return way != "recipe" or (case.group, case.layer) in _TRANSFORMS


def enter(way: str, case: Case, module: nn.Module, peers: Sequence[Peer]) -> nn.Module:
    """What a user would call, on the weights of ``module``. A stacked case is a ``Sequential`` already."""
    if way == "recipe":
        return _Recipe(case, module)
    if way == "host":
        host = peers[0].build()
        if not (report := equifuse.accelerate(host)).fused:
            raise RuntimeError(f"accelerate left the layer alone: {[entry.reason for entry in report.skipped]}")
        return host
    if way == "ir_mul":
        return equifuse.o3.IrMul(module)
    if way == "exported":
        return _Exported(module, case.inputs(1))
    return compiled(module) if way == "compiled" else module


def accelerated(model: nn.Module) -> nn.Module:
    """An accelerated copy."""
    model = copy.deepcopy(model)
    equifuse.accelerate(model)
    return model


def compiled(module: nn.Module) -> nn.Module:
    """Specialised to its shapes. ``fullgraph`` makes a graph break or the recompile limit raise, not run eagerly."""
    return torch.compile(module, dynamic=False, fullgraph=True)  # type: ignore[return-value]


def c_function(model: nn.Module, example_inputs: Any = None) -> Any:
    """The model's exported function, built for this processor."""
    with tempfile.TemporaryDirectory() as folder:
        files = equifuse.export(model, Path(folder, "model"), example_inputs, target="native")
        library = files.object.with_suffix(".so")
        subprocess.run(["cc", "-shared", files.object, "-lm", "-o", library], check=True)
        return ctypes.CDLL(library).model_run


class _Exported(nn.Module):
    """Exported code, called like its layer."""

    def __init__(self, module: nn.Module, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.function = c_function(module, tuple(inputs))
        self.shapes = [y.shape[1:] for y in outputs(module(*inputs))]

    def forward(self, *inputs: Any) -> Any:
        rows = len(inputs[0])
        results = tuple(torch.empty(rows, *shape) for shape in self.shapes)
        addresses = [x.data_ptr() for x in outputs(inputs + results) if x.numel()]
        if status := self.function(*map(ctypes.c_int64, [rows, *addresses])):
            raise RuntimeError(f"The exported function returned {status}.")
        return results


class _Recipe(nn.Module):
    """A pipeline of one stage, called like its layer."""

    def __init__(self, case: Case, module: nn.Module) -> None:
        from equifuse import pipeline

        super().__init__()
        spec: Any
        if case.group == "o3":
            spec = pipeline.FeatureSpec("node", irreps=str(module.irreps_in))
        else:
            mv_channels, s_channels = (shape[0] if shape else 0 for shape in case.shapes)
            spec = pipeline.MultivectorSpec("node", mv_channels, s_channels)
        options = {k: x for k, x in case.options.get("config", case.options).items() if k not in _FROM_THE_WIRING}
        stage = {"id": "layer", "transform": _TRANSFORMS[case.group, case.layer], "inputs": ["x"], "outputs": ["y"]}
        self.pipeline = pipeline.load([stage | {"options": options}], inputs={"x": spec})
        self.pipeline.load_state_dict({f"transforms.layer.{key}": x for key, x in module.state_dict().items()})

    def forward(self, *inputs: Any) -> Any:
        return self.pipeline(x=inputs if len(inputs) > 1 else inputs[0])["y"]
