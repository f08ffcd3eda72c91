"""The wire alone: every interface of the real server, with a backend that only copies."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from callers import Callers
from certificates import Authority
from our_server import start_server
from programs import TOOLS, Failed, talk_to
from tables import Standings, print_target, quotient
from timing import SHAPES
from triton_peer import Triton
from turns import Case, Contest, Forms, Options, Results

CROWD, PAUSING = Case(1, 32), Case(1, pauses=True)
# Only these get more than one turn by default, to keep the run short.
TARGET_CASES = [Case(1), PAUSING, Case(64), Case(410), Case(4096), CROWD]
OTHER_CASES = [Case(7), Case(8192), Case(33, 8)]
SECONDS = 0.2

PLAIN, IN_PLACE = "Plain C++ pair", "Triton, shared memory in place"
TRITON, TRITON_SHARED = "Triton", "Triton, shared memory"
OURS, OURS_SHARED = "Ours, TCP", "Ours, shared memory"
OURS_BUFFER, WALKING = "Ours, shared buffer", "Ours, two replicas, three layers in turn"
# Those that depend on the versions of gRPC and OpenSSL, and one that should not.
BY_BUILD = [OURS, "Ours, TLS", "Ours, gRPC stream", "Our server, C++ stubs", "Our server, grpcio"]


def starters(
    stack: ExitStack, triton: Triton, model: str, build: Path
) -> dict[str, Callable[[], Forms]]:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    call = replace(triton.callers, programs=build / "bin")
    module_folder = build / "tests" / "copying"

    @cache
    def ours(*flags: str, replica: int = 0) -> str:
        module = {"LD_LIBRARY_PATH": str(module_folder)}
        server = start_server(
            stack,
            model,
            "--device=cuda",
            *flags,
            env=module,
            program=build / "bin" / "glm-offload-server",
        )
        if not flags and server.info().device_name != "copying":
            raise Failed(f"the server did not load the module in {module_folder}")
        return str(server.target)

    def over_tls() -> Forms:
        authority = Authority(folder, "authority")
        cert, key = authority.issue("server")
        target = ours(f"--tls_cert_file={cert}", f"--tls_key_file={key}")
        return {"": call.cli(target, "--tls", f"--tls_ca_file={authority.file}")}

    def walk_on_two_replicas() -> Forms:
        targets = ",".join(ours("--layers=0-2", replica=number) for number in range(2))
        return {"": call.cli(f"ipv4:{targets}", "--layer=")}

    def plain_server() -> str:
        return stack.enter_context(talk_to(TOOLS / "plain_server")).hear()

    return {
        "Bare TCP echo": lambda: {"": call.plain("tcp")},
        PLAIN: lambda: {"": call.plain("stubs", plain_server())},
        TRITON: triton.forms,
        "Triton, perf_analyzer": lambda: {"": triton.perf_analyzer()},
        TRITON_SHARED: lambda: triton.forms("--shared_memory"),
        IN_PLACE: lambda: triton.forms("--shared_memory", "--in_place"),
        OURS: lambda: {"": call.cli(ours())},
        "Ours, two replicas": lambda: {"": call.cli(f"ipv4:{ours()},{ours(replica=1)}")},
        WALKING: walk_on_two_replicas,
        "Ours, TLS": over_tls,
        "Ours, Unix socket": lambda: {"": call.cli(ours(f"--listen=unix:{folder}/socket"))},
        OURS_SHARED: lambda: {"": call.cli(ours(), shared_memory=True)},
        OURS_BUFFER: lambda: {"": call.cli(ours(), "--shared_buffer", shared_memory=True)},
        "Ours, gRPC stream": lambda: {"": call.cli(ours("--direct_connections=false"))},
        "Ours, Python over TCP": lambda: {"": call.python("package-tcp", ours())},
        "Ours, Python with shared memory": lambda: {"": call.python("package", ours())},
        "Ours, torch with shared memory": lambda: {"": call.python("torch", ours())},
        "Our server, C++ stubs": lambda: {"": call.plain("stubs", ours())},
        "Our server, grpcio": lambda: {"": call.python("grpcio", ours())},
        "Our server, KServe stubs": lambda: {"": call.plain("triton", ours())},
        "Our server, perf_analyzer": lambda: {"": triton.perf_analyzer(ours())},
    }


def measure(options: Options) -> Results:
    model, contest = options.models[0], Contest()
    callers = Callers(SHAPES[model][0], options.seconds or SECONDS, echo=True)
    defaults = sorted(TARGET_CASES + OTHER_CASES, key=lambda case: (case.callers > 1, case))
    cases = options.cases(defaults)
    with ExitStack() as stack:
        triton = Triton(stack, options.triton, callers)
        contest.enter(starters(stack, triton, model, TOOLS.parent), options.only)
        if options.other_build:
            others = starters(stack, triton, model, options.other_build.resolve())
            contest.enter({f"{name}, other build": others[name] for name in BY_BUILD}, options.only)
        for case in cases:
            contest.run(case, 1 if cases == defaults and case in OTHER_CASES else options.turns)
    return {"model": model, "triton": triton.name, **contest.results()}


def report(results: Results) -> None:
    standings = Standings(results)
    print(
        f"\nLoopback round trips of {results['model']} activations, to servers that only copy them."
        f" {results['triton']} has dynamic batching and a native C++ backend. With shared"
        ' memory a caller copies in and out; "in place", its tensors already live there.'
    )
    standings.print_calls([(OURS, TRITON), (OURS_SHARED, TRITON_SHARED), (OURS_BUFFER, IN_PLACE)])
    standings.print_notes()

    def speed_up(name: str, peer: str, case: Case, least: float) -> None:
        subject = f"at {case}, the speed-up of {name} over {peer}"
        print_target(subject, standings.speed_up(name, peer, case), least=least)

    def slowdown(name: str, case: Case, most: float) -> None:
        subject = f"at {case}, the time of {name} over that of {OURS}"
        print_target(subject, standings.speed_up(OURS, name, case), most=most)

    print("\nTargets:\n")
    for case in TARGET_CASES:
        triton = standings.best([TRITON, "Triton, perf_analyzer"], case) or TRITON
        speed_up(OURS, triton, case, 2 if case.callers == 1 else 1.5)
        if case.callers > 1:
            continue
        speed_up(OURS_BUFFER, IN_PLACE, case, 1)
        slowdown("Ours, Unix socket", case, 1)
        if case.tokens > 1:
            slowdown("Ours, TLS", case, 2.5)
            continue
        slowdown("Ours, two replicas", case, 1.1)
        slowdown(WALKING, case, 1.1)
        python, native = (standings.get(name, case) for name in ("Ours, Python over TCP", OURS))
        extra = python - native if python and native else None
        print_target(f"at {case}, the µs that Python adds", extra, most=15)
    p99 = quotient(standings.get(OURS, CROWD, "p99_us"), standings.get(TRITON, CROWD, "p99_us"))
    print_target(f"at {CROWD} over TCP, our p99 / Triton's", p99, most=1)
