"""The comparison of a native launch with its steps, at toy size."""

import pytest

from benchmarks import launch
from equifuse.runtime import play
from references import timing


@pytest.mark.parametrize(("case", "launched"), [("slim-s-10", "yes"), ("convolution", "no")])
def test_both_ways_agree_and_the_runtime_is_left_as_it_was(monkeypatch, case, launched):
    monkeypatch.setattr(timing, "_SAMPLE", 1e-9)
    monkeypatch.setitem(launch.SIZES, "s", (2, 2, 4, 1))
    before = play.FEWEST_STEPS_TO_LAUNCH
    assert launch.measure(case, seconds=0)["Launched"] == launched
    assert before == play.FEWEST_STEPS_TO_LAUNCH
