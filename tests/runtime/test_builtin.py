"""Each step that is no program can be run."""

from equifuse.backends.cpu.codegen.builtin import ROUTINES
from equifuse.program.builtin import Builtin
from equifuse.runtime.steps import STEPS


def test_each_has_a_function_or_a_routine():
    assert STEPS.keys() | ROUTINES.keys() == set(Builtin)
