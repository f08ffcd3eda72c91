"""An expert layer as transformers' own module, in bf16. A peer program."""

from typing import Any

import torch
from expert_layer import Array, Contender, RandomExperts, run_peer
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeConfig, Glm4MoeMoE


def to_array(tensor: torch.Tensor) -> Array:
    return tensor.float().numpy()


def build_module(experts: RandomExperts, implementation: str, device: str = "cpu") -> Any:
    """Gradients must be off."""

    def store(matrix: Array) -> tuple[torch.Tensor, Array]:
        stored = torch.from_numpy(matrix).bfloat16()
        return stored.to(device), to_array(stored)

    layer = experts.layer
    config = Glm4MoeConfig(
        hidden_size=layer.hidden,
        moe_intermediate_size=layer.width,
        n_routed_experts=layer.experts,
        num_experts_per_tok=layer.experts_per_token,
        routed_scaling_factor=layer.scaling_factor,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        module: Any = Glm4MoeMoE(config).bfloat16()
    module.to_empty(device=device).eval()
    module.gate.weight.copy_(torch.from_numpy(layer.router))
    module.gate.e_score_correction_bias = torch.from_numpy(layer.bias).to(device)
    *routed, shared = experts.make(store)
    for index, (gate, up, down) in enumerate(routed):
        torch.cat([gate, up], out=module.experts.gate_up_proj[index].detach())
        module.experts.down_proj[index] = down
    for name, matrix in zip(["gate", "up", "down"], shared, strict=True):
        module.shared_experts.get_parameter(f"{name}_proj.weight").copy_(matrix)
    return module


def start(experts: RandomExperts, threads: int, implementation: str) -> Contender:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module = build_module(experts, implementation)
    rows = torch.from_numpy(experts.layer.rows).bfloat16()
    return Contender(implementation, lambda _: module, rows, to_array)


if __name__ == "__main__":
    run_peer(start)
