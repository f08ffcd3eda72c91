"""A shell or an interpreter that runs one file after another, and keeps its state between them."""

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

TIMEOUT = 240


class Terminal:
    """The command gets two descriptors. It reads a file's name from the first, runs that file, and
    writes a newline to the second. It exits at the first error."""

    def __init__(
        self, command: Sequence[str | Path], variables: Path, log: Path, env: Mapping[str, str]
    ) -> None:
        their_requests, self._requests = os.pipe()
        self._replies, their_replies = os.pipe()
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, str(their_requests), str(their_replies), variables],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=env["PWD"],
                env=env,
                pass_fds=(their_requests, their_replies),
                start_new_session=True,
            )
        os.close(their_requests)
        os.close(their_replies)
        # Background jobs inherit the pipes, so the end of those does not show that it has exited.
        self._exited = os.pidfd_open(self._process.pid)

    def run(self, file: Path) -> bool:
        """Returns whether the file ran to its end in time."""
        os.write(self._requests, f"{file}\n".encode())
        ready, _, _ = select.select([self._replies, self._exited], [], [], TIMEOUT)
        return self._replies in ready and os.read(self._replies, 1) == b"\n"

    def close(self) -> None:
        """Also ends whatever it has started."""
        # SIGTERM comes first, because torchrun must pass it on to workers outside the group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        # The pipe ends when the last job that inherited it has gone.
        select.select([self._replies], [], [], 30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for descriptor in (self._requests, self._replies, self._exited):
            os.close(descriptor)
