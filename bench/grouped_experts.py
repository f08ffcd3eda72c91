"""An expert layer on PyTorch's grouped product, with nothing that makes the host wait."""

import torch
from torch.nn.functional import grouped_mm, linear, silu
from torch_mlp import merged_mlp


class GroupedExperts:
    """It shares the routed experts' weights with transformers' module, which has one group."""

    def __init__(self, module: torch.nn.Module) -> None:
        gate, shared = module.gate, module.shared_experts
        self.router, self.bias = gate.weight.detach().float(), gate.e_score_correction_bias
        self.per_token, self.scaling_factor = gate.top_k, gate.routed_scaling_factor
        self.numbers = torch.arange(len(self.router), device=self.router.device)
        self.gate_up = module.experts.gate_up_proj.detach().mT
        self.down = module.experts.down_proj.detach().mT
        self.shared_gate_up = torch.cat([shared.gate_proj.weight, shared.up_proj.weight]).detach()
        self.shared_down = shared.down_proj.weight.detach()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = linear(x.float(), self.router).sigmoid()
        chosen = (scores + self.bias).topk(self.per_token, sorted=False).indices
        weights = scores.gather(1, chosen)
        weights = weights * (self.scaling_factor / weights.sum(1, keepdim=True))

        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, self.numbers, right=True, out_int32=True)
        gate, up = grouped_mm(x[order // self.per_token], self.gate_up, offs=ends).chunk(2, dim=1)
        outputs = grouped_mm(silu(gate) * up, self.down, offs=ends)

        places = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=x.device)
        )
        routed = (outputs[places.view_as(chosen)] * weights[..., None].to(x.dtype)).sum(1)
        return routed + merged_mlp(x, self.shared_gate_up, self.shared_down)
