"""The server's side of shared memory."""

import fcntl
import mmap
import os

import grpc
import pytest
import torch
from harness import Server, await_true, failure, request
from local_socket import MIB, Lane, connect, ticket_of
from scripted_device import ScriptedServer
from stubs import pb

X = torch.randn(4, 96)
INVALID_ARGUMENT, RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 3, 8, 9


def test_computes_in_place_and_nowhere_else(small_server):
    ticket = ticket_of(small_server)
    lane, other = Lane(ticket), Lane(ticket)
    assert lane.greeting.server_secret == ticket.server_secret
    lane.send(X)
    assert lane.receive().response.tensor.shape == [4, 96]
    assert lane.memory[:] == small_server.forward(0, X).numpy().tobytes().ljust(MIB, b"\0")
    assert other.memory[:] == bytes(MIB)
    # A GPU copies this many rows, where it reads a few in place.
    many = torch.randn(2048, 96)
    lane.send(many)
    assert lane.receive().code == 0
    assert lane.memory[: many.nbytes] == small_server.forward(0, many).numpy().tobytes()

    for rows, code in [(MIB // 384, 0), (MIB // 384 + 1, 3), (-1, 3), (1 << 50, 8), (1 << 62, 3)]:
        lane.send(X, shape=(rows, 96))
        assert lane.receive().code == code


def test_needs_the_credentials_and_then_the_secret(small_model):
    with Server(small_model, env={"GLM_OFFLOAD_TOKEN": "s3cret"}) as server:
        assert failure(ticket_of, server)[0] == grpc.StatusCode.UNAUTHENTICATED
        ticket = ticket_of(server, metadata=[("authorization", "Bearer s3cret")])
        wrong = pb.SharedMemoryHello(caller_secret=bytes(16), size_bytes=MIB)
        for packet in (wrong, pb.SharedMemoryHello(size_bytes=MIB), request(0, X)):
            with connect(ticket) as connection:
                connection.send(packet.SerializeToString())
                assert connection.recv(8192) == b""
        # Silent connections are dropped, and keep nobody out.
        silent = [connect(ticket) for _ in range(300)]
        assert Lane(ticket).greeting.code == 0
        assert silent[0].recv(1) == b""


def test_lends_no_more_than_its_limit(small_model):
    with Server(small_model, "--max_shared_mib=2") as server:
        ticket = ticket_of(server)
        for size in (0, -MIB, 5):
            assert Lane(ticket, size).greeting.code == INVALID_ARGUMENT
        lane = Lane(ticket, 2 * MIB)
        assert Lane(ticket).greeting.code == RESOURCE_EXHAUSTED
        # Our client then keeps to the wire.
        assert '"shared_memory": 0.00' in server.cli("bench", "--json", "--duration=200ms").stdout
        lane.socket.close()
        await_true(lambda: Lane(ticket).greeting.code == 0)
    with Server(small_model, "--max_shared_mib=0") as server:
        assert failure(ticket_of, server)[0] == grpc.StatusCode.PERMISSION_DENIED


def test_outlives_memory_that_shrinks_or_vanishes_mid_call(small_model):
    with ScriptedServer(small_model) as server:
        running, waiting = Lane(ticket_of(server)), Lane(ticket_of(server))
        server.hold()
        running.send(X)
        server.await_batches(1)
        waiting.send(X)
        await_true(lambda: server.metric("queue_bytes") == 2 * 2048)

        with pytest.raises(PermissionError):
            os.ftruncate(running.file, 0)
        with pytest.raises(PermissionError):
            fcntl.fcntl(running.file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        running.memory.madvise(mmap.MADV_REMOVE)
        running.memory.close()
        os.close(running.file)
        running.socket.close()
        waiting.socket.close()
        await_true(lambda: server.metric("requests_total", code="CANCELLED") == 1)
        server.release()
        await_true(lambda: server.metric("queue_bytes") == 0)
        assert server.forward(0, X).isfinite().all()


def test_computes_in_a_callers_own_memory_only_if_that_cannot_shrink(small_server):
    ticket = ticket_of(small_server)
    with open(os.memfd_create("own", os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(MIB)
        assert Lane(ticket, own_file=file.fileno()).greeting.code == FAILED_PRECONDITION
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        assert Lane(ticket, 2 * MIB, file.fileno()).greeting.code == FAILED_PRECONDITION

        lane = Lane(ticket, own_file=file.fileno())
        for offset in (-16, 8, 16, MIB - 16, 1 << 62):
            lane.send(X, shared_output_offset=offset)
            assert lane.receive().code == INVALID_ARGUMENT
        lane.send(X, shared_output_offset=X.nbytes)
        assert lane.receive().code == 0
        both = torch.cat([X, small_server.forward(0, X)]).numpy().tobytes()
        assert file.read() == both.ljust(MIB, b"\0")
