"""Finds the server of each layer, and waits for servers that are loading or restarting."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from glm_offload._client import Client
from glm_offload._errors import (
    CancelledError,
    DeadlineExceededError,
    OutOfRangeError,
    UnavailableError,
)
from glm_offload._reports import ModelInfo
from glm_offload.vllm import _settings
from glm_offload.vllm._config import logger

T = TypeVar("T")

# A server that exits cancels its calls, and a host that is still booting may not answer at all.
_NOT_READY = (UnavailableError, CancelledError, DeadlineExceededError)


def patiently(client: Client, layer: int, seconds: float, call: Callable[[], T]) -> T:
    """Repeats a call while no replica is ready, because one exception ends vLLM's engine."""
    end = time.monotonic() + seconds
    while True:
        try:
            return call()
        except _NOT_READY as error:
            if (left := end - time.monotonic()) <= 0:
                raise UnavailableError(
                    f"no server of {client!r} ran layer {layer} within {seconds:g} s: {error}"
                ) from None
        client._wait_ready(left, [layer], logger)


@dataclass(frozen=True)
class Shard:
    """The replicas that get a layer."""

    client: Client
    info: ModelInfo
    timeout: float

    def forward(self, layer: int, x: Tensor, out: Tensor) -> None:
        try:
            call = functools.partial(self.client._run, layer, x, "mlp", None, "", out)
            patiently(self.client, layer, self.timeout, call)
        except OutOfRangeError:
            # As in a local float16 layer, the rows that overflow get infinities and the rest go on.
            wide = torch.empty_like(x, dtype=torch.float32)
            self.forward(layer, x.float(), wide)
            out.copy_(wide)


def find_shards(settings: _settings.Settings) -> dict[int, Shard]:
    """The layers to offload."""
    client = Client(
        settings.target,
        tls=_settings.tls(),
        timeout=settings.timeout,
        weights_fingerprint=settings.weights_fingerprint or "",
    )
    # For all shards, so that every rank chooses the same one where two have a layer.
    client._wait_ready(settings.startup_timeout, [], logger)
    layers = settings.layers or list(client.model_info().served_layers)
    client._wait_ready(settings.startup_timeout, layers, logger)
    shards = {}
    for layer in layers:
        describe = functools.partial(client.model_info, layer)
        info = patiently(client, layer, settings.startup_timeout, describe)
        shards[layer] = Shard(client, info, settings.timeout)
    return shards
