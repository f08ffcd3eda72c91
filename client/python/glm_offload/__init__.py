"""Runs the MLPs of a GLM model on a glm-offload server.

y = glm_offload.Client("127.0.0.1:50051").forward_dense(0, x)
glm_offload.offload(model, "127.0.0.1:50051")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from glm_offload._errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    Error,
    InternalError,
    InvalidArgumentError,
    ModelMismatchError,
    NotFoundError,
    NotReadyError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from glm_offload._options import Route, Tls
from glm_offload._reports import CallStats, ModelInfo, Scope

# Without the names that need torch, so that `import *` does not.
__all__ = [
    "AbortedError",
    "CallStats",
    "CancelledError",
    "Client",
    "DeadlineExceededError",
    "Error",
    "Future",
    "InternalError",
    "InvalidArgumentError",
    "ModelInfo",
    "ModelMismatchError",
    "NotFoundError",
    "NotReadyError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "Route",
    "Scope",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
]

# These load gRPC or torch, so they wait for their first use: every vLLM process imports this
# package for its plugin, whether or not it offloads.
_LAZY = {
    "__version__": ("_native", "VERSION"),
    "Client": ("_client", "Client"),
    "Future": ("_futures", "Future"),
    **{name: ("_offload", name) for name in ("RemoteMLP", "from_pretrained", "offload")},
}

if TYPE_CHECKING:
    from glm_offload._client import Client
    from glm_offload._futures import Future
    from glm_offload._offload import RemoteMLP as RemoteMLP
    from glm_offload._offload import from_pretrained as from_pretrained
    from glm_offload._offload import offload as offload

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'glm_offload' has no attribute {name!r}")
        module, attribute = _LAZY[name]
        globals()[name] = value = getattr(import_module(f"glm_offload.{module}"), attribute)
        return value
