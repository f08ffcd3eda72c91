"""How a peer's kernel is timed. backend_bench.cc times ours the same way."""

import statistics
import time
from collections.abc import Callable, Sequence

from programs import TOOLS

ROUNDS = 7
ROUND_SECONDS = 0.01
PAUSE_SECONDS = 0.02
LAYERS = 3

# A front end computes attention between two calls. These are its least and most seconds.
CALLER_PAUSES = (0.0002, 0.002)
PAUSE_FLAG = "--pause={}s,{}s".format(*CALLER_PAUSES)

# (hidden, intermediate)
SHAPES = {"glm-4.5": (5120, 12288), "glm-4.5-air": (4096, 10944), "glm-5": (6144, 12288)}


def microseconds(
    call: Callable[[int], object], wait: Callable[[], None] = lambda: None, rounds: int = ROUNDS
) -> float:
    """The median time of call(layer) among many in a row; wait() lets queued work finish."""

    def round_of(calls: int) -> float:
        start = time.perf_counter()
        for index in range(calls):
            call(index % LAYERS)
        wait()
        return (time.perf_counter() - start) / calls

    # These warm up too, for no longer than the rounds will take.
    estimate = min(round_of(min(LAYERS, rounds)) for _ in range(min(2, rounds)))
    calls = max(LAYERS, int(ROUND_SECONDS / estimate))
    times = []
    for _ in range(rounds):
        time.sleep(PAUSE_SECONDS)
        times.append(round_of(calls))
    return statistics.median(times) * 1e6


def backend_bench(model: str, device: str, sizes: Sequence[int], *flags: str) -> list[str]:
    """The command that times our backend."""
    case = [f"--model=synthetic:{model}", f"--device={device}"]
    return [str(TOOLS / "backend_bench"), *case, f"--tokens={','.join(map(str, sizes))}", *flags]
