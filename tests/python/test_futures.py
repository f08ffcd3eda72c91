import asyncio
import concurrent.futures
import gc
import sys
import threading
import weakref

import pytest
import torch
from harness import TIMEOUT

import glm_offload
from glm_offload import Client


def test_calls_run_at_once_while_the_event_loop_goes_on(gate, server, x):
    async def main():
        with Client(gate.target) as client:
            futures = [client.forward_dense_async(0, x * scale) for scale in range(4)]
            results = asyncio.gather(*futures)
            await asyncio.to_thread(gate.wait, arrived=4)
            assert not results.done()
            gate.open()
            return await results

    for scale, result in enumerate(asyncio.run(main())):
        assert torch.equal(result, server.forward(0, x * scale))


def test_a_future_has_the_servers_figures(client, x):
    future = client.forward_dense_async(0, x)
    future.result()
    assert future.stats.batch_tokens == 15 and future.stats.compute_seconds > 0
    assert not future.cancel()


def test_awaiting_raises_the_calls_error(client, x):
    async def main():
        await client.forward_dense_async(1, x)

    with pytest.raises(glm_offload.NotFoundError):
        asyncio.run(main())


def test_cancelling_a_task_ends_its_call_and_leaves_out_alone(gate, server, x):
    client, out = Client(gate.target), torch.zeros_like(x)
    future = client.forward_dense_async(0, x, out=out)

    async def main():
        task = asyncio.ensure_future(future)
        await asyncio.to_thread(gate.wait, arrived=1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    gate.wait(abandoned=1)
    assert future.cancelled()
    assert concurrent.futures.wait([future], TIMEOUT).done == {future}
    gate.open()
    assert torch.equal(client.forward_dense_async(0, x).result(), server.forward(0, x))
    assert not out.any()


def test_a_call_keeps_what_it_needs_and_then_lets_go(gate, server, x):
    rows, done = x.clone(), concurrent.futures.Future()
    alive = weakref.ref(rows)
    Client(gate.target).forward_dense_async(0, rows).add_done_callback(done.set_result)
    del rows
    gc.collect()
    gate.wait(arrived=1)
    assert alive() is not None
    freed = threading.Event()
    weakref.finalize(alive(), freed.set)
    gate.open()
    assert torch.equal(done.result(TIMEOUT).result(), server.forward(0, x))
    assert freed.wait(TIMEOUT)


def test_a_callback_may_close_the_client_or_exit(gate, client, x, monkeypatch):
    reported = concurrent.futures.Future()
    monkeypatch.setattr(threading, "excepthook", lambda error: reported.set_result(error.exc_type))
    held = Client(gate.target)
    future = held.forward_dense_async(0, x)
    future.add_done_callback(lambda _: held.close())
    future.add_done_callback(lambda _: sys.exit())
    gate.open()
    assert reported.result(TIMEOUT) is SystemExit
    assert client.forward_dense_async(0, x).result(TIMEOUT).shape == x.shape


def test_many_futures_with_some_cancelled(client, server, x):
    futures = [client.forward_dense_async(0, x) for _ in range(600)]
    for future in futures[::3]:
        future.cancel()
    assert not concurrent.futures.wait(futures, TIMEOUT).not_done
    expected = server.forward(0, x)
    assert all(f.cancelled() or torch.equal(f.result(), expected) for f in futures)
    assert not any(future.cancelled() for future in futures[1::3])


def test_a_future_never_drops_a_gradient_silently(client, x):
    with pytest.raises(ValueError, match="no backward pass"):
        client.forward_dense_async(0, x.requires_grad_())
