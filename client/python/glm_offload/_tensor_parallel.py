"""Ranks that all hold the same input: the first calls the server, and the others receive."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from glm_offload._caller import Caller
from glm_offload._client import Client
from glm_offload._reports import Scope
from glm_offload._tensors import refuse_cuda_graph_capture

T = TypeVar("T")


def group_of(model: Any) -> "dist.ProcessGroup | None":
    """The ranks over which transformers has sharded this model's matrices, if any."""
    if (getattr(model, "_tp_size", None) or 1) == 1:
        return None
    mesh = model._device_mesh
    return mesh.get_group("tp" if mesh.ndim > 1 else None)


def on_first_rank(group: "dist.ProcessGroup | None", function: Callable[[], T]) -> T:
    """Gives every rank the function's result, or raises its error on every rank."""
    if group is None:
        return function()
    outcome: list[Any] = [None]
    if dist.get_rank(group) == 0:
        try:
            outcome[0] = function()
        except Exception as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: T = outcome[0]
    return result


class GroupCaller(Caller):
    def __init__(self, client: Client, group: "dist.ProcessGroup") -> None:
        super().__init__(f"group of {client._name}")
        self._client = client
        self._group = group

    def _run(
        self,
        layer_idx: int,
        x: Tensor,
        scope: Scope,
        timeout: float | None,
        request_id: str,
        out: Tensor | None,
        traceparent: str | None = None,
    ) -> Tensor:
        refuse_cuda_graph_capture()
        # The last element says whether the call failed, so one broadcast does for a success.
        message = x.new_empty(x.numel() + 1)
        result, failed = message[:-1].view(x.shape), message[-1]
        failure: Exception | None = None
        if dist.get_rank(self._group) == 0:
            try:
                self._client._run(layer_idx, x, scope, timeout, request_id, result, traceparent)
            except Exception as error:
                failure = error
            failed.fill_(failure is not None)
        dist.broadcast(message, group=self._group, group_src=0)
        if failed.item():
            on_first_rank(self._group, lambda: failure)
        return result.detach() if out is None else out.copy_(result)

    def __repr__(self) -> str:
        return f"{self._client!r} from the first of {self._group.size()} ranks"
