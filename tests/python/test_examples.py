import re
import sys

import pytest
import torch
from python_support import ENVIRONMENT, HIDDEN, ROOT, run
from test_checkpoint_trained import snapshot  # noqa: F401

EXAMPLES = ROOT / "client" / "examples"


def test_the_pipeline_matches_the_local_model_and_survives_a_replica():
    output = run(sys.executable, EXAMPLES / "pipeline.py")
    shares = re.search(r"It had computed (\d+) tokens, the other (\d+)", output).groups()
    assert min(map(int, shares)) > 500
    distances = [float(percent) for percent in re.findall(r"(\S+)% from the local", output)]
    assert len(distances) == 8 and max(distances) < 3
    assert "All 8 steps match." in output


def test_a_trained_model_writes_the_same_text(snapshot):  # noqa: F811
    command = [sys.executable, EXAMPLES / "generate.py", "--model", snapshot, "--max-tokens=24"]
    output = run(*command, env=ENVIRONMENT | {"OMP_NUM_THREADS": "1"})
    local, offloaded = re.findall(
        r"parameters here:\n(.*?)\n\n(?=Offloaded|The texts)", output, re.S
    )
    assert local == offloaded and "Mercury" in local
    assert "Offloaded, with 54,888,768 parameters" in output


def test_plain_generated_stubs_work(server, tmp_path):
    pytest.importorskip("grpc_tools")
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    include = ROOT / "proto" / "glm_offload" / "v1"
    run(sys.executable, "-m", "grpc_tools.protoc", "-I", include, *outputs, "dense_layer.proto")
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}
    output = run(sys.executable, EXAMPLES / "plain_stubs.py", server.target, env=environment)
    assert f"{server.forward(0, torch.ones(HIDDEN))[:3].tolist()}" in output
