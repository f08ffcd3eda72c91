"""Moves the dense MLPs of a transformers model to a server."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from glm_offload import _op, _same_model
from glm_offload._caller import Caller
from glm_offload._client import Client
from glm_offload._errors import NotFoundError
from glm_offload._options import integer
from glm_offload._reports import ModelInfo, Scope
from glm_offload._tensor_parallel import GroupCaller, group_of, on_first_rank

Model = TypeVar("Model", bound=nn.Module)

# Rounding to bfloat16 on both sides gives about a third of this.
_TOLERANCE = 0.02


class RemoteMLP(nn.Module):
    """Stands in for one dense MLP, and has no weights.

    With `group`, whose ranks must all pass the same input, only its first rank calls the server.
    """

    def __init__(
        self, client: Client, layer_idx: int, group: "dist.ProcessGroup | None" = None
    ) -> None:
        super().__init__()
        self.client = client
        self.layer_idx = integer("layer_idx", layer_idx)
        self._caller: Caller = client if group is None else GroupCaller(client, group)

    def forward(self, hidden_states: Tensor, scope: Scope = "mlp") -> Tensor:
        return _op.forward_dense(self._caller, self.layer_idx, hidden_states, scope)

    def extra_repr(self) -> str:
        return f"layer {self.layer_idx} on {self._caller!r}"

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Accepts the weights of the MLP that this replaced, so a whole checkpoint still loads."""


def _served_layers(client: Client, wanted: list[int] | None) -> dict[int, ModelInfo]:
    """The layers to offload, each with the description of the servers that get it."""
    if wanted is None:
        routed = (layer for route in client._options.routes for layer in route.layers)
        wanted = sorted({*client.model_info().served_layers, *routed})
    served = {index: client.model_info(index) for index in wanted}
    for index, info in served.items():
        if index not in info.served_layers:
            raise NotFoundError(
                f"the server for layer {index} has only the layers {list(info.served_layers)}"
            )
    return served


def _layers_to_replace(
    config: Any, layers: nn.Module, served: dict[int, ModelInfo]
) -> dict[int, Any]:
    for info in served.values():
        _same_model.check_config(config, info)
    # By number, never by class: shared experts have the dense MLP's class. A pipeline stage holds
    # only some of the layers.
    found = {
        int(name): layer
        for name, layer in layers.named_children()
        if int(name) in served and hasattr(layer, "mlp")
    }
    for index, layer in found.items():
        _same_model.check_dense(index, layer.mlp, served[index])
    return found


def _is_fully_sharded(layer: nn.Module) -> bool:
    return hasattr(layer, "unshard")


@contextlib.contextmanager
def _gathered(layer: Any) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        if _is_fully_sharded(layer):
            layer.unshard()
            cleanup.callback(layer.reshard)
        yield


def _arguments(
    target: str | Client, layers: Iterable[int] | None
) -> tuple[Client, list[int] | None]:
    wanted = None if layers is None else [integer("a layer", layer) for layer in layers]
    return target if isinstance(target, Client) else Client(target), wanted


def offload(
    model: Model,
    target: str | Client,
    *,
    layers: Iterable[int] | None = None,
    group: "dist.ProcessGroup | None" = None,
    tolerance: float | None = _TOLERANCE,
) -> Model:
    """Replaces the served dense MLPs of a transformers model by calls, which frees their weights.

    It first checks that the server holds the same model, and changes nothing if that fails.

    Args:
        model: Changed in place, and returned.
        target: A gRPC target, or a `Client` for other settings.
        layers: Only these, which must be served. By default all that are.
        group: Tensor-parallel ranks, which must all call this and run the same inputs. Only the
            first calls the server. By default, those over which transformers sharded the model.
        tolerance: The relative distance allowed between a local and a served layer's outputs.
            `None` compares only the sizes.
    """
    client, wanted = _arguments(target, layers)
    decoder: Any = model.get_decoder() if hasattr(model, "get_decoder") else None
    if not isinstance(getattr(decoder, "layers", None), nn.Module):
        raise TypeError(
            f"expected a transformers model with decoder layers, got {type(model).__name__}; "
            "in other models, put a glm_offload.RemoteMLP in each MLP's place"
        )
    if group is None:
        group = group_of(model)

    served = on_first_rank(group, lambda: _served_layers(client, wanted))
    found = _layers_to_replace(decoder.config, decoder.layers, served)
    if any(_is_fully_sharded(layer) and list(layer.mlp.parameters()) for layer in found.values()):
        raise ValueError("FSDP would keep the MLPs' weights: offload before sharding the model")
    proxies = {index: RemoteMLP(client, index, group) for index in found}
    if tolerance is not None:
        for index, layer in found.items():
            with _gathered(layer):
                _same_model.check_weights(index, layer, proxies[index], served[index], tolerance)
    for index, layer in found.items():
        layer.mlp = proxies[index].train(layer.training)
    return model


def from_pretrained(
    name_or_path: Any,
    target: str | Client,
    *,
    model_class: Any = None,
    layers: Iterable[int] | None = None,
    group: "dist.ProcessGroup | None" = None,
    tolerance: float | None = _TOLERANCE,
    **kwargs: Any,
) -> Any:
    """Loads an offloaded model without reading or allocating the served MLPs' weights.

    Calls `model_class.from_pretrained(name_or_path, **kwargs)`, by default with
    `AutoModelForCausalLM`. The other arguments are those of `offload`.
    """
    import transformers

    client, wanted = _arguments(target, layers)
    served = on_first_rank(group, lambda: _served_layers(client, wanted))
    loading_thread = threading.get_ident()

    # transformers builds the model on the meta device, then reads the weights that it has a place
    # for. This takes those places away in between.
    def replace_mlps(decoder: Any, name: str, child: nn.Module | None) -> None:
        if (
            name == "layers"
            and child is not None
            and threading.get_ident() == loading_thread
            and isinstance(decoder, transformers.PreTrainedModel)
        ):
            found = _layers_to_replace(decoder.config, child, served)
            for index, layer in found.items():
                layer.mlp = RemoteMLP(client, index)
            decoder._keys_to_ignore_on_load_unexpected = {
                *(decoder._keys_to_ignore_on_load_unexpected or ()),
                *(rf"layers\.{index}\.mlp\." for index in found),
            }

    loader = model_class or transformers.AutoModelForCausalLM
    with register_module_module_registration_hook(replace_mlps):
        loaded = loader.from_pretrained(name_or_path, **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    offload(model, client, layers=served, group=group, tolerance=tolerance)
    return loaded
