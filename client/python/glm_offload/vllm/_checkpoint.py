"""Keeps the offloaded MLPs' tensors from vLLM's loader, and compares them with the server's."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.utils.torch_utils import set_default_torch_dtype

from glm_offload import _same_model
from glm_offload._checkpoint_files import locate, mlp_tensors
from glm_offload._errors import ModelMismatchError
from glm_offload._reports import Scope
from glm_offload._stored_rows import Tensors, UnknownFormatError
from glm_offload._weight_sample import Sample, ServedLayer
from glm_offload.vllm._servers import patiently
from glm_offload.vllm._settings import Settings

Weights = Iterable[tuple[str, Tensor]]


def _norms_alone(layer: nn.Module, config: Any) -> nn.Module:
    """A decoder layer's norms in plain torch, since vLLM's kernels take only the model's dtype."""
    plain = nn.Module()
    plain.mlp = nn.Identity()
    epsilon = getattr(config, "rms_norm_eps", None) or config.layernorm_epsilon
    for name in _same_model.NORMS.values():
        if hasattr(layer, name):
            norm = nn.RMSNorm(config.hidden_size, epsilon, device="cpu")
            norm.weight.data = getattr(layer, name).weight.detach().cpu()
            plain.add_module(name, norm.float())
    return plain


class CheckedLoading:
    """Takes the place of a model's `load_weights`.

    Args:
        model: Has RemoteMLPs in `layers`, its decoder layers on this rank by their numbers.
        offloaded: The offloaded layers of all ranks.
        find_files: Gives the checkpoint's files.
    """

    def __init__(
        self,
        model: Any,
        config: Any,
        layers: Mapping[int, Any],
        offloaded: Iterable[int],
        settings: Settings,
        find_files: Callable[[], list[str]],
    ) -> None:
        self._load = model.load_weights
        self._is_unused = getattr(model, "is_unused_checkpoint_weight", lambda key: False)
        self._config, self._settings, self._find_files = config, settings, find_files
        self._offloaded = frozenset(offloaded)
        # The other tensor-parallel ranks have the same files and no dealings with the server.
        self._layers = {
            index: layer
            for index, layer in layers.items()
            if layer.mlp.calls_server and settings.tolerance is not None
        }
        self._has_loaded = False

    def is_unused(self, key: str) -> bool:
        """vLLM skips a file that has nothing else. A later load must show every tensor."""
        place = locate(key)
        is_offloaded = place is not None and place[0] in self._offloaded
        return (is_offloaded and not self._has_loaded) or bool(self._is_unused(key))

    def __call__(self, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        if self._has_loaded:
            return self._load(self._checking(weights), *args, **kwargs)
        samples = self._sample_files()
        loaded = self._load(self._dropping(weights, lambda *_: None), *args, **kwargs)
        for served, ours in samples:
            self._check_layer(served, ours)
        self._has_loaded = True
        return loaded

    def _dropping(self, weights: Weights, drop: Callable[[int, str, Tensor], None]) -> Weights:
        for weight in weights:
            place = locate(weight[0])
            if place is not None and place[0] in self._offloaded:
                drop(*place, weight[1])
            else:
                yield weight

    def _checking(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """For weights that are loaded into a running engine, which may come from anywhere."""
        offered: dict[int, dict[str, Tensor]] = {}

        def keep(index: int, name: str, tensor: Tensor) -> None:
            if index in self._layers:
                offered.setdefault(index, {})[name] = tensor

        yield from self._dropping(weights, keep)
        for index, tensors in offered.items():
            served, ours = self._sample(index, tensors)
            served.check_rows(ours, self._settings.tolerance)

    def _sample(self, index: int, tensors: Tensors) -> tuple[ServedLayer, Sample]:
        client = self._layers[index].mlp.shard.client
        fetch = functools.partial(ServedLayer.fetch, client, index)
        served = patiently(client, index, self._settings.startup_timeout, fetch)
        try:
            return served, served.sample(tensors)
        except UnknownFormatError as cause:
            raise _incomparable(index, str(cause)) from None

    def _sample_files(self) -> list[tuple[ServedLayer, Sample]]:
        """Before the loading, so that a wrong server is refused at once."""
        if not self._layers:
            return []
        stored = mlp_tensors(self._find_files(), self._layers)
        samples = [self._sample(index, tensors) for index, tensors in stored.items()]
        for served, ours in samples:
            if missing := [name for name in served.mlp if name not in ours]:
                raise _incomparable(served.index, f"the checkpoint has no {missing[0]} for it")
            _same_model.refuse_synthetic(served.info)
            served.check_rows(ours, self._settings.tolerance)
        return samples

    def _check_layer(self, served: ServedLayer, ours: Sample) -> None:
        layer = self._layers[served.index]
        client = layer.mlp.shard.client

        def remote(x: Tensor, scope: Scope) -> Tensor:
            call = functools.partial(client.forward_dense, served.index, x, scope=scope)
            return patiently(client, served.index, self._settings.startup_timeout, call)

        with set_default_torch_dtype(torch.float32):
            norms = _norms_alone(layer, self._config)
            tolerance = self._settings.tolerance
            _same_model.check_weights(norms, self._config, ours, remote, served, tolerance)


def _incomparable(index: int, cause: str) -> ModelMismatchError:
    return ModelMismatchError(
        f"the weights of layer {index}'s MLP cannot be compared with the server's, because "
        f'{cause}. Give vLLM the checkpoint that the server has, or set "tolerance": null if you '
        "know that they are the same"
    )
