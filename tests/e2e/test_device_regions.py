"""GPU memory shared between a caller's process and the server's."""

import contextlib
import subprocess

import grpc
import pytest
import torch
from harness import BLOCK, CLI, DEVICE, Server
from safetensors.torch import load_file, save_file
from stubs import pb

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="device regions need a GPU")


def open_region(server, size):
    lease = server.stub.OpenDeviceRegion(pb.OpenDeviceRegionRequest(size_bytes=size))
    return lease, next(lease)


def test_a_cpu_server_lends_nothing(small_model):
    with Server(small_model, "--device=cpu") as server:
        result = server.cli("bench", "--device_region")
    assert "FAILED_PRECONDITION: device regions need a GPU" in result.stderr


@needs_gpu
@pytest.mark.parametrize("model", ["glm-4.5-air", "glm-4.5-air-fp8"])
def test_a_region_gives_the_bits_of_the_wire(model, tmp_path):
    inputs = {f"{rows}": torch.randn(rows, 4096).bfloat16() for rows in (1, 7, 100, 410, 2051)}
    inputs["wide"] = torch.randn(33, 4096)
    save_file(inputs, tmp_path / "in")
    with Server(f"synthetic:{model}", f"--listen=unix:{tmp_path}/socket") as server:
        for scope, name in ((1, "mlp"), (BLOCK, "block")):
            flags = ["--layer=0", f"--scope={name}", "--device_region"]
            result = server.cli("forward", tmp_path / "in", tmp_path / "out", *flags)
            assert result.returncode == 0, result.stderr
            for key, y in load_file(tmp_path / "out").items():
                assert torch.equal(y, server.forward(0, inputs[key], scope))


@needs_gpu
@pytest.mark.parametrize("model", ["glm-4.5-air", "glm-4.5-air-fp8"])
def test_a_region_comes_clean_and_only_its_output_changes(model):
    cupy = pytest.importorskip("cupy")
    rows = 1024
    with Server(f"synthetic:{model}") as server:
        for tokens in (203, 3, 411):
            x = torch.randn(tokens, 4096).bfloat16()
            lease, region = open_region(server, rows * 8192)
            address = cupy.cuda.runtime.ipcOpenMemHandle(region.ipc_handle)
            memory = cupy.cuda.UnownedMemory(address, region.size_bytes, None)
            array = cupy.ndarray((rows, 4096), cupy.int16, cupy.cuda.MemoryPointer(memory, 0))
            values = torch.as_tensor(array, device="cuda").view(torch.bfloat16)
            assert not values.any()
            values.fill_(7)[:tokens] = x
            expected = values.cpu()
            expected[512 : 512 + tokens] = server.forward(0, x)

            location = {"region_id": region.id, "output_offset": 512 * 8192}
            tensor = {"dtype": 1, "shape": x.shape}
            server.stub.ForwardDense(
                pb.ForwardDenseRequest(layer_idx=0, tensor=tensor, device_location=location)
            )
            assert torch.equal(values.cpu(), expected)
            cupy.cuda.runtime.ipcCloseMemHandle(address)
            lease.cancel()


@needs_gpu
def test_a_killed_caller_harms_nothing_and_its_region_comes_back(small_model):
    with Server(small_model, "--max_region_mib=2") as server:
        command = [CLI, "bench", f"--target={server.target}", "--device_region", "--duration=1h"]
        with subprocess.Popen(command) as caller:
            while server.metric("requests_total", code="OK") < 100:
                assert caller.poll() is None
            with pytest.raises(grpc.RpcError, match="no room"):
                open_region(server, 1)
            caller.kill()
        for _ in range(10000):
            with contextlib.suppress(grpc.RpcError):
                open_region(server, 1)
                break
        else:
            pytest.fail("the region never came back")
        assert server.forward(0, torch.ones(1, 96)).isfinite().all()
