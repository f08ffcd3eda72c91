"""The values that `glm-offload plan` prints, given to the chart as they are."""

import json
import os

import pytest
import yaml
from checkpoint_files import glm_config, random_layer, save_checkpoint
from commands import run
from harness import CLI
from test_shards import deployments, resources

MIB = 2**20
# `plan` rounds up to a hundredth of a GiB, and the chart to a MiB.
ROUNDING_MIB = 11.24


def plan(*arguments, **options):
    return json.loads(run(CLI, "plan", "--json", *arguments, **options))


def install(release, planned):
    """Returns each planned shard with its Deployment's flags and resources."""
    apply = release.apply_on_cpu if planned["device"] == "cpu" else release.apply
    apply(**yaml.safe_load(planned["helm_values"]))
    found = {}
    for deployment in deployments(release).values():
        arguments = deployment["template"]["spec"]["containers"][0]["args"]
        flags = dict(argument.removeprefix("--").split("=", 1) for argument in arguments)
        found[flags["layers"]] = flags, resources(deployment)
    assert found.keys() == {shard["layers"] for shard in planned["shards"]}
    return [(shard, *found[shard["layers"]]) for shard in planned["shards"]]


def mib(quantity):
    return int(quantity[:-2]) * {"Mi": 1, "Gi": 1024}[quantity[-2:]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_pod_gets_its_planned_layers_and_memory(device, release):
    planned = plan("synthetic:glm-4.5-air", "--layers=all", f"--device={device}", "--memory_gib=78")
    assert len(planned["shards"]) == 3
    for shard, flags, given in install(release, planned):
        assert (flags["model"], flags["device"]) == (planned["model"], device)
        # The plan is for the server's default queues, and the chart sets its own.
        queue, transport, shared = (
            int(flags[f"max_{name}_mib"]) for name in ("queue", "transport", "shared")
        )
        saved = (1024 - queue) + 2 * (1024 - transport) + (256 - shared)
        spare = mib(given["limits"]["memory"]) - (shard["host_bytes"] / MIB - saved)
        # On a CPU the buffers are part of weightsGiB, and also of the bound's base.
        assert 0 <= spare <= (shard["buffer_bytes"] / MIB + ROUNDING_MIB if device == "cpu" else 0)


def test_each_pod_gets_the_planned_commit_and_disk(release, hub, tmp_path):
    """In F32, which takes twice as much disk as memory."""
    layer = {name: weight.float() for name, weight in random_layer(0, 2048, 2048).items()}
    commit = hub.publish(save_checkpoint(tmp_path / "wide", glm_config(2048, 2048, 1), layer))
    settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.required_token, "HF_HOME": str(tmp_path)}
    planned = plan(hub.model, "--device=cpu", "--memory_gib=1", env=os.environ | settings)
    ((shard, flags, given),) = install(release, planned)
    assert (flags["model"], flags["revision"]) == (hub.model, commit)
    disk = mib(given["requests"]["ephemeral-storage"]) - 1024
    assert 0 <= disk - shard["download_bytes"] / MIB <= ROUNDING_MIB
