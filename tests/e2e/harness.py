"""Starts the real server and calls it with plain grpcio, as any outside client would."""

import os
import re
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np
import torch
from prometheus_client.parser import text_string_to_metric_families
from stubs import BIN, PlainStub, pb

SERVER = BIN / "glm-offload-server"
CLI = BIN / "glm-offload"
# scripts/gpu-check runs the same tests with "cuda".
DEVICE = os.environ.get("GLM_OFFLOAD_TEST_DEVICE", "cpu")

DTYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
MLP, BLOCK = 1, 2
TIMEOUT = 240


def to_message(x: torch.Tensor) -> Any:
    data = x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return pb.Tensor(dtype=DTYPES[x.dtype], shape=x.shape, data=data)


def from_message(message: Any) -> torch.Tensor:
    dtype = next(dtype for dtype, code in DTYPES.items() if code == message.dtype)
    data = message.data
    if not data:
        return torch.empty(tuple(message.shape), dtype=dtype)
    values = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
    return values.view(dtype).reshape(tuple(message.shape))


def request(layer: int, x: torch.Tensor, scope: int = MLP, **fields: Any) -> Any:
    return pb.ForwardDenseRequest(layer_idx=layer, tensor=to_message(x), scope=scope, **fields)


def http2_frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return len(body).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + body


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The relative L2 error of each row."""
    return (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)


def failure(call: Callable[..., object], *arguments: object, **options: object) -> tuple[Any, str]:
    """The code and the message of a call that must fail."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError("the call succeeded")


def await_true(condition: Callable[[], object]) -> None:
    """For a state of another process that nothing announces."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.005)


def run_cli(
    *arguments: object, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [CLI, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        env={**os.environ, **(env or {})},
    )


class Stub(PlainStub):
    def forward(self, layer: int, x: torch.Tensor, scope: int = MLP) -> torch.Tensor:
        return from_message(self.ForwardDense(request(layer, x, scope), timeout=TIMEOUT).tensor)


class StartupError(Exception):
    """The server exited instead of getting ready. The text is its log."""

    def __init__(self, log: str, exit_code: int) -> None:
        super().__init__(log)
        self.exit_code = exit_code


class Server:
    """`with Server(model, "--layers=0") as server: server.forward(0, x)`. Later flags win."""

    def __init__(
        self,
        model: object,
        *flags: str,
        env: Mapping[str, str] | None = None,
        wait: bool = True,
        files: Sequence[int] = (),
        program: Path = SERVER,
    ) -> None:
        defaults = ["--listen=127.0.0.1:0", "--http_listen=127.0.0.1:0", f"--device={DEVICE}"]
        self.process = subprocess.Popen(
            [program, f"--model={model}", *defaults, *flags],
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            pass_fds=files,
            env={**os.environ, **(env or {})},
        )
        self.log = ""
        self._log_ended = False
        self._log_changed = threading.Condition()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self.target, self.http = self.await_log(r'gRPC on (\S+) and HTTP on ([^\s"]+)').groups()
        self.stub = Stub(self.target)
        self.forward = self.stub.forward
        if wait:
            self.await_log("ready in")

    def _read_log(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr:
            for line in self.process.stderr:
                with self._log_changed:
                    self.log += line
                    self._log_changed.notify_all()
        with self._log_changed:
            self._log_ended = True
            self._log_changed.notify_all()

    def await_log(self, pattern: str) -> re.Match[str]:
        with self._log_changed:
            self._log_changed.wait_for(
                lambda: self._log_ended or re.search(pattern, self.log), TIMEOUT
            )
        if match := re.search(pattern, self.log):
            return match
        if not self._log_ended:
            self.process.kill()
        raise StartupError(self.log, self.process.wait())

    def info(self) -> Any:
        return self.stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=TIMEOUT)

    def cli(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        return run_cli(*arguments, f"--target={self.target}")

    def get(self, path: str) -> tuple[int, str]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = direct.open(f"http://{self.http}{path}", timeout=TIMEOUT)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    def samples(self) -> list[Any]:
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: object) -> float:
        """The sum of the series of glm_offload_NAME that have these labels."""
        return float(
            sum(
                sample.value
                for sample in self.samples()
                if sample.name == f"glm_offload_{name}"
                and all(sample.labels.get(key) == str(value) for key, value in labels.items())
            )
        )

    def resident_mib(self, peak: bool = False) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        (kib,) = re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", status)
        return int(kib) / 1024

    def stop(self) -> int:
        """Sends SIGTERM and returns the exit code."""
        self.stub.channel.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(TIMEOUT)
        finally:
            self.process.kill()
            self._reader.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        exit_code = self.stop()
        if error[0] is None and exit_code != 0:
            raise StartupError(self.log, exit_code)
