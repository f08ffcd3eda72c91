"""One model over several servers, from Python and from the command line."""

import copy
import json
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import Server, await_true, run_cli
from python_support import (
    HIDDEN,
    TOKEN_IDS,
    assert_close,
    finish,
    load,
    offloaded_names,
    small_glm,
    start_python,
)
from safetensors.torch import load_file, save_file

import glm_offload
from glm_offload import Client, ModelMismatchError


@pytest.fixture(scope="module")
def other(checkpoint, tmp_path_factory):
    """Has the layer that `server` lacks, from a folder of its own."""
    folder = tmp_path_factory.mktemp("pulled")
    assert run_cli("pull", checkpoint, folder, "--layers=1").returncode == 0
    with Server(folder, "--layers=1") as other:
        yield other


def test_each_layer_goes_to_its_shard(server, other, x):
    client = Client([server.target, other.target])
    for layer, shard in enumerate([server, other, server]):
        assert torch.equal(client.forward_dense(layer, x), shard.forward(layer, x))
        assert torch.equal(client.forward_dense_async(layer, x).result(), shard.forward(layer, x))
    assert client.model_info().served_layers == (0, 1, 2)
    assert client.model_info(1).served_layers == (1,)
    with pytest.raises(
        LookupError, match=f"layer 3: {server.target} has 0,2; {other.target} has 1"
    ):
        client.forward_dense(3, x)


def test_a_list_of_one_is_that_target(client, server):
    alone = Client([server.target])
    assert (repr(alone), alone.model_info()) == (repr(client), client.model_info())
    with pytest.raises(ValueError, match="at least one target"):
        Client([])


def test_a_sockets_path_may_have_spaces(server, tmp_path):
    address = f"unix:{tmp_path}/my own  socket"
    client = Client(f"{address} {server.target}")
    with pytest.raises(glm_offload.NotReadyError, match=f"{address}: "):
        client.wait_ready(0.05)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, lambda client: pickle.loads(pickle.dumps(client))]
)
def test_a_copy_keeps_each_shards_weights(checkpoint, server, tmp_path, x, duplicate):
    address = f"unix:{tmp_path}/socket"
    client = Client([server.target, address])
    with client, Server(checkpoint, f"--listen={address}", "--layers=1"):
        client.forward_dense(1, x)
        duplicate(client).wait_ready()
    with (
        Server(checkpoint, f"--listen={address}", "--layers=1,2"),
        pytest.raises(ModelMismatchError, match=address),
    ):
        duplicate(client).wait_ready()


@pytest.mark.parametrize("pulled", [False, True])
def test_a_fine_tune_is_found_without_a_shared_layer(glm_server, tmp_path, pulled):
    tuned = small_glm()
    tuned.model.embed_tokens.weight.mul_(1.02)
    tuned.save_pretrained(tmp_path / "tuned")
    small_glm().half().save_pretrained(tmp_path / "half")
    for folder in (tmp_path / "half", tmp_path / "tuned") if pulled else ():
        whole = folder.rename(folder.with_suffix(".whole"))
        assert run_cli("pull", whole, folder, "--layers=2").returncode == 0
    with Server(tmp_path / "half", "--layers=2") as same:
        Client([glm_server.target, same.target]).wait_ready()
    with (
        Server(tmp_path / "tuned", "--layers=2") as wrong,
        pytest.raises(ModelMismatchError, match=f"{wrong.target}.*embeddings .* 2.0% apart"),
    ):
        Client([glm_server.target, wrong.target]).wait_ready()


def test_other_expert_settings_are_found(glm_server, tmp_path):
    small_glm(routed_scaling_factor=7.0).save_pretrained(tmp_path)
    with (
        Server(tmp_path, "--layers=2") as wrong,
        pytest.raises(ModelMismatchError, match="routed_scaling_factor .* 7 on the second"),
    ):
        Client([glm_server.target, wrong.target]).model_info()


@pytest.mark.parametrize("related", [True, False])
def test_a_shared_layer_in_another_format_must_be_related(weights, server, tmp_path, related):
    layer = dict(weights[0] if related else random_layer(0, HIDDEN, 24))
    for name in [name for name in layer if "_proj" in name]:
        scale = layer[name].float().abs().max().reshape(1, 1) / 448
        layer[name] = (layer[name].float() / scale).to(torch.float8_e4m3fn)
        layer[f"{name}_scale_inv"] = scale
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = save_checkpoint(
        tmp_path, glm_config(HIDDEN, 24, 3) | {"quantization_config": fp8}, layer
    )
    with Server(folder, "--layers=0") as quantized:
        client = Client([server.target, quantized.target])
        if related:
            assert client.model_info().served_layers == (0, 2)
        else:
            with pytest.raises(ModelMismatchError, match="layer 0 are unrelated"):
                client.model_info()


def test_the_wait_ends_in_an_error_that_names_the_late_shard(server, tmp_path, x):
    client = Client([f"unix:{tmp_path}/late", server.target])
    assert torch.equal(client.forward_dense(0, x), server.forward(0, x))
    with pytest.raises(TimeoutError, match=f"unix:{tmp_path}/late") as failure:
        client.wait_ready(timeout=0.05)
    assert isinstance(failure.value, glm_offload.UnavailableError)


def test_the_process_may_exit_while_a_shard_is_being_asked(server, tmp_path):
    code = """
    import ctypes, sys, glm_offload
    client = glm_offload.Client(sys.argv[1:])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))  # As a daemon thread would keep it.
    print(client.model_info(0).served_layers)
    """
    assert finish(start_python(code, f"unix:{tmp_path}/down", server.target)) == "(0, 2)\n"


def test_ctrl_c_ends_the_wait(tmp_path):
    code = """
    import logging, sys, glm_offload
    logging.basicConfig(stream=sys.stdout)
    try:
        glm_offload.Client(sys.argv[1]).wait_ready(float("inf"))
    except KeyboardInterrupt:
        print("interrupted")
    """
    process = start_python(code, f"unix:{tmp_path}/never")
    assert f"unix:{tmp_path}/never" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert finish(process).endswith("interrupted\n")


def test_a_model_waits_for_its_last_shard(glm_folder, glm_server, tmp_path, caplog):
    targets = [glm_server.target, f"unix:{tmp_path}/late"]
    with pytest.raises(glm_offload.UnavailableError, match=targets[1]):
        glm_offload.offload(small_glm(), targets, startup_timeout=0.05)
    assert len(offloaded_names(glm_offload.offload(small_glm(), targets, layers=[1]))) == 1

    with ThreadPoolExecutor() as pool:
        loading = pool.submit(glm_offload.from_pretrained, glm_folder, targets)
        await_true(lambda: loading.done() or "Waiting for a server" in caplog.text)
        with Server(glm_folder, f"--listen={targets[1]}", "--layers=2"), torch.no_grad():
            model = loading.result()
            assert len(offloaded_names(model)) == 3
            assert_close(model(TOKEN_IDS).logits, load(glm_folder)(TOKEN_IDS).logits)


def test_the_command_line_takes_shards(checkpoint, server, other, x, tmp_path):
    flags = [f"--target={server.target}", f"--target={other.target}"]
    both = f"{server.target} {other.target}"
    for done in [
        run_cli("info", "--json", *flags, env={"GLM_OFFLOAD_TARGET": "unix:/unused"}),
        run_cli("info", "--json", f"--target={both}"),
        run_cli("info", "--json", env={"GLM_OFFLOAD_TARGET": both}),
    ]:
        assert json.loads(done.stdout)["served_layers"] == [0, 1, 2]

    assert run_cli("verify", checkpoint, *flags).stdout.count("matches fp64") == 3
    down = f"--target=unix:{tmp_path}/down"
    assert run_cli("verify", checkpoint, "--layers=1", down, *flags).returncode == 0
    before = other.metric("tokens_total")
    assert run_cli("bench", "--tokens=1", "--duration=1ms", *flags).returncode == 0
    assert other.metric("tokens_total") > before
    save_file({"x": x}, tmp_path / "in")
    run_cli("forward", tmp_path / "in", tmp_path / "out", "--layer=1", *flags)
    assert torch.equal(load_file(tmp_path / "out")["x"], other.forward(1, x))
