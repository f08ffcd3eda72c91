"""The installed C++ client, from a project outside the tree."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from stubs import BIN


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_builds_and_calls(small_server, tmp_path):
    cache = BIN.parent / "CMakeCache.txt"
    if not cache.exists() or "-fsanitize" in cache.read_text():
        pytest.skip("this needs an ordinary build folder")
    source = shutil.copytree(Path(__file__).parents[1] / "client" / "outside", tmp_path / "source")
    run("cmake", "--install", BIN.parent, "--component", "client", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    run("cmake", "-GNinja", "-S", source, "-B", tmp_path / "build", f"-Dglm_offload_ROOT={prefix}")
    run("cmake", "--build", tmp_path / "build")
    printed = run(tmp_path / "build" / "outside", small_server.target).split()
    assert list(map(float.fromhex, printed)) == small_server.forward(0, torch.ones(96)).tolist()
