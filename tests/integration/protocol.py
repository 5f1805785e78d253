"""The control channel by hand, for what a well-behaved client never sends."""

import functools
import os
import socket
import struct
import subprocess

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from harness import TOP


@functools.cache
def message_type(name):
    command = ["protoc-c", f"-I{TOP}/proto", "--descriptor_set_out=/dev/stdout", "expertd.proto"]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(command)).file[0])
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"wire.{name}"))


def frame(**body):
    payload = message_type("ToDaemon")(**body).SerializeToString()
    return struct.pack("<I", len(payload)) + payload


def catalog(n_experts=4, size=4096, **changes):
    extents = {
        "files": [0] * n_experts,
        "offsets": [i * size for i in range(n_experts)],
        "lengths": [size] * n_experts,
    }
    return (
        {"has_file": True, "groups": [{"n_experts": n_experts, "n_parts": 1}], "last": True}
        | extents
        | changes
    )


class Connection:
    def __init__(self, daemon, greet=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(str(daemon.socket))
        self.descriptors = []
        if greet:
            self.welcome = self.ask(hello={"version": 1})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for descriptor in self.descriptors:
            os.close(descriptor)

    def send(self, data, descriptors=()):
        sent = socket.send_fds(self.socket, [data], list(descriptors)) if descriptors else 0
        if data[sent:]:
            self.socket.sendall(data[sent:])

    def read(self, size):
        data = b""
        while len(data) < size:
            piece, descriptors, _, _ = socket.recv_fds(self.socket, size - len(data), 4)
            assert piece, "the daemon hung up"
            self.descriptors += descriptors
            data += piece
        return data

    def receive(self):
        return message_type("ToClient").FromString(self.read(struct.unpack("<I", self.read(4))[0]))

    def ask(self, descriptors=(), **body):
        self.send(frame(**body), descriptors)
        return self.receive()

    def open(self, path, **changes):
        with open(path, "rb") as file:
            return self.ask([file.fileno()], catalog_piece=catalog(**changes))
