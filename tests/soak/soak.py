"""Mixed good and bad calls against the real server: every answer right, and memory flat."""

import argparse
import itertools
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import (
    CLI,
    DTYPES,
    Server,
    Stub,
    await_true,
    failure,
    from_message,
    request,
    row_errors,
)
from stubs import SERVICE
from torch.nn.functional import silu

import glm_offload

HIDDEN, INTERMEDIATE, LAYERS, ROWS = 96, 160, 3, 6000
CALLERS, ROUNDS = 6, 10
# A call that takes this long counts as unanswered.
PATIENCE = 60
MOST_GROWTH_MIB = 8
Code = grpc.StatusCode


class Soak:
    """Rows never depend on their batch, so any run of known rows has known bits."""

    def __init__(self, server: Server, weights: list[dict[str, torch.Tensor]]) -> None:
        self.server = server
        self.inputs = {dtype: torch.randn(ROWS, HIDDEN).to(dtype) for dtype in DTYPES}
        self.outputs = {}
        for layer, (dtype, x) in itertools.product(range(LAYERS), self.inputs.items()):
            gate, up, down, _ = (weight.double() for weight in weights[layer].values())
            exact = (silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T
            self.outputs[layer, dtype] = server.forward(layer, x)
            assert row_errors(self.outputs[layer, dtype], exact).max() < 0.015
        self.shared = glm_offload.Client(server.target, timeout=PATIENCE)
        self.streamed = glm_offload.Client(server.target, timeout=PATIENCE, shared_memory=False)

    def example(self, seeded: random.Random) -> tuple[int, torch.Tensor, torch.Tensor]:
        layer, dtype = seeded.randrange(LAYERS), seeded.choice(list(DTYPES))
        rows = seeded.randint(0, seeded.choices([4, 200, ROWS], [900, 97, 3])[0])
        start = seeded.randint(0, ROWS - rows)
        chosen = slice(start, start + rows)
        return layer, self.inputs[dtype][chosen], self.outputs[layer, dtype][chosen]

    def plain(self, seeded: random.Random) -> None:
        layer, x, y = self.example(seeded)
        reply = self.server.stub.ForwardDense(request(layer, x), timeout=PATIENCE)
        assert torch.equal(from_message(reply.tensor), y)

    def through_shared_memory(self, seeded: random.Random) -> None:
        layer, x, y = self.example(seeded)
        assert torch.equal(self.shared.forward_dense(layer, x), y)

    def through_stream(self, seeded: random.Random) -> None:
        layer, x, y = self.example(seeded)
        assert torch.equal(self.streamed.forward_dense(layer, x), y)

    def cancelled(self, seeded: random.Random) -> None:
        layer, x, _ = self.example(seeded)
        call = self.server.stub.ForwardDense.future(request(layer, x), timeout=PATIENCE)
        time.sleep(seeded.random() / 2000)
        call.cancel()
        assert call.code() in (Code.OK, Code.CANCELLED)

    def expiring(self, seeded: random.Random) -> None:
        layer, x, y = self.example(seeded)
        call = self.server.stub.ForwardDense.future(
            request(layer, x), timeout=seeded.random() / 250
        )
        if call.code() == Code.OK:
            assert torch.equal(from_message(call.result().tensor), y)
        else:
            assert call.code() in (Code.DEADLINE_EXCEEDED, Code.CANCELLED), call.details()

    def malformed(self, seeded: random.Random) -> None:
        message = request(0, self.inputs[torch.float32][:2]).SerializeToString()
        bad = seeded.choice([message[: seeded.randrange(700)], b"\x07" + seeded.randbytes(40)])
        send = self.server.stub.channel.unary_unary(f"/{SERVICE}/ForwardDense")
        assert failure(send, bad, timeout=PATIENCE)[0] == Code.INVALID_ARGUMENT

    def dropped_connection(self, seeded: random.Random) -> None:
        stub = Stub(self.server.target)
        stub.forward(0, self.inputs[torch.float32][:1])
        call = stub.ForwardDense.future(request(0, self.inputs[torch.float32]))
        time.sleep(seeded.random() / 200)
        stub.channel.close()
        assert call.code() in (Code.OK, Code.CANCELLED)

    def not_grpc(self, seeded: random.Random) -> None:
        host, port = self.server.target.split(":")
        with socket.create_connection((host, int(port))) as connection:
            connection.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[: seeded.randrange(30)] + b"?" * 40)

    def killed_caller(self, seeded: random.Random) -> None:
        flags = [f"--target={self.server.target}", "--tokens=300", "--concurrency=3"]
        with subprocess.Popen([CLI, "bench", "--json", *flags]) as process:
            time.sleep(0.15 + seeded.random() / 10)
            process.kill()

    def run(self, seed: int, calls: int) -> Counter[str]:
        kinds: dict[Callable[[random.Random], None], float] = {
            self.plain: 30,
            self.through_shared_memory: 30,
            self.through_stream: 30,
            self.cancelled: 3,
            self.expiring: 3,
            self.malformed: 3,
            self.dropped_connection: 0.5,
            self.not_grpc: 0.5,
            self.killed_caller: 0.02,
        }
        seeded = random.Random(seed)
        chosen = seeded.choices(list(kinds), list(kinds.values()), k=calls)
        for kind in chosen:
            kind(seeded)
        return Counter(kind.__name__ for kind in chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=210_000)
    calls = parser.parse_args().calls // (CALLERS * ROUNDS)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    weights = [random_layer(layer, HIDDEN, INTERMEDIATE) for layer in range(LAYERS)]
    totals: Counter[str] = Counter()
    levels = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CALLERS) as pool:
        model = save_checkpoint(Path(folder), glm_config(HIDDEN, INTERMEDIATE, LAYERS), *weights)
        with Server(model, "--threads=1", "--max_connection_age=10s") as server:
            soak = Soak(server, weights)
            for first_seed in range(0, ROUNDS * CALLERS, CALLERS):
                seeds = range(first_seed, first_seed + CALLERS)
                totals = sum(pool.map(soak.run, seeds, itertools.repeat(calls)), totals)
                await_true(lambda: server.metric("queue_bytes") == 0)
                levels.append(server.resident_mib())
                files = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
                print(f"{totals.total():7} calls: {levels[-1]:.0f} MiB, {files} open files")
    print("Every call was answered, and none wrongly:", dict(totals))
    growth = levels[-1] - max(levels[: ROUNDS // 2])
    print(f"Memory grew by {growth:.1f} MiB over the second half.")
    sys.exit(growth > MOST_GROWTH_MIB)


if __name__ == "__main__":
    main()
