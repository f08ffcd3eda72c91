"""CUDA tensors and CUDA graphs on the caller's side. The server may be on any device."""

import os
import sys
import textwrap

import pytest
import torch
from harness import DTYPES
from python_support import HIDDEN, TOKEN_IDS, assert_close, load, run, small_glm

import glm_offload

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() and not os.environ.get("GLM_OFFLOAD_REQUIRE_GPU"),
    reason="needs a GPU",
)


def delayed(x):
    """A copy of x that the current stream writes only after some 50 ms."""
    late = torch.zeros_like(x)
    torch.cuda._sleep(100_000_000)
    return late.copy_(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cuda_tensor_gives_a_cuda_tensor(client, server, x, dtype):
    x = x.to("cuda", dtype)
    for rows in [x, x.transpose(0, 1), x[:0], x.repeat(5000, 1, 1)]:
        y = client.forward_dense(0, rows)
        assert y.device == x.device and y.is_contiguous()
        assert torch.equal(y.cpu(), server.forward(0, rows))


def test_out_on_the_device(client, server, x):
    source = x.cuda()
    for out in [source.new_zeros(5, 3, HIDDEN).transpose(0, 1), source]:
        assert client.forward_dense(0, source, out=out) is out
        assert torch.equal(out.cpu(), server.forward(0, x))
    with pytest.raises(ValueError, match="on cuda:0, got .* on cpu"):
        client.forward_dense(0, source, out=x)


@pytest.mark.parametrize("future", [False, True])
def test_copies_are_ordered_on_the_callers_stream(client, server, x, future):
    source = x.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        rows = delayed(source)
        y = (
            client.forward_dense_async(0, rows).result()
            if future
            else client.forward_dense(0, rows)
        )
        assert torch.equal(y.cpu(), server.forward(0, x))


def test_pinned_memory_is_not_reused_while_the_copy_back_waits(gate, server, x):
    client, first, second = glm_offload.Client(gate.target), x.cuda(), -x.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        future = client.forward_dense_async(0, first)
        torch.cuda._sleep(1_000_000_000)
    gate.open()
    results = [future.result(), client.forward_dense(0, second)]
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(results).cpu(), server.forward(0, torch.stack([x, -x])))


def test_calls_on_the_cpu_leave_cuda_alone(server):
    code = f"""
    import sys, torch, glm_offload
    client, x = glm_offload.Client(sys.argv[1]), torch.ones(2, {HIDDEN})
    client.forward_dense_async(0, client.forward_dense(0, x), out=x).result()
    print(torch.cuda.is_initialized())
    """
    assert run(sys.executable, "-c", textwrap.dedent(code), server.target) == "False\n"


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("place", [torch.Tensor.cuda, torch.Tensor.pin_memory])
@pytest.mark.parametrize("way", ["direct", "future", "operator"])
def test_capture_is_refused(client, server, x, place, way):
    rows = place(x).requires_grad_(way == "operator")
    call = client.forward_dense_async if way == "future" else client.forward_dense
    with (
        pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        call(0, rows)
    assert torch.equal(client.forward_dense(0, rows).cpu(), server.forward(0, x))


@torch.no_grad()
def test_reduce_overhead_replays_graphs_around_the_call(client, server, x):
    compiled = torch.compile(
        lambda x: client.forward_dense(0, x * 2) * 4, mode="reduce-overhead", fullgraph=True
    )
    for step in range(5):  # The first warms up, the second records, and the others replay.
        rows = x + step
        assert torch.equal(compiled(rows.cuda()).cpu(), server.forward(0, rows * 2) * 4)


@torch.no_grad()
def test_a_model_on_the_gpu_matches_and_frees_its_memory(glm_folder, glm_server):
    model = load(glm_folder).cuda()
    expected = model(TOKEN_IDS.cuda()).logits
    dense_bytes = sum(w.nbytes for layer in model.model.layers[:2] for w in layer.mlp.parameters())
    before = torch.cuda.memory_allocated()
    glm_offload.offload(model, glm_server.target)
    assert before - torch.cuda.memory_allocated() >= dense_bytes
    assert_close(model(TOKEN_IDS.cuda()).logits, expected)

    model = glm_offload.from_pretrained(glm_folder, glm_server.target).cuda()
    assert_close(model(TOKEN_IDS.cuda()).logits, small_glm()(TOKEN_IDS).logits)


@torch.no_grad()
def test_a_group_over_nccl(client, server, x, tmp_path):
    dist = torch.distributed
    dist.init_process_group("nccl", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        y = glm_offload.RemoteMLP(client, 0, dist.group.WORLD)(x.cuda())
        assert torch.equal(y.cpu(), server.forward(0, x))
        with pytest.raises(glm_offload.NotFoundError):
            glm_offload.RemoteMLP(client, 1, dist.group.WORLD)(x.cuda())
    finally:
        dist.destroy_process_group()
