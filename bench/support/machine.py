"""The state of the machine before a run, and the disk's speed."""

import mmap
import os
import random
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

from bench.support.builds import running

MIB, GIB = 1 << 20, 1 << 30


def shards(model: Path) -> list[Path]:
    pattern = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-?????\1", model.name)
    return [model] if pattern == model.name else sorted(model.parent.glob(pattern))


def drop_from_page_cache(model: Path) -> None:
    for path in shards(model):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_page_cache(model: Path, wrapper: Sequence[str] = ()) -> None:
    subprocess.run([*wrapper, "cat", *shards(model)], stdout=subprocess.DEVNULL, check=True)


def bytes_read() -> int:
    """By the whole machine, so that the daemon, page faults and kept prompts all count."""
    return 1024 * int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))["pgpgin"])


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(running(["sh", "-c", "while :; do :; done"]))
        yield


def disk_bandwidth(
    model: Path, seconds: float = 1.5, depth: int = 8, size: int = MIB, span: int = 0
) -> float:
    """Bytes a second, of random direct reads of up to 1 MiB. They go into huge pages, as the daemon's do:
    with small ones a virtual disk can be half as fast. The reads take turns in `span` bytes of memory,
    or else in as little as they need."""
    path = max(shards(model), key=lambda shard: shard.stat().st_size)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    n_places = path.stat().st_size // size
    n_buffers = max(depth, span // MIB)
    memory = mmap.mmap(-1, (n_buffers + 4) * MIB, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(bytes(len(memory)))
    start = time.monotonic()

    def read(lane: int) -> int:
        # The first and last 2 MiB may not be aligned to a huge page.
        buffers = cycle(memoryview(memory)[(i + 2) * MIB :][:size] for i in range(lane, n_buffers, depth))
        total = 0
        while time.monotonic() < start + seconds:
            total += os.preadv(descriptor, [next(buffers)], random.randrange(n_places) * size)
        return total

    with ThreadPoolExecutor(depth) as pool:
        total = sum(pool.map(read, range(depth)))
    os.close(descriptor)
    return total / (time.monotonic() - start)


def describe() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else os.uname().machine}, {n_cores()} cores, Linux {os.uname().release}"


def n_cores() -> int:
    return len(os.sched_getaffinity(0))
