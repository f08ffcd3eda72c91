"""Device time of dense layers on a GPU, beside PyTorch and the card's measured limits."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial

import torch
from expert_layer import CHECKED_ROWS
from gpu_limits import measure_limits, print_limits, reading_time, roofline
from gpu_peers import SPARE_ROWS, Peer, compiled
from host_check import (
    REHEARSAL,
    WRONG,
    Backend,
    Contests,
    over_best,
    print_errors,
    print_worst,
    those_that_ran,
)
from tables import Standings, number, print_table, quotient
from timing import ROUNDS, backend_bench
from torch_mlp import TorchLayers, merged_mlp
from turns import Case, Contest, Figures, Forms, Options, Results

SIZES = [1, 7, 16, 32, 64, 100, 128, 200, 256, 410, 512, 1024, 1500, 2048, 4096, 8192]
# Where memory and arithmetic both take time.
MIDDLE = range(100, 513)

OURS, FP8 = "Ours", "Ours, FP8 weights"
PEERS = EAGER, COMPILED = "PyTorch eager", "PyTorch compiled"
# These run only on the last model.
FP8_ACTIVATIONS, NOT_INVARIANT = "Option: and FP8 activations", "Option: bf16, not invariant"
FP8_ACTIVATIONS_WRONG = 0.1


def torch_peers(hidden: int, width: int, most: int, device: str) -> dict[str, Peer]:
    layers = TorchLayers(hidden, width, device)
    rows = torch.randn(most + SPARE_ROWS, hidden, device=device, dtype=torch.bfloat16)
    x = rows[:CHECKED_ROWS].double()
    gate, up = (x @ matrix.double().T for matrix in layers.gate_up[0].chunk(2))
    exact = ((gate / (1 + torch.exp(-gate)) * up) @ layers.down[0].double().T).cpu().numpy()
    mlp = compiled(merged_mlp)

    def forward(layer: int, x: torch.Tensor) -> torch.Tensor:
        return mlp(x, layers.gate_up[layer], layers.down[layer])

    return {
        EAGER: Peer(layers.eager, rows, exact),
        COMPILED: Peer(forward, rows, exact, as_graphs=True),
    }


def measure_model(options: Options, model: str, sizes: Sequence[int], contest: Contest) -> None:
    shape: Figures = {}

    def ours(suffix: str, *flags: str, wrong: float = WRONG) -> Forms:
        flags = (*flags, f"--rounds={1 if REHEARSAL else ROUNDS}")
        command = backend_bench(model + suffix, options.device, sizes, *flags)
        backend = Backend(stack, command, wrong)
        # This waits until it has chosen its kernels, by timings that another process would spoil.
        shape.update(backend.time(Case(1)))
        return {"": backend.time}

    @cache
    def peers() -> dict[str, Peer]:
        return torch_peers(int(shape["hidden"]), int(shape["width"]), max(sizes), options.device)

    starters: dict[str, Callable[[], Forms]] = {
        OURS: partial(ours, ""),
        FP8: partial(ours, "-fp8"),
    }
    if model == options.models[-1]:
        starters[FP8_ACTIVATIONS] = partial(
            ours, "-fp8", "--fp8_activations", wrong=FP8_ACTIVATIONS_WRONG
        )
        starters[NOT_INVARIANT] = partial(ours, "", "--nobatch_invariant")
    with ExitStack() as stack:
        contest.enter(starters, options.only)
        if shape:
            forms = {EAGER: lambda: {"": peers()[EAGER]}, COMPILED: lambda: {"": peers()[COMPILED]}}
            contest.enter(forms, options.only)
        for tokens in sizes:
            contest.run(Case(tokens), options.turns)


def measure(options: Options) -> Results:
    sizes, contests, limits = options.tokens or SIZES, Contests(options.models), {}
    with contests.until_interrupted():
        limits = measure_limits(options.device)
        for model, contest in contests.by_name.items():
            measure_model(options, model, sizes, contest)
    return {"sizes": sizes, "limits": limits, **contests.results()}


def report_model(results: Results, model: str) -> None:
    standings, cases = Standings(results["contests"][model]), list(map(Case, results["sizes"]))

    def limit(case: Case) -> float | None:
        row = standings.rows.get((OURS, case))
        return (
            roofline(results["limits"], 6 * row["hidden"] * row["width"], row["flops"])
            if row
            else None
        )

    def times(name: str, figure: str = "p50_us") -> list[float | None]:
        return [standings.get(name, case, figure) for case in cases]

    of_limit = {case: quotient(standings.get(OURS, case), limit(case)) for case in cases}
    over_torch = {case: over_best(standings, OURS, PEERS, case) for case in cases}
    columns: dict[str, Sequence[object]] = {
        "Tokens": results["sizes"],
        "Limit": list(map(limit, cases)),
        **{name: times(name) for name in (EAGER, COMPILED, OURS)},
        "Ours / limit": [number(ratio, ".2f") for ratio in of_limit.values()],
        "Best PyTorch / ours": [number(ratio, ".2f") for ratio in over_torch.values()],
        "Ours, host to host": times(OURS, "latency_us"),
        **{n: times(n) for n in (FP8, FP8_ACTIVATIONS, NOT_INVARIANT) if n in standings.names},
    }
    print_table(f"{model}, microseconds a layer", columns)
    if row := standings.rows.get((FP8, Case(1))):
        share = reading_time(results["limits"], 3 * row["hidden"] * row["width"]) / row["p50_us"]
        print(f"\nFP8 weights at one token: {share:.0%} of bandwidth")
    standings.print_notes()
    print_errors(standings)

    target = partial(print_worst, results)
    middle = {case: ratio for case, ratio in of_limit.items() if case.tokens in MIDDLE}
    target(f"dense {model} from 100 to 512 tokens, our time over the limit", middle, most=1.15)
    ran = those_that_ran(standings, PEERS)
    target(f"dense {model}, our speed-up over {ran}", over_torch, least=1)
    over_bf16 = {case: standings.speed_up(FP8, OURS, case) for case in cases}
    target(f"dense {model}, the speed-up of FP8 weights over bf16", over_bf16, least=1)


def report(results: Results) -> None:
    print_limits(results["limits"])
    for model in results["contests"]:
        report_model(results, model)
