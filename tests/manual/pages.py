"""Reads the manual's Markdown: code blocks, links and headings."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUNNABLE = {"sh", "python", "cpp"}

_BLOCK = re.compile(
    r"(?:^ *<!-- (?P<note>[^\n]*?) -->\n+)?"
    r"^ *(?P<fence>`{3,})(?P<language>[^`\n]*)\n(?P<code>.*?)^ *(?P=fence)$",
    re.M | re.S,
)


@dataclass(frozen=True)
class Block:
    place: str  # FILE:LINE
    language: str
    code: str
    note: str  # The comment just above it.

    @property
    def runs(self) -> bool:
        return self.language in RUNNABLE and not re.match(r"not run: \S", self.note)

    @property
    def is_output(self) -> bool:
        return self.note == "output"


class Page:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = path.read_text()
        self.prose = _BLOCK.sub("", self.text)
        self.blocks = [self._block(match) for match in _BLOCK.finditer(self.text)]

    def __str__(self) -> str:
        return self.path.name

    def _block(self, match: re.Match[str]) -> Block:
        line = self.text.count("\n", 0, match.start("fence")) + 1
        code = textwrap.dedent(match["code"])
        return Block(f"{self}:{line}", match["language"], code, match["note"] or "")

    def anchors(self) -> set[str]:
        """The names that GitHub gives the headings."""
        anchors: set[str] = set()
        for heading in re.findall(r"^#+ +(.*?) *$", self.prose, re.M):
            words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).lower()
            name = anchor = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
            repeats = 0
            while anchor in anchors:
                repeats += 1
                anchor = f"{name}-{repeats}"
            anchors.add(anchor)
        return anchors

    def relative_links(self) -> list[str]:
        text = re.sub(r"`[^`]*`", "", self.prose)
        links = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[.+?\]: +(\S+)", text, re.M)
        return [link for link in links if not re.match(r"\w+:", link)]

    def broken_links(self) -> list[str]:
        def resolves(link: str) -> bool:
            name, _, anchor = link.partition("#")
            target = self.path.parent / name if name else self.path
            return target.exists() and (not anchor or anchor in Page(target).anchors())

        return [link for link in self.relative_links() if not resolves(link)]


README = Page(ROOT / "README.md")
DOCS = [Page(path) for path in sorted(ROOT.glob("docs/*.md"))]
MANUAL = [README, *DOCS]
