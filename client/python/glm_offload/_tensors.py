"""Stages torch tensors."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from glm_offload._native import OutputBuffer
from glm_offload._staging import DTYPES, LARGE_OUTPUT_BYTES, Staged, unsupported_dtype, wrong_out

_DTYPES = {getattr(torch, name): number for name, number in DTYPES.items()}


def needs_gradient(x: Tensor) -> bool:
    return bool(x.requires_grad and torch.is_grad_enabled())


def refuse_cuda_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "glm_offload cannot be captured in a CUDA graph: a replay would not call the server. "
            "Capture the parts before and after it, as torch.compile(mode='reduce-overhead') does"
        )


def _check_has_values(x: Tensor) -> None:
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError("expected a dense tensor, got a sparse or nested one")
    if not (x.is_cpu or x.is_cuda):
        raise TypeError(f"expected a tensor on the CPU or a CUDA device, got one on {x.device}")
    if x.data_ptr() == 0 and x.numel() > 0:
        raise TypeError(f"expected a tensor with memory of its own, got a {type(x).__name__}")


def check_out(x: Tensor, out: object) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"expected `out` to be a torch tensor, got {type(out).__name__}")
    if out.shape != x.shape or out.dtype is not x.dtype or out.device != x.device:
        raise wrong_out(*(f"{t.dtype} {list(t.shape)} on {t.device}" for t in (x, out)))
    if needs_gradient(out):
        raise ValueError("`out` requires grad")


def _empty_like(x: Tensor) -> Tensor:
    """For a contiguous tensor on the CPU."""
    if x.nbytes < LARGE_OUTPUT_BYTES:
        return torch.empty_like(x)
    return torch.frombuffer(OutputBuffer(x.nbytes), dtype=x.dtype).view(x.shape).detach()


# A future runs these on another thread, which has none of the caller's modes, device or stream.
def _copy(destination: Tensor, source: Tensor) -> None:
    with torch.inference_mode():
        destination.copy_(source, non_blocking=True)


def _copy_to_device(destination: Tensor, source: Tensor, stream: torch.cuda.Stream) -> None:
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        _copy(destination, source)


def stage(x: Tensor, out: Tensor | None, write_directly: bool) -> Staged[Tensor]:
    dtype = _DTYPES.get(x.dtype)
    if dtype is None:
        raise unsupported_dtype(x.dtype)
    refuse_cuda_graph_capture()
    _check_has_values(x)
    if needs_gradient(x):
        raise ValueError(
            "the tensor requires grad, and glm_offload has no backward pass: "
            "detach it, or call under torch.no_grad()"
        )
    if unpack_dual(x).tangent is not None:
        raise ValueError("the tensor has a forward-mode gradient, which glm_offload cannot carry")
    if out is not None:
        check_out(x, out)
        _check_has_values(out)
        torch.autograd.graph.increment_version(out)

    copy_back: Callable[[], None] | None = None
    if x.is_cuda:
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        # torch caches pinned blocks, and reuses none before the copy back has read it.
        x = output = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
        stream = torch.cuda.current_stream(out.device)
        copy_back = functools.partial(_copy_to_device, out, output, stream)
    else:
        x = x.resolve_neg().contiguous()
        if out is None:
            out = output = _empty_like(x)
        elif write_directly and out.is_contiguous() and not out.is_neg():
            output = out
        else:
            output = _empty_like(x)
            copy_back = functools.partial(_copy, out, output)
    return Staged(
        x.shape, dtype, x.data_ptr(), output.data_ptr(), x.nbytes, (x, output), out, copy_back
    )
