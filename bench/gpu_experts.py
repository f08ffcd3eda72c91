"""Device time of one expert layer on a GPU, beside PyTorch, transformers and the roofline."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from expert_layer import Layer, RandomExperts, random_rows
from gpu_limits import measure_limits, print_limits, roofline
from gpu_peers import SPARE_ROWS, Peer, compiled
from grouped_experts import GroupedExperts
from host_check import (
    REHEARSAL,
    Backend,
    Contests,
    over_best,
    print_errors,
    print_worst,
    those_that_ran,
)
from ml_dtypes import bfloat16
from programs import Failed, Missing
from tables import Standings, number, print_table, quotient
from timing import backend_bench
from turns import Case, Contest, Figures, Forms, Options, Results

MODELS = ["glm-4.5"]
# In the order of their weight in the targets, in case the time runs out.
SIZES = [1, 2048, 64, 16, 4, 8192, 256, 1024]
FEW_TOKENS, MANY_TOKENS = 64, 2048
TRANSFORMERS = "transformers"
PYTORCH = GROUPED, COMPILED = "PyTorch's grouped_mm", "the same compiled"
# batched_mm copies the weights of each token's experts, so it only suits decoding.
BATCHED_MM_TOKENS = 16

ByCase = dict[Case, float | None]


class Format(NamedTuple):
    # Of a weight as it is stored, with its share of a group's scale.
    bits: float
    # The most that one token may take, over the time to read its experts.
    one_token: float


FORMATS = {
    "bf16": Format(16, 1.2),
    "fp8": Format(8, 1.3),
    "int4": Format(4.5, 1.5),
    "nvfp4": Format(4.5, 1.5),
    "int8": Format(8.125, 1.3),
}
DEFAULT_FORMATS = ["bf16", "fp8", "int4"]


def ours_in(format: str) -> str:
    return f"Ours, {format}"


def random_layer(shape: Figures, most: int) -> Layer:
    """Its router spreads rows evenly, as the synthetic model's does."""
    hidden, experts, random = int(shape["hidden"]), int(shape["experts"]), np.random.default_rng(2)
    router = random.standard_normal((experts, hidden), np.float32) * hidden**-0.5
    return Layer(
        index=0,
        width=int(shape["width"]),
        experts_per_token=int(shape["experts_per_token"]),
        scaling_factor=2.5,
        router=router.astype(bfloat16).astype(np.float32),
        bias=random.standard_normal(experts, np.float32) / 128,
        rows=random_rows(most + SPARE_ROWS, hidden, skewed=False),
        first_rows=[0],
    )


def peer_forms(layer: Layer, device: str) -> dict[str, Forms]:
    try:
        from transformers_experts import build_module
    except ImportError as error:
        raise Missing(str(error)) from error
    experts = RandomExperts(layer)
    with torch.no_grad():
        module = build_module(experts, "grouped_mm", device)
    rows = torch.from_numpy(layer.rows).to(device, torch.bfloat16)
    peer = partial(Peer, rows=rows, exact=experts.exact())

    def through_module(implementation: str, _: int, x: torch.Tensor) -> torch.Tensor:
        if module.config._experts_implementation != implementation:
            module.config._experts_implementation = implementation
        return module(x)

    grouped = GroupedExperts(module).forward
    compiled_grouped = compiled(grouped)
    return {
        TRANSFORMERS: {
            "grouped_mm": peer(partial(through_module, "grouped_mm")),
            "batched_mm": peer(
                partial(through_module, "batched_mm"), most_tokens=BATCHED_MM_TOKENS
            ),
            "eager": peer(partial(through_module, "eager")),
        },
        GROUPED: {
            "eager": peer(lambda _, x: grouped(x)),
            "as graphs": peer(lambda _, x: grouped(x), as_graphs=True),
        },
        COMPILED: {"": peer(lambda _, x: compiled_grouped(x), as_graphs=True)},
    }


def measure_model(
    options: Options, model: str, formats: Sequence[str], sizes: Sequence[int], contest: Contest
) -> None:
    shape: Figures = {}

    def ours(format: str) -> Forms:
        preset = model if format == "bf16" else f"{model}-{format}"
        flags = "--expert_layer", f"--rounds={1 if REHEARSAL else 3}"
        backend = Backend(stack, backend_bench(preset, options.device, sizes, *flags))
        # This waits until it has chosen its kernels, by timings that another process would spoil.
        shape.update(backend.time(Case(1)))
        return {"": backend.time}

    @cache
    def peers() -> dict[str, Forms]:
        return peer_forms(random_layer(shape, max(sizes)), options.device)

    def time_with(*names: str) -> None:
        if shape:
            contest.enter({name: partial(forms_of, name) for name in names}, options.only)
        for tokens in sizes:
            contest.run(Case(tokens), options.turns)
        contest.contenders.clear()

    def forms_of(name: str) -> Forms:
        try:
            return peers()[name]
        except RuntimeError as error:
            raise Failed(str(error)[:500]) from error

    with ExitStack() as stack:
        contest.enter({ours_in(format): partial(ours, format) for format in formats}, options.only)
        time_with(TRANSFORMERS, GROUPED)
    # Last, since the compiler may take the rest of the time.
    time_with(COMPILED)


def measure(options: Options) -> Results:
    sizes, formats = options.tokens or SIZES, options.formats or DEFAULT_FORMATS
    contests, limits = Contests(options.models), {}
    with contests.until_interrupted():
        limits = measure_limits(options.device)
        for model, contest in contests.by_name.items():
            measure_model(options, model, formats, sizes, contest)
    return {"sizes": sorted(sizes), "formats": formats, "limits": limits, **contests.results()}


def stored_bytes(row: Results, format: str, units: float) -> float:
    """Of that many experts and the router, whatever the backend has widened them to."""
    weights = 3 * row["hidden"] * row["width"] * units
    return float(weights * FORMATS[format].bits / 8 + 2 * row["hidden"] * row["experts"])


class LayerStandings(Standings):
    def __init__(self, results: Results, model: str) -> None:
        super().__init__(results["contests"][model])
        self.limits, self.cases = results["limits"], list(map(Case, results["sizes"]))

    def limit(self, format: str, case: Case) -> float | None:
        if (row := self.rows.get((ours_in(format), case))) is None:
            return None
        # A long call is cut into batches, which each read the experts. The limit reads them once.
        units = min(row["units_read"], row["experts"] + 1)
        return roofline(self.limits, stored_bytes(row, format, units), row["flops"])

    def of_limit(self, format: str) -> ByCase:
        name = ours_in(format)
        return {c: quotient(self.get(name, c), self.limit(format, c)) for c in self.cases}

    def over(self, format: str, peers: Sequence[str]) -> ByCase:
        return {case: over_best(self, ours_in(format), peers, case) for case in self.cases}

    def of_stored_size(self, format: str, case: Case) -> float | None:
        row = self.rows.get((ours_in(format), case))
        return row["weight_bytes"] / stored_bytes(row, format, row["experts"] + 1) if row else None


def print_times(standings: LayerStandings, model: str, formats: Sequence[str]) -> None:
    def times(name: str, figure: str = "p50_us") -> list[float | None]:
        return [standings.get(name, case, figure) for case in standings.cases]

    def cells(ratios: ByCase) -> list[str]:
        return [number(ratio, ".2f") for ratio in ratios.values()]

    rows: dict[str, Sequence[object]] = {peer: times(peer) for peer in (TRANSFORMERS, *PYTORCH)}
    for format in formats:
        name = ours_in(format)
        rows |= {
            f"Limit, {format}": [standings.limit(format, case) for case in standings.cases],
            name: times(name),
            f"{name}, host to host": times(name, "latency_us"),
            f"**{name} / limit**": cells(standings.of_limit(format)),
            f"**transformers / {name}**": cells(standings.over(format, [TRANSFORMERS])),
            f"**Best PyTorch / {name}**": cells(standings.over(format, PYTORCH)),
        }
    headings = [str(case.tokens) for case in standings.cases]
    columns = dict(zip(headings, zip(*rows.values(), strict=True), strict=True))
    title = f"One expert layer of {model}, in microseconds. The peers have bf16 weights."
    print_table(title, {"Tokens": list(rows), **columns})


def print_targets(results: Results, standings: LayerStandings, model: str, format: str) -> None:
    def target(subject: str, values: ByCase, least: float = 0, most: float = 0) -> None:
        print_worst(results, f"{model} experts in {format}, {subject}", values, least, most)

    of_limit, first = standings.of_limit(format), standings.cases[0]
    one = {Case(1): of_limit.get(Case(1))}
    target("one token's time over reading them", one, most=FORMATS[format].one_token)
    many = {case: ratio for case, ratio in of_limit.items() if case.tokens >= MANY_TOKENS}
    target(f"our time over the limit from {MANY_TOKENS} tokens", many, most=1.3)
    over = standings.over(format, [TRANSFORMERS])
    few = {case: ratio for case, ratio in over.items() if case.tokens <= FEW_TOKENS}
    target(f"our speed-up over transformers up to {FEW_TOKENS} tokens", few, least=2)
    ran = those_that_ran(standings, PYTORCH)
    target(f"our speed-up over {ran}", standings.over(format, PYTORCH), least=1)
    if format != "bf16":
        held = {first: standings.of_stored_size(format, first)}
        target("their size on the device over their stored size", held, most=1.1)
    invariant = {first: standings.get(ours_in(format), first, "batch_invariant")}
    target("batch invariance (1 or 0)", invariant, least=1)


def report(results: Results) -> None:
    print_limits(results["limits"])
    for model in results["contests"]:
        standings = LayerStandings(results, model)
        print_times(standings, model, results["formats"])
        standings.print_notes()
        print_errors(standings)
        for format in results["formats"]:
            print_targets(results, standings, model, format)
