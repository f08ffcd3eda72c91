"""Tensors through the Python client, against plain grpcio calls to the same server."""

import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import BLOCK, DTYPES
from python_support import HIDDEN, assert_close

import glm_offload
from glm_offload._native import OutputBuffer

# Over 32 MiB, which malloc never keeps.
LARGE_ROWS = (34 << 20) // (4 * HIDDEN)

VIEWS = {
    "transposed": lambda x: x.transpose(0, 1),
    "every other row": lambda x: x[:, ::2],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand(4, -1, -1),
    "at an odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "lazily negated": lambda x: x._neg_view(),
    "one row": lambda x: x[0, 0],
    "no rows": lambda x: x[:, :0],
    "a parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
}


def test_a_call_computes_the_mlp(client, weights, x):
    gate, up, down = (
        weights[2][f"model.layers.2.mlp.{name}_proj.weight"].float()
        for name in ("gate", "up", "down")
    )
    x = x.float()
    expected = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    assert_close(client.forward_dense(2, x), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_dtypes_and_scopes(client, server, x, dtype):
    x = x.to(dtype)
    y = client.forward_dense(0, x)
    assert y.dtype == dtype and torch.equal(y, server.forward(0, x))
    assert torch.equal(client.forward_dense(0, x, scope="block"), server.forward(0, x, BLOCK))


@pytest.mark.parametrize("view", VIEWS)
def test_torch_views(client, server, x, view):
    x = VIEWS[view](x)
    before = x.clone()
    y = client.forward_dense(0, x)
    assert y.is_contiguous() and torch.equal(y, server.forward(0, before))
    assert torch.equal(x, before)


def test_results_ignore_the_default_device(client, x):
    with torch.device("meta"):
        assert client.forward_dense(0, x).is_cpu


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4"])
@pytest.mark.parametrize("view", [np.asarray, np.asfortranarray, np.flip, lambda a: a[:0]])
def test_numpy_dtypes_and_layouts(client, server, x, dtype, view):
    array = view(x.float().numpy().astype(dtype))
    array.flags.writeable = False
    plain = np.array(array, array.dtype.newbyteorder("="), order="C")
    y = client.forward_dense(np.int64(0), array)
    assert y.flags.c_contiguous and y.flags.writeable
    np.testing.assert_array_equal(
        y, server.forward(0, torch.from_numpy(plain)).numpy(), strict=True
    )


def test_numpy_bfloat16(client, server, x):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    y = client.forward_dense(0, x.float().numpy().astype(bfloat16))
    assert y.dtype == bfloat16
    np.testing.assert_array_equal(y.astype("f4"), server.forward(0, x).float().numpy())


@pytest.mark.parametrize("kind", [torch.clone, lambda x: x.numpy().copy()], ids=["torch", "numpy"])
@pytest.mark.parametrize("wait", [False, True], ids=["blocking", "future"])
def test_out_takes_the_result(client, server, x, kind, wait):
    x = x.float()
    source, wide = kind(x), kind(torch.zeros(3, 5, 2 * HIDDEN))
    for out in [kind(torch.zeros_like(x)), wide[..., ::2], source]:
        if wait:
            assert client.forward_dense_async(0, source, out=out).result() is out
        else:
            assert client.forward_dense(0, source, out=out) is out
        assert torch.equal(torch.as_tensor(out), server.forward(0, x))
    assert not wide[..., 1::2].any()


def test_autograd_notices_that_out_was_overwritten(client, x):
    weight = torch.ones_like(x, requires_grad=True)
    loss = (weight * x).sum()
    client.forward_dense(0, x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(client, server, x):
    with torch.inference_mode():
        out = torch.empty_like(x)
        assert torch.equal(client.forward_dense_async(0, x, out=out).result(), server.forward(0, x))
        assert torch.equal(client.forward_dense(2, x, out=out), server.forward(2, x))


BAD_CALLS = {
    "a list": (
        lambda x: dict(tensor=x.tolist()),
        TypeError,
        "torch tensor or a numpy array, got list",
    ),
    "float64": (lambda x: dict(tensor=x.double()), TypeError, "float32, got torch.float64"),
    "numpy integers": (lambda x: dict(tensor=np.ones(HIDDEN, "u2")), TypeError, "got uint16"),
    "meta": (lambda x: dict(tensor=x.to("meta")), TypeError, "got one on meta"),
    "sparse": (lambda x: dict(tensor=x.to_sparse()), TypeError, "dense tensor"),
    "a scalar": (lambda x: dict(tensor=x[0, 0, 0]), ValueError, "shape"),
    "too narrow": (lambda x: dict(tensor=x[..., :7]), ValueError, f"{HIDDEN}.*7"),
    "a layer by name": (lambda x: dict(layer_idx="0"), TypeError, "layer_idx to be an integer"),
    "a negative layer": (lambda x: dict(layer_idx=-1), ValueError, "got -1"),
    "a huge layer": (lambda x: dict(layer_idx=2**32), ValueError, "got 4294967296"),
    "a layer of experts": (lambda x: dict(layer_idx=3), glm_offload.NotFoundError, "expert layer"),
    "a layer not loaded": (lambda x: dict(layer_idx=1), glm_offload.NotFoundError, "layer"),
    "a scope": (lambda x: dict(scope="MLP"), ValueError, "'mlp' or 'block', got 'MLP'"),
    "no time": (lambda x: dict(timeout=float("nan")), ValueError, "timeout above 0"),
    "overflow": (lambda x: dict(tensor=x.half() * 1e4), OverflowError, "(?i)f(loat|p)?16"),
    "out of numpy": (lambda x: dict(out=x.float().numpy()), TypeError, "torch tensor, got ndarray"),
    "out of torch": (lambda x: dict(tensor=x.float().numpy(), out=x), TypeError, "numpy array"),
    "out too small": (lambda x: dict(out=x[1:].clone()), ValueError, r"\[3, 5, 64\].*\[2, 5, 64\]"),
    "out of a dtype": (lambda x: dict(out=x.half()), ValueError, "bfloat16.*float16"),
    "out overlapping": (lambda x: dict(tensor=x[:2], out=x[1:]), ValueError, "overlap"),
    "out with grad": (lambda x: dict(out=x.clone().requires_grad_()), ValueError, "requires grad"),
    "out read-only": (
        lambda x: dict(tensor=np.ones(HIDDEN, "f4"), out=np.frombuffer(bytes(4 * HIDDEN), "f4")),
        ValueError,
        "read-only",
    ),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_names_the_cause(client, server, x, case):
    change, error, message = BAD_CALLS[case]
    with pytest.raises(error, match=message):
        client.forward_dense(**dict(layer_idx=0, tensor=x) | change(x))
    assert torch.equal(client.forward_dense(0, x), server.forward(0, x))


def test_a_tensor_whose_storage_was_freed_is_refused(client, x):
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="memory of its own"):
        client.forward_dense(0, freed)


def test_threads_share_a_client(client, server, x):
    inputs = [x * scale for scale in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda rows: client.forward_dense(0, rows), inputs))
    assert torch.equal(torch.stack(results), server.forward(0, torch.stack(inputs)))


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_a_large_result_keeps_its_memory_while_a_view_lives(client, server, kind):
    x = torch.randn(LARGE_ROWS // 4, HIDDEN)
    tail = client.forward_dense(0, kind(x))[-9:]
    other = client.forward_dense(2, kind(x))
    assert torch.equal(torch.as_tensor(tail), server.forward(0, x[-9:]))
    assert torch.equal(torch.as_tensor(other), server.forward(2, x))


def test_a_large_result_reuses_the_pages_of_a_freed_one():
    def faults_to_fill():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.frombuffer(OutputBuffer(4 * HIDDEN * LARGE_ROWS), "u1").fill(1)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    faults_to_fill()
    assert faults_to_fill() < 17  # Even on huge pages, fresh memory would take this many.


def test_model_info_has_every_field_of_the_protocol(client, server):
    expected = server.info()
    actual = vars(client.model_info()).copy()
    assert actual.pop("scopes") == ("mlp", "block")
    assert actual == {
        name: tuple(value) if hasattr(value := getattr(expected, name), "append") else value
        for name in expected.DESCRIPTOR.fields_by_name
        if name != "scopes"
    }
