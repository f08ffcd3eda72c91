"""Token files that change while calls are made."""

import json
import os
import queue
import subprocess

import pytest
import torch
from grpc import StatusCode
from harness import CLI, TIMEOUT, Server, await_true, failure, request
from local_socket import Lane, connect, ticket_of
from stubs import pb

X = torch.randn(2, 96)


def bearer(token):
    return {"metadata": [("authorization", f"Bearer {token}")]}


def replace(file, text):
    file.with_suffix(".new").write_text(text)
    file.with_suffix(".new").rename(file)


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text("old s3cret-1\nkept s3cret-2\n")
    return tmp_path / "tokens"


@pytest.fixture
def server(small_model, tokens, request):
    flags = f"--auth_token_file={tokens}", "--log_format=json", *getattr(request, "param", [])
    with Server(small_model, *flags) as server:
        yield server
    assert "s3cret" not in server.log


def open_stream(server, token):
    requests = queue.SimpleQueue()
    replies = server.stub.ForwardDenseStream(iter(requests.get, None), **bearer(token))

    def call():
        requests.put(request(0, X))
        return next(replies)

    call()
    return call, replies


def test_a_revoked_token_ends_its_streams_and_shared_memory_and_no_others(server, tokens):
    (_, revoked_stream), (call, _) = (open_stream(server, f"s3cret-{n}") for n in (1, 2))
    tickets = [ticket_of(server, **bearer(f"s3cret-{n}")) for n in (1, 2)]
    revoked_lane, kept_lane = map(Lane, tickets)
    replace(tokens, "kept s3cret-2\n")
    assert failure(next, revoked_stream) == (
        StatusCode.UNAUTHENTICATED,
        "the bearer token has been revoked",
    )
    assert revoked_lane.socket.recv(8192) == b""
    with connect(tickets[0]) as connection:
        hello = pb.SharedMemoryHello(caller_secret=tickets[0].caller_secret, size_bytes=1 << 20)
        connection.send(hello.SerializeToString())
        assert connection.recv(8192) == b""
    server.await_log('"token revoked".*"old"')

    assert call().tensor.shape == [2, 96]
    kept_lane.send(X)
    assert kept_lane.receive().code == 0


@pytest.mark.parametrize("spoil", [lambda file: file.write_text("s3cret x y"), os.unlink])
def test_a_bad_file_keeps_the_old_tokens_and_is_logged_once(server, tokens, spoil):
    spoil(tokens)
    server.await_log("keeping the old tokens")
    server.stub.ForwardDense(request(0, X), **bearer("s3cret-1"))
    replace(tokens, "s3cret-3")
    server.await_log("token revoked")
    server.stub.ForwardDense(request(0, X), **bearer("s3cret-3"))
    assert server.log.count("keeping the old tokens") == 1


def test_reads_a_pipe_only_once(small_model):
    reader, writer = os.pipe()
    os.write(writer, b"s3cret\n")
    os.close(writer)
    with Server(small_model, f"--auth_token_file=/dev/fd/{reader}", files=[reader]) as server:
        assert failure(server.forward, 0, X)[0] == StatusCode.UNAUTHENTICATED
        server.stub.ForwardDense(request(0, X), **bearer("s3cret"))
    os.close(reader)
    assert "token file" not in server.log


@pytest.mark.parametrize(
    ("shared_memory", "server"),
    [("true", []), ("false", []), ("false", ["--direct_connections=false"])],
    indirect=["server"],
)
def test_no_call_fails_whichever_side_gets_the_new_file_first(server, tokens, shared_memory):
    theirs = tokens.with_name("theirs")
    theirs.write_text("s3cret-1\n")
    command = [CLI, "bench", f"--target={server.target}", f"--auth_token_file={theirs}"]
    command += ["--tokens=1", "--concurrency=3", "--duration=1h", f"--{shared_memory=!s}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as callers:

        def await_calls():
            goal = server.metric("requests_total", code="OK") + 200
            await_true(lambda: callers.poll() or server.metric("requests_total", code="OK") > goal)
            assert callers.poll() is None

        try:
            await_calls()
            replace(theirs, "s3cret-3\ns3cret-1\n")
            server.await_log("the bearer token is wrong")
            await_calls()
            replace(tokens, "new s3cret-3\n")
            server.await_log("token revoked")
            await_calls()
            replace(tokens, "newer s3cret-4\nnew s3cret-3\n")
            replace(theirs, "s3cret-4\n")
            replace(tokens, "newer s3cret-4\n")
            server.await_log('"token revoked".*"new"')
            await_calls()
        finally:
            callers.kill()
            callers.wait(TIMEOUT)


def test_the_log_names_the_token(server):
    failure(server.stub.ForwardDense, request(7, X), **bearer("s3cret-2"))
    assert json.loads(server.await_log('{.*"failed call".*}')[0])["token"] == "kept"
