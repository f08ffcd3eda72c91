"""Runs tools, and waits for what they do."""

import contextlib
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/glm-offload"
TIMEOUT = 90


class Failed(Exception):
    """A command's exit status was not 0. The text is what it printed."""


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT, **options
    )
    if result.returncode:
        raise Failed(result.stdout + result.stderr)
    return result.stdout


@contextlib.contextmanager
def daemon(*command):
    """Its output goes to pytest, which shows it on a failure."""
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition):
    """Returns the first true result. An unreachable server counts as not yet."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        time.sleep(0.1)
    result = condition()
    assert result, f"still false after {TIMEOUT} s"
    return result


def fetch(request, context=None):
    """Returns the status and the body."""
    try:
        reply = urllib.request.urlopen(request, timeout=TIMEOUT, context=context)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()
