"""A damaged checkpoint stops the server with its cause, even if only reading weights reveals it."""

import os

import pytest
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import Server, StartupError

GATE = "model.layers.1.mlp.gate_proj."
SHARD = "model-00002-of-00002.safetensors"


def save(folder, changes):
    shards = random_layer(0, 32, 48), random_layer(1, 32, 48) | changes
    return save_checkpoint(folder, glm_config(32, 48, dense_layers=2), *shards)


def assert_stops(folder, *causes):
    with pytest.raises(StartupError) as failure, Server(folder):
        pass
    assert failure.value.exit_code > 0
    for cause in causes:
        assert cause in str(failure.value)


def test_a_short_shard(tmp_path):
    os.truncate(save(tmp_path, {}) / SHARD, 2000)
    assert_stops(tmp_path, f"{SHARD} is truncated")


def test_a_scale_that_is_not_a_number_in_the_last_row(tmp_path):
    scale = torch.ones(48, 2)
    scale[-1, -1] = torch.nan
    nvfp4 = {
        GATE + "weight": torch.ones(48, 16, dtype=torch.uint8),
        GATE + "weight_scale": scale.to(torch.float8_e4m3fn),
        GATE + "weight_scale_2": torch.tensor(1.0),
    }
    assert_stops(save(tmp_path, nvfp4), SHARD, GATE + "weight_scale", "NaN or infinity")
