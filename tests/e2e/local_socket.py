"""The shared-memory protocol, spoken by hand."""

import mmap
import socket

from harness import TIMEOUT, request
from stubs import pb

MIB = 1 << 20


def ticket_of(server, **options):
    return server.stub.GetSharedMemoryTicket(pb.GetSharedMemoryTicketRequest(), **options)


def connect(ticket):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(TIMEOUT)
    connection.connect(f"\0glm-offload-{ticket.socket_name}")
    return connection


class Lane:
    def __init__(self, ticket, size=MIB, own_file=None):
        self.socket = connect(ticket)
        hello = pb.SharedMemoryHello(caller_secret=ticket.caller_secret, size_bytes=size)
        hello.brings_memory = own_file is not None
        self.socket.send(hello.SerializeToString())
        if own_file is not None:
            assert self.receive().server_secret == ticket.server_secret
            socket.send_fds(self.socket, [hello.SerializeToString()], [own_file])
        packet, files, *_ = socket.recv_fds(self.socket, 8192, 1)
        self.greeting = pb.SharedMemoryReply.FromString(packet)
        if files:
            (self.file,) = files
            self.memory = mmap.mmap(self.file, size)

    def send(self, x, shape=None, **fields):
        message = request(0, x, **fields)
        self.memory[: len(message.tensor.data)] = message.tensor.data
        message.tensor.data = b""
        message.tensor.shape[:] = shape or x.shape
        self.socket.send(message.SerializeToString())

    def receive(self):
        return pb.SharedMemoryReply.FromString(self.socket.recv(8192))
