"""Triton Inference Server and its perf_analyzer, out of NVIDIA's wheels."""

import csv
import os
import socket
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from callers import Callers
from programs import TIMEOUT, TOOLS, Failed, Missing, output_of
from turns import Case, Figures, Forms, Timer

MAX_BATCH_TOKENS = 8192


class Tuning(NamedTuple):
    instances: int = 1
    delay_us: int = 0  # How long a batch waits to fill.

    @property
    def model_name(self) -> str:
        return f"instances-{self.instances}-delay-{self.delay_us}us"


# A lone caller gets the first. Several callers also try the others.
TUNINGS = {
    "copy": [Tuning(), Tuning(delay_us=100), Tuning(instances=2)],
    "cpu": [Tuning(), Tuning(delay_us=3000)],
    "cuda": [Tuning(), Tuning(delay_us=200), Tuning(instances=2)],
}


class Triton:
    """Serves with dynamic batching: a native copying backend, or PyTorch if given a model."""

    def __init__(
        self,
        stack: ExitStack,
        wheels: Path | None,
        callers: Callers,
        model: str | None = None,
        device: str = "cpu",
    ) -> None:
        self.stack, self.wheels, self.callers = stack, wheels, callers
        self.model, self.device = model, device
        self.folder = Path(stack.enter_context(TemporaryDirectory()))
        self.tunings = TUNINGS[device if model else "copy"]
        self.backend = "python" if model else "copying"
        self.name = "Triton"  # With its version, once it has started.
        self._failure: Failed | None = None

    def find(self, pattern: str) -> Path:
        found = next(self.wheels.rglob(pattern), None) if self.wheels else None
        if found is None:
            raise Missing(f"--triton names no folder with {pattern} in it")
        return found.resolve()

    def forms(self, *flags: str) -> Forms:
        """From C++ stubs, which are leaner than perf_analyzer: that keeps a copy of each tensor."""

        def timer(tuning: Tuning, *more: str) -> Timer:
            model = f"--model={tuning.model_name}"
            return self.callers.plain("triton", self.target, model, *flags, *more)

        first, *others = self.tunings
        forms = {"unary calls": timer(first), "streams": timer(first, "--stream")}
        for tuning in others:
            forms[f"streams to {tuning.model_name}"] = only_for_several(timer(tuning, "--stream"))
        return forms

    def _write_model(self, tuning: Tuning) -> None:
        folder = self.folder / "models" / tuning.model_name
        (folder / "1").mkdir(parents=True)
        tensor = f"data_type: TYPE_BF16 dims: {self.callers.hidden}"
        (folder / "config.pbtxt").write_text(f"""
            backend: "{self.backend}"
            max_batch_size: {MAX_BATCH_TOKENS}
            dynamic_batching {{ max_queue_delay_microseconds: {tuning.delay_us} }}
            input {{ name: "hidden_states" {tensor} }}
            output {{ name: "output" {tensor} }}
            instance_group {{ kind: KIND_CPU count: {tuning.instances} }}
            parameters {{ key: "model" value {{ string_value: "{self.model}" }} }}
            parameters {{ key: "device" value {{ string_value: "{self.device}" }} }}
        """)
        # The embedded interpreter ignores PYTHONPATH.
        (folder / "1" / "model.py").write_text(
            f"import sys\nsys.path[:0] = {sys.path!r}\nfrom triton_model import TritonPythonModel\n"
        )

    def _write_backend(self, home: Path) -> None:
        files = [TOOLS / "libtriton_copying.so"]
        if self.model:
            stub = self.find(f"{sysconfig.get_python_version()}/triton_python_backend_stub")
            files = [stub, *(home / "backends" / "python").iterdir()]
        folder = self.folder / "backends" / self.backend
        folder.mkdir(parents=True)
        for file in files:
            (folder / file.name).symlink_to(file)

    @property
    def target(self) -> str:
        if self._failure:
            raise self._failure
        return self._target

    @cached_property
    def _target(self) -> str:
        """Starts the server."""
        home = self.find("pytriton/tritonserver")
        self._write_backend(home)
        for tuning in self.tunings:
            self._write_model(tuning)
        # Triton does not tell which port it picked.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        server = subprocess.Popen(
            [
                home / "bin" / "tritonserver",
                f"--model-repository={self.folder / 'models'}",
                f"--backend-directory={self.folder / 'backends'}",
                "--grpc-address=127.0.0.1",
                f"--grpc-port={port}",
                "--allow-http=false",
                "--allow-metrics=false",
                "--disable-auto-complete-config",
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | this_python(),
        )
        self.stack.callback(server.communicate, timeout=TIMEOUT)
        self.stack.callback(server.terminate)
        assert server.stdout is not None
        log = []
        for line in server.stdout:
            if "server_version" in line:
                self.name = f"Triton {line.split('|')[2].strip()}"
            if "Started GRPCInferenceService" in line:
                return f"127.0.0.1:{port}"
            if "UNAVAILABLE" in line or "error" in line.lower():
                log.append(line)
        self._failure = Failed(f"tritonserver exited with {server.wait()}: {''.join(log)[:500]}")
        raise self._failure

    @cached_property
    def _analyzer_environment(self) -> dict[str, str]:
        """perf_analyzer needs two libraries that only the server's wheel has, under other names."""
        for name in ("libb64.so.0d", "libcudart.so.12"):
            library = self.find(f"nvidia_pytriton.libs/{name.partition('.')[0]}-*")
            (self.folder / name).symlink_to(library)
        return os.environ | {"LD_LIBRARY_PATH": str(self.folder)}

    def perf_analyzer(self, target: str | None = None) -> Timer:
        """Calls this server, or the KServe interface of ours at `target`."""
        program, report = self.find("bin/perf_analyzer"), self.folder / "report.csv"
        if target:
            # perf_analyzer would time errors as answers, if they have no message.
            self.callers.plain("triton", target)(Case(1))
        model = "layer-0" if target else Tuning().model_name
        server = ["-i", "grpc", "-u", target or self.target, "-m", model, "-f", report]

        def time(case: Case) -> Figures:
            if case.pauses:
                return {}
            # It measures three windows, and each must see a call end.
            window_ms = max(self.callers.seconds(case) * 300, case.tokens * case.callers / 12)
            # It has no warm-up, so several callers first run with one fewer.
            callers = f"{case.callers - (case.callers > 2)}:{case.callers}"
            output_of(
                *[program, *server, "-b", case.tokens, f"--concurrency-range={callers}"],
                *[f"--measurement-interval={window_ms:.0f}", "--stability-percentage=999"],
                env=self._analyzer_environment,
            )
            rows = csv.DictReader(report.read_text().splitlines())
            row = next(row for row in rows if row["Concurrency"] == str(case.callers))
            return {
                "p50_us": float(row["p50 latency"]),
                "p99_us": float(row["p99 latency"]),
                "calls_per_second": float(row["Inferences/Second"]) / case.tokens,
            }

        return time


def only_for_several(timer: Timer) -> Timer:
    return lambda case: timer(case) if case.callers > 1 else {}


def this_python() -> dict[str, str]:
    """The variables that make the Python backend embed this interpreter."""
    libraries = [f"{sys.base_prefix}/lib", os.environ.get("LD_LIBRARY_PATH", "")]
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
    }
