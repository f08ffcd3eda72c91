"""The MLP in PyTorch, in the forms that its users would choose."""

import torch
from timing import LAYERS
from torch.nn.functional import linear, silu


def merged_mlp(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    return linear(silu(gate) * up, down)


class TorchLayers:
    def __init__(
        self,
        hidden: int,
        intermediate: int,
        device: str,
        dtype: torch.dtype = torch.bfloat16,
        layers: int = LAYERS,
    ) -> None:
        def matrices(rows: int, cols: int) -> list[torch.Tensor]:
            return [
                (torch.randn(rows, cols, device=device) * cols**-0.5).to(dtype)
                for _ in range(layers)
            ]

        self.gate_up = matrices(2 * intermediate, hidden)
        self.down = matrices(hidden, intermediate)

    def eager(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        """As transformers computes it."""
        gate, up = self.gate_up[layer].chunk(2)
        return linear(silu(linear(x, gate)) * linear(x, up), self.down[layer])

    def merged(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        return merged_mlp(x, self.gate_up[layer], self.down[layer])

    def host_to_host(self, x: torch.Tensor) -> torch.Tensor:
        """Layer 0 as a server runs it. From a GPU, the result arrives in cached pinned memory."""
        device = self.down[0].device
        y = self.merged(0, x.to(device)).to("cpu", non_blocking=True)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return y
