"""A command replaces its own section of a page, and nothing else."""

import re

import pytest

from benchmarks import cli
from references.pages import DOCS, renew_section

PAGE = "# Title\n\nIntro.\n\n## A\n\nOn A.\n\n### Same\n\nOld a.\n\n## B\n\n### Same\n\nOld b.\n"


@pytest.mark.parametrize(
    ("headings", "expected"),
    [
        (["A"], PAGE.replace("On A.\n\n### Same\n\nOld a.", "New.")),
        (["A", "Same"], PAGE.replace("Old a.", "New.")),
        (["B", "Same"], PAGE.replace("Old b.", "New.")),
        (["A", "Other"], PAGE.replace("Old a.", "Old a.\n\n### Other\n\nNew.")),
        (["C", "Same"], PAGE + "\n## C\n\n### Same\n\nNew.\n"),
    ],
)
def test_only_one_section_changes(headings, expected, tmp_path):
    (page := tmp_path / "page.md").write_text(PAGE)
    renew_section(page, headings, "", "New.")
    assert page.read_text() == expected


@pytest.mark.parametrize(("page", "heading"), cli._SECTIONS.values())
def test_a_named_run_finds_its_published_section(page, heading):
    assert heading in re.findall(r"^## (.*)", (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE)
