"""The manual's links, table of contents, lengths and quotations."""

import re
import textwrap

import pytest
from pages import DOCS, MANUAL, README, ROOT, RUNNABLE, Page

# A command in any other language, such as "bash", would never be run.
LANGUAGES = RUNNABLE | {"cmake", "dockerfile", "json", "promql", "proto", "text", "toml", "yaml"}


@pytest.mark.parametrize("page", [*MANUAL, Page(ROOT / "CHANGELOG.md")], ids=str)
def test_links_and_anchors_resolve(page):
    assert page.broken_links() == []


def test_the_readme_lists_every_page():
    rows = "\n".join(line for line in README.prose.splitlines() if line.startswith("|"))
    assert set(re.findall(r"\]\(docs/([^)#]+)\)", rows)) == set(map(str, DOCS))


@pytest.mark.parametrize("page", MANUAL, ids=str)
def test_a_page_takes_ten_minutes_at_most(page):
    words = len(page.text.split())
    assert words <= 2000


def test_blocks_have_a_language_and_a_note_that_the_runner_knows():
    blocks = [block for page in MANUAL for block in page.blocks]
    assert [block.place for block in blocks if block.language not in LANGUAGES] == []
    assert [b.place for b in blocks if not re.fullmatch(r"|output|not run: \S.*", b.note)] == []


def test_excerpts_match_their_files():
    for block in (block for page in MANUAL for block in page.blocks):
        if file := re.fullmatch(r"not run: an excerpt of (\S+)", block.note):
            source = (ROOT / file[1]).read_text()
            indented = (textwrap.indent(block.code, "    " * depth) for depth in range(4))
            assert any(code in source for code in indented), block.place
