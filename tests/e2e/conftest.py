import pytest
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import Server


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Hidden size 96, with dense layers 0 to 2 and one mixture-of-experts layer."""
    torch.manual_seed(0)
    layers = [random_layer(layer, 96, 160) for layer in range(3)]
    return save_checkpoint(tmp_path_factory.mktemp("small"), glm_config(96, 160, 3), *layers)


@pytest.fixture(scope="session")
def small_server(small_model):
    with Server(small_model, "--layers=0,2") as server:
        yield server
