"""Credentials, routes, replicas and deadlines, as Python callers see them."""

import copy
import pickle
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import grpc
import pytest
import torch
from certificates import Authority
from harness import Server, await_true

import glm_offload
from glm_offload import Client, Route, Tls


@pytest.fixture(scope="module")
def guarded(checkpoint, tmp_path_factory):
    """A server with mutual TLS and a token, and the settings that reach it."""
    authority = Authority(tmp_path_factory.mktemp("tls"), "authority")
    cert, key = authority.issue("server")
    flags = [f"--tls_cert_file={cert}", f"--tls_key_file={key}"]
    flags.append(f"--tls_client_ca_file={authority.file}")
    with Server(checkpoint, *flags, env={"GLM_OFFLOAD_TOKEN": "sesame"}) as server:
        yield server.target, Tls(authority.file, *authority.issue("caller"), "localhost")


def test_tls_and_a_token(guarded, server, x, monkeypatch):
    target, tls = guarded
    expected = server.forward(0, x)
    as_read_from_a_file = Client(target, tls=tls, token="\ufeffsesame\r\n")
    assert torch.equal(as_read_from_a_file.forward_dense(0, x), expected)
    assert "sesame" not in repr(as_read_from_a_file) + repr(vars(as_read_from_a_file))

    monkeypatch.setenv("GLM_OFFLOAD_TOKEN", "sesame")
    assert torch.equal(Client(target, tls=tls).forward_dense(0, x), expected)
    with pytest.raises(glm_offload.UnauthenticatedError) as refusal:
        Client(target, tls=tls, token="barley").forward_dense(0, x)
    assert refusal.value.code == "UNAUTHENTICATED"


def test_another_authority_or_name_is_not_trusted(guarded, x):
    target, tls = guarded
    identity = dict(cert_file=tls.cert_file, key_file=tls.key_file)
    for wrong in [True, Tls(**identity), Tls(tls.ca_file, **identity, server_name="other.test")]:
        with pytest.raises(glm_offload.UnavailableError):
            Client(target, tls=wrong, token="sesame").forward_dense(0, x)


def test_shared_memory_is_used_unless_it_is_turned_off(server, x):
    def shares(client):
        future = client.forward_dense_async(0, x)
        assert torch.equal(future.result(), server.forward(0, x))
        return future.stats.shared_memory

    sharing, plain = Client(server.target), Client(server.target, shared_memory=False)
    await_true(lambda: shares(plain) or shares(sharing))
    assert not any(shares(plain) for _ in range(10))


def test_a_missing_tls_file_is_named(server, x, tmp_path):
    with pytest.raises(glm_offload.InvalidArgumentError, match="absent.pem"):
        Client(server.target, tls=Tls(tmp_path / "absent.pem")).forward_dense(0, x)


def test_text_that_no_header_can_hold_does_not_abort_the_process(server, client, x):
    with pytest.raises(glm_offload.InvalidArgumentError, match="token"):
        Client(server.target, token="two\nlines").forward_dense(0, x)
    assert torch.equal(client.forward_dense(0, x, request_id="步骤\n1"), server.forward(0, x))


def test_the_request_id_reaches_the_log(checkpoint, x):
    with Server(checkpoint, "--slow_call=1ns") as server, Client(server.target) as client:
        client.forward_dense(0, x, request_id="step-7")
        server.await_log("step-7")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(target=50051), TypeError, "target to be a str"),
        (dict(token=b"sesame"), TypeError, "token to be a str"),
        (dict(token="a", token_file="b"), ValueError, "got both"),
        (dict(tls="ca.pem"), TypeError, "Tls or a bool"),
        (dict(routes={0: "unix:/a"}), TypeError, "list of Route"),
        (dict(timeout=0), ValueError, "timeout above 0"),
        (dict(connections=0), ValueError, "connections from 1"),
    ],
)
def test_a_bad_option_is_named(server, options, error, message):
    with pytest.raises(error, match=message):
        Client(**dict(target=server.target) | options)


def test_routes_send_layers_to_their_servers(checkpoint, server, x):
    with Server(checkpoint, "--layers=1") as other:
        client = Client(server.target, routes=[Route([1], other.target)])
        assert torch.equal(client.forward_dense(0, x), server.forward(0, x))
        assert torch.equal(client.forward_dense(1, x), other.forward(1, x))
        assert client.model_info().served_layers == (0, 2)
        assert client.model_info(1).served_layers == (1,)


def test_only_the_named_weights_answer(server, x):
    fingerprint = server.info().weights_fingerprint
    Client(server.target, weights_fingerprint=fingerprint).forward_dense(0, x)
    with pytest.raises(glm_offload.ModelMismatchError, match=fingerprint):
        Client(server.target, weights_fingerprint="0" * 32).forward_dense(0, x)


def test_a_replica_that_dies_with_calls_in_it_fails_none(checkpoint, server, x):
    doomed = Server(checkpoint, "--layers=0,2")
    try:
        client = Client(f"ipv4:{doomed.target},{server.target}")
        while doomed.metric("tokens_total") == 0:
            client.forward_dense(0, x)
        doomed.process.send_signal(signal.SIGSTOP)
        futures = [client.forward_dense_async(0, x) for _ in range(16)]
        next(as_completed(futures))
        assert not all(future.done() for future in futures)
    finally:
        doomed.process.kill()
        doomed.stop()
    assert all(torch.equal(future.result(), server.forward(0, x)) for future in futures)


def test_no_server_is_a_connection_error(x):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=target):
            Client(target).forward_dense(0, x)


def test_timeouts(gate, x):
    with pytest.raises(glm_offload.DeadlineExceededError):
        Client(gate.target, timeout=0.05).forward_dense(0, x)
    with pytest.raises(TimeoutError):
        Client(gate.target, timeout=float("inf")).forward_dense(0, x, timeout=0.05)


def test_closing_ends_running_calls(gate, x):
    client = Client(gate.target)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.forward_dense, 0, x), client.forward_dense_async(0, x)]
        # The gate is Python in this process, so it only runs because a call releases the GIL.
        gate.wait(arrived=2)
        client.close()
        assert all(isinstance(call.exception(), glm_offload.CancelledError) for call in calls)
    with pytest.raises(ValueError, match="closed"):
        client.forward_dense(0, x)
    client.close()


def test_a_deep_copy_is_the_same_client(client):
    assert copy.deepcopy(client) is client


def test_another_grpc_service_is_not_mistaken_for_this_one(x):
    other = grpc.server(ThreadPoolExecutor(1))
    target = f"127.0.0.1:{other.add_insecure_port('127.0.0.1:0')}"
    other.start()
    try:
        with pytest.raises(glm_offload.UnimplementedError):
            Client(target).forward_dense(0, x)
    finally:
        other.stop(None)


def test_a_token_file_is_followed(guarded, server, x, tmp_path, monkeypatch):
    target, tls = guarded
    (tmp_path / "token").write_text("barley\n")
    monkeypatch.chdir(tmp_path)
    client = Client(target, tls=tls, token_file="token")
    monkeypatch.chdir("/")
    with pytest.raises(glm_offload.UnauthenticatedError):
        client.wait_ready(float("inf"))
    (tmp_path / "token").write_text("front-end sesame\n")
    assert torch.equal(client.forward_dense(0, x), server.forward(0, x))
    assert b"sesame" not in pickle.dumps(client)
    pickle.loads(pickle.dumps(client)).wait_ready()


def test_the_token_files_variable_comes_between_arguments_and_the_tokens(
    checkpoint, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text("sesame\n")
    with Server(checkpoint, f"--auth_token_file={tmp_path / 'token'}") as server:
        monkeypatch.setenv("GLM_OFFLOAD_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("GLM_OFFLOAD_TOKEN", "barley")
        Client(server.target).wait_ready()
        assert server.cli("info").returncode == 0
        with pytest.raises(glm_offload.UnauthenticatedError):
            Client(server.target, token="barley").wait_ready()
        with pytest.raises(glm_offload.Error, match="token file .*absent"):
            Client(server.target, token_file=tmp_path / "absent").wait_ready()
