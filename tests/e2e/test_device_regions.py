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
def test_cupy_can_map_a_region_and_finds_it_clean(small_model):
    cupy = pytest.importorskip("cupy")
    x = torch.randn(3, 96)
    with Server(small_model) as server:
        for _ in range(2):
            lease, region = open_region(server, 4096)
            address = cupy.cuda.runtime.ipcOpenMemHandle(region.ipc_handle)
            memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 4096, None), 0)
            values = torch.as_tensor(cupy.ndarray(1024, cupy.float32, memory), device="cuda")
            assert not values.any()
            values[:288] = x.flatten()
            torch.cuda.synchronize()
            location = {"region_id": region.id, "output_offset": 2048}
            tensor = {"dtype": 3, "shape": x.shape}
            server.stub.ForwardDense(
                pb.ForwardDenseRequest(layer_idx=0, tensor=tensor, device_location=location)
            )
            assert torch.equal(values[512:800].cpu().view(3, 96), server.forward(0, x))
            assert not values[800:].any()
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
