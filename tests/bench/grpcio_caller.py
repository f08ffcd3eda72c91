"""Calls ForwardDense from plain grpcio, in closed loops. Prints a JSON object for each size."""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from stubs import PlainStub, pb
from timing import LAYERS

MIN_CALLS = 3


def call_for(stub: PlainStub, shape: list[int], data: bytes, seconds: float) -> list[float]:
    latencies: list[float] = []
    end = time.perf_counter() + seconds
    while len(latencies) < MIN_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        request = pb.ForwardDenseRequest(layer_idx=len(latencies) % LAYERS)
        request.tensor.dtype = 1
        request.tensor.shape.extend(shape)
        request.tensor.data = data
        assert len(stub.ForwardDense(request).tensor.data) == len(data)
        latencies.append(time.perf_counter() - start)
    return latencies


def measure(stub: PlainStub, shape: list[int], callers: int, seconds: float) -> dict[str, float]:
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    data = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    call_for(stub, shape, data, seconds / 10)
    with ThreadPoolExecutor(callers) as pool:
        runs = list(pool.map(lambda _: call_for(stub, shape, data, seconds), range(callers)))
    return {
        "p50_us": statistics.median(latency for run in runs for latency in run) * 1e6,
        "tokens_per_second": sum(shape[0] * len(run) / sum(run) for run in runs),
    }


def main() -> None:
    target, hidden, sizes, callers, seconds = sys.argv[1:]
    stub = PlainStub(target)
    for tokens in sizes.split(","):
        print(json.dumps(measure(stub, [int(tokens), int(hidden)], int(callers), float(seconds))))


if __name__ == "__main__":
    main()
