"""Tensors that a server computes in, and what becomes of them when a call is cut short."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import Server
from python_support import HIDDEN
from scripted_device import GO, ScriptedServer

import glm_offload


@pytest.mark.parametrize("dtype", [torch.float16, np.float16])
def test_a_server_computes_in_shared_zeros(client, server, x, dtype):
    pair = client.shared_zeros((2, *x.shape), dtype)
    assert isinstance(pair, np.ndarray) == (dtype is np.float16)
    values = torch.as_tensor(pair)
    assert not values.any()
    values[0] = x
    client.forward_dense(0, pair[0], out=pair[1])
    assert torch.equal(values[1], server.forward(0, x.half()))
    assert client.shared_zeros((0, HIDDEN), dtype).shape == (0, HIDDEN)
    client.close()
    assert torch.equal(values[0], x.half())


def test_shared_zeros_are_refused_after_a_call_that_got_no_answer(checkpoint):
    with ScriptedServer(checkpoint) as server, glm_offload.Client(server.target) as client:
        x = client.shared_zeros((1, HIDDEN), torch.float32)
        client.forward_dense(0, x, out=x)
        server.hold()
        with pytest.raises(TimeoutError):
            client.forward_dense(0, x, out=x, timeout=0.2)
        server.release()
        with pytest.raises(glm_offload.AbortedError, match="allocate a new buffer"):
            client.forward_dense(0, x, out=x)


def test_a_call_is_not_moved_from_a_frozen_replica_that_may_yet_write(checkpoint):
    with Server(checkpoint) as healthy, Server(checkpoint) as frozen:
        client = glm_offload.Client(f"ipv4:{healthy.target},{frozen.target}")
        x = client.shared_zeros((1, HIDDEN), torch.float32)
        while frozen.metric("tokens_total") < 2:
            client.forward_dense(0, x, out=x)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(glm_offload.AbortedError):
                for _ in range(2):
                    client.forward_dense(0, x, out=x)
        finally:
            frozen.process.send_signal(signal.SIGCONT)


def test_a_rotation_between_two_slices_neither_repeats_nor_fails_a_call(checkpoint, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("old s3cret-1")
    flags = f"--auth_token_file={tokens}", "--max_batch_tokens=2"
    with ScriptedServer(checkpoint, *flags) as server, ThreadPoolExecutor(1) as pool:
        client = glm_offload.Client(server.target, token_file=tokens)
        x = client.shared_zeros((6, HIDDEN), torch.float32).normal_()
        expected = client.forward_dense(0, x.clone())
        server.hold()
        call = pool.submit(client.forward_dense, 0, x, out=x)
        server.order(GO)
        server.await_batches(2)
        tokens.write_text("new s3cret-2")
        server.await_log("token revoked")
        server.release()
        assert torch.equal(call.result(), expected)
        client.forward_dense(0, x, out=x)
