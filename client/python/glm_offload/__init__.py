"""Runs the dense layers of a GLM model on a glm-offload server."""

from glm_offload._client import Client
from glm_offload._errors import Error

__all__ = ["Client", "Error"]
