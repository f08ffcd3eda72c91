"""GLM layers at true size, over gRPC, against PyTorch in fp64."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import BLOCK, DEVICE, DTYPES, MLP, Server, Stub, row_errors
from torch.nn.functional import linear, silu

SHAPES = {"glm-4.5": (5120, 12288), "glm-4.5-air": (4096, 10944), "glm-5": (6144, 12288)}
SIZES = [0, 1, 7, 410]
if DEVICE != "cpu" or os.environ.get("GLM_OFFLOAD_SLOW_TESTS"):
    SIZES += [4096, 8192]


def as_transformers_does(weights, x, scope, dtype):
    gate, up, down, norm = (weight.to(DEVICE, dtype) for weight in weights.values())
    x = hidden = x.to(DEVICE, dtype)
    if scope == BLOCK:
        wide = x.to(torch.promote_types(dtype, torch.float32))
        hidden = norm * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(dtype)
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
