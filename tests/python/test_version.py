"""scripts/set-version keeps these the same."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import CLI, SERVER

import glm_offload

ROOT = Path(__file__).parents[2]


def test_one_version_stands_everywhere():
    if not (ROOT / "CMakeLists.txt").exists():
        pytest.skip("the sources are not beside the tests")

    def versions(before, *patterns):
        texts = [file.read_text() for pattern in patterns for file in ROOT.glob(pattern)]
        return re.findall(rf"{before}(\d+\.\d+\.\d+)", "\n".join(texts))

    (version,) = versions(r"project\(glm-offload VERSION ", "CMakeLists.txt")
    assert glm_offload.__version__ == version
    for program in (SERVER, CLI):
        assert version in subprocess.check_output([program, "--version"], text=True)
    assert versions("ersion: ", "deploy/helm/*/Chart.yaml") == [version, version]
    tagged = "Dockerfile", "compose.yaml", "deploy/compose/*", "README.md", "docs/*.md"
    assert set(versions("glm-offload:", *tagged)) == {version}
    assert versions("## ", "CHANGELOG.md")[0] == version
