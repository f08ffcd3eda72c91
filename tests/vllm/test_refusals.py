"""What the plugin refuses, and that it does nothing unless it is asked."""

import copy
import json
import sys

import pytest
import torch
from harness import Server
from python_support import slow
from safetensors.torch import save_file
from test_checkpoint_families import TEXT, build
from vllm_support import Engine, assert_matches, generate, refusal, tokens_served

from engine import DEFAULTS, EngineError, Process

# No server is there, and the tests that name it end before any call.
NOWHERE = {"target": "unix:/nonexistent"}


def resolve(folder, offload, options):
    """Gives vLLM's graph mode as on a GPU, and whether the plugin or gRPC was loaded."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    type(current_platform).support_static_graph_mode = classmethod(lambda _: True)
    extra = {} if offload is None else {"glm_offload": offload}
    arguments = EngineArgs(str(folder), additional_config=extra, **DEFAULTS | options)
    mode = arguments.create_engine_config().compilation_config.cudagraph_mode.name
    return mode, sorted(name for name in sys.modules if name.startswith("glm_offload"))


@pytest.fixture(scope="module")
def process():
    with Process() as process:
        yield process


def test_without_its_key_it_changes_nothing_and_loads_no_client(folder):
    with Process() as fresh:
        mode, modules = fresh.run(resolve, folder, None, {"enforce_eager": False})
    assert mode == "FULL_AND_PIECEWISE"
    assert "glm_offload.vllm" in modules
    assert not {"glm_offload._native", "glm_offload.vllm._config"} & set(modules)


@pytest.mark.parametrize(
    ("compilation", "expected"),
    [
        ({}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL"}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0}, "NONE"),
        ({"cudagraph_mode": "NONE"}, "NONE"),
        ({"splitting_ops": []}, "NONE"),
    ],
)
def test_no_graph_is_full(process, folder, compilation, expected):
    options = {"enforce_eager": False, "compilation_config": compilation}
    assert process.run(resolve, folder, NOWHERE, options)[0] == expected


@pytest.mark.parametrize(("level", "expected"), list(enumerate(["NONE", *["PIECEWISE"] * 3])))
def test_no_optimization_level_has_full_graphs(process, folder, level, expected):
    options = {"enforce_eager": False, "optimization_level": level}
    assert process.run(resolve, folder, NOWHERE, options)[0] == expected


@pytest.mark.parametrize(
    ("offload", "reason"),
    [
        ("host:50051", "to be an object"),
        ({}, "needs a target, or the variable GLM_OFFLOAD_TARGET"),
        ({"target": [7]}, "target to be a string or a list"),
        (NOWHERE | {"token": "x"}, "GLM_OFFLOAD_TOKEN"),
        (NOWHERE | {"layers": "0-2"}, "a list of layer numbers"),
        (NOWHERE | {"layers": []}, "a list of layer numbers"),
        (NOWHERE | {"timeout": 0}, "seconds above 0"),
        (NOWHERE | {"tolerance": "none"}, "null or a number"),
        (NOWHERE | {"weights_fingerprint": [7]}, "weights_fingerprint to be a string or a list"),
    ],
)
def test_a_bad_setting_is_named(process, folder, offload, reason):
    with pytest.raises(EngineError, match=reason):
        process.run(resolve, folder, offload, {})


FUSED_ATTENTION = {"pass_config": {"fuse_attn_quant": True}}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(enforce_eager=False, compilation_config=FUSED_ATTENTION), "full CUDA graphs"),
        (
            dict(tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True),
            "hold different tokens",
        ),
        (dict(load_format="dummy"), "--load-format dummy"),
        (dict(load_format="sharded_state"), "--load-format sharded_state"),
        (dict(weight_transfer_config={"backend": "nccl"}), "cannot update the server's weights"),
    ],
)
def test_a_mode_that_cannot_work_is_refused(process, folder, options, reason):
    with pytest.raises(EngineError, match=f"glm_offload cannot work with .*{reason}"):
        process.run(resolve, folder, NOWHERE, options)


def claim_version(version):
    import vllm.version

    vllm.version.__version__ = version


def test_another_release_of_vllm_is_refused_only_when_asked(folder):
    with Process() as fresh:
        fresh.run(claim_version, "0.37.0")
        assert fresh.run(resolve, folder, None, {})[0] == "NONE"
        with pytest.raises(EngineError, match=r"works with vLLM 0\.36, and 0\.37\.0 is installed"):
            fresh.run(resolve, folder, NOWHERE, {})


def test_another_model_type_is_refused(tmp_path):
    build("granite", TEXT).save_pretrained(tmp_path)
    assert "and not with granite" in refusal(tmp_path, NOWHERE)


def test_a_fine_tune_of_one_expert_is_refused(tuned_folder, server):
    reason = refusal(tuned_folder, {"target": server.target})
    assert "ModelMismatchError" in reason and "layer 3's MLP has experts.5.down_proj" in reason


def test_other_norms_are_refused(glm, dense_server, tmp_path):
    other = copy.deepcopy(glm)
    other.model.layers[1].post_attention_layernorm.weight.uniform_(0.5, 1.5)
    other.save_pretrained(tmp_path)
    assert "layer 1's norm gives outputs" in refusal(tmp_path, {"target": dense_server.target})


@pytest.mark.parametrize(
    ("offload", "options", "reason"),
    [
        ({}, dict(hf_overrides={"routed_scaling_factor": 1.0}), "its routed_scaling_factor is 2.5"),
        ({}, dict(hf_overrides={"first_k_dense_replace": 1}), "its layer 1 is dense"),
        ({"layers": [3, 4]}, {}, "no target has layer 4"),
        ({}, dict(enable_return_routed_experts=True), "while expert layers are offloaded"),
        pytest.param({"weights_fingerprint": "0" * 32}, {}, "ModelMismatchError", marks=slow),
    ],
)
def test_another_config_or_server_is_refused(folder, server, offload, options, reason):
    assert reason in refusal(folder, {"target": server.target} | offload, **options)


@slow
def test_a_tolerance_admits_a_fine_tune(glm, tuned_folder, server):
    with Engine(tuned_folder, {"target": server.target, "tolerance": 0.1}) as engine:
        assert_matches(glm, engine.call(generate))


@slow
def test_random_weights_run_without_a_tolerance(folder, server):
    with Engine(
        folder, {"target": server.target, "tolerance": None}, load_format="dummy"
    ) as engine:
        before = tokens_served(server)
        engine.call(generate)
    assert tokens_served(server) > before


def save_adapter(model, folder, *modules):
    """Returns the model with the adapter merged in."""
    merged, tensors = copy.deepcopy(model), {}
    for name in modules:
        weight = merged.get_submodule(name).weight
        a, b = torch.randn(8, weight.shape[1]) / 8, torch.randn(len(weight), 8) / 2
        weight += b @ a
        tensors[f"base_model.model.{name}.lora_A.weight"] = a
        tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": [name.split(".")[-1] for name in modules]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def add_adapter(llm, folder):
    from vllm.lora.request import LoRARequest

    llm.llm_engine.add_lora(LoRARequest(folder.name, 1, str(folder)))


def test_an_adapter_works_unless_it_changes_an_offloaded_mlp(tmp_path):
    model = build("qwen3", TEXT)
    model.save_pretrained(tmp_path / "model")
    attention, remote, local = (
        f"model.layers.{name}"
        for name in ("0.self_attn.o_proj", "0.mlp.down_proj", "2.mlp.down_proj")
    )
    merged = save_adapter(model, tmp_path / "local", attention, local)
    save_adapter(model, tmp_path / "remote", attention, remote)
    options = dict(enable_lora=True, dtype="bfloat16")
    with (
        Server(tmp_path / "model", "--layers=0,1") as server,
        Engine(tmp_path / "model", {"target": server.target}, **options) as engine,
    ):
        with pytest.raises(EngineError, match="'remote' has .* layer 0's MLP is offloaded"):
            engine.call(add_adapter, tmp_path / "remote")
        assert_matches(merged, engine.call(generate, tmp_path / "local"), limit=5e-2)


def reload_weights(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def test_a_running_engine_reloads_only_the_servers_mlps(glm, folder, tuned_folder, server):
    with Engine(folder, {"target": server.target}) as engine:
        engine.call(reload_weights, folder)
        assert_matches(glm, engine.call(generate))
        with pytest.raises(EngineError, match="layer 3's MLP has experts.5.down_proj"):
            engine.call(reload_weights, tuned_folder)
