"""`glm-offload plan`, against the servers, folders and downloads that it predicts."""

import contextlib
import itertools
import json
import os
import re
import shlex
import subprocess

import pytest
import torch
import yaml
from checkpoint_files import (
    expert_config,
    random_expert_layer,
    random_layer,
    save_checkpoint,
    save_expert_layer,
)
from harness import DEVICE, SERVER, Server, run_cli
from loopback_hub import LoopbackHub
from qweight_files import RECIPES, quantize_matrices
from safetensors.torch import load_file

MIB, GIB = 2**20, 2**30
HIDDEN = 128
CONFIG = expert_config(HIDDEN, 128, experts=4, chosen=2, layers=7) | {
    "first_k_dense_replace": 2,
    "intermediate_size": 384,
}
on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="measures the host's memory")


def plan(model, *flags):
    result = run_cli("plan", model, "--json", "--device=cpu", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(model, *flags):
    result = run_cli("plan", model, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def total(needs):
    return needs["weight_bytes"] + needs["buffer_bytes"]


def tensor_bytes(folder, pattern):
    return sum(t.nbytes for file in folder.glob(pattern) for t in load_file(file).values())


def write_model(folder, recipe=None, fp8=False):
    """Two dense layers and five with experts, a file each, and a file of other weights."""
    torch.manual_seed(0)
    layers = [random_layer(layer, HIDDEN, 384) for layer in range(2)]
    layers += [random_expert_layer(layer, CONFIG, fp8) for layer in range(2, 7)]
    layers = [quantize_matrices(layer, [recipe])[0] for layer in layers]
    config = CONFIG | ({"quantization_config": recipe.config()} if recipe else {})
    return save_checkpoint(folder, config, *layers, {"lm_head.weight": torch.randn(999, HIDDEN)})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("plan") / "Jo's model")


def check_weight_bytes(folder, layers):
    planned = plan(folder, f"--layers={layers}", f"--device={'cpu' if DEVICE == 'cpu' else 'auto'}")
    with Server(folder, f"--layers={layers}") as server:
        assert planned["weight_bytes"] == server.info().weight_bytes
        assert planned["devices"][planned["device"]]["weight_format"] == server.info().weight_format


@pytest.mark.parametrize("form", ["bf16", "fp8", *RECIPES])
def test_weight_bytes_are_what_a_server_reports(form, tmp_path):
    check_weight_bytes(write_model(tmp_path, RECIPES.get(form), fp8=form == "fp8"), "1-3")


@pytest.mark.parametrize("name", ["fp8_block", "int4", "int4_asymmetric", "int8_packed", "nvfp4"])
def test_weight_bytes_of_compressed_tensors_are_what_a_server_reports(name, tmp_path):
    quantized = pytest.importorskip("test_checkpoint_quantized")
    preset, changes, intermediate = quantized.SCHEMES[name]

    def add_zero_point(tensors):
        """Early releases saved one for symmetric weights too."""
        zeros = torch.zeros_like(tensors["weight_scale"], dtype=torch.int8)
        return tensors | {"weight_zero_point": zeros} if name == "int4" else tensors

    schemes = [quantized.make_scheme(preset, changes)] * 3
    quantized.check_decoding(tmp_path, schemes, intermediate, add_zero_point)
    check_weight_bytes(tmp_path / "stored", "0")


def test_defaults_to_the_layers_and_device_of_a_server_here(model):
    planned = json.loads(run_cli("plan", model, "--json").stdout)
    with Server(model, "--device=auto") as server:
        assert planned["weight_bytes"] == server.info().weight_bytes
    assert planned["layers"] == "0-1"
    assert "shards" not in planned
    assert "expert layers (2-6) too, add --layers all" in run_cli("plan", model).stdout
    assert "--layers all" not in run_cli("plan", model, "--layers=all").stdout


@pytest.fixture(scope="module")
def idle_mib(small_model):
    """What the program itself takes."""
    with Server(small_model, "--threads=2") as server:
        server.forward(0, torch.randn(1, 96))
        return server.resident_mib()


def check_resident_memory(model, layers, tokens, idle_mib):
    """Buffers become resident only when a batch touches them, which `tokens` are enough for."""
    planned = plan(model, f"--layers={layers}")
    with Server(model, f"--layers={layers}", "--threads=2") as server:
        info = server.info()
        assert planned["weight_bytes"] == info.weight_bytes
        server.forward(info.served_layers[0], torch.randn(tokens, info.hidden_size).bfloat16())
        grown = (server.resident_mib() - idle_mib) * MIB
    print(f"planned {total(planned) / MIB:.1f} MiB, resident {grown / MIB:.1f} MiB")
    assert total(planned) == pytest.approx(grown, rel=0.05)


@on_cpu_only
@pytest.mark.parametrize("suffix", ["", "-fp8", "-int4", "-nvfp4"])
def test_dense_layers_take_the_planned_memory(suffix, idle_mib):
    check_resident_memory(f"synthetic:glm-5{suffix}", "0-1", 128, idle_mib)


@on_cpu_only
@pytest.mark.parametrize("fp8", [False, True])
def test_an_expert_layer_takes_the_planned_memory(fp8, idle_mib, tmp_path):
    config = expert_config(1024, 1024, experts=64, chosen=4)
    check_resident_memory(save_expert_layer(tmp_path, config, fp8), "0", 1024, idle_mib)


@on_cpu_only
def test_a_true_size_expert_layer_in_four_bits_takes_the_planned_memory(idle_mib):
    check_resident_memory("synthetic:glm-4.5-air-int4", "1", 256, idle_mib)


def test_the_host_bound_follows_the_servers_defaults(model):
    usage = subprocess.run([SERVER, "--help"], capture_output=True, text=True).stdout
    mib = {name: int(value) for name, value in re.findall(r"--max_(\w+)_mib=(\d+)", usage)}
    transport = mib["transport"] or max(mib["queue"], 4 * mib["request"], 64)
    queues = mib["queue"] + 2 * transport + mib["shared"]
    for layers, base in [("0", 256), ("1-2", 512)]:
        cpu, cuda, hopper = plan(model, f"--layers={layers}")["devices"].values()
        assert cpu["host_bytes"] == (queues + base) * MIB + cpu["weight_bytes"]
        assert cuda["host_bytes"] == hopper["host_bytes"] == (queues + 2048) * MIB


def test_only_hopper_keeps_fp8_and_no_gpu_keeps_four_bits():
    weights = 3 * 3 * 6144 * 12288
    for suffix, hopper_bytes in [("", 2), ("-fp8", 1), ("-int4", 2)]:
        for device, expected in [("cuda", 2), ("hopper", hopper_bytes)]:
            planned = plan(f"synthetic:glm-5{suffix}", f"--device={device}", "--memory_gib=80")
            assert planned["weight_bytes"] == expected * weights
            assert " --device cuda " in planned["shards"][0]["server_command"]


def test_no_cut_has_fewer_or_more_even_shards(model):
    runs = itertools.combinations(range(8), 2)
    size = {(a, b): total(plan(model, f"--layers={a}-{b - 1}")) for a, b in runs}
    cuts = [
        [size[run] for run in itertools.pairwise([0, *ends, 7])]
        for count in range(7)
        for ends in itertools.combinations(range(1, 7), count)
    ]

    def rank(sizes):
        return len(sizes), sum(each**2 for each in sizes)

    for limit in {size[2, end] - less for end in range(4, 8) for less in (0, 1)} | {size[0, 7]}:
        shards = plan(model, "--layers=all", f"--memory_gib={limit / GIB!r}")["shards"]
        sizes = [total(shard) for shard in shards]
        assert max(sizes) <= limit
        assert rank(sizes) == min(rank(cut) for cut in cuts if max(cut) <= limit)


def test_the_printed_commands_run_the_shards(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--layers=0,2-4,6", f"--memory_gib={total(plan(model, '--layers=1-3')) / GIB!r}"]
    planned = plan(model, *flags)
    text = run_cli("plan", model, "--device=cpu", *flags).stdout
    lines = [line.strip() for line in text.splitlines()]
    targets = [shard["target"] for shard in planned["shards"]]
    assert {json.dumps(targets), f'export GLM_OFFLOAD_TARGET="{" ".join(targets)}"'} <= set(lines)

    def pull(command, files):
        assert command in lines
        _, *arguments = shlex.split(command)
        assert run_cli(*arguments).returncode == 0
        return tensor_bytes(tmp_path / arguments[2], files)

    served = []
    for shard in planned["shards"]:
        assert shard["server_command"] in lines
        assert pull(shard["pull_command"], "layer-*.safetensors") == shard["download_bytes"]
        _, *arguments = shlex.split(shard["server_command"])
        with Server("replaced", *arguments, "--listen=127.0.0.1:0") as server:
            assert server.info().weight_bytes == shard["weight_bytes"]
            served.append(list(server.info().served_layers))
    assert served == [[0, 2, 3], [4, 6]]
    kept = pull(planned["front_end_pull_command"], "front-end-*.safetensors")
    assert kept == planned["front_end_bytes"]
    assert planned["round_trips_per_token"] == 5
    assert planned["bytes_per_token"] == 5 * 2 * torch.zeros(HIDDEN).bfloat16().nbytes
    assert yaml.safe_load(planned["helm_values"])["model"] == "/models/Jo's model"

    part = plan(tmp_path / "shard-1", "--layers=4,6", "--memory_gib=1")
    assert part["weight_bytes"] == planned["shards"][1]["weight_bytes"]
    assert not {"front_end_bytes", "front_end_pull_command"} & part.keys()


def test_helm_values_hold_each_shard_rounded_up():
    planned = plan("synthetic:glm-4.5-air", "--layers=all", "--device=cuda", "--memory_gib=78")
    values = yaml.safe_load(planned["helm_values"])
    shards = values.pop("shards")
    assert values == {"model": "synthetic:glm-4.5-air", "device": "cuda"}
    assert [shard["layers"] for shard in shards] == ["0-15", "16-30", "31-45"]
    for given, needs in zip(shards, planned["shards"], strict=True):
        assert 0 <= given["weightsGiB"] - total(needs) / GIB < 0.01


def test_a_layer_that_does_not_fit_is_named_with_a_budget_that_would_do(model):
    error = refusal(model, "--layers=all", "--memory_gib=0.0001", "--device=cpu")
    assert "layer 2 does not fit in --memory_gib=0.0001" in error
    (advice,) = re.findall(r"(--memory_gib=\S+) would do", error)
    assert plan(model, "--layers=all", advice)["shards"]


@pytest.mark.parametrize("budget", ["", "0", "-1", "nan", "inf", "1e30", "80GiB"])
def test_refuses_a_bad_budget(budget, model):
    assert "expected --memory_gib to be a number" in refusal(model, f"--memory_gib={budget}")


def test_refuses_a_bad_device_or_layer(model):
    assert "auto, cpu, cuda or hopper" in refusal(model, "--device=tpu")
    assert "names layer 7, which the model does not have" in refusal(model, "--layers=7")


def test_reads_only_headers_from_the_hub_and_stores_nothing(tmp_path, monkeypatch):
    release = write_model(tmp_path / "release", RECIPES["gptq_desc_act"])
    local = plan(release, "--layers=0-2")
    figures = {key: value for key, value in local.items() if "bytes" in key}
    assert "front_end_bytes" in figures
    with contextlib.closing(LoopbackHub("acme/tiny-glm")) as hub:
        commit = hub.publish(release, "v2")
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "GLM_OFFLOAD_CACHE")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        source = [hub.model, "--revision=v2", "--layers=0-2"]

        planned = plan(*source, "--memory_gib=1")
        assert figures.items() <= planned.items()
        assert f" --revision {commit} " in planned["shards"][0]["server_command"]
        assert yaml.safe_load(planned["helm_values"])["revision"] == commit
        assert not (tmp_path / "home").exists()
        ranges = [request.headers["Range"] for request in hub.requests if request.to_storage]
        # Each file's header starts at byte 8, after its length.
        assert sorted(text.split("-")[0] for text in ranges) == ["bytes=0"] * 8 + ["bytes=8"] * 8
        assert sum(hub.body_sizes) < tensor_bytes(release, "*.safetensors") / 5

        # The server's cache then holds the layers, and nothing of the front end.
        with Server(*source):
            assert figures.items() <= plan(*source).items()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        offline = plan(*source)
        assert offline["weight_bytes"] == local["weight_bytes"]
        assert "front_end_bytes" not in offline
