"""Times a step through three shards on other hosts, beside the formula of docs/split-deployment.md.

The hosts are network namespaces. The model has the 46 layers and the rows of GLM-4.5-Air, but tiny
experts, so that the network's part shows.
"""

import os
import secrets
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from checkpoint_files import expert_config, random_expert_layer, save_shards
from harness import Server
from namespaces import PAYLOAD_SHARE, Host, Network, NoNamespaces
from programs import HERE, Conversation, talk_to
from tables import column, print_table, ratios
from turns import Options, Results

LAYERS, HIDDEN = 46, 4096
ROW_BYTES = 2 * HIDDEN
SHARDS = ["0-15", "16-30", "31-45"]
PORT = 50051


class Case(NamedTuple):
    tokens: int
    added_ms: float = 0
    gbits: float | None = None


# Each size is also timed on the bare link, which gives the formula its time for a call.
CASES = [
    *(Case(1, added_ms) for added_ms in (0, 0.5, 2, 10)),
    *(Case(512, gbits=gbits) for gbits in (None, 10, 2.5, 1)),
    Case(32),
    Case(32, added_ms=10, gbits=0.2),
]


def start_shards(network: Network, folder: Path, env: dict[str, str]) -> list[Host]:
    config = expert_config(HIDDEN, width=32, experts=2, chosen=1, layers=LAYERS)
    layers = (random_expert_layer(layer, config) for layer in range(LAYERS))
    save_shards(folder, config, layers, LAYERS)
    hosts = [network.add_host() for _ in SHARDS]
    for host, served in zip(hosts, SHARDS, strict=True):
        flags = [f"--layers={served}", f"--listen=0.0.0.0:{PORT}", "--device=cpu", "--threads=1"]
        with host.entered():
            network.enter_context(Server(folder, *flags, env=env))
    return hosts


def round_trip_seconds(source: Host, destination: Host) -> float:
    """As ping would measure it: the other kernel refuses a connection to a closed port."""
    times = []
    with source.entered():
        for _ in range(11):
            with socket.socket() as probe:
                start = time.perf_counter()
                probe.connect_ex((destination.address, PORT + 1))
                times.append(time.perf_counter() - start)
    return statistics.median(times)


def step_seconds(caller: Conversation, tokens: int, seconds: float) -> float:
    caller.say(f"{tokens} {seconds}")
    return float(caller.hear())


def time_cases(network: Network, folder: Path, options: Options) -> list[dict[str, Any]]:
    env = {"GLM_OFFLOAD_TOKEN": secrets.token_hex()}
    hosts = start_shards(network, folder, env)
    front_end = network.add_host()
    command = [sys.executable, HERE / "network_caller.py", *(f"{h.address}:{PORT}" for h in hosts)]
    with front_end.entered():
        caller = network.enter_context(talk_to(*command, env=os.environ | env))
    step_seconds(caller, max(case.tokens for case in CASES), 0)

    turns: dict[Case, list[tuple[float, float]]] = {case: [] for case in CASES}
    for case in CASES * options.turns:
        with ExitStack() as link:
            if case.added_ms:
                link.enter_context(network.delayed(case.added_ms / 1e3))
            if case.gbits:
                link.enter_context(front_end.limited_to(case.gbits * 1e9))
            round_trip = round_trip_seconds(front_end, hosts[0])
            step = step_seconds(caller, case.tokens, options.seconds or 0.5)
        turns[case].append((round_trip * 1e3, step * 1e3))
    rows = []
    for case, times in turns.items():
        round_trip, step = map(statistics.median, zip(*times, strict=True))
        rows.append(case._asdict() | {"round_trip_ms": round_trip, "ms": step, "turns": times})
    return rows


def measure(options: Options) -> Results:
    try:
        with tempfile.TemporaryDirectory() as folder, Network() as network:
            return {"rows": time_cases(network, Path(folder), options)}
    except NoNamespaces as error:
        return {"skipped": str(error)}


def predicted_ms(row: dict[str, Any], bare: dict[str, Any]) -> float:
    call = bare["ms"] / LAYERS - bare["round_trip_ms"]
    bits = 2 * row["tokens"] * ROW_BYTES * 8
    transfer = bits / (row["gbits"] * 1e6 * PAYLOAD_SHARE) if row["gbits"] else 0
    return float(LAYERS * (call + row["round_trip_ms"] + transfer))


def report(results: Results) -> None:
    if "skipped" in results:
        print(f"\n- SKIPPED: {results['skipped']}")
        return
    rows = results["rows"]
    bare = {row["tokens"]: row for row in rows if not row["added_ms"] and not row["gbits"]}
    predicted = [predicted_ms(row, bare[row["tokens"]]) for row in rows]
    print_table(
        f"A step through {LAYERS} small layers on three shards, with rows of {ROW_BYTES:,} bytes:",
        {
            "Tokens": column(rows, "tokens"),
            "Added delay, ms": [f"{row['added_ms']:g}" for row in rows],
            "Round trip, ms": [f"{row['round_trip_ms']:.2f}" for row in rows],
            "Limit, Gbit/s": [f"{row['gbits']:g}" if row["gbits"] else None for row in rows],
            "Measured, ms": column(rows, "ms"),
            "Formula, ms": predicted,
            "Ratio": ratios(column(rows, "ms"), predicted),
        },
    )
    print(
        "\n- The hosts are network namespaces. A relay on a TUN device delays each packet, and"
        " tc's tbf limits the front end's link."
        "\n- The formula takes a call's own time from the row with neither, whose ratio is thus 1."
    )
