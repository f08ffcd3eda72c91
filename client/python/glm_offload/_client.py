"""The client."""

import os
from typing import Any

import numpy as np

from glm_offload import _arrays, _native

_SCOPES = {"mlp": 1, "block": 2}


class Client:
    """Calls the dense layers of one model. Any number of threads may share a client."""

    def __init__(
        self,
        target: str,
        *,
        token: str | None = None,
        timeout: float = 120.0,
        weights_fingerprint: str = "",
        connections: int = 8,
    ) -> None:
        if token is None:
            token = os.environ.get("GLM_OFFLOAD_TOKEN", "")
        self._native = _native.Client(target, token, timeout, weights_fingerprint, connections)

    def forward_dense(
        self, layer_idx: int, tensor: Any, *, scope: str = "mlp", out: Any = None
    ) -> Any:
        """Runs a torch tensor or numpy array through one layer, and returns one like it."""
        if isinstance(tensor, np.ndarray):
            staged = _arrays.stage(tensor, out)
        else:
            import glm_offload._tensors as tensors

            staged = tensors.stage(tensor, out)
        self._native.forward(
            layer_idx,
            _SCOPES[scope],
            staged.shape,
            staged.dtype,
            staged.input_address,
            staged.output_address,
            staged.size_bytes,
        )
        return staged.finish()
