from collections.abc import Sequence
from typing import Any

from glm_offload._futures import Future
from glm_offload._options import Options

VERSION: str

class OutputBuffer:
    def __init__(self, size_bytes: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Request:
    def __init__(
        self,
        layer: int,
        scope: int,
        timeout: float | None,
        request_id: str,
        shape: Sequence[int],
        dtype: int,
        input_address: int,
        output_address: int,
        size_bytes: int,
        /,
    ) -> None: ...

class AsyncCall:
    def cancel(self) -> None: ...
    def result(self) -> dict[str, Any]: ...

class Session:
    def __init__(self, options: Options, /) -> None: ...
    def model_info(self, layer: int | None, /) -> dict[str, Any]: ...
    def forward(self, request: Request, /) -> None: ...
    def start(self, request: Request, call: AsyncCall, future: Future[Any], /) -> None: ...
    def close(self) -> None: ...

def next_finished() -> Future[Any] | None: ...
def end_async_calls() -> None: ...
