"""Checks that a server holds the model that the caller has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from glm_offload._errors import ModelMismatchError
from glm_offload._reports import ModelInfo, Scope

Remote = Callable[[Tensor, Scope], Tensor]

_PROBE_ROWS = 8


def _mismatch(info: ModelInfo, difference: str) -> ModelMismatchError:
    return ModelMismatchError(f"the server holds another model, {info.model!r}: {difference}")


def _family(model_type: str) -> str:
    # A vision model's decoder has a type of its own, and glm46v borrows that of glm4v.
    return model_type.removesuffix("_text").replace("glm46v", "glm4v")


def check_config(config: Any, info: ModelInfo) -> None:
    for name, ours, theirs in [
        ("model_type", _family(config.model_type), _family(info.model_type)),
        ("hidden_size", config.hidden_size, info.hidden_size),
        ("intermediate_size", getattr(config, "intermediate_size", None), info.intermediate_size),
        ("num_hidden_layers", config.num_hidden_layers, info.num_layers),
    ]:
        if ours != theirs:
            raise _mismatch(info, f"its {name} is {theirs}, and this model's is {ours}")


def check_dense(index: int, mlp: nn.Module, info: ModelInfo) -> None:
    if hasattr(mlp, "experts"):
        raise _mismatch(info, f"its layer {index} is dense, and this model's has experts")


def _probe(module: nn.Module, hidden_size: int, dtype: torch.dtype) -> Tensor | None:
    """Random rows for the module, or None if it has no weights to compare."""
    weight = next(module.parameters(), None)
    if weight is None:
        return None
    device = weight.device
    if weight.is_meta:
        # accelerate keeps weights elsewhere, and its hooks fetch them and move the input.
        if not any(hasattr(part, "_hf_hook") for part in module.modules()):
            return None
        device = torch.device("cpu")
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(1, _PROBE_ROWS, hidden_size, generator=generator, device="cpu")
    return rows.to(device, dtype)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = ours.cpu().double(), theirs.cpu().double()
    return float((ours - theirs).norm() / ours.norm().clamp(min=1e-300))


@torch.no_grad()
def check_weights(
    index: int, layer: Any, remote: Remote, info: ModelInfo, tolerance: float
) -> None:
    """Compares outputs, which works however the local weights are sharded or stored."""

    def compare(what: str, ours: Tensor, theirs: Tensor) -> None:
        if not (distance := _distance(ours, theirs)) <= tolerance:
            raise _mismatch(
                info,
                f"layer {index}'s {what} gives outputs {distance:.1%} away from this model's. "
                f"If only their quantization differs, raise `tolerance` from {tolerance}",
            )

    if info.synthetic:
        raise _mismatch(info, "its weights are random")
    norm = layer.post_attention_layernorm
    # The norm has the activations' dtype even where the matrices are quantized.
    if (x := _probe(layer.mlp, info.hidden_size, norm.weight.dtype)) is not None:
        compare("MLP", layer.mlp(x), remote(x.float(), "mlp"))

    # The server's block applies its own copy of the norms, so they can be compared even when the
    # MLP was never loaded here.
    if "block" in info.scopes and (x := _probe(norm, info.hidden_size, torch.float32)) is not None:
        update = remote(norm(x).float(), "mlp")
        if hasattr(layer, "post_mlp_layernorm"):
            update = layer.post_mlp_layernorm(update)
        compare("norm", update, remote(x, "block") - x)
