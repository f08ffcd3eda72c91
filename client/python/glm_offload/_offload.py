"""Moves the MLPs of a transformers model to a server."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from glm_offload import _front_end, _same_model
from glm_offload._client import Client
from glm_offload._errors import InvalidArgumentError, NotFoundError
from glm_offload._options import integer
from glm_offload._remote_mlp import RemoteMLP as RemoteMLP
from glm_offload._remote_mlp import check_before_loading, has_experts, refuse_router_logits
from glm_offload._reports import ModelInfo
from glm_offload._stored_rows import Tensors, UnknownFormatError
from glm_offload._tensor_parallel import group_of, on_first_rank
from glm_offload._weight_sample import Sample, ServedLayer, Tolerance

Model = TypeVar("Model", bound=nn.Module)


def _served_layers(
    client: Client, wanted: list[int] | None, timeout: float | None
) -> dict[int, ModelInfo]:
    """The layers to offload, each with the description of the servers that get it."""
    if wanted == []:
        return {}
    client.wait_ready(timeout, layers=wanted or ())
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


def _numbered(layers: nn.Module) -> list[tuple[int, Any]]:
    """The decoder layers that a model still holds, each with its number in the whole model."""
    numbered = []
    for name, layer in layers.named_children():
        if hasattr(layer, "mlp"):
            # Slicing the list lowers the names, and a stage with its own cache may lower the
            # attention's layer_idx. Nothing raises either, so the highest is the original.
            claims = [getattr(part, "layer_idx", None) for part in (layer, *layer.children())]
            claims.append(int(name) if name.isdigit() else None)
            if numbers := [claim for claim in claims if isinstance(claim, int)]:
                own = layer.mlp.layer_idx if isinstance(layer.mlp, RemoteMLP) else max(numbers)
                numbered.append((own, layer))
    return numbered


def _layers_to_replace(
    config: Any, layers: nn.Module, served: dict[int, ModelInfo], all_required: bool
) -> list[tuple[int, Any]]:
    for info in served.values():
        _same_model.check_config(config, info)
    # By number, never by class: shared experts have the dense MLP's class.
    numbered = _numbered(layers)
    found = [(index, layer) for index, layer in numbered if index in served]
    held = [index for index, _ in numbered]
    missing = sorted(served.keys() - held)
    # A later stage that was renumbered throughout looks like a first stage with nothing to offload.
    may_be_renumbered = len(layers) < config.num_hidden_layers and min(held, default=0) == 0
    served_kinds = {index in info.expert_layers for index, info in served.items()}
    may_be_served = not numbered or any(
        has_experts(each.mlp) in served_kinds for _, each in numbered
    )
    if missing and (all_required or (not found and may_be_renumbered and may_be_served)):
        raise InvalidArgumentError(
            f"cannot offload the layers {missing}, because this model has the layers {held}. Pass "
            "only its own in `layers=`, and offload a pipeline stage before you renumber its layers"
        )
    for index, layer in found:
        _same_model.check_layer(config, index, layer.mlp, served[index])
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
    target: str | Iterable[str] | Client, layers: Iterable[int] | None, tolerance: Tolerance | None
) -> tuple[Client, list[int] | None]:
    if tolerance not in ("auto", None) and (isinstance(tolerance, str) or not tolerance >= 0):
        raise InvalidArgumentError(
            f"expected tolerance to be 'auto', None or a number from 0, got {tolerance!r}"
        )
    wanted = None if layers is None else [integer("a layer", layer) for layer in layers]
    return target if isinstance(target, Client) else Client(target), wanted


def _decoder_of(model: Any) -> Any:
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else None
    if not isinstance(getattr(decoder, "layers", None), nn.Module):
        raise TypeError(
            f"expected a transformers model with decoder layers, got {type(model).__name__}; "
            "in other models, put a glm_offload.RemoteMLP in each MLP's place"
        )
    return decoder


def _sample_in_memory(model: nn.Module, mlp: nn.Module, served: ServedLayer) -> Sample:
    """The rows of a model's MLP, without those that only its outputs can show."""
    if isinstance(mlp, RemoteMLP):
        earlier = {} if mlp._served is None else mlp._served.matrices | mlp._replaced
        return {name: earlier[name] for name in served.mlp if name in earlier}
    tensors = _same_model.tensors_of(mlp)
    origins = _same_model.dequantized_formats(model, mlp, tensors)
    # AWQ and GPTQ kernels reorder a loaded qweight, some without changing its shape.
    tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(".qweight")}
    return served.sample(tensors, origins, skip_unknown=True)


def _replace_mlps(
    model: Any,
    found: list[tuple[int, Any]],
    client: Client,
    group: "dist.ProcessGroup | None",
    tolerance: Tolerance | None,
    sample: Callable[[nn.Module, ServedLayer], Sample],
) -> None:
    """Checks every layer before it changes any. `sample` takes the rows of this side's MLP."""
    if any(_is_fully_sharded(layer) and list(layer.mlp.parameters()) for _, layer in found):
        raise ValueError("FSDP would keep the MLPs' weights: offload before sharding the model")
    served = on_first_rank(group, lambda: [ServedLayer.fetch(client, index) for index, _ in found])
    decoder, proxies = _decoder_of(model), []
    for (index, layer), theirs in zip(found, served, strict=True):
        proxy = RemoteMLP(client, index, group)
        with _gathered(layer):
            ours = sample(layer.mlp, theirs)
            if tolerance is not None:
                _same_model.check_weights(layer, decoder.config, ours, proxy, theirs, tolerance)
        proxy._served, proxy._replaced, proxy._tolerance = theirs, ours, tolerance
        proxy._take_names_of(layer.mlp)
        proxy._add_placeholders()
        proxies.append(proxy)
    for (_, layer), proxy in zip(found, proxies, strict=True):
        layer.mlp = proxy.train(layer.training)
    model.register_load_state_dict_pre_hook(check_before_loading)
    if "router_logits" in getattr(decoder, "can_record_outputs", ()):
        decoder.register_forward_pre_hook(refuse_router_logits, with_kwargs=True)


def offload(
    model: Model,
    target: str | Iterable[str] | Client,
    *,
    layers: Iterable[int] | None = None,
    group: "dist.ProcessGroup | None" = None,
    tolerance: Tolerance | None = "auto",
    startup_timeout: float | None = None,
) -> Model:
    """Replaces the served MLPs of a transformers model by calls, which frees their weights.

    An expert layer's MLP includes its router and its shared expert. This first checks that the
    server holds the same model, and changes nothing if that fails.

    Args:
        model: Changed in place, and returned.
        target: A gRPC target, a list of them that are shards, or a `Client` for other settings.
        layers: Only these, which must be served and in the model. By default all that are.
        group: Tensor-parallel ranks, which must all call this and run the same inputs. Only the
            first calls the server. By default, those over which transformers sharded the model.
        tolerance: The relative distance allowed between a local and a served layer. By default it
            follows from the formats that the two are stored in. `None` compares only the sizes.
        startup_timeout: Seconds to wait for servers that are loading or not yet started. By default
            the client's timeout.
    """
    client, wanted = _arguments(target, layers, tolerance)
    decoder = _decoder_of(model)
    if group is None:
        group = group_of(model)

    served = on_first_rank(group, lambda: _served_layers(client, wanted, startup_timeout))
    found = _layers_to_replace(decoder.config, decoder.layers, served, wanted is not None)
    # A peft wrapper can be taken off again, and what is inside stays offloaded.
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    _replace_mlps(base, found, client, group, tolerance, functools.partial(_sample_in_memory, base))
    return model


def from_pretrained(
    name_or_path: Any,
    target: str | Iterable[str] | Client,
    *,
    model_class: Any = None,
    layers: Iterable[int] | None = None,
    group: "dist.ProcessGroup | None" = None,
    tolerance: Tolerance | None = "auto",
    startup_timeout: float | None = None,
    **kwargs: Any,
) -> Any:
    """Loads an offloaded model, and reads only a few rows of the served MLPs' weights.

    Calls `model_class.from_pretrained(name_or_path, **kwargs)`, by default with
    `AutoModelForCausalLM`. The other arguments are those of `offload`. A folder from
    `glm-offload pull --without` loads if every layer that it leaves out is offloaded.
    """
    import transformers

    from glm_offload._checkpoint_files import mlp_tensors, sources_of

    client, wanted = _arguments(target, layers, tolerance)
    served = on_first_rank(group, lambda: _served_layers(client, wanted, startup_timeout))
    kwargs = _front_end.loading_arguments(name_or_path, served, kwargs)
    loading_thread = threading.get_ident()

    # transformers builds the model on the meta device, then reads the weights that it has a place
    # for. This takes those places away in between.
    def remove_mlps(decoder: Any, name: str, child: nn.Module | None) -> None:
        if (
            name == "layers"
            and child is not None
            and threading.get_ident() == loading_thread
            and isinstance(decoder, transformers.PreTrainedModel)
        ):
            found = _layers_to_replace(decoder.config, child, served, wanted is not None)
            for index, layer in found:
                proxy = RemoteMLP(client, index)
                proxy._take_names_of(layer.mlp)
                layer.mlp = proxy
            decoder._keys_to_ignore_on_load_unexpected = {
                *(decoder._keys_to_ignore_on_load_unexpected or ()),
                *(rf"layers\.{index}\.mlp\." for index, _ in found),
            }

    loader = model_class or transformers.AutoModelForCausalLM
    with register_module_module_registration_hook(remove_mlps):
        loaded = loader.from_pretrained(name_or_path, **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded

    @functools.cache
    def stored() -> dict[int, Tensors]:
        return mlp_tensors(sources_of(model, kwargs), served, kwargs.get("key_mapping"))

    def sample_in_checkpoint(_: nn.Module, theirs: ServedLayer) -> Sample:
        try:
            return theirs.sample(stored()[theirs.index])
        except UnknownFormatError as cause:
            if tolerance is None:
                return {}
            raise theirs.unreadable(cause) from None

    # transformers may have kept only one pipeline stage's layers.
    decoder = _decoder_of(model)
    found = _layers_to_replace(decoder.config, decoder.layers, served, all_required=False)
    group = group_of(model) if group is None else group
    _replace_mlps(model, found, client, group, tolerance, sample_in_checkpoint)
    return loaded
