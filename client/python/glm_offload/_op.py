"""The call as the torch operator `glm_offload::forward_dense`."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from glm_offload._caller import Caller, find_caller
from glm_offload._reports import Scope
from glm_offload._tensors import check_out, needs_gradient


# With the tag, torch.compile ends a CUDA graph before the operator and starts another after it.
@torch.library.custom_op(
    "glm_offload::forward_dense", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _forward_dense(
    x: Tensor,
    caller: str,
    layer_idx: int,
    scope: str,
    timeout: float | None,
    request_id: str,
    traceparent: str | None = None,
) -> Tensor:
    """Without a `traceparent`, each run of a graph takes the span that is current then."""
    return find_caller(caller)._run(
        layer_idx, x, cast(Scope, scope), timeout, request_id, None, traceparent
    )


# An operator, so that it raises when a backward pass runs. torch.compile traces one in any case.
@torch.library.custom_op(
    "glm_offload::refuse_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _refuse_backward(gradient: Tensor, layer_idx: int) -> Tensor:
    raise RuntimeError(
        f"glm_offload has no backward pass, and a gradient reached offloaded layer {layer_idx}: "
        "freeze everything before it, or keep that layer local"
    )


@_forward_dense.register_fake
@_refuse_backward.register_fake
def _like_input(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _remember_layer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.layer_idx = inputs[2]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _refuse_backward(gradient, ctx.layer_idx), *[None] * (len(ctx.needs_input_grad) - 1)


_forward_dense.register_autograd(_backward, setup_context=_remember_layer)


def _is_traced(x: Tensor) -> bool:
    """Whether a tracer or a tensor subclass must see the call."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch.jit.is_tracing()
        or is_in_torch_dispatch_mode()
    )


def forward_dense(
    caller: Caller,
    layer_idx: int,
    x: Tensor,
    scope: Scope = "mlp",
    timeout: float | None = None,
    request_id: str = "",
    out: Tensor | None = None,
    traceparent: str | None = None,
) -> Tensor:
    """Goes through torch's dispatcher, which costs tens of microseconds, only when it must."""
    if not (_is_traced(x) or needs_gradient(x)):
        return caller._run(layer_idx, x, scope, timeout, request_id, out, traceparent)
    if out is not None:
        check_out(x, out)
    y = _forward_dense(x, caller._name, layer_idx, scope, timeout, request_id, traceparent)
    return y if out is None else out.copy_(y)
