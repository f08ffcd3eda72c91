"""The manual's checks must notice a page that is wrong."""

from pathlib import Path

import pytest
from pages import Page
from reader import Reader


def block(language, code, note=None):
    return (f"<!-- {note} -->\n" if note else "") + f"```{language}\n{code}\n```\n\n"


def write(folder, *parts):
    (folder / "page.md").write_text("".join(parts))
    return Page(folder / "page.md")


def follow(folder, *parts):
    with Reader(write(folder, *parts), folder, {"50051": "1234"}) as reader:
        reader.follow()


def test_blocks_share_their_state(tmp_path):
    follow(
        tmp_path,
        block("python", "import os"),
        block("sh", "mkdir inner && cd inner && port=50051"),
        block("sh", "exit 1", "not run: it fails"),
        block("sh", "export PORT=$port"),
        block("python", "print('Port', os.environ['PORT'], 'in', os.getcwd())"),
        block("text", "Port 1234 in .../inner", "output"),
    )


@pytest.mark.parametrize(
    "wrong",
    [
        block("sh", "false\ntrue"),
        block("sh", "false | cat"),
        block("sh", "tail -f /dev/null &\nfalse"),
        block("python", "numpy.zeros(1)"),
        block("sh", "echo 12") + block("text", "1", "output"),
    ],
)
def test_a_wrong_block_fails(wrong, tmp_path):
    with pytest.raises(AssertionError, match=r"page\.md:\d"):
        follow(tmp_path, wrong)


def test_background_jobs_end_with_the_page(tmp_path):
    follow(tmp_path, block("sh", "tail -f /dev/null &\necho $! >pid"))
    pid = (tmp_path / "checkout" / "pid").read_text().strip()
    # A process that has ended but is not yet reaped has no program.
    assert not Path(f"/proc/{pid}/exe").exists()


def test_broken_links_are_found(tmp_path):
    page = write(
        tmp_path,
        "# The `a_b` flag, again\n## Twice\n## Twice\n",
        block("text", "# Comment\n[no link](absent.md)"),
        "[a](#the-a_b-flag-again) [b](page.md#twice-1) [c](https://example.com) `x[0](y)`\n",
        "[d](#comment) [`e`](gone.md) [over two\nlines](page.md#thrice)\n",
    )
    assert page.broken_links() == ["#comment", "gone.md", "page.md#thrice"]
