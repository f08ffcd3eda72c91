"""Writes checkpoints, and takes reference values from models that transformers runs."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]


def glm_config(hidden: int, intermediate: int, dense_layers: int) -> dict[str, Any]:
    return {
        "model_type": "glm_moe_dsa",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": dense_layers + 1,
        "first_k_dense_replace": dense_layers,
        "rms_norm_eps": 1e-5,
    }


def random_layer(layer: int, hidden: int, intermediate: int) -> Tensors:
    """One dense layer in bf16, scaled so that its outputs are about as large as its inputs."""
    tensors = {
        "mlp.gate_proj": torch.randn(intermediate, hidden) / hidden**0.5,
        "mlp.up_proj": torch.randn(intermediate, hidden) / hidden**0.5,
        "mlp.down_proj": torch.randn(hidden, intermediate) / intermediate**0.5,
        "post_attention_layernorm": torch.rand(hidden) + 0.5,
    }
    return {f"model.layers.{layer}.{name}.weight": t.bfloat16() for name, t in tensors.items()}


def save_checkpoint(folder: Path, config: dict[str, Any], *shards: Tensors) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


@torch.no_grad()
def capture_layers(model: Any, token_ids: torch.Tensor) -> list[Tensors]:
    """Runs a transformers model and returns what flows through each layer's second half."""

    def record(module: Any, seen: Tensors, input_name: str, output_name: str) -> Any:
        def hook(_module: Any, inputs: tuple[torch.Tensor, ...], output: Any) -> None:
            seen[input_name] = inputs[0].clone()
            seen[output_name] = (output[0] if isinstance(output, tuple) else output).clone()

        return module.register_forward_hook(hook)

    captured: list[Tensors] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.get_decoder().layers:
            seen: Tensors = {}
            captured.append(seen)
            hooks.enter_context(record(layer, seen, "input", "output"))
            hooks.enter_context(record(layer.post_attention_layernorm, seen, "residual", "normed"))
            hooks.enter_context(record(layer.mlp, seen, "mlp_input", "mlp_output"))
        model(token_ids[None], use_cache=False)
    return captured
