"""Each way in which a call fails is counted under its own code, and logged."""

import json
import os
import queue

import pytest
import torch
from grpc import StatusCode
from harness import Server, await_true, failure, request
from local_socket import Lane, ticket_of
from scripted_device import ScriptedServer
from stubs import SERVICE

X = torch.randn(2, 96)
TRACE = b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def logged(server, text):
    return json.loads(server.await_log(f"{{.*{text}.*}}")[0])


@pytest.mark.parametrize(
    ("caller", "direct"),
    [("stub", 1), ("--shared_memory=1", 1), ("--shared_memory=0", 1), ("--shared_memory=0", 0)],
)
def test_a_timeout_counts_as_deadline_exceeded(small_model, caller, direct):
    flags = "--log_format=json", f"--direct_connections={direct}"
    with ScriptedServer(small_model, *flags) as server:
        server.hold()
        for failures in (1, 2):  # On the device, and then behind that in the queue.
            if caller == "stub":
                code, _ = failure(server.stub.ForwardDense, request(0, X), timeout=0.5)
                assert code == StatusCode.DEADLINE_EXCEEDED
            else:
                assert "DEADLINE_EXCEEDED" in server.cli("bench", "--timeout=0.5s", caller).stderr
            server.await_batches(1)
            await_true(lambda: server.metric("requests_total") == failures - 1)  # noqa: B023
        entry = logged(server, "failed call")
        assert entry["queue_seconds"] > 0.2 and entry["compute_seconds"] == 0
        server.release()
        await_true(lambda: server.metric("requests_total") == 2)
        assert server.metric("requests_total", code="DEADLINE_EXCEEDED") == 2


def test_a_call_given_up_long_before_its_deadline_counts_as_cancelled(small_model):
    with ScriptedServer(small_model) as server:
        server.hold()
        call = server.stub.ForwardDense.future(request(0, X), timeout=100)
        server.await_batches(1)
        call.cancel()
        server.info()  # Follows the cancellation on the same connection.
        server.release()
        await_true(lambda: server.metric("requests_total") == 1)
        assert server.metric("requests_total", code="CANCELLED") == 1


def test_a_stream_that_ends_between_requests_is_no_failure(small_model):
    with Server(small_model) as server:
        requests = queue.SimpleQueue()
        requests.put(request(0, X))
        replies = server.stub.ForwardDenseStream(iter(requests.get, None), timeout=1)
        next(replies)
        assert failure(next, replies)[0] == StatusCode.DEADLINE_EXCEEDED
        requests.put(None)
    assert "failed call" not in server.log


@pytest.mark.parametrize("method", ["ForwardDense", "ForwardDenseStream"])
def test_a_call_that_grpc_sheds_counts_as_resource_exhausted(small_model, method):
    flags = "--max_request_mib=8", "--max_transport_mib=16", "--log_format=json"
    with Server(small_model, *flags) as server:
        # Each is within the size limit, and together they do not fit in gRPC's buffers.
        send = server.stub.channel.unary_unary(f"/{SERVICE}/{method}")
        codes = set()

        # Not each one is counted: gRPC may refuse a call unseen, or shed one that fails anyway.
        def overload_is_counted():
            calls = [send.future(bytes(8 << 20), timeout=2) for _ in range(24)]
            codes.update(call.code() for call in calls)
            counted = server.metric("requests_total", code="RESOURCE_EXHAUSTED")
            # The log drops entries beyond its rate.
            return counted and StatusCode.RESOURCE_EXHAUSTED in codes and "shed a" in server.log

        await_true(overload_is_counted)
        assert "--max_transport_mib" in logged(server, "RESOURCE_EXHAUSTED")["error"]
    assert "library message" not in server.log


def test_a_clients_first_call_with_a_wrong_token_or_fingerprint_leaves_a_trace(small_model):
    with Server(small_model, "--log_format=json", env={"GLM_OFFLOAD_TOKEN": "s3cret"}) as server:
        assert "UNAUTHENTICATED" in server.cli("bench").stderr
        assert server.metric("requests_total", code="UNAUTHENTICATED") == 1
        assert "127.0.0.1" in logged(server, "UNAUTHENTICATED")["peer"]

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLM_OFFLOAD_TOKEN", "s3cret")
            assert "FAILED_PRECONDITION" in server.cli("bench", "--fingerprint=other").stderr
        assert server.metric("requests_total", code="FAILED_PRECONDITION") >= 1
        assert logged(server, "FAILED_PRECONDITION")["token"] == "GLM_OFFLOAD_TOKEN"


def test_a_slow_call_is_split_into_its_waits_and_names_a_local_callers_process(small_model):
    with Server(small_model, "--log_format=json", "--slow_call=0") as server:
        lane = Lane(ticket_of(server))
        message = request(0, X, traceparent=TRACE)
        message.tensor.data = b""
        lane.socket.send(message.SerializeToString())
        response = lane.receive().response
        entry = logged(server, "slow call")
    assert entry["traceparent"] == TRACE.decode()
    assert f"pid {os.getpid()}" in entry["process"]
    for time in ("queue_seconds", "compute_seconds"):
        assert entry[time] == pytest.approx(getattr(response, time), abs=1e-6)
