"""Front ends that walk through many layers from random starts, and pause between their calls."""

import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import torch
from checkpoint_files import glm_config, random_layer, save_shards
from harness import CLI, Server, Stub, request
from programs import json_lines
from tables import print_table, print_target
from timing import CALLER_PAUSES, PAUSE_FLAG
from turns import Options, Results

# 100 MB a layer, so that 61 of them fit in memory and none in a cache.
HIDDEN, WIDTH = 2048, 8192
EXPERT_LAYERS = "1-3"
SECONDS = 3
PREFILL_TOKENS = 1024


@contextmanager
def our_client(server: Server, count: int, tokens: int = 1) -> Iterator[None]:
    flags = f"--target={server.target}", f"--tokens={tokens}", f"--concurrency={count}", PAUSE_FLAG
    command = [str(CLI), "bench", *flags, "--shared_memory=false", "--duration=1h"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as callers:
        try:
            yield
        finally:
            callers.kill()


@contextmanager
def plain_stubs(server: Server, count: int) -> Iterator[None]:
    info, stop = server.info(), Event()
    layers = info.served_layers

    def walk(seed: int) -> None:
        stub, chance = Stub(server.target), random.Random(seed)
        rows = torch.randn(len(layers), 1, info.hidden_size).bfloat16()
        requests = [request(layer, row) for layer, row in zip(layers, rows, strict=True)]
        step = chance.randrange(len(layers))
        while not stop.wait(chance.uniform(*CALLER_PAUSES)):
            stub.ForwardDense(requests[(step := step + 1) % len(layers)])

    with ThreadPoolExecutor(count) as pool:
        walks = pool.map(walk, range(count))
        try:
            yield
        finally:
            stop.set()
        list(walks)


def watch(server: Server, seconds: float) -> dict[str, float]:
    """What the server counts, after a third of the time for the callers to meet."""

    def read() -> list[float]:
        samples = {sample.name: sample.value for sample in server.samples()}
        totals = (samples[f"glm_offload_batch_tokens_{name}"] for name in ("sum", "count"))
        return [time.monotonic(), *totals]

    time.sleep(seconds / 3)
    before = read()
    time.sleep(seconds)
    elapsed, tokens, batches = (b - a for a, b in zip(before, read(), strict=True))
    return {"rate": tokens / elapsed / len(server.info().served_layers), "batch": tokens / batches}


def compare(name: str, server: Server, count: int, seconds: float) -> Iterator[Results]:
    for client, load in (("Our client", our_client), ("grpcio", plain_stubs)):
        row: Results = {"layers": name, "client": client, "front_ends": count}
        for key, callers in (("one", 1), ("all", count)):
            with load(server, callers):
                row[key] = watch(server, seconds)
        yield row


def beside_prefill(server: Server, seconds: float) -> Results:
    """The tokens a second of 8 decoding front ends and of one prefill, apart and together."""

    def rate(count: int, tokens: int) -> float:
        flags = f"--concurrency={count}", f"--tokens={tokens}", f"--duration={seconds}s"
        (row,) = json_lines(CLI, "bench", "--json", f"--target={server.target}", *flags, PAUSE_FLAG)
        return float(row["tokens_per_second"]) / len(server.info().served_layers)

    results = {"Decoding": [rate(8, 1)], "Prefill": [rate(1, PREFILL_TOKENS)]}
    with our_client(server, 1, PREFILL_TOKENS):
        results["Decoding"].append(rate(8, 1))
    with our_client(server, 8):
        results["Prefill"].append(rate(1, PREFILL_TOKENS))
    return results


def measure(options: Options) -> Results:
    seconds, device = options.seconds or SECONDS, f"--device={options.device}"
    rows: list[Results] = []
    with TemporaryDirectory() as folder:
        first = random_layer(0, HIDDEN, WIDTH)
        layers = ({k.replace(".0.", f".{n}."): v for k, v in first.items()} for n in range(61))
        model = save_shards(Path(folder), glm_config(HIDDEN, WIDTH, 61), layers, 61)
        with Server(model, device, "--layers=0-23") as server:
            rows += compare("24 dense", server, 8, seconds)
            mixed = beside_prefill(server, seconds)
        with Server(model, device) as server:
            rows += compare("61 dense", server, 8, seconds)
    with Server("synthetic:glm-4.5-air", device, f"--layers={EXPERT_LAYERS}") as server:
        rows += compare("3 expert", server, 32, 2 * seconds)
    return {"rows": rows, "beside_prefill": mixed}


def report(results: Results) -> None:
    rows = results["rows"]
    gains = [row["all"]["rate"] / row["one"]["rate"] for row in rows]
    print_table(
        "A token passes through every layer. The expert layers are Air's, and all are bf16.",
        {
            "Layers": [row["layers"] for row in rows],
            "Caller": [row["client"] for row in rows],
            "Front ends": [row["front_ends"] for row in rows],
            "One front end, tokens/s": [row["one"]["rate"] for row in rows],
            "All together, tokens/s": [row["all"]["rate"] for row in rows],
            "Gain": gains,
            "Mean batch": [row["all"]["batch"] for row in rows],
        },
    )
    mixed = results["beside_prefill"]
    print_table(
        f"8 decoding front ends and one that sends {PREFILL_TOKENS} tokens, on 24 dense layers:",
        {
            "": list(mixed),
            "Apart, tokens/s": [apart for apart, _ in mixed.values()],
            "Together, tokens/s": [together for _, together in mixed.values()],
        },
    )
    print("\nTargets:\n")
    for row, gain in zip(rows, gains, strict=True):
        subject, dense = f"on {row['layers']} layers with {row['client']}", "dense" in row["layers"]
        print_target(f"the gain {subject}", gain, least=4 if dense else 2)
        if dense:
            print_target(f"the mean batch {subject}", row["all"]["batch"], least=6)
