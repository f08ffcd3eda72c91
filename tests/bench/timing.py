"""How peers are timed, and how results are printed. backend_bench.cc times us the same way."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stubs import BIN

ROUNDS = 7
ROUND_SECONDS = 0.01
PAUSE_SECONDS = 0.02
LAYERS = 3

# (hidden, intermediate)
SHAPES = {"glm-4.5": (5120, 12288), "glm-4.5-air": (4096, 10944), "glm-5": (6144, 12288)}


def microseconds(call: Callable[[int], object], wait: Callable[[], None] = lambda: None) -> float:
    """The median time of call(layer) among many in a row; wait() lets queued work finish."""

    def round_of(calls: int) -> float:
        start = time.perf_counter()
        for index in range(calls):
            call(index % LAYERS)
        wait()
        return (time.perf_counter() - start) / calls

    round_of(LAYERS)
    calls = max(LAYERS, int(ROUND_SECONDS / round_of(LAYERS)))
    times = []
    for _ in range(ROUNDS):
        time.sleep(PAUSE_SECONDS)
        times.append(round_of(calls))
    return statistics.median(times) * 1e6


def json_lines(*command: object) -> list[dict[str, Any]]:
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in output.splitlines()]


def column(rows: Iterable[dict[str, Any]], name: str = "p50_us") -> list[float]:
    return [row[name] for row in rows]


def commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def our_backend(model: str, device: str, sizes: Sequence[int], *flags: str) -> list[dict[str, Any]]:
    return json_lines(
        BIN.parent / "tests" / "backend_bench",
        f"--model=synthetic:{model}",
        f"--device={device}",
        f"--tokens={commas(sizes)}",
        *flags,
    )


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> list[str]:
    return [f"{a / b:.2f}" for a, b in zip(numerators, denominators, strict=True)]


def print_table(title: str, columns: dict[str, Sequence[object]]) -> None:
    """A Markdown table, as docs/performance.md holds it."""

    def cell(value: object) -> str:
        return f"{value:,.{0 if value >= 100 else 1}f}" if isinstance(value, float) else str(value)

    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---:|' * len(columns)}")
    for row in zip(*columns.values(), strict=True):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
