"""Downloads from a loopback Hub, by the server and by `glm-offload pull`."""

import contextlib
import json
import os
import pty
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
from checkpoint_files import (
    expert_config,
    glm_config,
    random_expert_layer,
    random_layer,
    save_checkpoint,
)
from harness import CLI, Server, StartupError
from loopback_hub import SIGNATURE, LoopbackHub, Reply
from qweight_files import RECIPES, quantize_matrices
from safetensors.torch import load_file, save_file

MODEL = "acme/tiny-glm"
TOKEN = "hf_made_up_for_tests"
HIDDEN, INTERMEDIATE = 128, 256
LAYER_BYTES = (3 * INTERMEDIATE + 1) * HIDDEN * 2


def write_release(folder, seed):
    """Three dense layers among experts, one of them across two shards. Returns their tensors."""
    torch.manual_seed(seed)
    first, second, third = (random_layer(layer, HIDDEN, INTERMEDIATE) for layer in range(3))
    dense = first | second | third
    stray = "model.layers.1.mlp.down_proj.weight"
    third[stray] = second.pop(stray)
    experts = [{f"model.layers.3.mlp.experts.{n}.weight": torch.randn(2**18)} for n in range(3)]
    shards = [first | second | experts[0], experts[1], third | experts[2]]
    save_checkpoint(folder, glm_config(HIDDEN, INTERMEDIATE, dense_layers=3), *shards)
    return dense


def metadata_bytes(release):
    lengths = (int.from_bytes(p.read_bytes()[:8], "little") for p in release.glob("*.safetensors"))
    return sum(8 + n for n in lengths) + sum(p.stat().st_size for p in release.glob("*.json"))


def carries_weights(request, reply):
    # A header starts at byte 0 or 8.
    start = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0]
    return request.to_storage and reply.status == 206 and int(start) > 8


class User:
    """A machine with empty caches, and a Hub that holds one release."""

    def __init__(self, root, hub):
        self.root, self.hub = root, hub
        self.release, self.out = root / "release", root / "out"
        self.dense = write_release(self.release, seed=0)
        self.commit = hub.publish(self.release)
        self.cache = root / "home/assets/glm-offload/v1/models--acme--tiny-glm"

    def pull_command(self, *flags, model=MODEL):
        return [CLI, "pull", model, self.out, *flags]

    def pull(self, *flags, model=MODEL, **options):
        command = self.pull_command(*flags, model=model)
        return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)

    def pull_and_verify(self, *flags, expected=None):
        result = self.pull(*flags)
        assert result.returncode == 0, result.stderr
        index = json.loads((self.out / "model.safetensors.index.json").read_text())
        pulled = {name: load_file(self.out / f)[name] for name, f in index["weight_map"].items()}
        torch.testing.assert_close(pulled, expected or self.dense, rtol=0, atol=0)
        return result.stdout + result.stderr

    def failed_pull(self, *flags, **options):
        result = self.pull(*flags, **options)
        assert result.returncode > 0
        assert not list(self.out.glob("*.safetensors"))
        return result.stdout + result.stderr

    def assert_moved_at_most(self, layers, metadata_reads=1):
        allowance = 1.05 * layers * LAYER_BYTES + metadata_reads * metadata_bytes(self.release)
        assert sum(self.hub.body_sizes) <= allowance

    def fill_hugging_face_cache(self, *files):
        def add_what_huggingface_hub_needs(request, reply):
            metadata = {"ETag": request.path.split("/")[-1], "X-Repo-Commit": self.commit}
            return replace(reply, headers=reply.headers | metadata)

        self.hub.tamper = add_what_huggingface_hub_needs
        for file in files:
            huggingface_hub.hf_hub_download(
                MODEL, file, endpoint=self.hub.url, cache_dir=self.root / "home/hub", token=False
            )
        self.hub.forget_traffic()


def fingerprint(model, *flags):
    with contextlib.ExitStack() as cleanup:
        server = Server(model, *flags)
        cleanup.callback(server.stop)
        # These tests start dozens of servers, and none is about an orderly shutdown.
        cleanup.callback(server.process.kill)
        return server.info().weights_fingerprint


@pytest.fixture
def hub():
    with contextlib.closing(LoopbackHub(MODEL)) as running:
        yield running


@pytest.fixture
def user(hub, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name == "GLM_OFFLOAD_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return User(tmp_path, hub)


def test_pull_moves_only_the_dense_bytes(user, hub):
    log = user.pull_and_verify()
    user.assert_moved_at_most(layers=3)
    assert not any("model-00002" in request.path for request in hub.requests)
    assert {request.headers["Accept-Encoding"] for request in hub.requests} == {"identity"}
    assert "Fetched 100%" in log and "[#" not in log
    assert fingerprint(user.out) == fingerprint(user.release)


def test_tens_of_thousands_of_tensors_take_a_few_requests(user, hub):
    config = expert_config(hidden=64, width=8, experts=1200, chosen=2, layers=4)
    layers = [random_expert_layer(layer, config, fp8=True) for layer in range(4)]
    wanted = layers[0] | layers[1] | layers[3]
    assert len(wanted) > 20_000
    # These lie between the scales and are not used, as in a release with static FP8.
    unused = {
        name.replace("weight_", "input_"): torch.ones(1) for name in layers[0] if "_scale" in name
    }
    attention = {
        "model.layers.0.self_attn.o_proj.weight": torch.zeros(2**20).to(torch.float8_e4m3fn)
    }
    shards = [layers[0] | unused | attention | layers[1], layers[2] | layers[3]]
    release = save_checkpoint(user.root / "experts", config, *shards)
    commit = hub.publish(release)

    expected = fingerprint(release, "--layers=0,1,3")
    assert fingerprint(MODEL, "--layers=0,1,3") == expected
    assert len(hub.requests) < 40
    needed = sum(tensor.nbytes for tensor in wanted.values())
    assert needed < sum(hub.body_sizes) - metadata_bytes(release) < 1.01 * needed

    layer = user.cache / "snapshots" / commit / "layer-3.safetensors"
    sound = layer.read_bytes()
    layer.write_bytes(sound[:-500_000] + bytes(100_000) + sound[-400_000:])
    hub.forget_traffic()
    assert fingerprint(MODEL, "--layers=0,1,3") == expected
    assert layer.read_bytes() == sound
    assert len(hub.requests) < 25
    assert sum(hub.body_sizes) - metadata_bytes(release) < len(sound) / 20


def test_a_restart_needs_no_network_and_keeps_its_weights(user, hub):
    assert fingerprint(MODEL) == fingerprint(user.release)
    user.assert_moved_at_most(layers=3)
    write_release(user.root / "newer", seed=1)
    hub.publish(user.root / "newer")
    hub.forget_traffic()
    assert fingerprint(MODEL) == fingerprint(user.release)
    assert hub.requests == []


def test_more_layers_come_from_the_same_commit(user, hub):
    fingerprint(MODEL, "--layers=1")
    user.assert_moved_at_most(layers=1)
    write_release(user.root / "newer", seed=1)
    hub.publish(user.root / "newer")
    hub.forget_traffic()
    assert fingerprint(MODEL) == fingerprint(user.release)
    user.assert_moved_at_most(layers=2)


def test_a_damaged_cache_is_fetched_again(user, hub):
    expected = fingerprint(MODEL)
    os.truncate(user.cache / "snapshots" / user.commit / "layer-2.safetensors", 1000)
    hub.forget_traffic()
    assert fingerprint(MODEL) == expected
    user.assert_moved_at_most(layers=1)


def test_damaged_weights_are_fetched_again_or_refused(user, hub, monkeypatch):
    expected = fingerprint(MODEL)
    layer = user.cache / "snapshots" / user.commit / "layer-2.safetensors"
    sound = layer.read_bytes()
    layer.write_bytes(sound[:100_000] + bytes(100) + sound[100_100:])
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(StartupError, match="layer-2.safetensors is damaged.*HF_HUB_OFFLINE"):
            fingerprint(MODEL)
    hub.forget_traffic()
    assert fingerprint(MODEL) == expected
    user.assert_moved_at_most(layers=1 / 3)
    assert layer.read_bytes() == sound


@pytest.mark.parametrize("file", ["config.json", "layer-0.safetensors"])
def test_a_damaged_config_or_header_is_fetched_again(user, file):
    expected = fingerprint(MODEL)
    path = user.cache / "snapshots" / user.commit / file
    path.write_bytes(path.read_bytes().replace(b"128", b"-28", 1))
    assert fingerprint(MODEL) == expected


def test_a_pinned_commit_that_has_vanished_is_replaced(user, hub):
    fingerprint(MODEL, "--layers=0")
    write_release(user.root / "squashed", seed=1)
    hub.publish(user.root / "squashed")
    del hub.commits[user.commit]
    assert fingerprint(MODEL) == fingerprint(user.root / "squashed")


def test_opens_a_cache_in_format_1(user, hub):
    """Written from docs/downloads.md. Every later release has to pass this as it stands."""
    snapshot = user.cache / "snapshots" / user.commit
    snapshot.mkdir(parents=True)
    (user.cache / "refs").mkdir()
    (user.cache / "refs/main").write_text(user.commit)
    manifest = {"format": 1, "origin": f"{MODEL}@{user.commit}"}
    (snapshot / "glm-offload.json").write_text(json.dumps(manifest))
    shutil.copy(user.release / "config.json", snapshot)
    layer = {name: tensor for name, tensor in user.dense.items() if ".layers.0." in name}
    save_file(layer, snapshot / "layer-0.safetensors")
    index = {"weight_map": dict.fromkeys(layer, "layer-0.safetensors")}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))

    assert fingerprint(MODEL, "--layers=0") == fingerprint(user.release, "--layers=0")
    assert hub.requests == []
    assert fingerprint(MODEL) == fingerprint(user.release)
    user.assert_moved_at_most(layers=2)


def test_two_replicas_share_one_download(user, hub):
    both_are_starting = threading.Barrier(2, timeout=60)

    def hold(request, reply):
        if request.method == "HEAD":
            both_are_starting.wait()
        return reply

    hub.tamper = hold
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(fingerprint, [MODEL, MODEL])) == {fingerprint(user.release)}
    user.assert_moved_at_most(layers=3, metadata_reads=2)


def test_a_branch_that_moves_during_the_download_is_not_followed(user, hub):
    write_release(user.root / "newer", seed=1)

    def push(request, reply):
        if request.method == "HEAD":
            hub.publish(user.root / "newer")
        return reply

    hub.tamper = push
    user.pull_and_verify()


@pytest.mark.parametrize("by_commit", [False, True])
def test_revision_selects_other_weights(user, hub, by_commit):
    expected = write_release(user.root / "proposed", seed=1)
    commit = hub.publish(user.root / "proposed", "refs/pr/7")
    user.pull_and_verify(f"--revision={commit if by_commit else 'refs/pr/7'}", expected=expected)
    assert "cannot also hold" in user.pull().stderr


def test_uses_the_hugging_face_cache_only_if_it_has_the_shards(user, hub):
    user.fill_hugging_face_cache(
        "config.json", "model.safetensors.index.json", "model-00001-of-00003.safetensors"
    )
    assert fingerprint(MODEL, "--layers=0") == fingerprint(user.release, "--layers=0")
    assert hub.requests == []
    user.pull_and_verify()
    assert hub.requests != []


def test_a_model_from_the_hugging_face_cache_is_pinned(user, hub):
    cache = user.root / "home/hub/models--acme--tiny-glm"
    (cache / "refs").mkdir(parents=True)
    write_release(user.root / "newer", seed=1)
    expected = fingerprint(user.release)
    for commit in user.commit, hub.publish(user.root / "newer"):
        shutil.copytree(hub.commits[commit], cache / "snapshots" / commit)
        (cache / "refs/main").write_text(commit)
        assert fingerprint(MODEL) == expected
    assert hub.requests == []
    shutil.rmtree(cache / "snapshots" / user.commit)
    assert fingerprint(MODEL) == expected
    (user.cache / "refs/main").unlink()
    assert fingerprint(MODEL) == fingerprint(user.root / "newer")


def test_follows_the_file_that_the_config_names(user):
    expected = fingerprint(user.release)
    (user.release / "model.safetensors.index.json").rename(
        user.release / "a.safetensors.index.json"
    )
    config = json.loads((user.release / "config.json").read_text())
    config["transformers_weights"] = "a.safetensors.index.json"
    (user.release / "config.json").write_text(json.dumps(config))
    user.pull_and_verify()
    assert fingerprint(user.out) == fingerprint(MODEL) == expected


def add_an_adapter(user):
    (user.release / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    return "adapter_config.json describes a PEFT adapter"


def add_a_single_file(user):
    save_file(user.dense, user.release / "model.safetensors")
    return "two sets of weights, model.safetensors and model.safetensors.index.json"


def add_a_patch_that_transformers_overwrites(user):
    name = "model.layers.2.mlp.up_proj.weight"
    save_file({name: -user.dense[name]}, user.release / "fix.safetensors")
    path = user.release / "model.safetensors.index.json"
    weight_map = json.loads(path.read_text())["weight_map"] | {name: "fix.safetensors"}
    path.write_text(json.dumps({"weight_map": weight_map}))
    return "transformers would load this copy, but the index names the one in fix.safetensors"


@pytest.mark.parametrize(
    "change", [add_an_adapter, add_a_single_file, add_a_patch_that_transformers_overwrites]
)
def test_refuses_other_weights_wherever_the_files_lie(user, monkeypatch, change):
    cause = change(user)
    assert cause in user.failed_pull()
    assert cause in user.failed_pull(model=user.release)
    cache = user.root / "home/hub/models--acme--tiny-glm"
    shutil.copytree(user.release, cache / "snapshots" / user.commit)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cause in user.failed_pull(f"--revision={user.commit}")


def test_offline_makes_no_request(user, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE forbids" in user.failed_pull()
    assert hub.requests == []


@pytest.mark.parametrize("from_file", [False, True])
def test_the_token_reaches_only_the_hub(user, hub, monkeypatch, from_file):
    hub.required_token = TOKEN
    assert "gated; accept its terms on the Hub, and set HF_TOKEN" in user.failed_pull()
    hub.forget_traffic()
    if from_file:
        (user.root / "home").mkdir()
        (user.root / "home/token").write_text(TOKEN + "\r\n")
    else:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    faults = iter([Reply(500, body=TOKEN.encode())])
    hub.tamper = lambda request, reply: next(faults, reply) if request.to_storage else reply

    log = user.pull_and_verify()
    assert "HTTP status 500" in log
    assert TOKEN not in log and SIGNATURE not in log
    for request in hub.requests:
        assert (TOKEN in repr(request)) == (not request.to_storage)
    assert not any(TOKEN.encode() in path.read_bytes() for path in user.out.iterdir())


def test_an_expired_token_matters_only_for_a_gated_model(user, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.expired_token, hub.required_token = TOKEN, "hf_renewed"
    assert "run `hf auth login`" in user.failed_pull()
    hub.required_token = None
    hub.forget_traffic()
    user.pull_and_verify()
    assert sum(TOKEN in repr(request) for request in hub.requests) == 1


@pytest.mark.parametrize("home", ["~", "~/$PART/${PART}x/$UNSET/$", "$HOME/${UNSET}"])
def test_finds_hf_home_where_huggingface_hub_does(user, hub, monkeypatch, home):
    monkeypatch.setenv("HOME", str(user.root))
    monkeypatch.setenv("PART", "part")
    monkeypatch.delenv("UNSET", raising=False)
    monkeypatch.setenv("HF_HOME", home)
    script = "from huggingface_hub import constants; print(constants.HF_TOKEN_PATH, end='')"
    token_file = Path(subprocess.check_output([sys.executable, "-c", script], text=True))
    token_file.parent.mkdir(parents=True, exist_ok=True)
    token_file.write_text(TOKEN, encoding="utf-8-sig")
    hub.required_token = TOKEN
    user.pull_and_verify()


def test_names_what_does_not_exist(user, hub):
    message = user.failed_pull(model="acme/typo")
    assert "acme/typo is no local path" in message and "no such repository" in message
    assert "no such revision" in user.failed_pull("--revision=v9")
    assert len(hub.requests) == 2
    (user.release / "model-00003-of-00003.safetensors").unlink()
    assert "model-00003-of-00003.safetensors" in user.failed_pull()


@pytest.mark.parametrize(
    ("file", "keep_config", "name"),
    [("glm-Q4_K_M.gguf", False, "GGUF"), ("pytorch_model.bin", True, "PyTorch .bin")],
)
def test_refuses_another_format_by_name(user, file, keep_config, name):
    for path in user.release.glob("model*" if keep_config else "*"):
        path.unlink()
    (user.release / file).write_text("weights")
    assert f"{file} is in the {name} format" in user.failed_pull()


def test_refuses_a_broken_release_before_fetching_weights(user):
    shard = user.release / "model-00003-of-00003.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    assert f"{shard.name} is truncated" in user.failed_pull()
    user.assert_moved_at_most(layers=0)


def test_waits_out_a_rate_limit(user, hub):
    faults = iter([Reply(429, {"RateLimit": '"resolvers";r=0;t=1'})])
    hub.tamper = lambda request, reply: next(faults, reply)
    assert "rate limited; trying again in 1s" in user.pull_and_verify()


def test_continues_every_cut_transfer_from_where_it_stopped(user, hub):
    def cut(request, reply):
        return replace(reply, cut_after=max(len(reply.body) // 2, 500))

    hub.tamper = cut
    user.pull_and_verify()
    user.assert_moved_at_most(layers=3)


def test_reads_each_shard_once_from_a_mirror_that_ignores_range(user, hub):
    hub.ignores_range = True
    assert "ignores Range" in user.pull_and_verify()
    # For each of two shards: the header's length, the header, and the tensors.
    assert sum(request.to_storage for request in hub.requests) == 6


def test_resumes_after_being_killed(user, hub):
    started = set()
    stalled, killed = threading.Semaphore(0), threading.Event()

    def stall_after_two_matrices_of_each_shard(request, reply):
        if carries_weights(request, reply) and request.path not in started:
            started.add(request.path)
            return replace(reply, cut_after=LAYER_BYTES * 3 // 4)
        if carries_weights(request, reply):
            stalled.release()
            killed.wait(60)
        return reply

    hub.tamper = stall_after_two_matrices_of_each_shard
    with subprocess.Popen(user.pull_command()) as process:
        # Once both connections ask for the rest, the matrices that they have fetched are on disk.
        all_stalled = all(stalled.acquire(timeout=60) for _ in range(2))
        process.kill()
    killed.set()
    assert all_stalled
    assert not list(user.out.glob("*.safetensors"))

    with contextlib.closing(LoopbackHub(MODEL)) as user.hub, pytest.MonkeyPatch.context() as patch:
        user.hub.publish(user.release)
        patch.setenv("HF_ENDPOINT", user.hub.url)
        user.pull_and_verify()
        user.assert_moved_at_most(layers=3 - 4 / 3)


def test_a_write_that_fails_names_the_file_and_can_be_repeated(user):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (LAYER_BYTES // 2, LAYER_BYTES // 2))

    # Python ignores SIGXFSZ, so the child gets an error from the write, as on a full disk.
    message = user.failed_pull(preexec_fn=limit_file_size, restore_signals=False)
    assert "layer-0.safetensors.partial: File too large" in message
    user.pull_and_verify()


def test_draws_a_bar_on_a_terminal(user):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader:
        subprocess.run(user.pull_command(), stderr=terminal, check=True, timeout=60)
        os.close(terminal)
        shown = b""
        # Linux ends a closed terminal's output with an error.
        with contextlib.suppress(OSError):
            while chunk := reader.read(4096):
                shown += chunk
    assert b"\r[" + b"#" * 24 + b"] 100%" in shown


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("gptq_v2", "quantize_config.json", RECIPES["gptq_v2"].config()),
    ],
)
def test_a_quantizers_own_config_file_travels_with_the_layers(
    user, monkeypatch, name, file, settings
):
    stored, decoded = quantize_matrices(random_layer(0, HIDDEN, INTERMEDIATE), [RECIPES[name]])
    config = glm_config(HIDDEN, INTERMEDIATE, dense_layers=1) | {"quantization_config": None}
    release = save_checkpoint(user.root / "quantized", config, stored)
    (release / file).write_text(json.dumps(settings), encoding="utf-8-sig")
    user.hub.publish(release)
    expected = fingerprint(save_checkpoint(user.root / "decoded", config, decoded))
    user.pull_and_verify(expected=stored)
    assert fingerprint(MODEL) == expected
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert {fingerprint(model) for model in (MODEL, release, user.out)} == {expected}
