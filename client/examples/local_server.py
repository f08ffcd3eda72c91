"""Starts a server for an example. In real use it runs elsewhere, and you only need its address."""

import os
import re
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from typing import Self

BIN = Path(os.environ.get("GLM_OFFLOAD_BIN", Path(__file__).resolve().parents[2] / "build" / "bin"))


class LocalServer:
    def __init__(self, model: str) -> None:
        program = BIN / "glm-offload-server"
        if not program.exists():
            sys.exit(f"{program} is missing: run scripts/build")
        self._process = subprocess.Popen(
            [program, f"--model={model}", "--listen=127.0.0.1:0", "--http_listen=127.0.0.1:0"],
            stderr=subprocess.PIPE,
            text=True,
        )
        assert self._process.stderr is not None
        log = ""
        for line in self._process.stderr:
            log += line
            if "ready in" in line and (ports := re.search(r"gRPC on (\S+) and HTTP on (\S+)", log)):
                self.address, self._http = ports.groups()
                break
        else:
            sys.exit(f"The server did not start:\n{log}")
        # A full pipe would stop the server.
        threading.Thread(target=self._process.stderr.read, daemon=True).start()

    def tokens_computed(self) -> int:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._http}/metrics") as reply:
            counts = re.findall(r"^glm_offload_tokens_total\S* (\S+)", reply.read().decode(), re.M)
        return int(sum(map(float, counts)))

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
