"""Stages numpy arrays."""

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glm_offload._native import OutputBuffer
from glm_offload._staging import DTYPES, LARGE_OUTPUT_BYTES, Staged, unsupported_dtype, wrong_out

Array: TypeAlias = NDArray[Any]


@functools.cache
def _wire_dtype(dtype: np.dtype[Any]) -> int:
    # By name, since bfloat16 comes from the optional ml_dtypes package.
    if dtype.name not in DTYPES:
        raise unsupported_dtype(dtype)
    return DTYPES[dtype.name]


def _empty_like(x: Array) -> Array:
    memory = memoryview(OutputBuffer(x.nbytes)) if x.nbytes >= LARGE_OUTPUT_BYTES else None
    return np.ndarray(x.shape, x.dtype, memory)


def _check_out(x: Array, out: object) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"expected `out` to be a numpy array, got {type(out).__name__}")
    if out.shape != x.shape or out.dtype != x.dtype:
        raise wrong_out(f"{x.dtype} {list(x.shape)}", f"{out.dtype} {list(out.shape)}")
    if not out.flags.writeable:
        raise ValueError("`out` is read-only")


def stage(x: Array, out: Array | None, write_directly: bool) -> Staged[Array]:
    dtype = _wire_dtype(x.dtype)
    if out is not None:
        _check_out(x, out)
    if not (x.flags.c_contiguous and x.dtype.isnative):
        x = x.astype(x.dtype.newbyteorder("="), order="C")

    copy_back = None
    if out is None:
        out = output = _empty_like(x)
    elif write_directly and out.flags.c_contiguous and out.dtype.isnative:
        output = out
    else:
        output = _empty_like(x)
        copy_back = functools.partial(np.copyto, out, output)
    return Staged(
        x.shape, dtype, x.ctypes.data, output.ctypes.data, x.nbytes, (x, output), out, copy_back
    )
