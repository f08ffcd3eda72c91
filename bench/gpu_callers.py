"""Calls whose tensors are on the server's GPU, beside calls from host memory."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from callers import Callers, summarize
from host_check import Contests, print_worst
from our_server import start_server
from programs import Failed, Missing
from python_caller import call_for
from tables import Standings, quotient
from timing import SHAPES
from turns import Case, Contest, Figures, Forms, Options, Results

SIZES = [1, 4096, 64]
SECONDS = 0.1

SHARED, REGION = "C++, shared memory", "C++, device region"
HOST_TENSOR, DEVICE_TENSOR = "Python, host tensor", "Python, device tensor"
OVER_TCP = " over TCP"
COPIES = "PyTorch's two copies alone"


def host_copies(call: Callable[[], object]) -> int:
    """How many copies between the GPU and the host a call makes in this process."""
    call()
    with torch.profiler.profile() as profile:
        call()
    return sum("DtoH" in event.name or "HtoD" in event.name for event in profile.events())


class PythonCalls:
    """Calls that return only when their result is complete on its device."""

    def __init__(self, hidden: int, device: str, seconds: float) -> None:
        self.hidden, self.device, self.seconds = hidden, device, seconds
        self.wait = torch.get_device_module(device).synchronize

    def rows(self, tokens: int, device: str) -> torch.Tensor:
        return torch.randn(tokens, self.hidden, device=self.device).to(device, torch.bfloat16)

    def forward(self, client: Any, x: torch.Tensor) -> None:
        client.forward_dense(0, x)
        if x.is_cuda:
            self.wait()

    def copy(self, x: torch.Tensor) -> None:
        # A copy that does not block goes through pinned memory.
        x.to("cpu", non_blocking=True).to(x.device, non_blocking=True)
        self.wait()

    def forms(self, call: Callable[[torch.Tensor], None], device: str) -> Forms:
        def time(case: Case) -> Figures:
            once = partial(call, self.rows(case.tokens, device))
            call_for(once, self.seconds / 2)
            return summarize([{"times": call_for(once, self.seconds)}])

        return {"": time}


def measure_calls(options: Options, sizes: list[int], contest: Contest, results: Results) -> None:
    model, device, seconds = options.models[0], options.device, options.seconds or SECONDS
    cli, python = (
        Callers(SHAPES[model][0], seconds).cli,
        PythonCalls(SHAPES[model][0], device, seconds),
    )

    def connect(shared_memory: bool) -> Callable[[torch.Tensor], None]:
        try:
            from glm_offload import Client, Error
        except ImportError as error:
            raise Missing(str(error)) from error
        client = stack.enter_context(Client(server.target, shared_memory=shared_memory))

        def call(x: torch.Tensor) -> None:
            try:
                python.forward(client, x)
            except Error as error:
                raise Failed(str(error)) from error

        return call

    def package(tensors_on: str, shared_memory: bool) -> Forms:
        return python.forms(connect(shared_memory), tensors_on)

    def region() -> Forms:
        if device != "cuda":
            raise Missing("it needs a GPU")
        return {"": cli(server.target, "--device_region", shared_memory=True)}

    with ExitStack() as stack:
        server = start_server(stack, model, f"--device={device}")
        results["device"] = server.info().device_name
        starters: dict[str, Callable[[], Forms]] = {
            SHARED: lambda: {"": cli(server.target, shared_memory=True)},
            REGION: region,
            HOST_TENSOR: partial(package, "cpu", True),
            DEVICE_TENSOR: partial(package, device, True),
            HOST_TENSOR + OVER_TCP: partial(package, "cpu", False),
            DEVICE_TENSOR + OVER_TCP: partial(package, device, False),
            COPIES: partial(python.forms, python.copy, device),
        }
        contest.enter(starters, options.only)
        for tokens in sizes:
            contest.run(Case(tokens), options.turns)
        if DEVICE_TENSOR in contest.contenders.keys() - contest.failed.keys():
            x = python.rows(1, device)
            # A profiler that cannot see the GPU counts no copies, so a round trip is the unit.
            ours, round_trip = (host_copies(partial(c, x)) for c in (connect(True), python.copy))
            results["host_copies"] = quotient(ours, round_trip or None)


def measure(options: Options) -> Results:
    model, sizes = options.models[0], options.tokens or SIZES
    contests = Contests([model])
    results: Results = {
        "sizes": sizes,
        "device": "a server that did not start",
        "host_copies": None,
    }
    with contests.until_interrupted():
        try:
            measure_calls(options, sizes, contests.by_name[model], results)
        except Failed as error:
            contests.by_name[model].failed["Our server"] = str(error)
    return results | contests.results()


def exposed_share(standings: Standings, case: Case) -> float | None:
    """How much of the copies' time a device tensor adds to a call over TCP."""
    on_device, on_host = (standings.get(n + OVER_TCP, case) for n in (DEVICE_TENSOR, HOST_TENSOR))
    if on_device is None or on_host is None:
        return None
    return quotient(on_device - on_host, standings.get(COPIES, case))


def report(results: Results) -> None:
    ((model, contest),) = results["contests"].items()
    standings, one, largest = Standings(contest), Case(1), Case(max(results["sizes"]))
    print(f"\nOne {model} layer on {results['device']}, over loopback.")
    pairs = [(REGION, SHARED), (DEVICE_TENSOR, HOST_TENSOR)]
    standings.print_calls(pairs)
    standings.print_notes()

    target = partial(print_worst, results)
    subjects = ["a device region over shared memory", "a CUDA tensor over a host tensor in Python"]
    for subject, pair in zip(subjects, pairs, strict=True):
        target(
            f"at one token, the speed-up of {subject}",
            {one: standings.speed_up(*pair, one)},
            least=1,
        )
    copies = {one: results["host_copies"]}
    target("the number of times that Python takes a CUDA tensor through the host", copies, most=0)
    subject = f"at {largest} over TCP, the share of a CUDA tensor's copies that is not hidden"
    target(subject, {largest: exposed_share(standings, largest)}, most=0.5)
