"""The clients that call layer 0 of a server, each as a timer."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

from programs import HERE, TOOLS, Failed, Missing, json_lines, talk_to
from stubs import BIN
from timing import PAUSE_FLAG
from turns import Case, Figures, Timer

CORES = len(os.sched_getaffinity(0))
WARM_UP_SECONDS = 0.2


def summarize(callers: Iterable[dict[str, Any]]) -> Figures:
    runs = [caller["times"] for caller in callers]
    latencies = sorted(end - start for times in runs for start, end in pairwise(times))
    elapsed = max(times[-1] for times in runs) - min(times[0] for times in runs)
    return {
        "p50_us": latencies[len(latencies) // 2] * 1e6,
        "p99_us": latencies[len(latencies) * 99 // 100] * 1e6,
        "calls_per_second": len(latencies) / elapsed,
    }


@dataclass
class Callers:
    hidden: int
    lone_seconds: float
    echo: bool = False
    programs: Path = BIN

    def seconds(self, case: Case) -> float:
        """Several callers are judged by their p99 too, and pauses leave time for fewer calls."""
        return self.lone_seconds * (2 if case.callers > 1 or case.pauses else 1)

    def cli(self, target: str, *flags: str, shared_memory: bool = False) -> Timer:
        def time(case: Case) -> Figures:
            seconds = self.seconds(case)
            (row,) = json_lines(
                *[
                    self.programs / "glm-offload",
                    "bench",
                    "--json",
                    f"--target={target}",
                    "--layer=0",
                ],
                *[f"--tokens={case.tokens}", f"--concurrency={case.callers}"],
                *[f"--duration={seconds}s", f"--shared_memory={shared_memory}", *flags],
                *[PAUSE_FLAG] * case.pauses,
            )
            if shared_memory and row["shared_memory"] < 1:
                raise Failed(f"only {row['shared_memory']:.0%} of the calls used shared memory")
            rate = row["tokens_per_second"] / case.tokens
            return {"p50_us": row["p50_us"], "p99_us": row["p99_us"], "calls_per_second": rate}

        return time

    def plain(self, protocol: str, target: str = "", *flags: str) -> Timer:
        return lambda case: summarize(
            json_lines(
                *[TOOLS / "plain_caller", f"--protocol={protocol}", f"--target={target}", *flags],
                *[f"--tokens={case.tokens}", f"--hidden={self.hidden}", f"--echo={self.echo}"],
                *[f"--callers={case.callers}", f"--seconds={self.seconds(case)}"],
                f"--connections={max(1, CORES // 2)}",
                *[PAUSE_FLAG] * case.pauses,
            )
        )

    def python(self, client: str, target: str) -> Timer:
        """In several processes, since one could not keep a server busy."""
        try:
            import_module("grpc" if client == "grpcio" else "glm_offload")
        except ImportError as error:
            raise Missing(str(error)) from error

        def time(case: Case) -> Figures:
            seconds = self.seconds(case)
            warm_up = min(seconds, WARM_UP_SECONDS)
            count = min(case.callers, max(2, CORES // 2))
            shares = [len(range(first, case.callers, count)) for first in range(count)]
            command = [
                HERE / "python_caller.py",
                client,
                target,
                case.tokens,
                self.hidden,
                case.pauses,
            ]
            with ExitStack() as stack:
                processes = [
                    stack.enter_context(talk_to(sys.executable, *command, share, warm_up, seconds))
                    for share in shares
                ]
                for process in processes:
                    process.hear()
                for process in processes:
                    process.say("go")
                return summarize(
                    json.loads(process.hear())
                    for process, share in zip(processes, shares, strict=True)
                    for _ in range(share)
                )

        return time
