"""The glm-offload command, and through it the C++ client."""

import json

import pytest
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import BLOCK, run_cli
from safetensors.torch import load_file, save_file


def test_info_prints_text_or_json(small_server):
    assert "served_layers: [0, 2]" in small_server.cli("info").stdout
    assert json.loads(small_server.cli("info", "--json").stdout)["served_layers"] == [0, 2]


def test_forward_gives_the_bits_of_a_plain_call(small_server, tmp_path):
    inputs = {
        "none": torch.randn(0, 96),
        "half": torch.randn(2, 3, 96).half(),
        "several chunks": torch.randn(7, 2001, 96).bfloat16(),
    }
    save_file(inputs, tmp_path / "in")
    result = small_server.cli(
        "forward", tmp_path / "in", tmp_path / "out", "--layer=2", "--scope=block"
    )
    assert result.returncode == 0, result.stderr
    outputs = load_file(tmp_path / "out")
    assert outputs.keys() == inputs.keys()
    for name, x in inputs.items():
        assert torch.equal(outputs[name], small_server.forward(2, x, BLOCK))


@pytest.mark.parametrize(
    ("tensor", "flags", "words"),
    [
        (torch.ones(1, 96), [], "needs --layer"),
        (torch.ones(1, 96), ["--layer=0", "--scope=all"], 'mlp or block, got "all"'),
        (torch.ones(1, 96), ["--layer=0", "--fingerprint=abc"], "FAILED_PRECONDITION"),
        (torch.ones(1, 95), ["--layer=0"], "hidden size 96, got [1, 95]"),
        (torch.ones(1, 96).long(), ["--layer=0"], "expected BF16, F16 or F32"),
    ],
)
def test_forward_keeps_the_old_output_when_it_fails(small_server, tmp_path, tensor, flags, words):
    save_file({"x": tensor}, tmp_path / "in")
    (tmp_path / "out").write_text("old")
    result = small_server.cli("forward", tmp_path / "in", tmp_path / "out", *flags)
    assert result.returncode == 1
    assert words in result.stderr
    assert (tmp_path / "out").read_text() == "old"


def test_bench_reports_the_calls_that_it_made(small_server):
    before = small_server.metric("requests_total", code="OK")
    result = small_server.cli(
        "bench", "--json", "--tokens=1,9", "--concurrency=1,4", "--duration=0"
    )
    cases = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(case["tokens"], case["concurrency"]) for case in cases] == [
        (1, 1),
        (1, 4),
        (9, 1),
        (9, 4),
    ]
    assert all(0 < case["p50_us"] <= case["p99_us"] for case in cases)
    # With no duration, the warm-up makes as many calls as the measurement.
    made = small_server.metric("requests_total", code="OK") - before
    assert made == 2 * sum(case["calls"] for case in cases)


def test_verify_tells_the_served_weights_from_others(small_server, small_model, tmp_path):
    assert small_server.cli("verify", small_model).stdout.count("matches fp64") == 2
    other = save_checkpoint(tmp_path, glm_config(96, 160, 1), random_layer(0, 96, 160))
    result = small_server.cli("verify", other, "--layers=0")
    assert result.returncode == 1
    assert "layer 0 differs" in result.stderr


def test_help_lists_only_our_flags():
    result = run_cli("--help")
    assert result.returncode == 0
    assert "--target=127.0.0.1:50051" in result.stdout
    assert "--fromenv" not in result.stdout
    assert run_cli("forward", "only-one-file").returncode == 1
