"""Logs, flag files, --help and the age of connections."""

import json
import re
import subprocess
import threading

import grpc
import pytest
import torch
from harness import SERVER, TIMEOUT, Server, StartupError, failure, request, run_cli
from stubs import SERVICE

X = torch.full((3, 96), 0.8125)
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_json_log_names_the_failed_and_the_slow_call(small_model):
    with Server(small_model, "--log_format=json", "--slow_call=0") as server:
        headers = [("x-request-id", 'a"b\\'), ("traceparent", TRACE)]
        failure(server.stub.ForwardDense, request(7, X), metadata=headers)
        server.stub.ForwardDense(request(1, X, request_id=b"two\nlines\xff"))
        # Protobuf itself complains of a string that is not UTF-8.
        failure(server.stub.channel.unary_unary(f"/{SERVICE}/GetModelInfo"), b"\x0a\x01\xff")
    entries = [json.loads(line) for line in server.log.splitlines()]
    assert all({"time", "level", "message"} <= entry.keys() for entry in entries)
    failed, slow = (entry for entry in entries if "code" in entry)
    assert (failed["message"], failed["code"]) == ("failed call", "INVALID_ARGUMENT")
    assert (failed["request_id"], failed["traceparent"]) == ('a"b\\', TRACE)
    assert "got 7" in failed["error"]
    assert (slow["message"], slow["layer"], slow["tokens"]) == ("slow call", 1, 3)
    assert slow["request_id"] == "two\nlines\ufffd"
    assert "8125" not in str([entry.get("error") for entry in entries])


def test_text_log_keeps_a_callers_text_on_its_line_and_cannot_be_flooded(small_model):
    with Server(small_model, "--slow_call=inf") as server:
        server.forward(0, X)
        forged = b'x\n[error] forged \x1b[2J"' + b"y" * 5000
        for _ in range(500):
            failure(server.stub.ForwardDense, request(7, X, request_id=forged))
        assert server.metric("requests_total", code="INVALID_ARGUMENT") == 500
    lines = [line for line in server.log.splitlines() if "forged" in line]
    assert 1 <= len(lines) < 500
    assert all(r'request_id="x\n[error] forged \u001b[2J\"yyy' in line for line in lines)
    assert max(map(len, lines)) < 500
    assert "slow call" not in server.log


@pytest.mark.parametrize(
    "text",
    [
        "--layers=1\n--max_queue_mib=3\n",
        "\ufeff# Ours\r\n\r\n  --layers=1 \r\n--max_queue_mib=3",
        "--layers '1'\n--max_queue_mib = \"3\"\n",
    ],
)
def test_reads_flags_from_a_file(small_model, tmp_path, text):
    (tmp_path / "flags").write_bytes(text.encode())
    with Server(small_model, f"--flagfile={tmp_path}/flags", "--max_request_mib=2") as server:
        info = server.info()
    assert (info.served_layers, info.max_queue_bytes, info.max_request_bytes) == (
        [1],
        3 << 20,
        2 << 20,
    )


def test_names_the_bad_line_of_a_flag_file(small_model, tmp_path):
    (tmp_path / "flags").write_text("--layers=1\nlayers: 2\n")
    with pytest.raises(StartupError, match="on line 2 of .*flags"):
        Server(small_model, f"--flagfile={tmp_path}/flags")


def test_help_lists_the_documented_flags_and_no_others():
    manual = SERVER.parents[2] / "docs" / "server.md"
    if not manual.exists():
        pytest.skip("the manual is not beside the build")
    shown = subprocess.run([SERVER, "--help"], capture_output=True, text=True, check=True).stdout
    rows = "".join(re.findall(r"^\| `--[^|]*", manual.read_text(), re.MULTILINE))
    assert set(re.findall(r"^  (--\w+)", shown, re.MULTILINE)) == set(re.findall(r"--\w+", rows))


def test_asks_an_old_connection_to_go_and_lets_its_calls_finish(small_model):
    with Server(small_model, "--max_connection_age=1s") as server:
        went_away = threading.Event()

        def requests():
            yield request(0, X)
            went_away.wait(TIMEOUT)
            yield request(0, X)

        replies = server.stub.ForwardDenseStream(requests())
        first = next(replies)
        idle = grpc.ChannelConnectivity.IDLE
        server.stub.channel.subscribe(lambda state: state == idle and went_away.set())
        assert next(replies).tensor == first.tensor
        assert went_away.is_set()


def test_health_command_fails_unless_ready(small_model):
    server = Server(small_model, "--shutdown_delay=1h")
    assert run_cli("health", server.http).returncode == 0
    server.process.terminate()
    server.await_log("not ready")
    result = run_cli("health", server.http)
    assert (result.returncode, result.stdout) == (1, "the server is shutting down\n")
    server.stop()
    assert "UNAVAILABLE" in run_cli("health", server.http).stderr
