"""Follows a page as a reader would, in a scratch folder that looks like a built checkout.

- `sh` blocks share one shell, and `python` blocks one interpreter. Both stop at the first error.
- A `cpp` block is a program. The page's `cmake` block, if it has one, is its CMakeLists.txt.
- A block after `<!-- not run: REASON -->` is left out.
- Each line of a block after `<!-- output -->` must have been printed by the last block that ran.
  There, `...` stands for any text.
- The ports from 50051 and from 9464 are replaced with free ones, in the blocks and in the
  defaults of the server and the CLI.
"""

import contextlib
import os
import re
import shlex
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from pages import ROOT, Block, Page
from stubs import BIN
from terminal import Terminal

GRPC_PORT, HTTP_PORT = "50051", "9464"
_PORT = re.compile(r"(?<![\w.])(?:5005\d|500[6-9]\d|946[4-9]|94[7-9]\d)\b")

_SHELL = """
set -eo pipefail
_requests=$1 _replies=$2 _variables=$3
set --
while read -r -u "$_requests" _file; do
  source "$_file"
  env -0 >"$_variables"
  echo >&"$_replies"
done
"""

_CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES CXX)
find_package(glm_offload CONFIG REQUIRED)
add_executable(example example.cc)
target_link_libraries(example PRIVATE glm_offload::client)
"""


def starts_a_server(page: Page) -> bool:
    start = r"glm-offload-server(?!\s+--(help|version))"
    return any(block.runs and re.search(start, block.code) for block in page.blocks)


class Reader(contextlib.ExitStack):
    def __init__(self, page: Page, folder: Path, ports: Mapping[str, str]) -> None:
        """`ports` gives the real port for those of a server that is already running."""
        super().__init__()
        self._page, self._folder, self._ports = page, folder, dict(ports)
        self._checkout, self._log = folder / "checkout", folder / "log"
        self._terminals: dict[str, Terminal] = {}
        self._printed = ""

    def follow(self) -> None:
        self._make_checkout()
        self._run("sh", "", "the start")  # Python takes its variables from the shell.
        for block in self._page.blocks:
            code = self._with_free_ports(block.code)
            if block.is_output:
                self._check_output(block, code)
            elif block.runs and block.language == "cpp":
                self._run("sh", self._save_program(code), block.place)
            elif block.runs:
                self._run(block.language, code, block.place)

    def _with_free_ports(self, text: str) -> str:
        def replace(port: re.Match[str]) -> str:
            if port[0] not in self._ports:
                # While this is bound the kernel gives the port to nobody else, but a server that
                # asks for it by number can still listen there.
                holder = self.enter_context(socket.socket())
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind(("127.0.0.1", 0))
                self._ports[port[0]] = str(holder.getsockname()[1])
            return self._ports[port[0]]

        return _PORT.sub(replace, text)

    def _make_checkout(self) -> None:
        build = self._checkout / "build"
        (build / "bin").mkdir(parents=True)
        for name in ("client", "deploy", "proto"):
            (self._checkout / name).symlink_to(ROOT / name)
        for name in ("cmake_install.cmake", "lib", "python", "share"):
            (build / name).symlink_to(BIN.parent / name)
        grpc, http = (self._with_free_ports(f"127.0.0.1:{port}") for port in (GRPC_PORT, HTTP_PORT))
        # A later flag wins, so these only replace the defaults.
        wrappers = {
            "glm-offload-server": f'set -- --listen={grpc} --http_listen={http} "$@"',
            "glm-offload": f'export GLM_OFFLOAD_TARGET="${{GLM_OFFLOAD_TARGET:-{grpc}}}"\n'
            f'[ "$1" != health ] || case "$*" in *:*) ;; *) set -- "$@" {http} ;; esac',
        }
        for name, defaults in wrappers.items():
            wrapper = build / "bin" / name
            wrapper.write_text(f'#!/bin/sh\n{defaults}\nexec {shlex.quote(str(BIN / name))} "$@"\n')
            wrapper.chmod(0o755)

    def _environment(self) -> dict[str, str]:
        build = self._checkout / "build"
        path = [build / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("GLM_OFFLOAD_")
        }
        return inherited | {
            "PWD": str(self._checkout),
            "PATH": os.pathsep.join(map(str, path)),
            "PYTHONPATH": str(build / "python"),
            "PYTHONUNBUFFERED": "1",
            "GLM_OFFLOAD_CACHE": str(self._folder / "cache"),
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
            "CCACHE_BASEDIR": str(self._folder),
            "no_proxy": ",".join(["127.0.0.1", "localhost", os.environ.get("no_proxy", "")]),  # noqa: SIM112
        }

    def _terminal(self, language: str) -> Terminal:
        if language not in self._terminals:
            command = {
                "sh": ["bash", "-c", _SHELL, "bash"],
                "python": [sys.executable, str(Path(__file__).with_name("interpreter.py"))],
            }[language]
            terminal = Terminal(command, self._folder / "variables", self._log, self._environment())
            self.callback(terminal.close)
            self._terminals[language] = terminal
        return self._terminals[language]

    def _run(self, language: str, code: str, place: str) -> None:
        terminal = self._terminal(language)
        file = self._folder / place
        file.write_text(code)
        start = self._log.stat().st_size
        finished = terminal.run(file)
        log = self._log.read_bytes()
        self._printed = log[start:].decode(errors="replace")
        assert finished, f"{place} failed or hung:\n{code}\n{log[-6000:].decode(errors='replace')}"

    def _save_program(self, code: str) -> str:
        """Returns the commands that build and run it."""
        lists = next((b.code for b in self._page.blocks if b.language == "cmake"), _CMAKE_LISTS)
        target = re.search(r"add_executable\((\S+)\s+([^\s)]+)", lists)
        assert target, f"the cmake block of {self._page} has no add_executable"
        (self._checkout / "CMakeLists.txt").write_text(lists)
        (self._checkout / target[2]).write_text(code)
        checkout, prefix, build = (
            shlex.quote(str(self._folder / name)) for name in ("checkout", "prefix", "program")
        )
        return f"""
            cmake --install {checkout}/build --component client --prefix {prefix} >/dev/null
            cmake -GNinja -S {checkout} -B {build} -Dglm_offload_ROOT={prefix} >/dev/null
            cmake --build {build}
            {build}/{target[1]}
        """

    def _check_output(self, block: Block, expected: str) -> None:
        printed = [line.split() for line in self._printed.splitlines()]
        for line in expected.splitlines():
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
            assert not line or any(re.fullmatch(pattern, " ".join(words)) for words in printed), (
                f"{block.place} shows {line!r}, but the output was:\n{self._printed}"
            )
