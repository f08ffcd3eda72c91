"""scripts/gpu-check, rehearsed on the CPU from a bundle, so that no GPU time goes on its faults."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TIMEOUT
from python_support import ROOT, run

pytestmark = pytest.mark.skipif(not (ROOT / "CMakeLists.txt").exists(), reason="needs a checkout")

# Nothing of this checkout may be found from the bundle.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not re.match("PYTHONPATH|GLM_OFFLOAD", name)
} | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    run(ROOT / "scripts/gpu-check", "--no-build", "bundle", folder / "bundle.tar", env=ENVIRONMENT)
    run("tar", "-xf", folder / "bundle.tar", "-C", folder)
    yield folder / "gpu-check"
    shutil.rmtree(folder)


def start(bundle, folder, *arguments, **environment):
    command = [bundle / "scripts/gpu-check", "--rehearse", "--results", folder, *arguments]
    return subprocess.Popen(
        command, cwd="/", stdout=subprocess.DEVNULL, env=ENVIRONMENT | environment
    )


def finish(check, folder):
    """The exit status, each step's outcome, and the whole summary."""
    status = check.wait(TIMEOUT)
    summary = (folder / "summary.txt").read_text()
    return status, dict(re.findall(r"^(\w+): ([A-Za-z ]+\w)(?:,| \(|$)", summary, re.M)), summary


def test_the_benchmarks_run_and_their_peers_match_fp64(bundle, tmp_path):
    options = {"GLM_OFFLOAD_BENCH_OPTIONS": "--models glm-4.5-air"}
    groups = {"first": ["experts"], "second": ["dense", "callers", "threads"]}
    checks = [start(bundle, tmp_path / name, *steps, **options) for name, steps in groups.items()]
    (status, outcomes, experts), (_, others, rest) = map(
        finish, checks, map(tmp_path.joinpath, groups)
    )
    assert (status, outcomes) == (0, {"experts": "measured"}), experts
    assert (others["dense"], others["callers"]) == ("measured", "PARTLY SKIPPED"), rest
    assert others["threads"] in ("measured", "PARTLY SKIPPED"), rest
    assert len(re.findall(r"- (met|MISSED): in a rehearsal", experts)) == 17

    results = json.loads((tmp_path / "first/experts.json").read_text())["gpu_experts"]
    rows = results["contests"]["glm-4.5-air"]["rows"]
    assert len(rows) == 6 * len(results["sizes"])
    assert all(0 < row["error"] < 0.01 for row in rows)
    assert {row["units_read"] for row in rows if row["tokens"] == 1 and "units_read" in row} == {9}


def test_no_step_stops_the_others_or_passes_without_running(bundle, tmp_path):
    """The stand-in for the tests' program matches no test, or fails, as its filter says."""
    program = bundle / "build/tests/backend_test"
    program.write_text(
        '#!/bin/sh\ncase $1 in *-\\*Expert*) exit 0;; esac\necho "[       OK ] one"\nexit 1\n'
    )
    status, outcomes, summary = finish(start(bundle, tmp_path, "conformance", "image"), tmp_path)
    assert (status, outcomes) == (1, {"conformance": "FAILED", "image": "SKIPPED"})
    assert "FAILED: dense layers, with exit status 0 after 0 tests" in summary
    assert "FAILED: expert layers, with exit status 1 after 1 tests" in summary
    assert finish(start(bundle, tmp_path, "image"), tmp_path)[0] == 3

    program.write_text("#!/bin/sh\nexec tail -f /dev/null\n")
    status, outcomes, _ = finish(start(bundle, tmp_path, "--seconds", "4", "conformance"), tmp_path)
    assert (status, outcomes) == (1, {"conformance": "OUT OF TIME"})


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([1.1, 1.2], "- met: time, at worst (2 tokens), is 1.200"),
        ([1.4, 1.2], "- MISSED: time, at worst (1 token), is 1.400"),
        ([None, 1.4], "- MISSED: time, at worst (2 tokens), is 1.400"),
        ([1.1, None], "- not measured: time, at 2 tokens"),
        ([], "- not measured: time"),
    ],
)
def test_a_target_is_met_only_if_every_case_was_measured(values, verdict, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from host_check import Case, print_worst

    cases = {Case(tokens): value for tokens, value in enumerate(values, 1)}
    print_worst({"rehearsal": False}, "time", cases, most=1.3)
    assert capsys.readouterr().out == f"{verdict} (at most 1.300)\n"
