"""The client."""

import functools
import logging
import math
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np

from glm_offload import _arrays, _futures, _native
from glm_offload._caller import Caller
from glm_offload._errors import DeadlineExceededError, InvalidArgumentError, NotReadyError
from glm_offload._futures import Future
from glm_offload._options import Options, Path, Route, Tls, integer, seconds, text, texts
from glm_offload._reports import ModelInfo, Scope
from glm_offload._staging import Staged
from glm_offload._tracing import current_traceparent

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T", bound="Tensor | _arrays.Array")

# The protocol's numbers.
_SCOPES: dict[Scope, int] = {"mlp": 1, "block": 2}
_SECONDS_BETWEEN_WARNINGS = 10

_logger = logging.getLogger("glm_offload")


def _is_torch(tensor: object) -> bool:
    if isinstance(tensor, np.ndarray):
        return False
    if hasattr(tensor, "__torch_function__"):
        return True
    raise TypeError(f"expected a torch tensor or a numpy array, got {type(tensor).__name__}")


def _stage(tensor: Any, out: Any, write_directly: bool) -> Staged[Any]:
    if not _is_torch(tensor):
        return _arrays.stage(tensor, out, write_directly)
    import glm_offload._tensors as tensors  # torch is optional.

    return tensors.stage(tensor, out, write_directly)


def _absolute(path: Path | None) -> bytes:
    """The file is read later, when the working directory may be another. Links stay links."""
    return os.fsencode(pathlib.Path(os.fsdecode(path)).absolute()) if path else b""


def _request(
    staged: Staged[Any],
    layer_idx: int,
    scope: Scope,
    timeout: float | None,
    request_id: str,
    traceparent: str | None = None,
) -> _native.Request:
    if scope not in _SCOPES:
        raise InvalidArgumentError(f"expected scope to be 'mlp' or 'block', got {scope!r}")
    return _native.Request(
        integer("layer_idx", layer_idx),
        _SCOPES[scope],
        None if timeout is None else seconds(timeout),
        text("request_id", request_id),
        staged.shape,
        staged.dtype,
        staged.input_address,
        staged.output_address,
        staged.size_bytes,
        current_traceparent() if traceparent is None else text("traceparent", traceparent),
    )


class Client(Caller):
    """Calls the served layers of one model. It connects on first use, and threads may share it.

    Args:
        target: Any gRPC target, such as `HOST:PORT`, `dns:///NAME:PORT`,
            `ipv4:IP:PORT,IP:PORT` or `unix:PATH`. Calls are spread over its addresses. Or a list of
            targets that are shards of one model, which are asked what layers they have.
        token: The bearer token.
        token_file: A file like the server's, in place of `token`. It is read again when it changes.
            With neither, `GLM_OFFLOAD_TOKEN_FILE` names the file, or `GLM_OFFLOAD_TOKEN` is used.
        tls: `True` to trust the system's authorities, or a `Tls`.
        routes: Layers that go elsewhere than `target`.
        timeout: Seconds for each call.
        weights_fingerprint: Only a server with these weights answers. By default, the weights of
            the first server that answers. With shards, a list of one for each.
        connections: The most that one large tensor is spread over.
        shared_memory: Whether tensors may skip the socket to servers on loopback or a Unix socket.
    """

    def __init__(
        self,
        target: str | Iterable[str],
        *,
        token: str | None = None,
        token_file: Path | None = None,
        tls: Tls | bool | None = None,
        routes: Iterable[Route] = (),
        timeout: float = 120.0,
        weights_fingerprint: str | Iterable[str] = "",
        connections: int = 8,
        shared_memory: bool = True,
    ) -> None:
        if token and token_file:
            raise InvalidArgumentError("expected `token` or `token_file`, got both")
        # A pickle names only a file that was given: the variable is its reader's to set.
        self._given_token_file = _absolute(token_file)
        if token is None and not token_file:
            token_file = os.environ.get("GLM_OFFLOAD_TOKEN_FILE")
            token = None if token_file else os.environ.get("GLM_OFFLOAD_TOKEN")
        if isinstance(tls, bool):
            tls = Tls() if tls else None
        if not isinstance(tls, Tls | None):
            raise TypeError(f"expected tls to be a Tls or a bool, got {type(tls).__name__}")
        routes = tuple(routes)
        if not all(isinstance(route, Route) for route in routes):
            raise TypeError("expected routes to be a list of Route")
        self._options = Options(
            target=texts("target", target),
            token="" if token is None else text("token", token),
            token_file=_absolute(token_file),
            tls=tls,
            routes=routes,
            timeout=seconds(timeout),
            weights_fingerprint=",".join(texts("weights_fingerprint", weights_fingerprint)),
            connections=integer("connections", connections, minimum=1),
            shared_memory=bool(shared_memory),
        )
        self._session = _native.Session(self._options)
        super().__init__(" ".join(self._options.target))

    def wait_ready(self, timeout: float | None = None, *, layers: Iterable[int] = ()) -> None:
        """Returns when every shard and route has a ready replica. Ctrl-C ends the wait.

        A fault that waiting cannot cure, such as a wrong token, is raised at once.

        Args:
            timeout: Seconds, in place of the client's. Then `NotReadyError` names each target that
                is not ready, and why.
            layers: Those that will be called, which must be served. Only their shards and routes
                are waited for.
        """
        wanted = [integer("a layer", layer) for layer in layers]
        self._wait_ready(self._options.timeout if timeout is None else timeout, wanted, _logger)

    def _wait_ready(self, timeout: float, layers: list[int], logger: logging.Logger) -> None:
        end = time.monotonic() + (left := seconds(timeout))
        pause = 3  # Soon, for whoever has mistyped a target.
        while True:
            try:
                # The last wait is not a short one, in which even a ready shard might not answer.
                return self._session.wait_ready(pause if left > 2 * pause else left, layers)
            except DeadlineExceededError as error:
                if (left := end - time.monotonic()) <= 0:
                    raise NotReadyError(f"after {timeout:g} s, {error}") from None
                logger.warning("Waiting for a server: %s", error)
            pause = _SECONDS_BETWEEN_WARNINGS

    def model_info(self, layer_idx: int | None = None) -> ModelInfo:
        """Describes the servers that get this layer, or else `target`, with all its shards."""
        layer = None if layer_idx is None else integer("layer_idx", layer_idx)
        fields = self._session.model_info(layer)
        fields["scopes"] = tuple(name for name in _SCOPES if _SCOPES[name] in fields["scopes"])
        return ModelInfo(**fields)

    def forward_dense(
        self,
        layer_idx: int,
        tensor: T,
        *,
        scope: Scope = "mlp",
        out: T | None = None,
        timeout: float | None = None,
        request_id: str = "",
        traceparent: str | None = None,
    ) -> T:
        """Runs a tensor through one layer. Other threads run meanwhile, and Ctrl-C ends the call.

        Args:
            layer_idx: The model's own layer number.
            tensor: A torch tensor or numpy array of bfloat16, float16 or float32, whose last
                dimension is the hidden size.
            scope: "mlp" for `mlp(x)`, or "block" for `x + mlp(rmsnorm(x))`.
            out: Receives the result, and may be `tensor`. After an error it may be partly written.
            timeout: Seconds, in place of the client's.
            request_id: Names the call in the server's log.
            traceparent: Its W3C trace context there. By default OpenTelemetry's current span.

        Returns:
            `out`, or a new contiguous tensor of the same kind, shape, dtype and device.
        """
        call: Callable[..., T] = Client._run
        if _is_torch(tensor):
            import glm_offload._op as op

            call = cast("Callable[..., T]", op.forward_dense)
        return call(self, layer_idx, tensor, scope, timeout, request_id, out, traceparent)

    def forward_dense_async(
        self,
        layer_idx: int,
        tensor: T,
        *,
        scope: Scope = "mlp",
        out: T | None = None,
        timeout: float | None = None,
        request_id: str = "",
        traceparent: str | None = None,
    ) -> Future[T]:
        """Starts `forward_dense`. Leave `tensor` and `out` alone until the future is done."""
        # The call outlives a cancelled future by a moment, when `out` is the caller's again.
        staged: Staged[T] = _stage(tensor, out, write_directly=False)
        request = _request(staged, layer_idx, scope, timeout, request_id, traceparent)
        return _futures.start(self._session, request, staged)

    def shared_zeros(self, shape: Iterable[int], dtype: Any) -> Any:
        """A tensor in host memory that servers on this host compute in, so that nothing is copied.

        That holds for a `forward_dense` whose `tensor` and `out` are both this tensor, or parts of
        it. After such a call ends without the server's answer, later calls refuse the tensor.

        Returns:
            A torch tensor for a torch `dtype`, and otherwise a numpy array.
        """
        sizes = [integer("a dimension", size) for size in shape]
        count = math.prod(sizes)
        if (torch := sys.modules.get("torch")) and isinstance(dtype, torch.dtype):
            # torch takes no empty buffer.
            memory = self._session.allocate_shared(max(count, 1) * dtype.itemsize)
            return torch.frombuffer(memory, dtype=dtype)[:count].view(sizes).detach()
        memory = self._session.allocate_shared(count * np.dtype(dtype).itemsize)
        return np.ndarray(sizes, dtype, memoryview(memory))

    def close(self) -> None:
        """Cancels running calls and disconnects. Dropping the last reference disconnects too."""
        self._session.close()

    def _run(
        self,
        layer_idx: int,
        x: T,
        scope: Scope,
        timeout: float | None,
        request_id: str,
        out: T | None,
        traceparent: str | None = None,
    ) -> T:
        staged: Staged[T] = _stage(x, out, write_directly=True)
        self._session.forward(_request(staged, layer_idx, scope, timeout, request_id, traceparent))
        return staged.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may end in a file, so it has no token. It keeps the path of a `token_file`."""
        return self._reduce(token=None, token_file=self._given_token_file)

    def _reduce_with_token(self) -> tuple[Any, ...]:
        return self._reduce(self._options.token, self._options.token_file)

    def _reduce(self, token: str | None, token_file: bytes) -> tuple[Any, ...]:
        """The settings, with the weights that this client has seen as the only ones allowed."""
        settings = vars(self._options).copy()
        settings.update(token=token, token_file=token_file)
        if pins := self._session.pinned_fingerprints():
            settings["weights_fingerprint"] = pins[0]
            settings["routes"] = [
                Route(route.layers, route.target, pin)
                for route, pin in zip(self._options.routes, pins[1:], strict=True)
            ]
        return functools.partial(Client, **settings), ()

    def __copy__(self) -> "Client":
        create, _ = self._reduce_with_token()
        return cast(Client, create())

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, Client._reduce_with_token)

    def __repr__(self) -> str:
        targets = self._options.target
        return f"Client({targets[0] if len(targets) == 1 else list(targets)!r})"


# multiprocessing has its own pickler, whose output goes only through a pipe to another process.
ForkingPickler.register(Client, Client._reduce_with_token)
