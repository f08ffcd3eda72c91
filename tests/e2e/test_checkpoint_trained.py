"""Trained weights and real activations, whose outliers random data lacks. Needs the network."""

import copy
import os

import huggingface_hub
import pytest
import torch
import transformers
from checkpoint_files import capture_layers
from harness import BLOCK, MLP, Server, row_errors, run_cli
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves at 6:40, so we loaded the van the night before. Nobody had checked the tide."
    "\n\ndef mean(values):\n    return sum(values) / len(values)\n\n今天的天气很好。"
)


@pytest.fixture(scope="module")
def snapshot():
    try:
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]:
            path = huggingface_hub.hf_hub_download(MODEL, file)
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    return os.path.dirname(path)


def second_half(layer, x, scope):
    return layer.mlp(x) if scope == MLP else x + layer.mlp(layer.post_attention_layernorm(x))


@torch.no_grad()
def test_bf16_calls_err_no_more_than_transformers(snapshot, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(snapshot, dtype=torch.bfloat16)
    token_ids = transformers.AutoTokenizer.from_pretrained(snapshot)(TEXT)["input_ids"]
    captured = capture_layers(model, torch.tensor(token_ids))

    # Offline, so the weights can only come from the cache that huggingface_hub has just filled.
    environment = dict(HF_HUB_OFFLINE="1", GLM_OFFLOAD_CACHE=str(tmp_path))
    with Server(MODEL, env=environment) as server:
        for scope, input_name in [(MLP, "mlp_input"), (BLOCK, "residual")]:
            ours, theirs = [], []
            for index, layer in enumerate(model.model.layers):
                x = captured[index][input_name]
                exact = second_half(copy.deepcopy(layer).double(), x.double(), scope)
                ours.append(row_errors(server.forward(index, x, scope), exact))
                theirs.append(row_errors(second_half(layer, x, scope), exact))
            ours, theirs = torch.cat(ours), torch.cat(theirs)
            assert ours.mean() <= theirs.mean()
            assert ours.quantile(0.99) <= theirs.quantile(0.99)
            # Which of the two errs more on a single outlier row is a matter of rounding luck.
            assert ours.max() < 3e-2


def test_a_real_pull_copies_the_published_tensors(snapshot, tmp_path):
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        pytest.skip("HF_HUB_OFFLINE is set")
    no_caches = dict(HF_HUB_CACHE=str(tmp_path / "hub"), GLM_OFFLOAD_CACHE=str(tmp_path / "ours"))
    flags = ["--layers=11", f"--revision={os.path.basename(snapshot)}"]
    pull = run_cli("pull", MODEL, tmp_path / "out", *flags, env=no_caches)
    assert pull.returncode == 0, pull.stderr

    published = load_file(f"{snapshot}/model.safetensors")
    pulled = load_file(tmp_path / "out/layer-11.safetensors")
    assert len(pulled) == 4
    assert all(torch.equal(tensor, published[name]) for name, tensor in pulled.items())
