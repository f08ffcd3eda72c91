"""A front end generates over three shards on other hosts, while links and replicas fail."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import ROOT, TIMEOUT, eventually, run
from harness import CLI, Server, row_errors
from namespaces import Network, NoNamespaces
from test_checkpoint_families import EXPERTS, build

# Layer 0 is dense. With every expert chosen, rounding cannot change the choice.
CONFIG = EXPERTS | dict(num_hidden_layers=6, num_experts_per_tok=4, rms_norm_eps=1e-5)
PROMPT, TOKENS = [5, 9, 14, 20], 24
PORT = 50051


class Replica:
    def __init__(self, host, model, layers, token_file):
        self.host, self.address = host, f"{host.address}:{PORT}"
        flags = [f"--layers={layers}", f"--auth_token_file={token_file}", "--threads=1"]
        self._arguments = [model, f"--listen=0.0.0.0:{PORT}", *flags]
        self.start()

    def start(self):
        with self.host.entered():
            self.server = Server(*self._arguments)

    def stop(self):
        self.server.stop()

    def tokens(self):
        with self.host.entered():
            return self.server.metric("tokens_total")


class FrontEnd:
    """Steps through front_end.py, and holds each step to the same one of an undisturbed text."""

    def __init__(self, host, process):
        self.host, self._process = host, process
        self._steps = 0
        self.ask(TOKENS)
        self.undisturbed = [self._read() for _ in range(TOKENS)]

    def ask(self, count=1):
        self._process.stdin.write(b"\n" * count)

    def has_answered(self, seconds=0):
        return bool(select.select([self._process.stdout], [], [], seconds)[0])

    def _read(self):
        assert self.has_answered(TIMEOUT), "the front end is stuck"
        line = self._process.stdout.readline()
        assert line, "the front end has failed"
        return json.loads(line)

    def check(self, count=1):
        for _ in range(count):
            assert self._read() == self.undisturbed[self._steps % TOKENS]
            self._steps += 1

    def generate(self, count=1):
        self.ask(count)
        self.check(count)

    def generate_until_used(self, replica):
        before = replica.tokens()
        eventually(lambda: self.generate(4) or replica.tokens() > before)

    def sockets(self, replica):
        return self.host.run(f"ss --tcp --numeric --options dst {replica.address}")

    def await_attempts(self, replica, count):
        """Retransmissions on one connection, or new connections."""
        opened = set()

        def reached():
            sockets = self.sockets(replica)
            opened.update(re.findall(r"SYN-SENT +\d+ +\d+ +(\S+)", sockets))
            counts = re.findall(r"timer:\(on,[^,]*,(\d+)\)", sockets)
            return max([len(opened), *map(int, counts)]) >= count

        eventually(lambda: self.has_answered() or reached())


@pytest.fixture(scope="module")
def network():
    try:
        with Network() as network:
            yield network
    except NoNamespaces as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def glm():
    return build("glm4_moe", CONFIG)


@pytest.fixture(scope="module")
def folder(glm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    glm.save_pretrained(folder / "model")
    run(CLI, "pull", folder / "model", folder / "front-end", "--without=all")
    (folder / "token").write_text("front-end s3cret\n")
    return folder


@pytest.fixture(scope="module")
def shards(network, folder):
    """Each is a list of replicas."""
    with contextlib.ExitStack() as stack:

        def start(layers):
            replica = Replica(network.add_host(), folder / "model", layers, folder / "token")
            stack.callback(replica.stop)
            return replica

        yield [[start("0-1")], [start("2-3"), start("2-3")], [start("4-5")]]


@pytest.fixture(scope="module")
def front_end(network, folder, shards):
    targets = ["ipv4:" + ",".join(replica.address for replica in shard) for shard in shards]
    program = Path(__file__).with_name("front_end.py")
    command = [sys.executable, program, folder / "front-end", folder / "token"]
    host = network.add_host()
    with host.entered():
        process = subprocess.Popen(
            [*command, json.dumps(PROMPT), str(TOKENS), *targets],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": str(ROOT / "build/python")},
        )
    with process:
        try:
            yield FrontEnd(host, process)
        finally:
            process.kill()


def direct_requests(front_end):
    """How many of the next token's calls leave the front end as frames of a direct connection."""
    every_protocol = socket.htons(3)
    with front_end.host.entered():
        capture = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, every_protocol)
    count = 0
    with capture:
        front_end.generate()
        while select.select([capture], [], [], 0)[0]:
            packet, (_, protocol, direction, *_) = capture.recvfrom(65536)
            if (protocol, direction) != (0x0800, socket.PACKET_OUTGOING) or packet[9] != 6:
                continue
            # After the headers of IP and TCP come a message's size and a tensor's.
            payload = packet[20 + (packet[32] >> 4) * 4 :]
            count += len(payload) > 8 and len(payload) == 8 + sum(struct.unpack("<II", payload[:8]))
    return count


def test_the_text_is_that_of_the_whole_model_in_one_process(front_end, glm):
    logits = torch.tensor(front_end.undisturbed)
    text = logits.argmax(dim=1).tolist()
    assert len(set(text)) > 4
    expected = glm(torch.tensor([PROMPT + text[:-1]])).logits[0, -TOKENS:]
    assert row_errors(logits, expected).max() < 2e-2


def test_tensors_travel_on_direct_connections(front_end):
    eventually(lambda: direct_requests(front_end) == CONFIG["num_hidden_layers"])


def test_calls_move_while_one_of_two_replicas_is_cut_off(front_end, shards):
    cut, other = shards[1]
    front_end.generate_until_used(cut)
    with cut.host.cut_off():
        before = other.tokens()
        front_end.generate(TOKENS)
        assert other.tokens() - before == 2 * (len(PROMPT) + TOKENS - 1)
    front_end.generate_until_used(cut)


@pytest.mark.parametrize("connected", [True, False])
def test_a_call_waits_while_a_lone_replica_is_cut_off(connected, front_end, shards):
    (lone,) = shards[2]
    front_end.generate()
    if not connected:
        # An idle client closes its direct connections, and only those have this timer.
        eventually(lambda: "keepalive" not in front_end.sockets(lone))
    with lone.host.cut_off():
        front_end.ask()
        # By then the client would have given up on a replica that refused it.
        front_end.await_attempts(lone, 3)
        assert not front_end.has_answered()
    front_end.check()
    front_end.generate(TOKENS)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_two_replicas_restart_in_turn(how, front_end, shards):
    for replica in shards[1]:
        front_end.generate_until_used(replica)
        front_end.ask(TOKENS)
        front_end.check()
        replica.server.process.send_signal(how)
        front_end.check(TOKENS - 1)
        replica.server.process.wait(TIMEOUT)
        replica.stop()
        front_end.ask(TOKENS)
        replica.start()
        front_end.check(TOKENS)
        front_end.generate_until_used(replica)
