"""The most that a GPU can read and multiply."""

import torch
import triton
import triton.language as tl
from gpu_peers import device_microseconds
from host_check import SHRINK
from turns import Results


@triton.jit
def sum_blocks(values: tl.tensor, sums: tl.tensor, size: tl.constexpr) -> None:
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(values + block * size + tl.arange(0, size))))


def measure_limits(device: str) -> Results:
    """Bytes and floating-point operations a microsecond. A CPU needs TRITON_INTERPRET=1."""
    block, side = 8192, 8192 // SHRINK
    values = torch.randn(max(block, (1 << 30) // SHRINK**3), device=device)
    copy = torch.empty_like(values)
    read = sum_blocks[(len(values) // block,)]
    a, b = torch.randn(2, side, side, device=device, dtype=torch.bfloat16)
    name = torch.cuda.get_device_name() if device == "cuda" else "The CPU"
    return {
        "name": f"{name}, PyTorch {torch.__version__}",
        "reading": values.nbytes / device_microseconds(lambda _: read(values, copy, block), device),
        "copying": 2 * values.nbytes / device_microseconds(lambda _: copy.copy_(values), device),
        "flops": 2 * side**3 / device_microseconds(lambda _: a @ b.T, device),
    }


def reading_time(limits: Results, size: float) -> float:
    return float(size / max(limits["reading"], limits["copying"]))


def roofline(limits: Results, size: float, flops: float) -> float:
    """The longer of reading `size` bytes once and doing the arithmetic, in microseconds."""
    return max(reading_time(limits, size), float(flops / limits["flops"]))


def print_limits(limits: Results) -> None:
    if limits:
        print(
            f"\n{limits['name']}: reads {limits['reading'] / 1e6:.2f} TB/s, copies "
            f"{limits['copying'] / 1e6:.2f} TB/s, multiplies bf16 at "
            f"{limits['flops'] / 1e6:.0f} TFLOP/s"
        )
