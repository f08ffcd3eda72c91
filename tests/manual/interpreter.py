"""Runs a page's Python blocks in one namespace. It speaks the protocol of terminal.py."""

import os
import sys
from pathlib import Path

requests, replies = map(int, sys.argv[1:3])
shell_variables = Path(sys.argv[3])
del sys.argv[1:]
sys.path[0] = ""
namespace = {"__name__": "__main__"}
inherited: dict[str, str] = {}
for line in os.fdopen(requests):
    # What the page's shell has exported since the last block, including its folder.
    exported = dict(entry.split("=", 1) for entry in shell_variables.read_text().split("\0")[:-1])
    for name in inherited.keys() - exported.keys():
        os.environ.pop(name, None)
    os.environ.update(exported.items() - inherited.items())
    inherited = exported
    os.chdir(exported["PWD"])

    file = line.rstrip("\n")
    exec(compile(Path(file).read_text(), file, "exec"), namespace)
    os.write(replies, b"\n")
