"""A recipe past a limit is refused before anything is built."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

from equifuse.o3.e3mlp import NONLINEARITIES, VARIANTS
from equifuse.pipeline import FeatureSpec, MultivectorSpec, RecipeError, limits, load
from equifuse.pipeline.transforms.factory import BUILT_IN
from tests.pipeline.recipes import CLEAN, GRAPH, MULTIVECTORS, every_graph_stage, recipe, stage


def chain(count, transform, spec, **options):
    spec = {"domain": "node", "irreps": spec} if isinstance(spec, str) else spec
    return json.dumps(recipe(*(stage(f"s{i + 1}", transform, f"s{i}", **options) for i in range(count)), s0=spec))


ALL_IRREPS = "+".join(f"{degree}{parity}" for degree in range(13) for parity in "eo")
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
DOUBLING = [stage(f"s{i + 1}", "concat", f"s{i} s{i}") for i in range(60)]


def on_graph(transform, inputs, species=2, x="0e", **options):
    specs = GRAPH | {"species": GRAPH["species"] | {"width": species}, "x": {"domain": "edge", "irreps": x}}
    return json.dumps(recipe(stage("a", transform, inputs, **options), **specs))


HEAD = "orbital_head", "x species edges reverse"

PAST = {
    "size": (CLEAN + "#" * 300_000, limits.SIZE),
    "nesting": ("[" * 100_000, limits.NESTING),
    "block nesting": ("- " * 100_000, limits.NESTING),
    "nesting by aliases": (
        "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)),
        limits.NESTING,
    ),
    "values": ("[" + "a," * 100_000 + "]", limits.VALUES),
    "alias expansion": (LAUGHS, limits.VALUES),
    "aliased text": (f"[&a {'x' * 100_000}, {'*a, ' * 5000}]", limits.TEXT),
    "name": (CLEAN.replace("normed", "n" * 129), limits.NAME),
    "stages": (chain(257, "rms_norm", "0e"), limits.STAGES),
    "ports": (json.dumps(recipe(stage("a", "add", "x " * 65))), limits.PORTS),
    "degree": (chain(1, "equivariant_glu", "0e+1000000e", bilinear=True), limits.DEGREE),
    "terms": (chain(1, "irrep_linear", "+".join(["0e"] * 60_000)), limits.TERMS),
    "terms by doubling": (json.dumps(recipe(*DOUBLING, s0={"domain": "node", "irreps": "0x0e"})), limits.TERMS),
    "width": (chain(1, "irrep_linear", "0e", irreps_out="999999999999x1o"), limits.WIDTH),
    "channels": (chain(1, "equi_linear", MULTIVECTORS, out_mv_channels=10_000), limits.WIDTH),
    "layers": (chain(1, "e3mlp", "0e", layers=100_000, variant="normact"), limits.LAYERS),
    "layers of geo_mlp": (chain(1, "geo_mlp", MULTIVECTORS, num_layers_mlp=10_000), limits.LAYERS),
    "paths": (chain(2, "irrep_linear", "+".join(["0e"] * 256)), limits.PATHS),
    "paths of products": (chain(256, "equivariant_glu", ALL_IRREPS, bilinear=True), limits.PATHS),
    "components": (chain(256, "irrep_dropout", "100000x0e"), limits.COMPONENTS),
    "parameters": (chain(1, "irrep_linear", "100000x0e"), limits.PARAMETERS),
    "parameters in all": (chain(256, "irrep_linear", "640x0e"), limits.PARAMETERS),
    "hidden": (chain(1, "equivariant_glu", "0e", hidden=10**40), limits.PARAMETERS),
    "species": (on_graph("embedding", "species", 129), limits.SPECIES),
    "pairs": (on_graph("species_linear", "x species edges", 128, "100x0e"), limits.PARAMETERS),
    "embedding": (on_graph("embedding", "species", width=10**9), limits.PARAMETERS),
    "harmonics": (on_graph("spherical_harmonics", "vectors", lmax=10**5), limits.DEGREE),
    "basis": (on_graph("radial_basis", "vectors", cutoff=1, count=10**9), limits.PATHS),
    "radial layers": (on_graph("radial_scale", "x x", hidden_layers=10**5), limits.LAYERS),
    "factored paths": (on_graph("factored_product", "x x", x="+".join(["0e"] * 256)), limits.PATHS),
    "rotations": (on_graph("so2_convolution", "x vectors", x="+".join(["12e"] * 256)), limits.PATHS),
    "full paths": (on_graph("full_product", "x x", x="+".join(["0e"] * 256)), limits.PATHS),
    "square": (chain(1, "tensor_square", "1000x0e"), limits.PARAMETERS),
    "weights of pairs": (on_graph("species_product", "x species edges", 128, "100x0e"), limits.COMPONENTS),
    "orbitals": (on_graph(*HEAD, orbitals=["999i" * 16, [10**9]]), limits.ORBITALS),
    "masks": (on_graph(*HEAD, 128, "0x0e", orbitals=["64s"] * 128), limits.COMPONENTS),
    "ratio": (chain(1, "geo_mlp", MULTIVECTORS, mlp_ratio=10**6), limits.PARAMETERS),
}


@pytest.mark.parametrize("name", PAST)
def test_refused_before_any_module_exists(name, write, monkeypatch):
    text, limit = PAST[name]
    monkeypatch.setattr(nn.Module, "register_parameter", lambda *_: pytest.fail("A layer was built."))
    with pytest.raises(RecipeError, match=f"The limit is {limit.most:,} {limit.unit}"):
        load(write(text))


CAPPED = """
import resource, sys
from pathlib import Path
import torch
from equifuse.pipeline import RecipeError, load, register_transform

@register_transform("dense")
def dense(options, inputs, mapper):
    return torch.nn.Linear(1, options["width"]), inputs

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, resource.getrlimit(resource.RLIMIT_AS)[1]))
for path in sys.argv[1:]:
    try:
        load(path)
    except RecipeError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_refused_within_64_mib(write):
    texts = [text for text, _ in PAST.values()] + [chain(1, "dense", "0e", width=10**9)]
    paths = [write(text, f"{i}.yaml") for i, text in enumerate(texts)] + ["/dev/zero"]
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert done.stdout.count("The limit is") == len(paths), done.stdout + done.stderr


def test_parsed_data_has_the_limits_too():
    loop, wide = [], ["x"] * 9
    loop.append(loop)
    for _ in range(20):
        wide = [wide] * 9
    for data, cause in ((loop, "nesting"), (wide, "alias expansion")):
        with pytest.raises(RecipeError, match=cause):
            load(data)


def test_real_sizes_are_within_the_limits(write):
    deep = "128x0e+16x0o+8x1e+64x1o+24x2e+8x2o+8x3e+24x3o+16x4e+4x4o+4x5e+12x5o+8x6e"
    unmerged = "+".join(["4x0e+4x0o+4x1e+4x1o+4x2e+4x2o+4x3e+4x3o+4x4e+4x4o"] * 11)
    assert len(load(write(chain(256, "rms_norm", deep))).transforms) == 256
    for layout, variant in ((deep, "bilinear"), (unmerged, "film")):
        blueprint = BUILT_IN["e3mlp"].blueprint({"variant": variant, "layers": 4}, [FeatureSpec("node", irreps=layout)])
        (blueprint.size * 10).check()


ON_GRAPHS = {entry["transform"] for entry in every_graph_stage()["stages"]}


def test_counted_parameters_of_graph_stages_are_those_built():
    pipeline = load(document := every_graph_stage())
    for entry in document["stages"]:
        inputs = [pipeline.specs[slot] for slot in entry["inputs"]]
        blueprint = BUILT_IN[entry["transform"]].blueprint(entry["options"], inputs)
        assert blueprint.size.parameters == sum(x.numel() for x in pipeline.transforms[entry["id"]].parameters()), entry


def test_every_limit_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
    for limit in vars(limits).values():
        assert not isinstance(limit, limits.Limit) or f"| {limit.most:,} | {limit.unit} |" in manual


@pytest.mark.parametrize(
    "name", [name for name in BUILT_IN if name not in ("add", "concat", *ON_GRAPHS - {"tensor_square"})]
)
def test_counted_parameters_are_those_built(name):
    rng, factory = random.Random(name), BUILT_IN[name]

    def layout():
        return "+".join(f"{rng.randrange(4)}x{rng.randrange(3)}{rng.choice('eo')}" for _ in range(rng.randint(1, 4)))

    draws = {
        "layout": layout,
        "true or false": lambda: rng.random() < 0.5,
        "true, false or one per term": lambda: rng.random() < 0.5,
        "true, false or copy": lambda: rng.choice((True, False, "copy")),
        "channelwise, full": lambda: rng.choice(("channelwise", "full")),
        "integer from 0": lambda: rng.randrange(4),
        "integer from 1": lambda: rng.randint(1, 4),
        ", ".join(VARIANTS): lambda: rng.choice((*VARIANTS, "basic")),
        ", ".join(NONLINEARITIES): lambda: rng.choice(NONLINEARITIES),
    }
    for _ in range(120 if name == "e3mlp" else 25):
        kinds = {option: field.description for option, field in factory.options.model_fields.items()}
        options = {option: draws[kind]() for option, kind in kinds.items() if kind in draws and rng.random() < 0.8}
        multivectors = MultivectorSpec("particle", rng.randint(1, 3), rng.randrange(3), rng.random() < 0.5)
        spec = FeatureSpec("node", irreps=layout()) if factory.takes_irreps else multivectors
        if name == "grid_activation":
            spec, options["resolution"] = FeatureSpec("node", irreps="3x0e+3x1o"), rng.randint(3, 5)
        blueprint = factory.blueprint(options, [spec])
        assert blueprint.size.parameters == sum(x.numel() for x in blueprint.build().parameters()), (spec, options)
