"""Files as people write them give the clean file's pipeline, or an error with the place and the cause."""

import json
import pickle
import random
import re

import pytest
import torch
from ruamel.yaml import YAML

from equifuse.o3 import Irreps
from equifuse.pipeline import FeatureSpec, RecipeError, load
from equifuse.pipeline.document import parse
from tests.pipeline.recipes import CLEAN, EXAMPLES, recipe, sample, stage

DATA = YAML(typ="safe").load(CLEAN)
STAGES = CLEAN[CLEAN.index("  - id: norm") : CLEAN.index("outputs: {")]


def edit(*pairs, text=CLEAN):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    return text


def identity(source, *arguments):
    torch.manual_seed(0)
    pipeline = load(source, *arguments)
    weights = {name: x.tolist() for name, x in pipeline.state_dict().items()}
    return repr(pipeline), dict(pipeline.specs), pipeline.wiring.stages, weights


SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 5),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "byte-order mark and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "comments": "# Größe 健 ✅\n" + CLEAN.replace("\n", "  # [not: yaml\n#\n"),
    "trailing spaces": CLEAN.replace("\n", "  \n   \n"),
    "no final line end": CLEAN.rstrip(),
    "markers": f"%YAML 1.1\n---\n{CLEAN}...\n",
    "closing dashes": f"---\n{CLEAN}---\n",
    "indented": re.sub(r"(?m)^", "    ", CLEAN),
    "flush list": edit(STAGES, re.sub(r"(?m)^  ", "", STAGES)),
    "aliases": edit("irreps: 4x", "irreps: &layout 4x", "irreps_out: 4x0e+2x1o", "irreps_out: *layout"),
    "alias of a list": edit("outputs: [normed]", "outputs: &n [normed]", "inputs: [normed]", "inputs: *n"),
    "merge key": edit("- id: norm", "- &first\n    id: norm", "- id: mlp", "- <<: *first\n    id: mlp"),
    "merge list": edit("variant: normact", "<<: [{variant: normact}, {variant: film, biases: true}]"),
    "json": json.dumps(DATA),
    "json with tabs": json.dumps(DATA, indent="\t"),
    "sorted json": json.dumps(DATA, indent=2, sort_keys=True),
    "block lists": edit("inputs: [x]", "inputs:\n      - x"),
    "trailing commas": edit("[x]", "[x,]", "0.00001}", "0.00001, }"),
    "quotes": edit("id: mlp", "'id': \"mlp\"", "out: 4x0e+2x1o", "out: '4x0e+2x1o'"),
    "spaces in layouts": CLEAN.replace("4x0e+2x1o", "4x0e + 2 x 1o"),
    "folded layout": edit("out: 4x0e+2x1o", "out: >\n        4x0e +\n        2x1o"),
    "exponent without a dot": edit("0.00001", "1e-5"),
    "capital exponent": edit("0.00001", "1.0E-05"),
    "quoted exponent": edit("0.00001", "'1e-5'"),
    "False": edit("false", "False"),
    "no": edit("false", "no"),
    "standard tags": edit("normact", "!!str normact", "0.00001", "!!float 1e-5"),
    "null option": edit("variant:", "irreps_hidden: null\n      variant:"),
    "all spec fields": edit("node,", "node, representation: irreps, frame: global, width: null, support: ~,"),
    "nested": "pipeline:\n" + re.sub(r"(?m)^", "  ", CLEAN),
}


@pytest.mark.parametrize("name", SAME)
def test_same_pipeline(name, write):
    assert identity(write(SAME[name], "saved (1).YML")) == identity(write(CLEAN))


def test_parsed_data_and_bare_lists(write):
    clean, specs = identity(str(write(CLEAN))), {"x": FeatureSpec("node", irreps="4x0e+2x1o")}
    assert identity(DATA) == identity({"pipeline": DATA}) == clean
    assert identity(write(STAGES), specs)[1:] == identity(DATA["stages"], specs)[1:] == clean[1:]


def test_arguments_replace_inputs_and_options(write):
    options = {"mlp": {"irreps_out": Irreps("7x0e")}}
    pipeline = load(write(CLEAN), {"x": FeatureSpec("edge", irreps="0e + 1o")}, options=options)
    assert pipeline.specs["y"] == FeatureSpec("edge", irreps="7x0e")
    assert pipeline.transforms["mlp"].variant == "normact"
    with pytest.raises(RecipeError, match=r"Unknown stage 'mpl'\. Did you mean 'mlp'"):
        load(write(CLEAN), options={"mpl": {}})


@pytest.mark.parametrize("layout", ["0x1e", "0x0e", "0x10e", "0e", "1e", "0o"])
def test_layouts_that_look_like_numbers(layout, write):
    pipeline = load(write(CLEAN.replace("4x0e+2x1o", layout)))
    assert pipeline.specs["x"].irreps == pipeline.specs["y"].irreps == str(Irreps(layout))


def test_a_layout_that_another_reader_took_for_a_number():
    with pytest.raises(RecipeError, match="put it in quotes"):
        load(recipe(stage("a", "irrep_linear", "x", irreps_out=0x1E)))


def test_switch_words_are_names_outside_options(write):
    assert "no" in load(write(CLEAN.replace("normed", "no"))).specs
    assert parse(b"[no, 'no', 0x20, 1_000, 010, 2001-01-01]").data() == [False, "no", 32, 1000, 10, "2001-01-01"]


# The text, the line, the stage and parts of the cause.
REFUSED = [
    (edit("false\n", "false\n      variant: film\n"), 17, "mlp", "Duplicate key 'variant': line 15"),
    (CLEAN + "stages: []\n", 18, None, "Duplicate key 'stages'"),
    (edit("id: mlp", "id: norm"), 9, "norm", "Duplicate id 'norm': line 4"),
    (edit("stages:", "stage:"), 3, None, "Unknown key 'stage'. Did you mean 'stages'"),
    (edit("options: {", "option: {"), 8, "norm", "Did you mean 'options'"),
    (edit("irreps:", "irrep:"), 2, None, "Did you mean 'irreps'"),
    ("plugins: [evil.py]\n" + CLEAN, 1, None, "never imports code"),
    (edit("e3mlp", "E3_MLP"), 10, "mlp", "Unknown transform 'E3_MLP'. Did you mean 'e3mlp'"),
    (edit("rms_norm", "os.system"), 5, "norm", "Unknown transform"),
    (edit("variant:", "varient:"), 15, "mlp", "Unknown option 'varient'. Did you mean 'variant'"),
    (edit("normact", "flim"), 15, "mlp", "Unknown variant 'flim'. Did you mean 'film'"),
    (edit("biases: false", "biases: 0"), 16, "mlp", "biases should be a valid boolean, but got 0"),
    (edit("biases: false", "layers: true"), 16, "mlp", "layers should be a valid integer"),
    (edit("biases: false", "layers: 2.5"), 16, "mlp", "layers should be a valid integer"),
    (edit("biases: false", "layers: 0"), 16, "mlp", "greater than or equal to 1"),
    (edit("0.00001", "small"), 8, "norm", "eps should be a valid number"),
    (edit("0.00001", ".nan"), 8, "norm", "finite"),
    (edit("out: 4x0e+2x1o", "out:"), 14, "mlp", "'irreps_out' has no value"),
    (edit("{eps: 0.00001}", "[eps]"), 8, "norm", "options must be a mapping"),
    (edit("[x]", "x"), 6, "norm", "inputs must be a list"),
    (edit("id: norm", "id: 1"), 4, None, "Put it in quotes"),
    (edit("id: norm", 'id: "a\\e[2J"'), 4, None, "printable"),
    (edit("id: norm", "id: a.b"), 4, "a.b", "no dot"),
    (edit("id: norm", "id: update"), 4, "update", "Try 'update_1'"),
    (edit("    transform: e3mlp\n", ""), 9, "mlp", "needs the key transform"),
    (edit("domain: node, ", ""), 2, None, "domain is missing"),
    (edit("node,", "node, width: 9,"), 2, None, "width must be None or 10"),
    (edit("node,", "node, frame: bond,"), 4, "norm", "global frame"),
    (edit("node,", "node, mv_channels: 1,"), 2, None, "Unknown multivector key 'irreps'"),
    (edit("irreps: 4x0e+2x1o", "mv_channels: 4"), 4, "norm", "Expected irreps features"),
    (edit("rms_norm", "geo_mlp", "{eps: 0.00001}", ""), 4, "norm", "Expected multivector features"),
    (edit("inputs: [normed]", "inputs: [normd]"), 11, "mlp", "Undefined slot 'normd'. Did you mean 'normed'"),
    (edit("[x]", "[y]"), 6, "norm", "undefined until the stage 'mlp'"),
    (STAGES, 3, "norm", "Declare it under inputs"),
    (edit("features: y", "features: yy"), 17, None, "Did you mean 'y'"),
    (edit("[y]", "[normed]"), 12, "mlp", "'normed' is written twice"),
    (edit("[y]", "[x]"), 12, "mlp", "it is an input"),
    (edit("[x]", "[x, x]"), 4, "norm", "takes 1 input, but got 2"),
    (edit("[x]", "[]"), 4, "norm", "takes 1 input, but got 0"),
    (edit("[y]", "[y, z]"), 12, "mlp", "gives 1 output, but the stage names 2"),
    (edit("out: 4x0e+2x1o", "out: 4x0e+2x1"), 14, "mlp", "Malformed layout"),
    (edit("out: 4x0e+2x1o", "out: 4x0e 2x1o"), 14, "mlp", "Malformed layout"),
    (edit("4x0e+", "-4x0e+"), 2, None, "Malformed layout"),
    ("", 1, None, "empty"),
    ("# nothing\n", 1, None, "empty"),
    ("hello", 1, None, "must be a mapping"),
    ("stages: []", 1, None, "at least one stage"),
    (edit("normact", "!!python/object/apply:os.getcwd []"), 15, "mlp", "tag '!!python/object/apply:os.getcwd'"),
    (edit("normact", "!include other.yaml"), 15, "mlp", "tag '!include'"),
    (edit("normact", "*missing"), 15, "mlp", "alias *missing"),
    ("a: &a [*a]", 1, None, "alias *a"),
    (f"{CLEAN}---\n{CLEAN}", 19, None, "one YAML document"),
    (edit("    transform: rms", "\ttransform: rms"), 5, "norm", "not tabs"),
    (edit("id: norm", "id:\xa0norm"), 5, None, "Line 4 has a no-break space"),
    (f"```yaml\n{CLEAN}```", 1, None, "code fence"),
    (edit("[x]", "[x"), 7, "norm", "from line 6"),
    (edit("stages:", "stages: # größe").encode("cp1252"), 3, None, "UTF-8"),
    ("%YAML 1.9\n---\n" + CLEAN, 1, None, "Not valid YAML"),
    ('a: "\\UFFFFFFFF"', 1, None, "Not valid YAML"),
]


@pytest.mark.parametrize(("text", "line", "stage_id", "cause"), REFUSED, ids=[row[-1] for row in REFUSED])
def test_refused(text, line, stage_id, cause, write):
    path = write(text)
    with pytest.raises(RecipeError, match=re.escape(cause)) as caught:
        load(path)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.file, error.line, error.stage) == (str(path), line, stage_id)
    assert str(error).startswith(f"{path}:{line}: " + (f"stage {stage_id!r}: " if stage_id else ""))


TOKENS = r"[\w.+-]+|\s+|."
SPLICES = [
    *"[]{}:,-#&*!|>'\"%@?\n\t\0é",
    *["", "~", "no", "true", "-1", "0", "3", "1e9", "9" * 30, ".inf", "0x1e", "5x0o", "1e+2o", "[]", "{}", "<<", "&a "],
    *["*a", "!!set ", "---", "add", "concat", "e3mlp", "geo_mlp", "irrep_linear", "edge", "keys", "biases", "layers"],
]


@pytest.mark.parametrize("original", [CLEAN, *(re.sub("#.*\n", "", path.read_text()) for path in EXAMPLES)], ids=len)
def test_mutated_recipes_give_pipelines_or_clear_errors(original, write, interpreted):
    rng, loaded = random.Random(0), []
    for _ in range(120):
        tokens = re.findall(TOKENS, original) if rng.random() < 0.8 else original.splitlines(keepends=True)
        words = [i for i, token in enumerate(tokens) if len(token.strip()) > 1]
        for _ in range(rng.choice([1, 1, 2])):
            position = rng.choice(words if rng.random() < 0.7 else range(len(tokens)))
            tokens[position] = rng.choice(rng.choice([SPLICES, [tokens[i] for i in words]]))
        path = write("".join(tokens))
        try:
            loaded.append(load(path))
        except RecipeError as error:
            message = str(error)
            assert re.fullmatch(rf"{re.escape(str(path))}:\d+: .{{10,700}}\.", message), "".join(tokens)
    assert 2 <= len(loaded) < 90
    for pipeline in loaded[:2]:
        outputs = pipeline(**{slot: sample(pipeline.specs[slot]) for slot in pipeline.wiring.required})
        assert outputs.keys() == pipeline.wiring.outputs.keys()
