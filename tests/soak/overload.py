"""The server's memory and latency under 20 times its queue's budget, and afterwards."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc
import torch
from checkpoint_files import glm_config, random_layer, save_checkpoint
from harness import Server, Stub, await_true, request
from stubs import SERVICE, pb

MIB = 1 << 20
HIDDEN, INTERMEDIATE = 1024, 1024
CONNECTIONS, SLOW_READERS = 64, 2
# As docs/overload.md has it, for a CPU.
BASE_MIB = 256


def milliseconds_a_token(server: Server) -> float:
    message, times = request(0, torch.ones(1, HIDDEN)), []
    for _ in range(300):
        start = time.perf_counter()
        server.stub.ForwardDense(message)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def offer(server: Server, message: bytes, calls: int, expected: bytes | None) -> str:
    """Sends them all at once, and says how they ended."""
    stubs = [Stub(server.target) for _ in range(min(calls, CONNECTIONS))]
    sends = [stub.channel.unary_unary(f"/{SERVICE}/ForwardDense") for stub in stubs]
    start, refused_after = time.perf_counter(), []
    sent = [sends[index % len(sends)].future(message, timeout=600) for index in range(calls)]

    def note_refusal(call: grpc.Future) -> None:
        if call.exception():
            refused_after.append(time.perf_counter() - start)

    for call in sent:
        call.add_done_callback(note_refusal)
    codes = Counter(call.code().name for call in sent)
    assert codes.keys() <= {"OK", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}, {
        call.details() for call in sent
    }
    for call in sent:
        if call.code() == grpc.StatusCode.OK:
            assert pb.ForwardDenseResponse.FromString(call.result()).tensor.data == expected
    for stub in stubs:
        stub.channel.close()
    return f"{dict(codes)}, the last refusal after {max(refused_after, default=0):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queue_mib", type=int, default=128)
    queue = parser.parse_args().queue_mib
    # In the proportions of the defaults.
    largest, transport = queue // 4, queue
    flags = [f"--max_queue_mib={queue}", f"--max_request_mib={largest}", "--max_shared_mib=0"]
    with tempfile.TemporaryDirectory() as folder:
        weights = random_layer(0, HIDDEN, INTERMEDIATE)
        model = save_checkpoint(Path(folder), glm_config(HIDDEN, INTERMEDIATE, 1), weights)
        with Server(model, *flags, "--threads=1", f"--max_transport_mib={transport}") as server:
            bound = queue + 2 * transport + BASE_MIB + server.info().weight_bytes / MIB
            print(f"Before: {server.resident_mib():.0f} MiB, {milliseconds_a_token(server):.2f} ms")

            def report(case: str, outcome: str) -> None:
                print(f"{case}: {outcome}; peak {server.resident_mib(peak=True):.0f} MiB")

            report("One of 1 GiB", offer(server, bytes(1024 * MIB), 1, None))
            for mib in (1, largest // 4, largest):
                message = request(0, torch.randn(mib * MIB // HIDDEN // 2, HIDDEN).bfloat16())
                expected = server.stub.ForwardDense(message).tensor.data
                slow = Stub(server.target, [("grpc.http2.bdp_probe", 0)])
                unread = [slow.ForwardDenseStream(iter([message])) for _ in range(SLOW_READERS)]
                calls = 20 * queue // mib
                report(
                    f"{calls} of {mib} MiB",
                    offer(server, message.SerializeToString(), calls, expected),
                )
                del unread
                slow.channel.close()
                await_true(lambda: server.metric("queue_bytes") == 0)
            time.sleep(11)  # An idle server gives its surplus back.
            print(f"After: {server.resident_mib():.0f} MiB, {milliseconds_a_token(server):.2f} ms")
            peak = server.resident_mib(peak=True)
    print(f"The peak was {peak:.0f} MiB, and the bound is {bound:.0f}.")
    sys.exit(peak > bound)


if __name__ == "__main__":
    main()
