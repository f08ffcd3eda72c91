"""KServe v2, from NVIDIA's tritonclient."""

import numpy as np
import pytest
import torch
from grpc import StatusCode
from harness import Server, failure

triton = pytest.importorskip("tritonclient.grpc")
from ml_dtypes import bfloat16  # noqa: E402
from tritonclient.grpc import service_pb2, service_pb2_grpc  # noqa: E402
from tritonclient.utils import InferenceServerException  # noqa: E402

X = torch.randn(2, 3, 96)
DATATYPES = {
    "FP32": (torch.float32, np.float32),
    "FP16": (torch.float16, np.float16),
    "BF16": (torch.bfloat16, bfloat16),
}


@pytest.fixture
def client(small_server):
    with triton.InferenceServerClient(small_server.target) as client:
        yield client


def inputs(values, datatype="FP32", name="hidden_states"):
    return [triton.InferInput(name, values.shape, datatype).set_data_from_numpy(values)]


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return f"{caught.value.status().removeprefix('StatusCode.')}: {caught.value.message()}"


@pytest.mark.parametrize("datatype", DATATYPES)
@pytest.mark.parametrize("x", [X, X[0, :0], torch.randn(30000, 96)], ids=["3d", "empty", "large"])
def test_gives_the_bits_of_forward_dense(small_server, client, datatype, x):
    torch_type, numpy_type = DATATYPES[datatype]
    x = x.to(torch_type)
    sent = inputs(x.float().numpy().astype(numpy_type), datatype)
    result = client.infer("layer-2", sent, request_id="mine")
    assert (result.get_response().id, result.get_output("output").datatype) == ("mine", datatype)
    y = result.as_numpy("output").astype(np.float32)
    assert np.array_equal(y, small_server.forward(2, x).float().numpy())


def test_takes_typed_contents(small_server):
    x = torch.randn(300, 96)
    message = service_pb2.ModelInferRequest(model_name="layer-0")
    tensor = message.inputs.add(name="hidden_states", datatype="FP32", shape=x.shape)
    tensor.contents.fp32_contents.extend(x.flatten().tolist())
    infer = service_pb2_grpc.GRPCInferenceServiceStub(small_server.stub.channel).ModelInfer
    assert infer(message).raw_output_contents == [small_server.forward(0, x).numpy().tobytes()]

    tensor.datatype, tensor.shape[0] = "FP16", 600
    assert failure(infer, message) == (
        StatusCode.INVALID_ARGUMENT,
        "expected FP32 with fp32_contents, got FP16",
    )
    message.raw_input_contents.append(x.numpy().tobytes())
    assert "in one raw_input_contents" in failure(infer, message)[1]


def test_describes_each_served_layer(client):
    assert client.is_server_live() and client.is_server_ready()
    assert [client.is_model_ready(f"layer-{n}") for n in range(4)] == [True, False, True, False]
    assert client.get_server_metadata().name == "glm-offload"
    metadata, config = (
        client.get_model_metadata("layer-2"),
        client.get_model_config("layer-2").config,
    )
    assert [(t.name, t.datatype, t.shape) for t in (*metadata.inputs, *metadata.outputs)] == [
        ("hidden_states", "BF16", [-1, 96]),
        ("output", "BF16", [-1, 96]),
    ]
    assert config.input[0].dims == config.output[0].dims == [96]
    assert config.max_batch_size == 2**28 // 192
    assert refusal(client.get_model_metadata, "layer-1").startswith("NOT_FOUND")


def test_names_what_is_wrong(small_server, client):
    x = X.numpy()
    other = [triton.InferRequestedOutput("logits")]
    classes = [triton.InferRequestedOutput("output", class_count=3)]
    for model, sent, options, words in [
        ("resnet", inputs(x), {}, 'NOT_FOUND: expected a model named layer-N, got "resnet"'),
        ("layer-00", inputs(x), {}, "NOT_FOUND: expected a model"),
        ("layer-1", inputs(x), {}, "NOT_FOUND: this server loaded layers 0, 2"),
        ("layer-0", inputs(x), {"model_version": "2"}, "NOT_FOUND: expected version 1"),
        ("layer-0", inputs(x, name="x"), {}, "INVALID_ARGUMENT: expected the input hidden_states"),
        ("layer-0", inputs(x) * 2, {}, "INVALID_ARGUMENT: expected one input, got 2"),
        ("layer-0", inputs(x.astype(np.int32), "INT32"), {}, 'or FP32, got "INT32"'),
        ("layer-0", inputs(x[..., :5]), {}, "ends in the hidden size 96"),
        ("layer-0", inputs(x), {"outputs": other}, 'got "logits"'),
        ("layer-0", inputs(x), {"outputs": classes}, "got classification"),
    ]:
        assert words in refusal(client.infer, model, sent, request_id="k-1", **options)
    small_server.await_log('request_id="k-1" error="expected a model named')


def test_shares_credentials_limits_and_metrics(small_model):
    token = {"headers": {"authorization": "Bearer s3cret"}}
    with (
        Server(small_model, "--max_queue_mib=1", env={"GLM_OFFLOAD_TOKEN": "s3cret"}) as server,
        triton.InferenceServerClient(server.target) as client,
    ):
        assert client.is_server_live() and client.is_server_ready()
        for call, *arguments in [
            (client.infer, "layer-0", inputs(X.numpy())),
            (client.get_server_metadata,),
            (client.is_model_ready, "layer-0"),
            (client.get_model_metadata, "layer-0"),
            (client.get_model_config, "layer-0"),
            (client.get_inference_statistics,),
        ]:
            assert refusal(call, *arguments).startswith("UNAUTHENTICATED")
            call(*arguments, **token)
        large = inputs(np.zeros((3000, 96), np.float32))
        assert refusal(client.infer, "layer-0", large, **token).startswith("RESOURCE_EXHAUSTED")
        assert server.metric("tokens_total", layer=0) == 6
        assert server.metric("requests_total", code="UNAUTHENTICATED") == 6
        (totals,) = client.get_inference_statistics("layer-0", **token).model_stats
        assert (totals.inference_count, totals.execution_count) == (6, 1)
        assert totals.inference_stats.success.ns > totals.inference_stats.compute_infer.ns > 0
