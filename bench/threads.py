"""How the CPU backend scales with threads, beside how the machine's own limits do."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from host_check import REHEARSAL, Backend, Contests, print_worst
from programs import TOOLS, Failed, json_lines
from tables import Standings, number, print_table, quotient
from timing import backend_bench
from turns import Case, Contest, Figures, Forms, Options, Results

MODELS = ["glm-4.5-air"]
THREADS = [1, 2] if REHEARSAL else [1, 4, 8, 16]
# One token is bound by reading, and the largest size by arithmetic.
SIZES = [1, 16, 256]
# The build for the building machine's own processor may not run on this one.
LIMITS = TOOLS / ("cpu_limits_avx2" if os.uname().machine == "x86_64" else "cpu_limits")


class Layer(NamedTuple):
    suffix: str
    flags: Sequence[str]


LAYERS = {
    "int4 experts": Layer("-int4", ["--expert_layer"]),
    "bf16 dense layers": Layer("", []),
    "bf16 experts": Layer("", ["--expert_layer"]),
}


def cpus_by_core() -> list[int]:
    """This process's CPUs, with one of each core before the second of any."""

    def place_in_core(cpu: int) -> int:
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")
        siblings = int(topology.read_text().replace(",", ""), 16) if topology.exists() else 0
        return (siblings % (1 << cpu)).bit_count()

    return sorted(os.sched_getaffinity(0), key=lambda cpu: (place_in_core(cpu), cpu))


def on_threads(threads: int) -> list[str]:
    """The start of a command. The programs start a thread for each CPU that they may use."""
    return ["taskset", "--cpu-list", ",".join(map(str, cpus_by_core()[:threads]))]


def label(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def measure_layer(
    options: Options, layer: Layer, counts: Sequence[int], sizes: Sequence[int], contest: Contest
) -> None:
    def loaded(backend: Backend) -> Forms:
        backend.time(Case(1))
        return {"": backend.time}

    preset = options.models[0] + layer.suffix
    command = backend_bench(preset, "cpu", sizes, "--rounds=1", *layer.flags)
    with ExitStack() as stack:
        # They load at the same time, and all have loaded before any is timed.
        backends = {label(n): Backend(stack, [*on_threads(n), *command]) for n in counts}
        contest.enter({name: partial(loaded, b) for name, b in backends.items()}, options.only)
        for tokens in sizes:
            contest.run(Case(tokens), options.turns)


def measure(options: Options) -> Results:
    sizes, contests = options.tokens or SIZES, Contests(list(LAYERS))
    counts = [threads for threads in THREADS if threads <= len(cpus_by_core())]
    first = contests.by_name[next(iter(LAYERS))]
    first.skipped = {label(n): "this host has fewer CPUs" for n in THREADS if n not in counts}
    limits: dict[str, Figures] = {}
    with contests.until_interrupted():
        try:
            if not LIMITS.exists():
                first.skipped["The machine's limits"] = f"{LIMITS.name} has not been built"
            for threads in counts if LIMITS.exists() else []:
                (limits[label(threads)],) = json_lines(*on_threads(threads), LIMITS)
        except Failed as error:
            first.failed["The machine's limits"] = str(error)
        for name, contest in contests.by_name.items():
            measure_layer(options, LAYERS[name], counts, sizes, contest)
    results = {"model": options.models[0], "threads": THREADS, "sizes": sizes, "limits": limits}
    return results | contests.results()


def report(results: Results) -> None:
    names, cases = list(map(label, results["threads"])), list(map(Case, results["sizes"]))

    def rate(name: str, figure: str) -> float | None:
        return quotient(results["limits"].get(name, {}).get(figure), 1000)

    def gain(figure: str) -> float | None:
        return quotient(rate(names[-1], figure), rate(names[0], figure))

    print_table(
        "The machine:",
        {
            "": names,
            "Reads, GB/s": [rate(name, "bytes_per_us") for name in names],
            "Multiplies, GFLOP/s": [rate(name, "flops_per_us") for name in names],
        },
    )
    for layer, contest in results["contests"].items():
        standings = Standings(contest)
        columns: dict[str, Sequence[object]] = {"": names}
        for case in cases:
            columns[str(case)] = [standings.get(name, case) for name in names]
            ratios = [standings.speed_up(name, names[0], case) for name in names]
            columns[f"Speed-up at {case.tokens}"] = [number(ratio, ".2f") for ratio in ratios]
        print_table(f"{results['model']}'s {layer}, microseconds a layer:", columns)
        standings.print_notes()
        for case, figure, work in [
            (min(cases), "bytes_per_us", "reading"),
            (max(cases), "flops_per_us", "arithmetic"),
        ]:
            share = quotient(standings.speed_up(names[-1], names[0], case), gain(figure))
            subject = f"{layer} at {case} on {names[-1]}, our speed-up over that of {work}"
            print_worst(results, subject, {case: share}, least=0.75)
