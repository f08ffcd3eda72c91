"""Shutdown and device failure."""

import signal

import grpc
import pytest
import torch
from grpc import StatusCode
from harness import TIMEOUT, await_true, failure, from_message, request
from scripted_device import FAIL, HANG_IN_NEXT_START, ScriptedServer

X = torch.randn(2, 96)


def watch_health(server):
    health = pytest.importorskip("grpc_health.v1.health_pb2")
    watch = server.stub.channel.unary_stream(
        "/grpc.health.v1.Health/Watch", response_deserializer=health.HealthCheckResponse.FromString
    )
    names = health.HealthCheckResponse.ServingStatus
    states = (names.Name(reply.status) for reply in watch(b"", timeout=TIMEOUT))
    assert next(states) == "SERVING"
    return states


def test_serves_while_not_ready_for_the_delay(small_model):
    server = ScriptedServer(small_model, "--shutdown_delay=1h")
    expected = server.forward(0, X)
    health = watch_health(server)
    server.process.terminate()
    assert next(health) == "NOT_SERVING"
    assert server.get("/readyz") == (503, "the server is shutting down\n")
    assert server.get("/healthz")[0] == 200
    assert torch.equal(server.forward(0, X), expected)
    # Our client checks health, and must still use its only replica.
    assert server.cli("bench", "--duration=0").returncode == 0
    assert server.stop() == 128 + signal.SIGTERM


def test_finishes_accepted_calls_after_the_delay_and_refuses_later_ones(small_model):
    server = ScriptedServer(small_model, "--shutdown_delay=100ms")
    expected = server.forward(0, X)
    server.hold()
    accepted = [server.stub.ForwardDense.future(request(0, X)) for _ in range(3)]
    await_true(lambda: server.metric("queue_bytes") == 3 * 1024)
    server.process.terminate()
    server.await_log("finishing accepted calls")
    late = failure(server.stub.ForwardDense, request(0, X, request_id=b"late"))
    assert late == (StatusCode.UNAVAILABLE, "the server is shutting down")
    server.await_log('request_id="late"')
    server.release()
    for call in accepted:
        assert torch.equal(from_message(call.result().tensor), expected)
    assert server.process.wait(TIMEOUT) == 0


def test_gives_up_on_calls_that_outlast_the_drain(small_model):
    server = ScriptedServer(small_model, "--drain_timeout=10ms")
    server.hold()
    call = server.stub.ForwardDense.future(request(0, X))
    server.await_batches(1)
    server.process.terminate()
    assert call.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
    assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize(
    ("fault", "words"),
    [("error", "the scripted fault"), ("hang", "a batch has not finished in 2s")],
)
def test_fails_every_waiting_call_and_exits_when_the_device_does(small_model, fault, words):
    timeout = "2s" if fault == "hang" else "inf"
    server = ScriptedServer(small_model, f"--batch_timeout={timeout}", "--shutdown_delay=1h")
    health = watch_health(server)
    server.hold()
    calls = [server.stub.ForwardDense.future(request(layer, X)) for layer in (0, 1, 0)]
    await_true(lambda: server.metric("queue_bytes") == 3 * 1024)
    if fault == "error":
        server.order(FAIL)
    for call in calls:
        assert call.code() == StatusCode.UNAVAILABLE
        assert words in call.details()
    assert next(health) == "NOT_SERVING"
    assert server.process.wait(TIMEOUT) == 1
    server.await_log(f"error.*the device failed: {words}")


def test_exits_although_a_thread_is_stuck_in_the_driver(small_model):
    server = ScriptedServer(small_model, "--batch_timeout=1s")
    server.hold()
    server.order(HANG_IN_NEXT_START)
    server.forward(0, X)
    with pytest.raises(grpc.RpcError) as caught:
        server.forward(0, X)
    assert caught.value.code() == StatusCode.UNAVAILABLE
    assert server.process.wait(TIMEOUT) == 1


def test_notices_a_dead_gpu_with_no_callers(small_model):
    server = ScriptedServer(small_model, "--batch_timeout=1s", device_name="cuda:0")
    server.hold()
    server.release()
    assert server.await_batches(2)[:2] == [1, 1]
    assert server.metric("tokens_total") == server.metric("requests_total") == 0
    server.hold()
    server.order(FAIL)
    assert server.process.wait(TIMEOUT) == 1


def test_fails_its_exit_code_if_the_device_fails_while_leaving(small_model):
    server = ScriptedServer(small_model, "--shutdown_delay=1h")
    server.process.terminate()
    server.await_log("not ready")
    server.hold()
    server.order(FAIL)
    assert failure(server.forward, 0, X)[0] == StatusCode.UNAVAILABLE
    assert server.process.wait(TIMEOUT) == 1
