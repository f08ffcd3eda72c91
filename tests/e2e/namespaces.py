"""Hosts on one machine: network namespaces, each joined by a veth pair to one that routes.

Nothing is joined to the machine's own network. The namespaces have no names, so the kernel removes
them and their links when the last process in them ends, however it ends.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self

CLONE_NEWNET = 0x40000000
THIS_THREADS = "/proc/thread-self/ns/net"
# The part of a full Ethernet frame that is TCP's payload.
PAYLOAD_SHARE = 1448 / 1514


class NoNamespaces(Exception):
    """This process may not make network namespaces."""


def _call_libc(name: str, *arguments: int) -> None:
    """Python has these two calls only from 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        error = ctypes.get_errno()
        raise OSError(error, f"{name}: {os.strerror(error)}")


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with open(THIS_THREADS, "rb") as home:
        try:
            yield
        finally:
            if not os.path.samestat(os.fstat(home.fileno()), os.stat(THIS_THREADS)):
                _call_libc("setns", home.fileno(), CLONE_NEWNET)


class Namespace:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        with _returning():
            try:
                _call_libc("unshare", CLONE_NEWNET)
            except OSError as error:
                raise NoNamespaces(f"network namespaces need root ({error.strerror})") from error
            self._handle = os.open(THIS_THREADS, os.O_RDONLY)
        stack.callback(os.close, self._handle)
        self.path = f"/proc/{os.getpid()}/fd/{self._handle}"
        self.run("ip link set lo up")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets and processes that this thread makes meanwhile stay in the namespace."""
        with _returning():
            _call_libc("setns", self._handle, CLONE_NEWNET)
            yield

    def run(self, command: str) -> str:
        with self.entered():
            return subprocess.check_output(command.split(), text=True)


class Host(Namespace):
    def __init__(self, stack: contextlib.ExitStack, router: Namespace, number: int) -> None:
        super().__init__(stack)
        self._router, self._port = router, f"port{number}"
        self.address, gateway = f"10.0.{number}.2", f"10.0.{number}.1"
        router.run(f"ip link add {self._port} type veth peer name eth0 netns {self.path}")
        for side, device, address in (router, self._port, gateway), (self, "eth0", self.address):
            side.run(f"ip address add {address}/24 dev {device}")
            side.run(f"ip link set {device} up")
        self.run(f"ip route add default via {gateway}")

    @contextlib.contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its packets vanish in both directions, and nobody is told."""
        rules = [f"{way} {self.address} priority 1 blackhole" for way in ("from", "to")]
        with contextlib.ExitStack() as restore:
            for rule in rules:
                self._router.run(f"ip rule add {rule}")
                restore.callback(self._router.run, f"ip rule delete {rule}")
            yield

    @contextlib.contextmanager
    def limited_to(self, bits_per_second: float) -> Iterator[None]:
        """In each direction, counting Ethernet's headers."""
        # A burst passes at once, so it is as small as the kernel's timers allow.
        burst = min(int(bits_per_second / 8 * 0.5e-3), 128 * 1024)
        bucket = f"tbf rate {bits_per_second:.0f}bit burst {burst} latency 100ms"
        with contextlib.ExitStack() as restore:
            for side, device in (self._router, self._port), (self, "eth0"):
                side.run(f"tc qdisc add dev {device} root {bucket}")
                restore.callback(side.run, f"tc qdisc delete dev {device} root")
            yield


class Network(contextlib.ExitStack):
    """`with Network() as network: host = network.add_host()`."""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._router, self._hosts = Namespace(stack), 0
            # The machine's own rp_filter is inherited, and would drop what the relay gives back.
            settings = {"ip_forward": 1, "conf/all/rp_filter": 0, "conf/default/rp_filter": 0}
            with self._router.entered():
                for name, value in settings.items():
                    Path("/proc/sys/net/ipv4", name).write_text(str(value))
            self.push(stack.pop_all())
        return self

    def add_host(self) -> Host:
        self._hosts += 1
        return Host(self, self._router, self._hosts)

    @contextlib.contextmanager
    def delayed(self, round_trip_seconds: float) -> Iterator[None]:
        """Sends every packet through delay_line.py, since not every kernel has netem."""
        router, program = self._router, Path(__file__).with_name("delay_line.py")
        with contextlib.ExitStack() as restore:
            router.run("ip tuntap add delay mode tun")
            restore.callback(router.run, "ip link delete delay")
            router.run("ip link set delay up txqueuelen 10000")
            command = [sys.executable, str(program), "delay", str(round_trip_seconds / 2)]
            with router.entered():
                relay = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            restore.enter_context(relay)
            assert relay.stdout is not None and relay.stdout.readline(), "the relay did not start"
            router.run("ip route add default dev delay table 2")
            for rule in "iif delay priority 2 table main", "priority 3 table 2":
                router.run(f"ip rule add {rule}")
                restore.callback(router.run, f"ip rule delete {rule}")
            yield
