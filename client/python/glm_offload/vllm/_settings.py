"""The plugin's settings. vLLM logs its config, so credentials come only from the environment."""

import os
from dataclasses import dataclass, fields
from typing import Any, Self

from glm_offload._errors import InvalidArgumentError
from glm_offload._options import Tls
from glm_offload.vllm import KEY


def _expect(is_right: bool, name: str, kind: str, value: object) -> None:
    if not is_right:
        raise InvalidArgumentError(f"expected {KEY}'s {name} to be {kind}, got {value!r}")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _texts(name: str, value: Any) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [value]
    is_right = bool(texts) and all(isinstance(each, str) and each for each in texts)
    _expect(is_right, name, "a string or a list of strings", value)
    return texts


@dataclass
class Settings:
    """The object under `KEY`."""

    target: list[str]
    layers: list[int] | None = None
    weights_fingerprint: list[str] | None = None
    tolerance: Any = "auto"
    # Below the 300 seconds that vLLM gives a step, so that the error names the server.
    timeout: float = 240
    # Below the 30 minutes that a rank waits for the others.
    startup_timeout: float = 1500

    @classmethod
    def parse(cls, given: object) -> Self:
        if not isinstance(given, dict):
            raise InvalidArgumentError(
                f'expected {KEY} to be an object, such as {{"target": "HOST:50051"}}'
            )
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InvalidArgumentError(
                f"{KEY} has the settings {names}, and not {unknown}. The token and TLS come from "
                "GLM_OFFLOAD_TOKEN and GLM_OFFLOAD_TLS, because vLLM logs its config"
            )
        chosen: dict[str, Any] = {"target": os.environ.get("GLM_OFFLOAD_TARGET"), **given}
        if not chosen["target"]:
            raise InvalidArgumentError(f"{KEY} needs a target, or the variable GLM_OFFLOAD_TARGET")
        return cls(**chosen)

    def __post_init__(self) -> None:
        self.target = _texts("target", self.target)
        if (pins := self.weights_fingerprint) is not None:
            self.weights_fingerprint = _texts("weights_fingerprint", pins)
        if (layers := self.layers) is not None:
            is_list = isinstance(layers, list | tuple | range) and len(layers) > 0
            is_right = is_list and all(type(layer) is int and layer >= 0 for layer in layers)
            _expect(is_right, "layers", "a list of layer numbers", layers)
            self.layers = sorted(set(layers))
        limit = self.tolerance
        is_right = limit in ("auto", None) or (_is_number(limit) and limit >= 0)
        _expect(is_right, "tolerance", '"auto", null or a number from 0', limit)
        for name in ("timeout", "startup_timeout"):
            seconds = getattr(self, name)
            _expect(_is_number(seconds) and seconds > 0, name, "seconds above 0", seconds)


def tls() -> Tls | None:
    """As with the command line's flags, any of the variables turns it on."""
    names = ("CA_FILE", "CERT_FILE", "KEY_FILE", "SERVER_NAME")
    values = [os.environ.get(f"GLM_OFFLOAD_TLS_{name}", "") for name in names]
    switch = os.environ.get("GLM_OFFLOAD_TLS", "")
    if switch not in ("", "0", "1"):
        raise InvalidArgumentError(f"expected GLM_OFFLOAD_TLS to be 0 or 1, got {switch!r}")
    return Tls(*values) if switch == "1" or any(values) else None
