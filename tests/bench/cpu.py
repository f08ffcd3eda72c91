"""The CPU backend beside PyTorch, oneDNN, ggml and the machine's measured limits."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch
from ggml_mlp import GgmlLayers
from stubs import BIN
from timing import SHAPES, column, json_lines, microseconds, our_backend, print_table, ratios
from torch.nn.functional import silu
from torch_mlp import TorchLayers

SIZES = [1, 4, 16, 64, 256]
TURNS = 3

# Given the input, returns the call for a layer.
Peer = Callable[[torch.Tensor], Callable[[int], object]]


def plain_torch(layers: TorchLayers) -> Peer:
    return lambda x: partial(layers.merged, x=x.to(layers.down[0].dtype))


def packed_onednn(layers: TorchLayers) -> Peer:
    """PyTorch's own oneDNN 3, with the weights packed beforehand for each size."""
    ops = torch.ops.mkldnn

    def prepare(x: torch.Tensor) -> Callable[[int], object]:
        gate_up = [ops._reorder_linear_weight(weight, len(x)) for weight in layers.gate_up]
        down = [ops._reorder_linear_weight(weight, len(x)) for weight in layers.down]

        def call(layer: int) -> object:
            gate, up = ops._linear_pointwise(x, gate_up[layer], None, "none", [], "").chunk(2, -1)
            return ops._linear_pointwise(silu(gate) * up, down[layer], None, "none", [], "")

        return call

    return prepare


def compare(model: str, tokens: int, peers: dict[str, list[Peer]]) -> dict[str, float]:
    """Milliseconds for each. They take turns, because a shared machine's speed drifts."""
    x = torch.randn(tokens, SHAPES[model][0], dtype=torch.bfloat16)
    timers: dict[str, Callable[[], float]] = {
        name: partial(microseconds, min((form(x) for form in forms), key=microseconds))
        for name, forms in peers.items()
    }
    timers["Ours"] = lambda: our_backend(model, "cpu", [tokens])[0]["latency_us"]
    turns = [{name: timer() for name, timer in timers.items()} for _ in range(TURNS)]
    return {name: median(column(turns, name)) / 1000 for name in timers}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(SHAPES), default="glm-4.5")
    parser.add_argument("--ggml", type=Path, help="a libggml-cpu.so built for this machine")
    arguments = parser.parse_args()
    hidden, intermediate = SHAPES[arguments.model]

    (limits,) = json_lines(BIN.parent / "tests" / "cpu_limits")
    threads, bandwidth, flops = limits["threads"], limits["bytes_per_us"], limits["flops_per_us"]
    weights = 3 * hidden * intermediate
    limit = [2 * weights * max(1 / bandwidth, tokens / flops) / 1000 for tokens in SIZES]

    torch.set_num_threads(threads)
    bf16 = TorchLayers(hidden, intermediate, "cpu")
    f32 = TorchLayers(hidden, intermediate, "cpu", torch.float32)
    peers = {"PyTorch": [plain_torch(bf16), plain_torch(f32)]}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        peers["oneDNN"] = [packed_onednn(bf16)]
    if arguments.ggml:
        forms = [GgmlLayers(arguments.ggml, bf16, kind) for kind in (torch.bfloat16, torch.half)]
        peers["ggml"] = [partial(form.graphs, threads=threads) for form in forms]
    rows = [compare(arguments.model, tokens, peers) for tokens in SIZES]
    ours = column(rows, "Ours")

    print(
        f"{threads} threads, PyTorch {torch.__version__}: reads {bandwidth / 1000:.0f} GB/s, "
        f"multiplies at {flops / 1000:.0f} GFLOP/s"
    )
    columns: dict[str, Sequence[object]] = {
        "Tokens": SIZES,
        "Limit": limit,
        **{name: column(rows, name) for name in peers},
        "Ours": ours,
        "Ours / limit": ratios(ours, limit),
        "Best peer / ours": ratios((min(row[name] for name in peers) for row in rows), ours),
    }
    print_table(f"{arguments.model}, milliseconds a layer", columns)


if __name__ == "__main__":
    main()
