"""People search the troubleshooting page for a message, so it must keep up with the source."""

import re

from pages import ROOT, Page


def sources():
    for folder in ("client", "server", "src"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".cc", ".h", ".py"):
                code = re.sub(r"^\s*(//|# ).*", "", file.read_text(), flags=re.M)
                yield re.sub(r'"\s*\n\s*f?"', "", code)  # Joins a literal that spans lines.


def test_each_of_our_messages_is_in_the_source():
    rows = re.findall(r"^\| `(.+?)`(.*?)\|", Page(ROOT / "docs/troubleshooting.md").prose, re.M)
    ours = [message for message, rest in rows if not re.match(r" \((gRPC|OpenSSL|libcurl)\)", rest)]
    assert len(ours) > 20
    files = list(sources())

    def occurs(message):
        parts = [part.strip() for part in message.split("...")]
        return any(all(part in file for part in parts) for file in files)

    assert [message for message in ours if not occurs(message)] == []
