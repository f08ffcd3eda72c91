"""Times a PyTorch function from device memory to device memory, and checks its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from expert_layer import CHECKED_ROWS, Array, worst_error
from host_check import REHEARSAL, WRONG
from programs import Failed
from timing import LAYERS, ROUNDS, microseconds
from turns import Case, Figures

# Calls rotate through LAYERS numbers, each with an input of its own.
Forward = Callable[[int, torch.Tensor], torch.Tensor]
# An input starts at most this many rows after the one before.
ROW_STEP = 64
SPARE_ROWS = (LAYERS - 1) * ROW_STEP


def device_microseconds(call: Callable[[int], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    return microseconds(call, wait, rounds=1 if REHEARSAL else ROUNDS)


def compiled(function: Callable[..., torch.Tensor]) -> Any:
    """A rehearsal traces the function, but spares the CPU's slow code generation."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="eager" if REHEARSAL else "inductor")


def replayed(forward: Forward, inputs: list[torch.Tensor]) -> Callable[[int], torch.Tensor]:
    """CUDA graphs on fixed buffers, which spares the input copy that "reduce-overhead" makes."""
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in inputs], []
    for number, (graph, x) in enumerate(zip(graphs, inputs, strict=True)):
        forward(number, x)
        with torch.cuda.graph(graph):
            outputs.append(forward(number, x))

    def replay(number: int) -> torch.Tensor:
        graphs[number].replay()
        return outputs[number]

    return replay


@dataclass
class Peer:
    """A timer. `rows` has SPARE_ROWS beyond the largest case, and `exact` is forward(0, rows)
    for the first CHECKED_ROWS in fp64."""

    forward: Forward
    rows: torch.Tensor
    exact: Array
    as_graphs: bool = False
    most_tokens: int | None = None
    # Then it sits out the other cases, since a compiler takes long to fail.
    has_failed: bool = False

    def __call__(self, case: Case) -> Figures:
        if self.has_failed or case.tokens > (self.most_tokens or case.tokens):
            return {}
        try:
            with torch.no_grad():
                return self._time(case.tokens)
        except (RuntimeError, Failed) as error:
            self.has_failed = True
            raise Failed(str(error)[:500]) from error

    def _time(self, tokens: int) -> Figures:
        step = min(tokens, ROW_STEP)
        inputs = [self.rows[number * step :][:tokens].clone() for number in range(LAYERS)]
        for x in inputs:
            torch._dynamo.maybe_mark_dynamic(x, 0)

        def direct(number: int) -> torch.Tensor:
            return self.forward(number, inputs[number])

        call = replayed(self.forward, inputs) if self.as_graphs and self.rows.is_cuda else direct
        answers = call(0)[:CHECKED_ROWS].float().cpu().numpy()
        if not (error := worst_error(answers, self.exact[: len(answers)])) < WRONG:
            raise Failed(f"its error against fp64 is {error:.2g}")
        return {"p50_us": device_microseconds(call, self.rows.device.type), "error": error}
