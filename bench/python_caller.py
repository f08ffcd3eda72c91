"""Closed-loop callers in Python, timed and printed as by plain_caller.cc.

After the warm-up it prints an empty object and waits for a line, so that processes start together.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from timing import CALLER_PAUSES

MIN_CALLS = 3


def through_grpcio(target: str, row: Any, tokens: int) -> Callable[[], object]:
    from stubs import PlainStub, pb

    stub = PlainStub(target)
    data = (row.view(np.uint32) >> 16).astype(np.uint16).tobytes() * tokens

    def call() -> None:
        request = pb.ForwardDenseRequest(layer_idx=0)
        request.tensor.dtype = 1
        request.tensor.shape.extend([tokens, len(row)])
        request.tensor.data = data
        assert len(stub.ForwardDense(request).tensor.data) == len(data)

    return call


def through_package(target: str, row: Any, tokens: int, **options: Any) -> Callable[[], object]:
    """In fp16, which has the size of bf16 and which NumPy knows."""
    from glm_offload import Client

    client, x = Client(target, **options), np.tile(row.astype(np.float16), (tokens, 1))
    return lambda: client.forward_dense(0, x)


def through_torch(target: str, row: Any, tokens: int) -> Callable[[], object]:
    import torch

    from glm_offload import Client

    client, x = Client(target), torch.from_numpy(row).bfloat16().repeat(tokens, 1)
    return lambda: client.forward_dense(0, x)


CLIENTS: dict[str, Callable[[str, Any, int], Callable[[], object]]] = {
    "grpcio": through_grpcio,
    "package": through_package,
    "torch": through_torch,
    "package-tcp": partial(through_package, shared_memory=False),
}


def call_for(call: Callable[[], object], seconds: float, pauses: bool = False) -> list[float]:
    times, paused = [time.monotonic()], 0.0
    while len(times) <= MIN_CALLS or times[-1] + paused < times[0] + seconds:
        if pauses:
            time.sleep(random.uniform(*CALLER_PAUSES))
            paused = time.monotonic() - times[-1]
        call()
        times.append(time.monotonic() - paused)
    return times


def main() -> None:
    client, target, tokens, hidden, pauses, callers, warm_up, seconds = sys.argv[1:]
    row = np.random.default_rng(0).standard_normal(int(hidden), np.float32)
    calls = [CLIENTS[client](target, row, int(tokens))] * int(callers)
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call_for(call, float(warm_up)), calls))
        print("{}", flush=True)
        sys.stdin.readline()
        runs = list(pool.map(lambda call: call_for(call, float(seconds), pauses == "True"), calls))
    for times in runs:
        print(json.dumps({"times": times}), flush=True)


if __name__ == "__main__":
    main()
