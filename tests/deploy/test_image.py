"""The built images, as "docker run" would start them."""

import json
from pathlib import Path

import pytest
from commands import eventually, run
from container import ADDRESS, IMAGES, Container, image_config, server_image
from harness import run_cli

PREFIX = "opt/glm-offload"
both_images = pytest.mark.parametrize("target", ["cpu", "gpu"])


def container(target, *arguments, **options):
    return Container(server_image(f"glm-offload-{target}"), arguments, **options)


@both_images
def test_a_model_and_a_token_are_enough(target, hub, model, tmp_path):
    # An engine gives a new volume the owner and mode of the folder that it covers.
    run("cp", "--archive", Path(IMAGES, target, "cache"), tmp_path)
    token = {"GLM_OFFLOAD_TOKEN": "a-token"}
    server = container(
        target,
        *["--model", hub.model, *(["--device=cpu"] if target == "gpu" else [])],
        env=token | {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.required_token},
        writable={"/cache": tmp_path / "cache"},
    )
    _, *health_check = image_config(target)["Healthcheck"]["Test"]
    assert server.run(*health_check).returncode == 1
    with server:
        eventually(lambda: server.run(*health_check).returncode == 0)
        assert run_cli("verify", model, f"--target={ADDRESS}:50051", env=token).returncode == 0
        server.terminate()
        assert server.process.wait() == 0


@both_images
def test_it_will_not_serve_without_a_token(target):
    result = container(target, "--model=synthetic:glm-4.5-air").run()
    assert result.returncode == 1 and "--allow_unauthenticated" in result.stderr


@both_images
def test_it_is_not_root_and_has_no_build_tools(target):
    assert container(target).run("id", "-un").stdout == "glm-offload\n"
    root = Path(IMAGES, target)
    assert {p.name for p in (root / PREFIX / "bin").iterdir()} == {
        "glm-offload",
        "glm-offload-server",
    }
    tools = {"cc", "gcc", "g++", "as", "ld", "make", "cmake", "micromamba"}
    assert not tools & {path.name for path in root.glob("usr/**/bin/*")}


@both_images
def test_scanners_can_see_a_current_grpc(target):
    records = Path(IMAGES, target, PREFIX, "conda-meta").iterdir()
    versions = {r["name"]: r["version"] for r in (json.loads(p.read_text()) for p in records)}
    assert tuple(map(int, versions["libgrpc"].split("."))) >= (1, 83)
    assert {"openssl", "libcurl", "libprotobuf"} <= set(versions)


def test_the_gpu_image_adds_only_our_module_and_cublaslt():
    cpu, gpu = ({p.name for p in Path(IMAGES, t, PREFIX, "lib").iterdir()} for t in ("cpu", "gpu"))
    assert gpu - cpu == {"libglm_offload_cuda.so", "libcublasLt.so.13"}


def test_the_cuda_module_loads_and_asks_for_a_driver():
    result = container("gpu", "--model=synthetic:glm-4.5-air", "--allow_unauthenticated").run()
    assert result.returncode == 1
    assert "driver" in result.stderr and "cannot be loaded" not in result.stderr
