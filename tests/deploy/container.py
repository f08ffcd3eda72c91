"""Runs an image's program confined as an engine would, with bubblewrap in the engine's place."""

import contextlib
import json
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from commands import ROOT, TIMEOUT
from stubs import BIN

# scripts/deploy-check leaves the built images here. Without them, build/ stands in.
IMAGES = os.environ.get("GLM_OFFLOAD_IMAGES")
# Not 127.0.0.1, so that a server which listens only there is not reached.
ADDRESS = "127.0.0.2"


@dataclass
class Image:
    # The folders to show, by their path in the container.
    files: dict[str, Path]
    entrypoint: list[str]
    env: dict[str, str]
    user: str


def host_image(entrypoint, env=None, user="65534:65534", files=None):
    system = {f"/{name}": Path("/", name) for name in ("usr", "bin", "lib", "lib64")}
    env = {"PATH": "/opt/glm-offload/bin:/usr/bin"} | (env or {})
    return Image(system | (files or {}), entrypoint, env, user)


def image_config(target):
    return json.loads(Path(IMAGES, f"{target}.json").read_text())["Docker"]["config"]


def server_image(name):
    target = "cpu" if name.endswith("-cpu") else "gpu"
    if IMAGES:
        config = image_config(target)
        return Image(
            {f"/{path.name}": path for path in Path(IMAGES, target).iterdir()},
            config["Entrypoint"],
            dict(entry.split("=", 1) for entry in config["Env"]),
            config["User"],
        )
    dockerfile = (ROOT / "Dockerfile").read_text()
    entrypoint = re.search(rf" AS {target}\n.*?^ENTRYPOINT ([^\n]*)", dockerfile, re.S | re.M)[1]
    user = re.search(r"^USER (.*)", dockerfile, re.M)[1]
    env = {"HF_HOME": re.search(r"HF_HOME=(\S*)", dockerfile)[1]}
    return host_image(json.loads(entrypoint), env, user, {"/opt/glm-offload": BIN.parent})


class Container:
    """Process 1 of its own namespace, with no capabilities, and read-only but for `writable`."""

    def __init__(self, image, arguments=(), env=None, read_only=None, writable=None, user=None):
        uid, gid = (user or image.user).split(":")
        self._env = image.env | (env or {})
        self._command = ["--unshare-pid", "--as-pid-1"]
        for option, mounts in ("--ro-bind", image.files | (read_only or {})), ("--bind", writable):
            for inside, outside in (mounts or {}).items():
                self._command += ["--dir", Path(inside).parent, option, outside, inside]
        self._command += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/", "--chdir", "/"]
        self._command += ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        self._command += ["--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
        self._program = [*image.entrypoint, *arguments]

    def run(self, *program):
        """Runs a program, by default the container's own, to its end."""
        return subprocess.run(
            ["bwrap", *self._command, *(program or self._program)],
            env=self._env,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )

    def __enter__(self):
        read, write = os.pipe()
        self.process = subprocess.Popen(
            ["bwrap", "--info-fd", str(write), *self._command, *self._program],
            env=self._env,
            pass_fds=[write],
        )
        os.close(write)
        with open(read) as info:
            self._pid = json.load(info)["child-pid"]
        return self

    def terminate(self):
        os.kill(self._pid, signal.SIGTERM)

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        self.process.wait()


def empty_volume(folder):
    folder.mkdir(exist_ok=True)
    folder.chmod(0o777)
    return folder
