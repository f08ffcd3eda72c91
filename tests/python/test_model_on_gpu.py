"""A model and its server on one GPU, with every MLP remote."""

import os

import pytest
import torch
from harness import DEVICE
from python_support import (
    HIDDEN,
    TOKEN_IDS,
    assert_close,
    assert_mostly_close,
    expert_glm,
    offloaded_names,
)
from safetensors.torch import load_file, save_file

import glm_offload

pytestmark = [
    pytest.mark.skipif(
        DEVICE == "cpu" and not os.environ.get("GLM_OFFLOAD_REHEARSAL"), reason="needs a GPU"
    ),
    pytest.mark.usefixtures("no_grad"),
]


@pytest.fixture(params=["loaded without them", "offloaded from the device"])
def model(request, expert_folder, expert_server):
    assert expert_server.info().device.startswith(DEVICE)
    if request.param == "loaded without them":
        model = glm_offload.from_pretrained(expert_folder, expert_server.target).to(DEVICE)
    else:
        model = glm_offload.offload(expert_glm().to(DEVICE), expert_server.target)
    assert offloaded_names(model) == [f"model.layers.{index}.mlp" for index in range(3)]
    assert not [key for key in model.state_dict() if ".mlp." in key]
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_mlp_matches_the_local_one_on_the_cpu(model, x, dtype):
    for remote, local in zip(model.model.layers, expert_glm().model.layers, strict=True):
        y = remote.mlp(x.to(DEVICE, dtype))
        assert (y.device.type, y.dtype) == (DEVICE, dtype)
        assert_close(y.float(), local.mlp(x.float()))


def test_it_generates_what_the_local_model_does_on_the_cpu(model, expert_server):
    before = expert_server.metric("tokens_total")
    settings = dict(do_sample=False, max_new_tokens=16, eos_token_id=None, output_logits=True)
    reply = model.generate(TOKEN_IDS.to(DEVICE), return_dict_in_generate=True, **settings)

    fed = reply.sequences[:, :-1].cpu()
    assert expert_server.metric("tokens_total") - before == 3 * fed.numel()
    assert_mostly_close(torch.stack(reply.logits, 1), expert_glm()(fed).logits[:, -16:])


@pytest.mark.parametrize("scope", ["mlp", "block"])
def test_an_expert_layer_gives_the_same_bits_in_a_device_region(expert_server, tmp_path, scope):
    inputs = {f"{rows}": torch.randn(rows, HIDDEN).bfloat16() for rows in (1, 7, 100, 2051)}
    save_file(inputs | {"wide": torch.randn(33, HIDDEN)}, tmp_path / "in")
    for name, region in [("host", False), ("region", DEVICE != "cpu")]:
        flags = "--layer=2", f"--scope={scope}", f"--device_region={region}"
        result = expert_server.cli("forward", tmp_path / "in", tmp_path / name, *flags)
        assert result.returncode == 0, result.stderr
    expected = load_file(tmp_path / "host")
    torch.testing.assert_close(load_file(tmp_path / "region"), expected, rtol=0, atol=0)
