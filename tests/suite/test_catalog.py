"""The catalogue holds every public layer, so that no hard case is left out for a new one."""

import pytest
from torch import nn

import equifuse
from equifuse import lorentz, o3
from equifuse.lorentz.heads import Attending
from equifuse.o3.e3mlp import VARIANTS
from tests.suite.support import CASES


def test_every_public_module_and_fused_function_has_a_case():
    pipeline = pytest.importorskip("equifuse.pipeline")
    modules = [case.build() for case in CASES]
    public = [getattr(home, name) for home in (equifuse, o3, lorentz, pipeline) for name in home.__all__]
    kinds = {x for x in public if isinstance(x, type) and issubclass(x, nn.Module)}
    kinds = {kind for kind in kinds if not issubclass(kind, Attending)}  # These mix rows: see tests/lorentz.
    assert kinds - set(map(type, modules)) == {equifuse.Block, equifuse.Potential}  # Those are only bases.
    assert any(isinstance(module, equifuse.Block) and type(module) not in kinds for module in modules)
    assert {module.variant for module in modules if isinstance(module, o3.E3MLP)} == set(VARIANTS)

    plain = "embed_", "extract_", "get_"  # Embeddings and spurions need only PyTorch's own operators.
    functions = {f"o3.{name}" for name in o3.__all__ if name.islower() and name != "reverse_edges"}
    functions |= {f"lorentz.{x}" for x in lorentz.__all__ if x.islower() and not x.startswith(plain)}
    functions.remove("lorentz.lab")  # A module, whose steps break the symmetry on purpose: see tests/lorentz.
    assert functions <= {case.name for case in CASES}
