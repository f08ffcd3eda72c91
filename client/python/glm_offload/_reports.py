"""What a server says about itself and about a call."""

from dataclasses import dataclass
from typing import Literal

Scope = Literal["mlp", "block"]


@dataclass(frozen=True)
class ModelInfo:
    """The fields of the protocol's message of this name."""

    model: str
    model_type: str
    synthetic: bool
    hidden_size: int
    intermediate_size: int
    num_layers: int
    dense_layers: tuple[int, ...]
    served_layers: tuple[int, ...]
    scopes: tuple[Scope, ...]
    weights_fingerprint: str
    weight_format: str
    weight_bytes: int
    device: str
    device_name: str
    batch_invariant: bool
    max_request_bytes: int
    max_queue_bytes: int
    max_batch_tokens: int
    server_version: str
    expert_layers: tuple[int, ...]
    num_experts: int
    experts_per_token: int
    expert_intermediate_size: int
    shared_expert_intermediate_size: int
    max_expert_batch_tokens: int
    expert_groups: int
    expert_groups_per_token: int
    normalize_expert_weights: bool
    routed_scaling_factor: float
    swiglu_limit: float
    int8_activations: bool
    embedding_sample: tuple[float, ...] = ()
    norm_epsilon: float = 0.0


@dataclass(frozen=True)
class CallStats:
    """For a tensor that travelled in chunks, the largest of each."""

    queue_seconds: float
    compute_seconds: float
    batch_tokens: int
    shared_memory: bool
    direct: bool = False
