"""Our client before three real servers."""

import contextlib
import subprocess

import pytest
from harness import CLI, Server, await_true


@pytest.fixture
def replicas(small_model):
    servers = [Server(small_model, "--threads=1") for _ in range(3)]
    yield servers
    assert [server.stop() for server in servers] == [0, 0, 0]


@contextlib.contextmanager
def calling(replicas, *flags):
    """Yields a check that no call has failed, since the first that does ends a lone caller."""
    target = "ipv4:" + ",".join(server.target for server in replicas)
    command = [CLI, "bench", f"--target={target}", "--duration=1h", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield lambda: process.poll() is None
        finally:
            process.kill()


def answered(server):
    return server.metric("requests_total", code="OK")


@pytest.mark.parametrize("callers", [1, 16])
def test_each_takes_a_third_of_the_calls(replicas, callers):
    with calling(replicas, "--tokens=1", f"--concurrency={callers}") as unfailed:
        await_true(lambda: sum(map(answered, replicas)) > 6000 or not unfailed())
    counts = list(map(answered, replicas))
    assert all(0.25 <= count / sum(counts) <= 0.42 for count in counts), counts


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_rolling_restart_fails_no_call(small_model, replicas, stop):
    with calling(replicas, "--tokens=1") as small, calling(replicas, "--tokens=20000") as large:

        def await_calls(server):
            await_true(lambda: answered(server) > 100 or not (small() and large()))

        for index, old in enumerate(replicas):
            await_calls(old)
            getattr(old.process, stop)()
            assert old.process.wait() == (0 if stop == "terminate" else -9)
            replicas[index] = Server(small_model, "--threads=1", f"--listen={old.target}")
            await_calls(replicas[index])
        assert small() and large()
