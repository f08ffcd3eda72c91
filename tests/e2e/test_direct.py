"""Direct connections: from our client, and spoken by hand."""

import json
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from certificates import Authority
from harness import TIMEOUT, Server, await_true, request, run_cli
from stubs import pb

X = torch.randn(2, 96)
PREFACE = b"\x7fglm-offload direct connection 1\r\n\r\n"
INVALID_ARGUMENT, NOT_FOUND, UNAUTHENTICATED = 3, 5, 16


class Connection:
    def __init__(self, server, tls=None):
        self.socket = socket.create_connection(server.target.split(":"), TIMEOUT)
        self.socket.sendall(PREFACE)
        assert self.read(len(PREFACE)) == PREFACE
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")

    def read(self, size):
        received = b""
        while len(received) < size and (more := self.socket.recv(size - len(received))):
            received += more
        return received

    def send(self, message, data=b"", claimed=None):
        head = message.SerializeToString()
        self.socket.sendall(struct.pack("<II", len(head), claimed or len(data)) + head + data)

    def receive(self):
        head, data = struct.unpack("<II", self.read(8))
        return pb.SharedMemoryReply.FromString(self.read(head)), self.read(data)

    def greet(self, token=b""):
        self.send(pb.DirectHello(token=token))
        return self.receive()[0].code

    def start(self, layer, x, **options):
        message = request(layer, x)
        data, message.tensor.data = message.tensor.data, b""
        self.send(message, options.pop("data", data), **options)


def direct_share(*flags):
    result = run_cli("bench", "--json", "--tokens=700", "--duration=0", "--shared_memory=0", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["direct"]


def test_answers_in_order_and_goes_on_after_a_refusal(small_server):
    connection = Connection(small_server)
    assert connection.greet() == 0
    large = torch.randn(300, 96)
    connection.start(1, large)
    connection.start(0, X, data=b"short")
    connection.start(0, large)
    assert [connection.receive()[0].code for _ in range(2)] == [NOT_FOUND, INVALID_ARGUMENT]
    assert connection.receive()[1] == small_server.forward(0, large).numpy().tobytes()


def test_refuses_what_is_too_large_before_it_has_arrived(small_server):
    connection = Connection(small_server)
    connection.greet()
    connection.start(0, X, claimed=1 << 31)
    assert connection.receive()[0].code == INVALID_ARGUMENT

    connection = Connection(small_server)
    connection.greet()
    connection.socket.sendall(struct.pack("<II", 1 << 31, 0))
    assert "at most 65536 bytes" in connection.receive()[0].message
    assert connection.read(1) == b""


def test_a_caller_that_leaves_mid_request_gives_its_room_back(small_model):
    with Server(small_model) as server:
        connection = Connection(server)
        connection.greet()
        connection.start(0, X, data=b"some", claimed=X.nbytes)
        await_true(lambda: server.metric("queue_bytes") > 0)
        connection.socket.close()
        await_true(lambda: server.metric("requests_total", code="CANCELLED") == 1)
        await_true(lambda: server.metric("queue_bytes") == 0)


def test_needs_the_token_and_lets_no_stranger_keep_others_out(small_model):
    with Server(small_model, env={"GLM_OFFLOAD_TOKEN": "s3cret"}) as server:
        for token in (b"", b"s3cre"):
            connection = Connection(server)
            assert connection.greet(token) == UNAUTHENTICATED
            assert connection.read(1) == b""
        await_true(lambda: server.metric("requests_total", code="UNAUTHENTICATED") == 2)
        silent = [Connection(server) for _ in range(300)]
        assert Connection(server).greet(b"s3cret") == 0
        assert silent[0].read(1) == b""


def test_has_the_same_tls_rules_as_grpc(small_model, tmp_path):
    authority, other = Authority(tmp_path, "authority"), Authority(tmp_path, "other")
    certificate, key = authority.issue("server", "DNS:localhost")
    flags = [f"--tls_cert_file={certificate}", f"--tls_key_file={key}"]

    def admits(server, identity=None, encrypted=True):
        tls = ssl.create_default_context(cafile=authority.file)
        if identity:
            tls.load_cert_chain(*identity)
        try:
            return Connection(server, tls if encrypted else None).greet() == 0
        except (OSError, struct.error):
            return False

    with Server(small_model, *flags, f"--tls_client_ca_file={authority.file}") as server:
        caller, stranger = authority.issue("caller"), other.issue("stranger")
        assert admits(server, caller)
        assert not admits(server)
        assert not admits(server, stranger)
        assert not admits(server, encrypted=False)
        ours = [f"--tls_ca_file={authority.file}", f"--tls_cert_file={caller[0]}"]
        ours += [f"--tls_key_file={caller[1]}"]
        assert direct_share(f"--target={server.target}", "--tls_server_name=localhost", *ours) == 1
        assert direct_share(f"--target=localhost:{server.target.split(':')[1]}", *ours) == 1

        trusted = authority.file.read_bytes()
        authority.file.write_bytes(other.file.read_bytes())
        (tmp_path / "trusted").write_bytes(trusted)
        authority.file = tmp_path / "trusted"
        assert admits(server, stranger)
        assert not admits(server, caller)


def test_our_client_uses_a_stream_behind_a_proxy_that_reads_grpc(small_server):
    class Proxy(grpc.GenericRpcHandler):
        def service(self, call):
            onward = small_server.stub.channel.stream_stream(call.method)
            return grpc.stream_stream_rpc_method_handler(lambda requests, _: onward(requests))

    proxy = grpc.server(ThreadPoolExecutor(4), [Proxy()])
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    try:
        assert direct_share(f"--target=127.0.0.1:{port}") == 0
    finally:
        proxy.stop(None)
    assert direct_share(f"--target={small_server.target}") == 1


@pytest.mark.parametrize("listen", ["unix:{}/socket", "unix-abstract:{}"])
def test_our_client_connects_directly_to_a_unix_socket(small_model, tmp_path, listen):
    with Server(small_model, f"--listen={listen.format(tmp_path)}", "--slow_call=0") as server:
        assert direct_share(f"--target={server.target}") == 1
        server.await_log('process="glm-offload, pid')
