"""Runs the commands and snippets of every page. reader.py has the rules."""

import shutil

import pytest
from harness import Server
from pages import MANUAL
from reader import GRPC_PORT, HTTP_PORT, Reader, starts_a_server
from test_checkpoint_trained import MODEL, snapshot  # noqa: F401


@pytest.fixture(scope="module")
def default_ports():
    with Server("synthetic:glm-4.5") as server:
        yield {GRPC_PORT: server.target.split(":")[1], HTTP_PORT: server.http.split(":")[1]}


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if any(block.runs for block in page.blocks)], ids=str
)
def test_the_blocks_run_as_written(page, request, tmp_path):
    code = "".join(block.code for block in page.blocks if block.runs)
    if "grpcurl" in code and not shutil.which("grpcurl"):
        pytest.skip("needs grpcurl, which scripts/test installs if micromamba is on the PATH")
    if MODEL in code:
        request.getfixturevalue("snapshot")
    ports = {} if starts_a_server(page) else request.getfixturevalue("default_ports")
    with Reader(page, tmp_path, ports) as reader:
        reader.follow()
