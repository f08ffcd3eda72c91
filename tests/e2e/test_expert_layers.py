"""Expert layers through each interface. test_checkpoint_*.py compare them with transformers."""

import json

import numpy as np
import pytest
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import Server
from safetensors.torch import load_file, save_file

HIDDEN, WIDTH, EXPERTS, CHOSEN = 512, 16, 32, 2
X = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Layer 0 is dense. In layers 1 and 2 every token chooses experts 0 and 1, or any."""
    torch.manual_seed(0)
    tensors = random_layer(0, HIDDEN, 32)
    for layer in (1, 2):
        for unit in ["shared_experts", *(f"experts.{number}" for number in range(EXPERTS))]:
            for name, weight in random_layer(layer, HIDDEN, WIDTH).items():
                tensors[name.replace("mlp.", f"mlp.{unit}.")] = weight
        gate = f"model.layers.{layer}.mlp.gate."
        tensors[gate + "weight"] = (torch.randn(EXPERTS, HIDDEN) / HIDDEN**0.5).bfloat16()
        favoured = (torch.arange(EXPERTS) < CHOSEN) * (layer == 1)
        tensors[gate + "e_score_correction_bias"] = 2.0 * favoured
    config = glm_config(HIDDEN, 32, 1) | {
        "num_hidden_layers": 3,
        "moe_intermediate_size": WIDTH,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": CHOSEN,
    }
    return save_checkpoint(tmp_path_factory.mktemp("experts"), config, tensors)


@pytest.fixture
def server(model):
    with Server(model, "--layers=all") as server:
        yield server


def test_the_cli_describes_checks_and_times_them(model, server):
    info = json.loads(server.cli("info", "--json").stdout)
    assert (info["served_layers"], info["expert_layers"]) == ([0, 1, 2], [1, 2])
    assert (info["num_experts"], info["experts_per_token"]) == (EXPERTS, CHOSEN)
    assert server.cli("verify", model).stdout.count("matches fp64") == 3
    assert server.cli("bench", "--duration=0", "--tokens=3").returncode == 0
    assert all(server.metric("tokens_total", layer=layer) > 0 for layer in range(3))


def test_the_default_is_still_the_dense_layers(model):
    with Server(model) as server:
        info = server.info()
    assert (info.served_layers, info.max_expert_batch_tokens) == ([0], 0)


def test_kserve_gives_the_bits_of_forward_dense(server):
    triton = pytest.importorskip("tritonclient.grpc")
    client = triton.InferenceServerClient(server.target)
    sent = triton.InferInput("hidden_states", list(X.shape), "FP32")
    sent.set_data_from_numpy(X.numpy())
    assert client.is_model_ready("layer-2")
    y = client.infer("layer-2", [sent]).as_numpy("output")
    assert np.array_equal(y, server.forward(2, X).numpy())


def test_metrics_show_how_many_experts_a_batch_reads_and_how_evenly(server):
    server.forward(0, X)
    assert server.metric("batch_experts_count") == 0
    many = torch.randn(2000, HIDDEN)
    server.forward(1, many)
    assert server.metric("batch_experts_sum") == CHOSEN
    server.forward(2, many)
    assert server.metric("batch_experts_sum") == CHOSEN + EXPERTS
    assert server.metric("expert_imbalance", layer=1) == pytest.approx(EXPERTS / CHOSEN)
    assert 1 < server.metric("expert_imbalance", layer=2) < 2
    assert sum(sample.name.endswith("expert_imbalance") for sample in server.samples()) == 2


@pytest.mark.parametrize("shared_memory", [False, True])
def test_our_client_sends_a_long_call_in_whole_batches(server, tmp_path, shared_memory):
    tokens = server.info().max_expert_batch_tokens
    x = torch.randn(2 * tokens, HIDDEN)
    assert x.nbytes >= 8 << 20
    save_file({"x": x}, tmp_path / "in")
    flags = "--layer=2", f"--shared_memory={shared_memory}"
    assert server.cli("forward", tmp_path / "in", tmp_path / "out", *flags).returncode == 0
    assert (server.metric("requests_total"), server.metric("batch_tokens_count")) == (2, 2)
    assert torch.equal(load_file(tmp_path / "out")["x"][-5:], server.forward(2, x[-5:]))
