"""Trace context, from the real OpenTelemetry SDK to the server's log."""

import pytest
import torch
from harness import Server, run_cli
from opentelemetry.propagate import inject
from opentelemetry.sdk.trace import TracerProvider
from python_support import TOKEN_IDS, finish, small_glm, start_python

from glm_offload import Client, offload

GIVEN = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"


@pytest.fixture(scope="module")
def logging_server(glm_folder):
    with Server(glm_folder, "--slow_call=1ns") as server:
        yield server


@pytest.fixture
def client(logging_server):
    with Client(logging_server.target) as client:
        yield client


def in_new_span(call):
    """The header that OpenTelemetry's own propagator would have sent."""
    with TracerProvider().get_tracer("test").start_as_current_span("step"):
        call()
        inject(headers := {})
    return headers["traceparent"]


def test_a_call_carries_the_current_span(logging_server, client, x):
    for call in [
        lambda: client.forward_dense(0, x),
        lambda: client.forward_dense(0, x.float().numpy()),
        lambda: client.forward_dense_async(0, x).result(),
    ]:
        logging_server.await_log(in_new_span(call))


def test_a_given_context_replaces_the_span(logging_server, client, x):
    compiled = torch.compile(client.forward_dense, backend="aot_eager", fullgraph=True)
    for number, call in enumerate([client.forward_dense, client.forward_dense_async, compiled]):
        given = f"{GIVEN[:-1]}{number + 2}"
        span = in_new_span(lambda: call(0, x, traceparent=given))  # noqa: B023
        logging_server.await_log(given)
        assert span not in logging_server.log


def test_a_compiled_model_takes_the_span_of_each_run(logging_server, client, no_grad):
    model = offload(small_glm(), client, layers=[0], tolerance=None)
    logging_server.await_log(in_new_span(lambda: model(TOKEN_IDS)))
    mlp = torch.compile(model.model.layers[0].mlp, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        logging_server.await_log(in_new_span(lambda: mlp(torch.ones(2, model.config.hidden_size))))


def test_without_a_span_there_is_no_context(logging_server, client, x):
    client.forward_dense(0, x, request_id="no-span")
    assert "traceparent" not in logging_server.await_log(".*no-span.*")[0]


def test_a_call_does_not_import_opentelemetry(logging_server, x):
    code = f"""
    import sys, numpy, glm_offload
    glm_offload.Client(sys.argv[1]).forward_dense(0, numpy.ones({x.shape[-1]}, "float32"))
    print("opentelemetry" in sys.modules)
    """
    assert finish(start_python(code, logging_server.target)) == "False\n"


def test_the_command_line_passes_on_its_variable(logging_server):
    flags = ["--tokens=1", "--duration=1ns", f"--target={logging_server.target}"]
    assert run_cli("bench", *flags, env={"TRACEPARENT": GIVEN}).returncode == 0
    logging_server.await_log(GIVEN)
