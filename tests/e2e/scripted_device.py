"""The real server on a device that a test controls; see scripted_backend.cc."""

import socket
import threading

import pytest
from harness import TIMEOUT, Server
from stubs import BIN

MODULE_FOLDER = BIN.parent / "tests" / "scripted"
GO, FAIL, HANG_IN_NEXT_START = b"g", b"f", b"s"


class ScriptedServer(Server):
    """Batches finish at once until hold() is called."""

    def __init__(self, model: object, *flags: str, device_name: str = "cpu") -> None:
        if not MODULE_FOLDER.exists():
            pytest.skip("the scripted backend is not built")
        self.batches: list[int] = []  # The rows of each since hold().
        self._orders: list[bytes] | None = None
        self._changed = threading.Condition()
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._direct, args=(ours,), daemon=True).start()
        env = {
            "LD_LIBRARY_PATH": str(MODULE_FOLDER),
            "SCRIPTED_DEVICE_NAME": device_name,
            "SCRIPTED_DEVICE_SOCKET": str(theirs.fileno()),
        }
        with theirs:
            flags = ("--device=cuda", "--max_queue_mib=16", *flags)
            super().__init__(model, *flags, env=env, files=[theirs.fileno()])

    def _direct(self, device: socket.socket) -> None:
        with device:
            while rows := device.recv(8, socket.MSG_WAITALL):
                with self._changed:
                    self.batches.append(int.from_bytes(rows, "little"))
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._orders != [])
                    device.send(self._orders.pop(0) if self._orders else GO)

    def hold(self) -> None:
        with self._changed:
            self.batches, self._orders = [], []

    def order(self, order: bytes) -> None:
        """Ends one held batch."""
        with self._changed:
            assert self._orders is not None
            self._orders.append(order)
            self._changed.notify_all()

    def release(self) -> None:
        with self._changed:
            self._orders = None
            self._changed.notify_all()

    def await_batches(self, count: int) -> list[int]:
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.batches) >= count, TIMEOUT)
            return list(self.batches)
