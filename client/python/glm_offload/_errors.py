"""One exception for each cause. Most are also the built-in exception that fits."""

from typing import ClassVar


class Error(Exception):
    """A call failed. `code` is the name of its gRPC status."""

    code: ClassVar[str] = "UNKNOWN"


class CancelledError(Error):
    """The client was closed during the call, or the server cancelled it."""

    code = "CANCELLED"


class InvalidArgumentError(Error, ValueError):
    """The tensor, layer or scope does not fit the model, or an option is malformed."""

    code = "INVALID_ARGUMENT"


class DeadlineExceededError(Error, TimeoutError):
    """No answer came within the timeout."""

    code = "DEADLINE_EXCEEDED"


class NotFoundError(Error, LookupError):
    """The server did not load this layer."""

    code = "NOT_FOUND"


class PermissionDeniedError(Error):
    """The caller may not do this."""

    code = "PERMISSION_DENIED"


class ResourceExhaustedError(Error):
    """The server's queue is full, or memory ran out."""

    code = "RESOURCE_EXHAUSTED"


class ModelMismatchError(Error):
    """The server holds other weights than the caller expects."""

    code = "FAILED_PRECONDITION"


class AbortedError(Error):
    """A tensor from `shared_zeros` must be replaced, since a call on it got no answer."""

    code = "ABORTED"


class OutOfRangeError(Error, OverflowError):
    """A finite result does not fit float16."""

    code = "OUT_OF_RANGE"


class UnimplementedError(Error):
    """The target speaks gRPC, but is not this service."""

    code = "UNIMPLEMENTED"


class InternalError(Error):
    """The server's reply is malformed."""

    code = "INTERNAL"


class UnavailableError(Error, ConnectionError):
    """No server can be reached, or it is loading, stopping or broken."""

    code = "UNAVAILABLE"


class UnauthenticatedError(Error):
    """The token is missing or wrong."""

    code = "UNAUTHENTICATED"


class NotReadyError(DeadlineExceededError, UnavailableError):
    """A shard still had no ready replica at the end of a wait for it."""


_BY_CODE = {error.code: error for error in Error.__subclasses__()}
for _error in (Error, NotReadyError, *_BY_CODE.values()):
    _error.__module__ = "glm_offload"  # Tracebacks then show the name to catch.


def from_status(code: str, message: bytes) -> Error:
    text = message.decode(errors="replace")
    return _BY_CODE[code](text) if code in _BY_CODE else Error(f"{code}: {text}")
