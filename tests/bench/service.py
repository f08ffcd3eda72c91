"""What a caller waits for on loopback: our server beside grpcio with PyTorch."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import CLI, Server
from timing import SHAPES, column, commas, json_lines, print_table, ratios

HERE = Path(__file__).parent
MODEL = "glm-4.5"
SIZES = {"cuda": [1, 16, 64, 256, 1024, 4096, 8192], "cpu": [1, 4, 16, 64, 256]}
SECONDS = {"cuda": 0.5, "cpu": 2.0}
# One Python process could not keep a server busy.
PROCESSES = 8
CALLERS = 64

Rows = list[dict[str, Any]]


def from_grpcio(target: str, sizes: Sequence[int], callers: int, seconds: float) -> Rows:
    caller = HERE / "grpcio_caller.py"
    hidden = SHAPES[MODEL][0]
    return json_lines(sys.executable, caller, target, hidden, commas(sizes), callers, seconds)


def crowd_from_grpcio(target: str, seconds: float) -> float:
    with ThreadPoolExecutor(PROCESSES) as pool:
        runs = pool.map(
            lambda _: from_grpcio(target, [1], CALLERS // PROCESSES, seconds), range(PROCESSES)
        )
        return sum(column(run, "tokens_per_second")[0] for run in runs)


def from_our_client(target: str, sizes: Sequence[int], seconds: float, *flags: str) -> Rows:
    case = [f"--target={target}", f"--tokens={commas(sizes)}", f"--duration={seconds}s"]
    return json_lines(CLI, "bench", "--json", *case, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(SIZES))
    device = parser.parse_args().device
    sizes, seconds = SIZES[device], SECONDS[device]

    command = [sys.executable, str(HERE / "torch_service.py"), MODEL, device]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        target = process.stdout.readline().decode().strip()
        peer = column(from_grpcio(target, sizes, 1, seconds))
        peer_crowd = crowd_from_grpcio(target, 3 * seconds)

    with Server(f"synthetic:{MODEL}", f"--device={device}") as server:
        ours = from_our_client(server.target, sizes, seconds)
        plain = column(from_grpcio(server.target, sizes, 1, seconds))
        columns: dict[str, Sequence[object]] = {
            "Tokens": sizes,
            "grpcio + PyTorch": peer,
            "Our server, grpcio client": plain,
            "Our server and client": column(ours),
            "Speed-up": ratios(peer, column(ours)),
        }
        if device == "cuda":
            regions = from_our_client(server.target, sizes, seconds, "--device_region")
            columns["With a device region"] = column(regions)
        print_table(f"{MODEL} on {server.info().device_name}, median microseconds a call", columns)
        (crowd,) = from_our_client(server.target, [1], 3 * seconds, f"--concurrency={CALLERS}")
        print(
            f"\n{CALLERS} callers of one token, calls a second: "
            f"grpcio + PyTorch {peer_crowd:,.0f}; "
            f"our server from grpcio {crowd_from_grpcio(server.target, 3 * seconds):,.0f}; "
            f"our server and client {crowd['tokens_per_second']:,.0f} "
            f"({crowd['tokens_per_second'] / peer_crowd:.1f}x, p99 {crowd['p99_us']:,.0f} us, "
            f"{crowd['batch_tokens']} tokens a batch)"
        )


if __name__ == "__main__":
    main()
