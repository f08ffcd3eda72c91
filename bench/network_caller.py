"""Sends tokens through every served layer in turn, as a front end does.

Usage: network_caller.py TARGET...
For each line "TOKENS SECONDS" it prints the mean seconds of such a step, over at least that long.
"""

import sys
import time

import numpy as np

from glm_offload import Client


def main() -> None:
    client = Client(sys.argv[1:])
    info = client.model_info()
    # In fp16, which has the size of bf16 and which NumPy knows.
    row = np.random.default_rng(0).standard_normal(info.hidden_size).astype(np.float16)
    for line in sys.stdin:
        tokens, seconds = line.split()
        x = np.tile(row, (int(tokens), 1))
        y = np.empty_like(x)
        steps, start = 0, time.monotonic()
        while (elapsed := time.monotonic() - start) < float(seconds) or steps == 0:
            for layer in info.served_layers:
                client.forward_dense(layer, x, out=y)
            steps += 1
        print(elapsed / steps, flush=True)


if __name__ == "__main__":
    main()
