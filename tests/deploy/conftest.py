import itertools
import json
import os

import pytest
from checkpoint_files import glm_config, random_layer, save_checkpoint
from cluster import Cluster, Release
from commands import run
from loopback_hub import LoopbackHub

NAMESPACES = (f"test-{number}" for number in itertools.count())


def pytest_sessionstart():
    if json.loads(run("ip", "-json", "route")):
        pytest.exit("these tests need a network of their own: run scripts/deploy-check", 1)
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"
    # Containers read the tests' files as another user.
    os.umask(0o022)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Two dense layers with hidden size 64, in the folder "small" of a folder of models."""
    layers = [random_layer(layer, 64, 96) for layer in range(2)]
    models = tmp_path_factory.mktemp("models")
    save_checkpoint(models / "small", glm_config(64, 96, 2), *layers)
    run("chmod", "-R", "a+rX", models)
    return models / "small"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")).running() as cluster:
        yield cluster


@pytest.fixture
def release(cluster):
    return Release(cluster, next(NAMESPACES))


@pytest.fixture
def from_volume(model):
    """The chart's values for the small model, and the claim that they name."""
    volume = {"persistentVolumeClaim": {"claimName": "models"}}
    return {"model": "/models/small", "weights": {"volume": volume}}, {"models": model.parent}


@pytest.fixture
def hub(model):
    """A Hub whose model owner/small needs the token "hub-token"."""
    hub = LoopbackHub("owner/small")
    hub.publish(model)
    hub.required_token = "hub-token"
    yield hub
    hub.close()
