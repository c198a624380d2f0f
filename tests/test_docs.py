"""The manual stays in step with the code."""

import re

import pytest

from nri_plugin.allocation.annotations import NAMES
from nri_plugin.cli import SUMMARIES
from nri_plugin.placement.request import Reason
from tests.examples import PAGES, ROOT


def first_column(page):
    return set(re.findall(r"^\| `([^`]+)`", (ROOT / page).read_text(), re.MULTILINE))


def test_every_annotation_and_refusal_is_described():
    assert set(NAMES) == first_column("docs/annotations.md")
    assert set(Reason) == first_column("docs/troubleshooting.md")


def test_only_commands_that_exist_are_shown():
    shown = {
        command
        for page in PAGES
        for command in re.findall(r"(?:`|sudo |bin/|scripts/)nri-cpuset ([a-z]+)", page.read_text())
    }
    assert shown == set(SUMMARIES)


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
