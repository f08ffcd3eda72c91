"""GLM layers at true size, over gRPC, against PyTorch in fp64."""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from checkpoint_files import (
    expert_config,
    expert_mlp,
    glm_config,
    random_layer,
    route,
    save_checkpoint,
    save_expert_layer,
)
from harness import BLOCK, DEVICE, DTYPES, MLP, Server, Stub, row_errors
from safetensors.torch import load_file
from torch.nn.functional import linear, silu

SHAPES = {"glm-4.5": (5120, 12288), "glm-4.5-air": (4096, 10944), "glm-5": (6144, 12288)}
SIZES = [0, 1, 7, 410]
SLOW = bool(os.environ.get("GLM_OFFLOAD_SLOW_TESTS"))
if DEVICE != "cpu" or SLOW:
    SIZES += [4096, 8192]


EXPERT_LAYERS = {
    "glm-4.5-air": expert_config(4096, 1408, 128, 8) | {"routed_scaling_factor": 1.0},
    "glm-4.5-fp8": expert_config(5120, 1536, 160, 8),
}


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


def as_transformers_does(weights, x, scope, dtype):
    gate, up, down, norm = (weight.to(DEVICE, dtype) for weight in weights.values())
    x = x.to(DEVICE, dtype)
    hidden = rms_norm(x, norm) if scope == BLOCK else x
    y = linear(silu(linear(hidden, gate)) * linear(hidden, up), down)
    return (x + y if scope == BLOCK else y).cpu()


@pytest.mark.parametrize("model", SHAPES)
def test_errs_no_more_than_pytorch_in_bf16(model, tmp_path):
    hidden, intermediate = SHAPES[model]
    torch.manual_seed(0)
    weights = random_layer(0, hidden, intermediate)
    folder = save_checkpoint(tmp_path, glm_config(hidden, intermediate, 1), weights)
    with Server(folder) as server:
        for file in folder.iterdir():
            file.unlink()
        assert server.info().batch_invariant
        for scope in (MLP, BLOCK):
            inputs, outputs = [], []
            for tokens in SIZES:
                x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
                y = server.forward(0, x, scope)
                assert (y.shape, y.dtype) == (x.shape, x.dtype)
                rows = torch.linspace(0, tokens - 1, min(tokens, 8)).long()
                inputs.append(x[rows])
                outputs.append(y[rows])
            x = torch.cat(inputs)
            exact = as_transformers_does(weights, x, scope, torch.float64)
            ours = row_errors(torch.cat(outputs), exact)
            theirs = row_errors(as_transformers_does(weights, x, scope, torch.bfloat16), exact)
            print(f"{model}, scope {scope}: ours {ours.max():.2e}, PyTorch {theirs.max():.2e}")
            assert ours.max() <= theirs.max()
            assert ours.max() < 4e-3


def reader_of(folder):
    """Reads a weight of layer 0, and decodes per-channel FP8 as docs/quantization.md says."""
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]

    def read(name):
        name = "model.layers.0." + name
        shard = load_file(folder / files[name])
        if name + "_scale" not in shard:
            return shard[name]
        return (shard[name].float() * shard[name + "_scale"]).bfloat16()

    return read


@pytest.fixture
def large_folder():
    """Unlike tmp_path, it is gone after the test."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.skipif(not SLOW, reason="writes and serves 4.5 GB; set GLM_OFFLOAD_SLOW_TESTS=1")
@pytest.mark.parametrize("model", EXPERT_LAYERS)
def test_an_expert_layer_errs_no_more_than_pytorch_in_bf16(model, large_folder):
    torch.manual_seed(0)
    config = EXPERT_LAYERS[model]
    read = reader_of(save_expert_layer(large_folder, config, fp8=model.endswith("fp8")))
    norm = read("post_attention_layernorm.weight")

    # At a near-tie, rounding may rightly choose other experts than fp64 does.
    pool = torch.randn(5000, config["hidden_size"], dtype=torch.bfloat16)
    margins = [route(read, config, rows)["margin"] for rows in (pool, rms_norm(pool, norm))]
    pool = pool[torch.minimum(*margins) > 2e-3]
    inputs, outputs = [], {MLP: [], BLOCK: []}
    with Server(large_folder, "--layers=0") as server:
        for x in pool[:2008].split([0, 1, 7, 2000]):
            rows = torch.linspace(0, len(x) - 1, min(len(x), 8)).long()
            inputs.append(x[rows])
            for scope, sampled in outputs.items():
                y = server.forward(0, x, scope)
                assert (y.shape, y.dtype) == (x.shape, x.dtype)
                sampled.append(y[rows])

    def in_both_scopes(x):
        plain, normed = expert_mlp(read, config, torch.cat([x, rms_norm(x, norm)])).chunk(2)
        return {MLP: plain, BLOCK: x + normed}

    exact, in_bf16 = in_both_scopes(torch.cat(inputs).double()), in_both_scopes(torch.cat(inputs))
    for scope, sampled in outputs.items():
        ours = row_errors(torch.cat(sampled), exact[scope])
        theirs = row_errors(in_bf16[scope], exact[scope])
        print(f"{model}, scope {scope}: ours {ours.max():.2e}, PyTorch {theirs.max():.2e}")
        assert ours.max() <= theirs.max()
        assert ours.max() < 4e-3


def test_concurrent_callers_get_the_bits_that_they_get_alone():
    torch.manual_seed(1)
    calls = []
    for index in range(64):
        x = torch.randn([1, 1, 2, 5, 1, 17, 3, 1, 1, 40, 150][index % 11], 5120)
        if index % 4 == 0:
            x[0, index] = torch.nan
        calls.append((index % 3, x.to(list(DTYPES)[index // 3 % 3]), [MLP, BLOCK][index % 2]))

    with Server("synthetic:glm-4.5") as server, ThreadPoolExecutor(16) as pool:
        alone = [server.forward(*call) for call in calls]
        for index, y in enumerate(alone):
            assert y[0].isnan().all() == (index % 4 == 0)
            assert y[1:].isfinite().all()

        def client(number):
            stub = Stub(server.target)
            for index in range(number, len(calls), 16):
                y = stub.forward(*calls[index])
                assert torch.equal(y.view(torch.uint8), alone[index].view(torch.uint8))

        # A GPU can keep up with Python for a whole round, and then has nothing to merge.
        for _ in range(50):
            list(pool.map(client, range(16)))
            batches = server.metric("batch_tokens_count")
            if batches < server.metric("requests_total"):
                break
        assert batches < server.metric("requests_total", code="OK")
        assert server.metric("tokens_total") == server.metric("batch_tokens_sum")
