"""One object file holds code for several levels of processor, and runs the best that it finds."""

import platform
import re
import shutil
import subprocess

import pytest
import torch
from torch.testing import assert_close

import equifuse
from equifuse import o3
from equifuse.backends.cpu import levels
from equifuse.backends.cpu.objects import ObjectFile
from equifuse.backends.cpu.target import Target
from tests.deployment.linking import OK, WRONG_PROCESSOR, Linked

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has several levels")


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def teller(folder, target):
    """A program whose exit status is the width of the vectors of the variant that runs."""
    file = ObjectFile(levels.levels_for(target), 4)
    file.export("width", "", lambda variant, f: f.finish(f.integer(variant.tile.target.vector_bytes)))
    (folder / "width.o").write_bytes(file.compile())
    (folder / "main.c").write_text("int width(void);\nint main(void) { width(); return width(); }")
    output("cc", folder / "main.c", folder / "width.o", "-o", folder / "teller")
    return folder / "teller"


def test_the_best_level_of_this_processor_runs(tmp_path):
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    expected = 64 if {"avx512f", "avx512dq", "avx512bw", "avx512vl"} <= flags else 32 if "avx2" in flags else 16
    assert subprocess.run([teller(tmp_path, "avx512, sse2,avx2")]).returncode == expected


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_older_processors_run_their_own_level_or_are_refused(tmp_path):
    for target, on_old in (("sse2,avx2,avx512", 16), (None, WRONG_PROCESSOR)):
        program = teller(tmp_path, target)
        for processor, expected in (("core2duo", on_old), ("SandyBridge", on_old), ("Haswell", 32)):
            assert subprocess.run(["qemu-x86_64", "-cpu", processor, program]).returncode == expected


def test_the_default_holds_two_levels_with_unwind_tables_and_the_weights_once(tmp_path):
    model = o3.Linear("64x0e", "64x0e")
    path = equifuse.export(model, tmp_path / "model").object
    assert path.read_bytes().count(model.weight.detach().numpy().tobytes()) == 1
    functions = dict(re.findall(r"<([^>]+)>:\n(.*?)(?:\n\n|\Z)", output("objdump", "-d", path), re.S))
    for register, expected in (("%zmm", {"avx512"}), ("%ymm", {"avx2"})):
        users = {name.split(".")[0] for name, code in functions.items() if register in code}
        assert expected <= users <= expected | {"avx512"}
    assert output("readelf", "--debug-dump=frames", path).count(" FDE ") == len(functions)


def test_the_wider_variant_is_right_beside_the_narrower(tmp_path, monkeypatch):
    """Its plans and routines are compiled to AVX2's instructions, so that processors without AVX-512 test them too."""
    narrow = levels.LEVELS["avx2"]

    class Wide(levels.Level):
        target = Target(narrow.target.triple, narrow.target.cpu, levels.LEVELS["avx512"].features)

    monkeypatch.setitem(levels.LEVELS, "avx512", Wide("avx512", *narrow[1:]))
    model = equifuse.Sequential(o3.Linear("20x0e+2x1o", "20x0e+3x1o"), o3.RMSNorm("20x0e+3x1o"))
    run = Linked(equifuse.export(model, tmp_path / "model"))
    for rows in (1, 300):
        with equifuse.backend("torch"):
            expected = model(x := torch.randn(rows, 26, generator=torch.Generator().manual_seed(0)))
        y = torch.empty_like(expected)
        assert run(n_rows=rows, in_features=x, out_features=y) == OK
        assert_close(y, expected)


@pytest.mark.parametrize(("target", "message"), [("avx2,avx3", "Unknown target 'avx3'"), ("avx2,neon", "mixes")])
def test_wrong_targets_are_refused(target, message):
    with pytest.raises(ValueError, match=message):
        levels.levels_for(target)
