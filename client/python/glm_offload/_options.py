"""A client's settings, checked and in the types that the native client takes."""

import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import SupportsIndex

from glm_offload._errors import InvalidArgumentError

Path = str | os.PathLike[str]


def integer(name: str, value: SupportsIndex, minimum: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"expected {name} to be an integer, got {type(value).__name__}") from None
    if not minimum <= number < 2**31:
        raise InvalidArgumentError(f"expected {name} from {minimum} to 2**31 - 1, got {number}")
    return number


def seconds(timeout: float) -> float:
    if not timeout > 0:
        raise InvalidArgumentError(f"expected a timeout above 0 seconds, got {timeout}")
    return float(timeout)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected {name} to be a str, got {type(value).__name__}")
    return value


def texts(name: str, value: object) -> tuple[str, ...]:
    values = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if wrong := [each for each in values if not isinstance(each, str)]:
        raise TypeError(
            f"expected {name} to be a str or a list of them, got {type(wrong[0]).__name__}"
        )
    if not values:
        raise InvalidArgumentError(f"expected at least one {name}, got an empty list")
    return tuple(map(str, values))


class Tls:
    """Encrypts the connection. The files are PEM.

    Without `ca_file` the system's authorities are trusted. `cert_file` and `key_file` identify
    the caller, for mutual TLS. `server_name` replaces the target's host in the certificate check.
    """

    def __init__(
        self, ca_file: Path = "", cert_file: Path = "", key_file: Path = "", server_name: str = ""
    ) -> None:
        self.ca_file = os.fsencode(ca_file)
        self.cert_file = os.fsencode(cert_file)
        self.key_file = os.fsencode(key_file)
        self.server_name = text("server_name", server_name)


class Route:
    """Sends these layers to `target` instead of the client's own."""

    def __init__(self, layers: Iterable[int], target: str, weights_fingerprint: str = "") -> None:
        self.layers = tuple(integer("a route's layer", layer) for layer in layers)
        self.target = text("target", target)
        self.weights_fingerprint = text("weights_fingerprint", weights_fingerprint)


@dataclass(frozen=True)
class Options:
    target: tuple[str, ...]
    token: str = field(repr=False)
    token_file: bytes
    tls: Tls | None
    routes: tuple[Route, ...]
    timeout: float
    weights_fingerprint: str
    connections: int
    shared_memory: bool
