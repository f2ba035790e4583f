"""A recipe with blocks and repeats is the recipe that writes them out."""

import pytest
import torch
from torch.testing import assert_close

from equifuse.pipeline import RecipeError, limits, load
from tests.pipeline.recipes import recipe, stage

pytestmark = pytest.mark.usefixtures("interpreted")

TEXT = """\
inputs:
  x: {domain: node, irreps: 3x0e+2x1o}
blocks:
  widen:
    inputs: [narrow]
    outputs: [wide]
    options: {scalars: 4, hidden: null, normed: true}
    stages:
      - {id: norm, transform: rms_norm, inputs: [narrow], outputs: [even], enabled: $normed}
      - id: glu
        transform: equivariant_glu
        inputs: [even]
        outputs: [wide]
        options:
          irreps_out: $(scalars)x0e+2x1o
          hidden: $hidden
  residual:
    inputs: [x, skip]
    outputs: [y]
    options: {hidden: 2}
    stages:
      - {id: up, transform: widen, inputs: [x], outputs: [u], options: {scalars: 3, hidden: $hidden}}
      - {id: add, transform: add, inputs: [u, skip], outputs: [y]}
stages:
  - {id: a, transform: residual, repeat: 2, inputs: [x, x], outputs: [y], role: trunk}
  - {id: b, transform: widen, inputs: [y], outputs: [z], options: {normed: false}}
"""


def test_blocks_and_repeats_equal_their_stages_written_out(write):
    stages = []
    for name, source, target in (("a_1", "x", "first"), ("a_2", "first", "y")):
        stages += [
            stage(f"{name}_up_norm", "rms_norm", source),
            stage(f"{name}_up_glu", "equivariant_glu", f"{name}_up_norm", hidden=2),
            stage(f"{name}_add", "add", f"{name}_up_glu x", target),
        ]
    by_hand = load(recipe(*stages, stage("b_glu", "equivariant_glu", "y", "z", irreps_out="4x0e+2x1o")))
    pipeline, x = load(write(TEXT)), torch.randn(5, 9)
    pipeline.load_state_dict(by_hand.state_dict())
    assert_close(pipeline(x), by_hand(x))
    assert list(pipeline.stages_with_role("trunk")) == [entry["id"] for entry in stages]


def test_options_at_loading_reach_a_block_and_its_stages(write):
    options = {"a": {"hidden": 5}, "a_2_up_glu": {"hidden": 7}, "b": {"scalars": 1}}
    pipeline = load(write(TEXT), options=options)
    assert [pipeline.transforms[f"a_{i}_up_glu"].gate[0].out_features for i in (1, 2)] == [5, 7]
    assert pipeline.specs["z"].irreps == "1x0e+2x1o"


def test_a_disabled_block_passes_on_its_first_input(write):
    pipeline = load(write(TEXT.replace("role: trunk", "enabled: false") + "outputs: [y]"))
    assert_close(pipeline(x := torch.randn(5, 9))["y"], x)


@pytest.mark.parametrize(
    ("old", "new", "line", "name", "message"),
    [
        ("{normed: false}", "{normd: false}", 26, "b", "Did you mean 'normed'"),
        ("{normed: false}", "{hidden: 0}", 26, "b_glu", "hidden should be greater"),
        ("{normed: false}", "{scalars: [1]}", 15, "b", "needs a number or a text"),
        ("hidden: $hidden\n", "hidden: $hiden\n", 16, "a_1_up", "Did you mean 'hidden'"),
        ("inputs: [even]", "inputs: [x]", 12, "a_1_up_glu", "In widen: Unknown slot 'x'"),
        ("inputs: [y]", "inputs: [y, x]", 26, "b", r"has the inputs \[narrow\], but got 2"),
        ("[u, skip], outputs: [y]", "[u, skip], outputs: [w]", 25, "a_1", "writes its output 'y'"),
        ("up, transform: widen", "up, transform: residual", 22, "a_1_up", "only the blocks above"),
        ("transform: widen, inputs: [y]", "transform: widn, inputs: [y]", 26, "b", "Did you mean 'widen'"),
        ("repeat: 2", "repeat: 0", 25, "a", "an integer from 1"),
        ("inputs: [narrow]\n", "inputs: [wide]\n", 4, None, "names a slot twice"),
        ("id: b,", "id: a_1_up,", 9, "a_1_up_norm", "Duplicate id"),
    ],
)
def test_mistakes_name_their_line(write, old, new, line, name, message):
    with pytest.raises(RecipeError, match=message) as caught:
        load(write(TEXT.replace(old, new, 1)))
    assert (caught.value.line, caught.value.stage) == (line, name)


def nested(levels, uses=1, value=None):
    """Each block uses the one above it, and passes on an option."""
    blocks, above = {}, "rms_norm"
    for level in range(levels):
        options = {"v": value} if level else {}
        stages = [stage("ab"[i], above, "x", ["y", "z"][i], **options) for i in range(uses)]
        blocks[above := f"b{level}"] = {"inputs": ["x"], "outputs": ["y"], "options": {"v": "1"}, "stages": stages}
    return recipe(stage("a", above, "x")) | {"blocks": blocks}


@pytest.mark.parametrize(
    ("document", "limit"),
    [
        (recipe(stage("a", "rms_norm", "x") | {"repeat": 10**30}), limits.STAGES),
        (nested(40, uses=2), limits.STAGES),
        (nested(500), limits.NAME),
        (nested(30, value="$(v)" * 100), limits.TEXT),
        (nested(30, value=["$v"] * 100), limits.VALUES),
    ],
    ids=["repeat", "doubling", "depth", "text", "values"],
)
def test_the_limits_hold_after_writing_out(document, limit):
    with pytest.raises(RecipeError, match=f"The limit is {limit.most:,} {limit.unit}"):
        load(document)
