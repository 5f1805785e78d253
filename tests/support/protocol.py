"""The control channel by hand, for what a well-behaved client never sends."""

import contextlib
import functools
import os
import socket
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped]

PROTO = Path(__file__).resolve().parents[2] / "proto"
MOST_EXPERTS = 65536
MOST_SLICES = 1 << 21
PUBLIC_END = {"last": True, "readers": {"everyone": True}}
NEWS = struct.Struct("=III4x")


class News(NamedTuple):
    changes: int
    setbacks: int
    is_mapped: int


class Listening(Protocol):
    @property
    def socket(self) -> Path: ...


@functools.cache
def message_type(name: str) -> Any:
    command = ["protoc-c", f"-I{PROTO}", "--descriptor_set_out=/dev/stdout", "expertd.proto"]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(command)).file[0])
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"wire.{name}"))


def frame(**body: Any) -> bytes:
    payload: bytes = message_type("ToDaemon")(**body).SerializeToString()
    return struct.pack("<I", len(payload)) + payload


def catalog(n_experts: int = 4, size: int = 4096, **changes: Any) -> dict[str, Any]:
    extents = {
        "files": [0] * n_experts,
        "offsets": [i * size for i in range(n_experts)],
        "lengths": [size] * n_experts,
    }
    groups = [{"n_experts": n_experts, "n_parts": 1}]
    return {"has_file": True, "groups": groups} | PUBLIC_END | extents | changes


@functools.cache
def extent_frames(n_slices: int, size: int) -> bytes:
    """The pieces of a catalog that list consecutive slices of its first file."""
    ranges = (range(first, min(first + 1024, n_slices)) for first in range(0, n_slices, 1024))
    return b"".join(
        frame(
            catalog_piece={
                "files": [0] * len(r),
                "offsets": [i * size for i in r],
                "lengths": [size] * len(r),
            }
        )
        for r in ranges
    )


def request(experts: Sequence[int]) -> bytes:
    """Leases the first part of these experts of the first group, and reads those that are missing."""
    return frame(step={"experts": experts, "parts": [0], "request": True})


def sparse_file(path: Path, size: int) -> Path:
    path.touch()
    os.truncate(path, size)
    return path


@contextlib.contextmanager
def effective_uid(uid: int) -> Iterator[None]:
    own = os.geteuid()
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(own)


class Connection:
    def __init__(self, daemon: Listening, greet: bool = True, uid: int | None = None) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        with contextlib.nullcontext() if uid is None else effective_uid(uid):
            self.socket.connect(str(daemon.socket))
        self.descriptors: list[int] = []
        if greet:
            self.welcome = self.ask(hello={"version": 2})

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def send(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        sent = socket.send_fds(self.socket, [data], list(descriptors)) if descriptors else 0
        if data[sent:]:
            self.socket.sendall(data[sent:])

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            piece, descriptors, _, _ = socket.recv_fds(self.socket, size - len(data), 4)
            assert piece, "the daemon hung up"
            self.descriptors += descriptors
            data += piece
        return data

    def receive(self) -> Any:
        return message_type("ToClient").FromString(self.read(struct.unpack("<I", self.read(4))[0]))

    def ask(self, descriptors: Sequence[int] = (), **body: Any) -> Any:
        self.send(frame(**body), descriptors)
        return self.receive()

    def open(self, path: Path, **changes: Any) -> Any:
        with open(path, "rb") as file:
            return self.ask([file.fileno()], catalog_piece=catalog(**changes))

    def open_large(self, path: Path, n_slices: int, n_parts: int = 1, size: int = 4096) -> Any:
        """Opens a catalog of the largest groups. A daemon that refuses it halfway may hang up."""
        groups = [{"n_experts": MOST_EXPERTS, "n_parts": n_parts}] * (n_slices // MOST_EXPERTS // n_parts)
        with open(path, "rb") as file, contextlib.suppress(ConnectionError):
            self.send(frame(catalog_piece={"has_file": True, "groups": groups}), [file.fileno()])
            self.send(extent_frames(n_slices, size))
            self.send(frame(catalog_piece=PUBLIC_END | {"name": path.name}))
        return self.receive()

    def stats(self) -> Any:
        return self.ask(get_stats={}).stats

    def settle(self) -> Any:
        """Returns the statistics once the daemon has no reads, saves or resizing left to do."""
        while True:
            stats = self.stats()
            if not stats.resizing and not any(model.pending_bytes or model.saving for model in stats.models):
                return stats
            time.sleep(0.005)

    def _directory_bytes(self) -> bytes:
        descriptor = self.descriptors[-1]
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0)

    def directory(self) -> list[tuple[int, int]]:
        """The generation and the offset of each slice of the model that was opened last."""
        return list(struct.iter_unpack("=QQ", self._directory_bytes()[: -NEWS.size]))

    def news(self) -> News:
        return News(*NEWS.unpack(self._directory_bytes()[-NEWS.size :]))
