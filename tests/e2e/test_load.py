"""Overload, fairness and isolation. tests/soak measures the memory."""

import queue
import random
import re
import socket
from collections import Counter
from pathlib import Path

import grpc
import pytest
import torch
from grpc import StatusCode
from harness import (
    DTYPES,
    TIMEOUT,
    Server,
    Stub,
    await_true,
    failure,
    from_message,
    http2_frame,
    request,
)
from scripted_device import GO, ScriptedServer
from stubs import SERVICE

MIB = 1 << 20
X = torch.randn(2, 96)
# Such a caller takes 64 KiB of a reply that it does not read.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0)]


def start(server, x, layer=0, **options):
    """Starts a call, and waits until it is admitted."""
    before = server.metric("queue_bytes")
    call = server.stub.ForwardDense.future(request(layer, x), **options)
    await_true(lambda: server.metric("queue_bytes") > before)
    return call


def forward_and_settle(server, x):
    """A reply can leave the queue after its caller has it, which would hide start()'s admission."""
    result = server.forward(0, x)
    await_true(lambda: server.metric("queue_bytes") == 0)
    return result


def test_sheds_twenty_times_its_budget_and_answers_the_rest(small_model):
    x = torch.randn(MIB // (96 * 4), 96)
    with ScriptedServer(small_model, "--max_queue_mib=8") as server:
        expected = server.forward(0, x)
        slow = [Stub(server.target, SMALL_WINDOW) for _ in range(3)]
        unread = [stub.ForwardDenseStream(iter([request(0, x)])) for stub in slow]
        await_true(lambda: server.metric("requests_total", code="OK") == 1 + len(unread))
        assert server.metric("queue_bytes") == len(unread) * MIB

        server.hold()
        stubs = [Stub(server.target) for _ in range(20)]
        calls = [stub.ForwardDense.future(request(0, x)) for stub in stubs * 8]
        # The excess is answered while the device still holds its first batch.
        room = 8 - len(unread)
        await_true(lambda: sum(call.done() for call in calls) == len(calls) - room)
        server.release()
        codes = Counter(call.code() for call in calls)
        assert codes == {StatusCode.OK: room, StatusCode.RESOURCE_EXHAUSTED: len(calls) - room}
        replies = [call.result() for call in calls if call.code() == StatusCode.OK]
        for reply in [*replies, next(unread[0])]:
            assert torch.equal(from_message(reply.tensor), expected)

        for stub in slow:
            stub.channel.close()
        await_true(lambda: server.metric("queue_bytes") == 0)
        assert torch.equal(server.forward(0, x), expected)


def test_sheds_a_request_that_exceeds_grpcs_buffers_and_refuses_compression(small_model):
    with Server(small_model, "--max_request_mib=1", "--max_transport_mib=16") as server:
        send = server.stub.channel.unary_unary(f"/{SERVICE}/ForwardDense")
        assert failure(send, bytes(200 * MIB))[0] == StatusCode.RESOURCE_EXHAUSTED
        stub = Stub(server.target)
        zeros = request(0, torch.zeros(100, 96))
        code, details = failure(stub.ForwardDense, zeros, compression=grpc.Compression.Gzip)
        assert code == StatusCode.UNIMPLEMENTED
        assert "gzip" in details
        assert stub.forward(0, X).shape == X.shape


def test_refuses_an_oversized_request_by_its_first_five_bytes(small_server):
    maps = Path(f"/proc/{small_server.process.pid}/maps").read_text()
    if tuple(map(int, re.findall(r"libgrpc\+\+\.so\.(\d+)\.(\d+)", maps)[0])) < (1, 83):
        pytest.skip("this gRPC reads a whole message before it looks at its size")

    headers = {":method": "POST", ":scheme": "http", ":path": f"/{SERVICE}/ForwardDense"}
    headers |= {":authority": "server", "content-type": "application/grpc", "te": "trailers"}
    literals = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items()).encode()
    with socket.create_connection(small_server.target.split(":"), TIMEOUT) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + http2_frame(4, 0, 0))
        connection.sendall(
            http2_frame(1, 4, 1, literals) + http2_frame(0, 0, 1, (1024 * MIB).to_bytes(5))
        )
        received = b""
        while b"larger than max" not in received:
            assert (more := connection.recv(4096)), received
            received += more


def test_outlives_more_uploads_than_grpcs_buffers_hold(small_model):
    x = torch.randn(8 * MIB // (96 * 4), 96)
    flags = "--max_request_mib=8", "--max_transport_mib=32", "--max_queue_mib=16", "--threads=1"
    with Server(small_model, *flags) as server:
        expected, message = server.forward(0, x), request(0, x)
        stubs = [Stub(server.target) for _ in range(32)]
        for call in [stub.ForwardDense.future(message) for stub in stubs * 3]:
            if call.code() == StatusCode.OK:
                assert torch.equal(from_message(call.result().tensor), expected)
            else:
                # gRPC also closes connections that have no call, and one may just be starting.
                assert call.code() in (StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE)
        # gRPC 1.83 turns new connections away for a few seconds more.
        call = Stub(server.target).ForwardDense(message, timeout=TIMEOUT, wait_for_ready=True)
        assert torch.equal(from_message(call.tensor), expected)


def test_one_token_waits_only_for_the_slice_on_the_device(small_model):
    large = torch.randn(8192, 96)
    with ScriptedServer(small_model, "--max_batch_tokens=2048") as server:
        expected = forward_and_settle(server, large)
        server.hold()
        calls = [start(server, large) for _ in range(3)]
        large_bytes = server.metric("queue_bytes")
        for batches_done in range(0, 8, 2):
            server.await_batches(batches_done + 1)
            await_true(lambda: server.metric("queue_bytes") == large_bytes)
            small = start(server, X[:1], layer=batches_done % 3)
            server.order(GO)
            assert server.await_batches(batches_done + 2)[-2:] == [2048, 1]
            server.order(GO)
            assert small.result().batch_tokens == 1
        server.release()
        for call in calls:
            assert torch.equal(from_message(call.result().tensor), expected)


def test_one_token_calls_to_several_layers_wait_for_no_further_slice(small_model):
    with ScriptedServer(small_model, "--max_batch_tokens=128") as server:
        server.hold()
        large = start(server, torch.randn(512, 96))
        small = [start(server, X[:1], layer=layer) for layer in (1, 2, 0)]
        server.release()
        assert all(call.code() == StatusCode.OK for call in [large, *small])
        assert server.batches == [128, 1, 1, 1, 128, 128, 128]


def test_an_expired_call_leaves_while_a_batch_runs(small_model):
    with ScriptedServer(small_model) as server:
        server.hold()
        running = start(server, X)
        late = server.stub.ForwardDense.future(request(0, X), timeout=1)
        assert late.code() == StatusCode.DEADLINE_EXCEEDED
        await_true(lambda: server.metric("requests_total") == 1)
        assert server.metric("queue_bytes") == 1024
        server.release()
        assert running.code() == StatusCode.OK
        assert server.batches == [2]


def test_one_members_cancel_or_overflow_leaves_the_rest_of_its_batch_right(small_model):
    with ScriptedServer(small_model) as server:
        expected = forward_and_settle(server, X)
        server.hold()
        first = start(server, X)
        before, cancelled, overflowing, after = (
            start(server, x) for x in (X, X * 3, (X * 2000).half(), X)
        )
        server.order(GO)
        assert server.await_batches(2) == [2, 8]
        cancelled.cancel()
        server.info()  # Follows the cancellation on the same connection.
        server.release()
        assert overflowing.code() == StatusCode.OUT_OF_RANGE
        for call in (first, before, after):
            assert torch.equal(from_message(call.result().tensor), expected)
        await_true(lambda: server.metric("queue_bytes") == 0)


def test_no_caller_sees_poison_or_another_callers_bytes(small_model):
    """Zeros give zeros, so any other byte in their reply came from elsewhere."""
    seeded = random.Random(3)
    finished = queue.Queue()
    with ScriptedServer(small_model, "--max_batch_tokens=64") as server:
        for most_rows in (200, 3, 70, 1, 130, 9, 0, 300):
            for index in range(16):
                x = torch.zeros(seeded.randint(0, most_rows), 96, dtype=seeded.choice([*DTYPES]))
                x = x.fill_(torch.nan) if index % 2 else x
                call = server.stub.ForwardDense.future(request(0, x, seeded.choice([1, 2])))
                call.add_done_callback(lambda call, x=x: finished.put((x, call)))
            for _ in range(16):
                x, call = finished.get()
                y = from_message(call.result().tensor)
                assert y.shape == x.shape
                assert (y.isnan() if x.isnan().any() else y == 0).all()
