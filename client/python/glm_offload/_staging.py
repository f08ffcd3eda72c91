"""A call's tensors as the native client takes them, whichever library they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# The protocol's numbers.
DTYPES = {"bfloat16": 1, "float16": 2, "float32": 3}

# From this size up, results live in an OutputBuffer. malloc reuses smaller blocks by itself.
LARGE_OUTPUT_BYTES = 8 << 20


@dataclass(slots=True)
class Staged(Generic[T]):
    """Contiguous host memory for the input and the output, valid while this object lives."""

    shape: Sequence[int]
    dtype: int
    input_address: int
    output_address: int
    size_bytes: int
    owners: tuple[object, object]
    result: T
    # Moves the output into `result`, if the call cannot write there directly.
    copy_back: Callable[[], object] | None

    def finish(self) -> T:
        if self.copy_back is not None:
            self.copy_back()
        return self.result


def unsupported_dtype(dtype: object) -> TypeError:
    return TypeError(f"expected one of {', '.join(DTYPES)}, got {dtype}")


def wrong_out(expected: str, given: str) -> ValueError:
    return ValueError(f"expected `out` to be like the input, {expected}, got {given}")
