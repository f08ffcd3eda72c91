"""Measures us beside limits and peers. Prints Markdown, and writes JSON and a chart."""

import argparse
import dataclasses
import json
import os
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import chart
import isa
from callers import CORES
from timing import SHAPES
from turns import Options, Results

# Each is a module with measure(options) and report(results). Its MODELS, if it has any, are the
# default for --models.
SECTIONS = ["wire", "service", "front_ends", "cpu", "experts", "startup", "vllm", "network"]

# scripts/gpu-check runs these. They run only if they are named.
GPU_HOST_SECTIONS = ["gpu_callers", "gpu_experts", "gpu", "threads"]


def numbers(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default all")
    add(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="for service, front_ends and startup",
    )
    add(
        "--models",
        nargs="+",
        choices=list(SHAPES),
        help="by default all, and Air for experts; wire and service take the first",
    )
    add("--tokens", type=numbers, help="sizes, such as 1,64")
    add("--callers", type=numbers, help="numbers of callers, each at every size")
    add("--pauses", action="store_true", help="with --tokens: sleep 0.2 to 2 ms between calls")
    add("--only", default="", metavar="REGEX", help="the contenders whose names match")
    add("--turns", type=positive, default=3, help="a figure is the median of this many turns")
    add("--seconds", type=float, help="the length of a lone caller's turn")
    add(
        "--triton",
        type=Path,
        default=os.environ.get("GLM_OFFLOAD_TRITON") or None,
        help="a folder with requirements-triton.txt installed in it ($GLM_OFFLOAD_TRITON)",
    )
    add(
        "--other-build",
        type=Path,
        metavar="FOLDER",
        help="for wire: also time this build's server and client, as with the image's gRPC",
    )
    add(
        "--ggml",
        type=Path,
        default=os.environ.get("GLM_OFFLOAD_GGML") or None,
        help="a libggml-cpu.so built for this machine ($GLM_OFFLOAD_GGML)",
    )
    add(
        "--kt-kernel",
        type=Path,
        default=os.environ.get("GLM_OFFLOAD_KT_KERNEL") or None,
        help="a virtual environment with requirements-kt-kernel.txt ($GLM_OFFLOAD_KT_KERNEL)",
    )
    add(
        "--isa",
        choices=list(isa.ENVIRONMENTS),
        default="native",
        help="for cpu and experts: the instructions that all contenders and the limit may use",
    )
    add(
        "--formats",
        nargs="+",
        choices=["int4", "nvfp4", "int8", "fp8", "bf16"],
        help="for experts; by default int4, fp8 and bf16",
    )
    routings = ["uniform", "skewed"]
    add("--routings", nargs="+", choices=routings, default=routings, help="for experts")
    add(
        "--longest-call",
        type=float,
        default=5,
        metavar="SECONDS",
        help="for experts: a peer sits out sizes that would take longer; default: %(default)s",
    )
    add(
        "--memory-gb",
        type=float,
        default=16,
        help="for experts: contenders that exceed it together run in heats; default: %(default)s",
    )
    add("--json", type=Path, default=Path("build/bench.json"), help="default: %(default)s")
    add("--replay", action="store_true", help="measure nothing: print and draw what --json holds")
    add(
        "--chart",
        type=Path,
        default=Path("build/bench.svg"),
        help="drawn from the first of wire and service among the sections; default: %(default)s",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - {*SECTIONS, *GPU_HOST_SECTIONS}:
        parser.error(f"there is no section {', '.join(unknown)}")
    if arguments.isa == "avx2" and os.uname().machine != "x86_64":
        parser.error("--isa avx2 needs an x86-64 processor")
    return arguments


def describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{CORES} cores of {names[0] if names else os.uname().machine}"


def main() -> None:
    arguments = parse_arguments()
    isa.restrict(arguments.isa)
    options = Options(*(getattr(arguments, field.name) for field in dataclasses.fields(Options)))
    results: Results = {"machine": describe_machine(), "arguments": sys.argv[1:]}
    if arguments.replay:
        results = json.loads(arguments.json.read_text())
    sections = [s for s in arguments.sections or SECTIONS if s in results or not arguments.replay]

    print(f"# On {results['machine']}")
    for name in sections:
        section = import_module(name)
        if not arguments.replay:
            start = time.monotonic()
            models = options.models or getattr(section, "MODELS", list(SHAPES))
            results[name] = section.measure(dataclasses.replace(options, models=models))
            print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        print(f"\n## {name}")
        section.report(results[name])
    if drawn := [name for name in sections if name in ("wire", "service")]:
        arguments.chart.write_text(chart.draw(results[drawn[0]]))
    if failed := [contender for name in sections for contender in results[name].get("failed", [])]:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
