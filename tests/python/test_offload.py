"""Offloaded transformers models against the same models run locally."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import transformers
from harness import Server
from python_support import TOKEN_IDS, assert_close, load, offloaded_names, small_glm
from test_checkpoint_families import FAMILIES, build

import glm_offload
from glm_offload import Client, ModelMismatchError, Route, offload
from glm_offload._same_model import check_config

DENSE = ["model.layers.0.mlp", "model.layers.1.mlp"]

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family_matches_and_loses_only_its_dense_mlps(model_type, tmp_path):
    config, dense_layers = FAMILIES[model_type]
    if "n_routed_experts" in config.get("text_config", config):
        config = copy.deepcopy(config)
        config.get("text_config", config)["num_experts_per_tok"] = 4
    local = build(model_type, config)
    local.save_pretrained(tmp_path)
    prefix = next(name for name, part in local.named_modules() if part is local.get_decoder())
    replaced = [f"{prefix}.layers.{index}.mlp" for index in dense_layers]
    kept = {name for name in local.state_dict() if not name.startswith(tuple(replaced))}

    with Server(tmp_path) as server, Client(server.target) as client:
        loaded, report = glm_offload.from_pretrained(
            tmp_path, client, model_class=type(local), output_loading_info=True
        )
        assert not any(report.values())
        for model in [loaded, offload(copy.deepcopy(local), client)]:
            assert offloaded_names(model) == replaced
            assert set(model.state_dict()) == kept
            assert_close(model(TOKEN_IDS).logits, local(TOKEN_IDS).logits)


def test_the_weights_are_freed_without_a_garbage_collection(glm_folder, glm_server):
    model = load(glm_folder)
    weights = [weakref.ref(weight) for weight in model.model.layers[0].mlp.parameters()]
    gc.collect()
    gc.disable()
    try:
        offload(model, glm_server.target)
        assert [weight() for weight in weights] == [None] * 3
    finally:
        gc.enable()


def test_transformers_never_reads_those_weights(glm_folder, glm_server, tensors_read):
    glm_offload.from_pretrained(glm_folder, glm_server.target)
    read_when_offloaded = tensors_read.copy()
    load(glm_folder)
    assert tensors_read - read_when_offloaded == {
        f"{mlp}.{matrix}_proj.weight" for mlp in DENSE for matrix in ("gate", "up", "down")
    }


def test_from_pretrained_leaves_later_models_alone(glm_folder, glm_server, tmp_path):
    small_glm(intermediate_size=48).save_pretrained(tmp_path)
    with pytest.raises(ModelMismatchError, match="intermediate_size"):
        glm_offload.from_pretrained(tmp_path, glm_server.target)
    glm_offload.from_pretrained(glm_folder, glm_server.target)
    assert offloaded_names(load(glm_folder)) == []


def test_bf16_with_padding_and_a_cache_errs_no_more_than_the_local_model(glm_folder, glm_server):
    mask = torch.ones_like(TOKEN_IDS)
    mask[0, :5] = 0

    def last_logits(model):
        cache = model(TOKEN_IDS[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        return model(TOKEN_IDS[:, -1:], attention_mask=mask, past_key_values=cache).logits.float()

    exact, local = last_logits(load(glm_folder)), last_logits(load(glm_folder, dtype="bfloat16"))
    offloaded = last_logits(offload(load(glm_folder, dtype="bfloat16"), glm_server.target))
    assert (offloaded - exact).norm() < 2 * (local - exact).norm()


def test_only_served_or_chosen_layers_move(glm_folder, glm_server):
    assert offloaded_names(offload(small_glm(), glm_server.target, layers=[0])) == DENSE[:1]
    with Server(glm_folder, "--layers=1") as second:
        assert offloaded_names(offload(small_glm(), second.target)) == DENSE[1:]
        with pytest.raises(glm_offload.NotFoundError, match=r"no target has layer 0: \S+ has 1$"):
            offload(small_glm(), second.target, layers=[0, 1])

        with Client(second.target, routes=[Route([0], glm_server.target)]) as client:
            model = offload(small_glm(), client)
            assert offloaded_names(model) == DENSE
            assert_close(model(TOKEN_IDS).logits, small_glm()(TOKEN_IDS).logits)


def test_a_stage_with_only_some_layers(glm_server):
    model = small_glm()
    model.model.layers[0] = torch.nn.Identity()
    assert offloaded_names(offload(model, glm_server.target)) == DENSE[1:]


def stage(kept, renumber_attention=False):
    """A model whose three layers are all dense, with its list of layers sliced."""
    model = build("glm4", FAMILIES["glm4"][0])
    model.model.layers = model.model.layers[kept]
    for position, layer in enumerate(model.model.layers if renumber_attention else []):
        layer.self_attn.layer_idx = position
    return model


@pytest.fixture(scope="module")
def last_two_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    stage(slice(None)).save_pretrained(folder)
    with Server(folder, "--layers=1,2") as server:
        yield server


@pytest.mark.parametrize("layers", [None, [1, 2]])
def test_a_sliced_stage_offloads_by_its_original_numbers(last_two_server, layers):
    model = offload(stage(slice(1, 3)), last_two_server.target, layers=layers)
    assert [layer.mlp.layer_idx for layer in model.model.layers] == [1, 2]
    expected = stage(slice(1, 3))(TOKEN_IDS, use_cache=False).logits
    assert_close(model(TOKEN_IDS, use_cache=False).logits, expected)
    assert offload(model, last_two_server.target).model.layers[0].mlp.layer_idx == 1


def test_a_stage_may_renumber_only_its_attention(last_two_server):
    model = stage(slice(None))
    model.model.layers[0] = model.model.layers[1] = torch.nn.Identity()
    model.model.layers[2].self_attn.layer_idx = 0
    assert offload(model, last_two_server.target).model.layers[2].mlp.layer_idx == 2


def test_a_named_layer_that_the_model_lacks_is_refused(last_two_server):
    model = stage(slice(0, 2))
    with pytest.raises(
        ValueError, match=r"layers \[2\], because this model has the layers \[0, 1\]"
    ):
        offload(model, last_two_server.target, layers=[1, 2])
    assert offloaded_names(model) == []


def test_a_stage_that_lost_its_numbers_is_refused(last_two_server):
    with pytest.raises(ValueError, match="before you renumber"):
        offload(stage(slice(2, 3), renumber_attention=True), last_two_server.target)
    with pytest.raises(ModelMismatchError, match="layer 1's MLP"):
        offload(stage(slice(1, 3), renumber_attention=True), last_two_server.target)


def test_a_stage_with_only_expert_layers_stays_as_it_is(glm_server):
    model = small_glm()
    model.model.layers = model.model.layers[2:]
    assert offloaded_names(offload(model, glm_server.target)) == []


def test_renumbering_cannot_send_calls_to_another_layer(glm_server):
    with pytest.raises(ValueError, match="server's number"):
        offload(small_glm(), glm_server.target).model.layers[1].mlp.layer_idx = 0


def test_glmga_has_the_decoder_of_glm4v(client):
    config = transformers.AutoConfig.for_model("glmga").get_text_config()
    sizes = dict(hidden_size=config.hidden_size, intermediate_size=config.intermediate_size)
    info = dataclasses.replace(client.model_info(), num_layers=config.num_hidden_layers, **sizes)
    check_config(config, dataclasses.replace(info, model_type="glmga"))
    with pytest.raises(ModelMismatchError, match="model_type"):
        check_config(config, info)


def with_changed(name, factor=1.05):
    model = small_glm()
    model.get_parameter(f"model.layers.1.{name}.weight").mul_(factor)
    return model


OTHER_MODELS = {
    "model_type is glm4_moe, and this model's is llama": lambda: build(
        "llama", FAMILIES["llama"][0]
    ),
    "hidden_size is 64, and this model's is 32": lambda: small_glm(hidden_size=32),
    "num_hidden_layers is 3, and this model's is 4": lambda: small_glm(num_hidden_layers=4),
    "hidden_act is silu, and this model's is gelu": lambda: small_glm(hidden_act="gelu"),
    "layer 1 is dense, and this model's has experts": lambda: small_glm(first_k_dense_replace=1),
    "layer 1's MLP gives outputs 4.": lambda: with_changed("mlp.down_proj"),
    "layer 1's MLP gives outputs nan": lambda: with_changed("mlp.up_proj", float("nan")),
    "layer 1's norm gives outputs": lambda: with_changed("post_attention_layernorm"),
}


@pytest.mark.parametrize("difference", OTHER_MODELS)
def test_another_model_is_refused_and_left_whole(glm_server, difference):
    model = OTHER_MODELS[difference]()
    with pytest.raises(ModelMismatchError, match=difference):
        offload(model, glm_server.target)
    assert offloaded_names(model) == []


def test_from_pretrained_tells_checkpoints_apart_by_their_norms(glm_server, tmp_path):
    with_changed("post_attention_layernorm").save_pretrained(tmp_path)
    with pytest.raises(ModelMismatchError, match="layer 1's norm"):
        glm_offload.from_pretrained(tmp_path, glm_server.target)


@pytest.mark.parametrize("tolerance", [0.1, None])
def test_the_tolerance_can_be_raised(glm_server, tolerance):
    model = offload(with_changed("mlp.down_proj"), glm_server.target, tolerance=tolerance)
    assert offloaded_names(model) == DENSE


def test_synthetic_weights_are_refused():
    config = transformers.Glm4MoeConfig(n_routed_experts=8)  # The rest is GLM-4.5-Air's.
    with torch.device("meta"):
        model = transformers.Glm4MoeForCausalLM(config)
    with (
        Server("synthetic:glm-4.5-air") as server,
        pytest.raises(ModelMismatchError, match="its weights are random"),
    ):
        offload(model, server.target)


def test_a_model_on_the_meta_device_takes_a_whole_checkpoint_later(glm_server):
    local = small_glm()
    model = offload(copy.deepcopy(local).to("meta"), glm_server.target)
    model.load_state_dict(local.state_dict(), assign=True)
    model.model.rotary_emb = local.model.rotary_emb
    assert offloaded_names(model) == DENSE
    assert_close(model(TOKEN_IDS).logits, local(TOKEN_IDS).logits)


def test_weights_that_accelerate_keeps_on_disk_are_compared_too(glm_folder, glm_server, tmp_path):
    pytest.importorskip("accelerate")
    places = {"lm_head": "cpu", "model.layers.1": "disk"}
    places |= {f"model.{name}": "cpu" for name in ["embed_tokens", "norm", "rotary_emb"]}
    places |= {f"model.layers.{index}": "cpu" for index in (0, 2)}
    options = dict(device_map=places, offload_folder=tmp_path / "disk")
    model = offload(load(glm_folder, **options), glm_server.target)
    assert_close(model(TOKEN_IDS).logits, small_glm()(TOKEN_IDS).logits)

    with_changed("mlp.down_proj").save_pretrained(tmp_path)
    with pytest.raises(ModelMismatchError, match="layer 1's MLP"):
        offload(load(tmp_path, **options), glm_server.target)


def test_the_check_leaves_the_random_state_alone(glm_server):
    model = small_glm()
    before = torch.get_rng_state()
    offload(model, glm_server.target)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("tolerance", ["exact", -1, float("nan")])
def test_a_meaningless_tolerance_is_refused(glm_server, tolerance):
    with pytest.raises(ValueError, match="expected tolerance"):
        offload(small_glm(), glm_server.target, tolerance=tolerance)


def test_another_kind_of_module_is_refused(glm_server):
    with pytest.raises(TypeError, match="got Linear.*RemoteMLP"):
        offload(torch.nn.Linear(2, 2), glm_server.target)
