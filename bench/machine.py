"""Memory limits, cold starts and the disk's speed."""

import mmap
import os
import random
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20


@dataclass(frozen=True)
class Cgroup:
    path: Path
    peak_file: str

    def wrap(self, command: list[str]) -> list[str]:
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.path / "cgroup.procs"), *command]

    def peak_bytes(self) -> int:
        return int((self.path / self.peak_file).read_text())


def _delegate_memory(own: Path) -> Path:
    """In cgroup v2, only a group without processes can pass a controller down."""
    if own.name == "benchmark":
        return own.parent
    if "memory" not in (own / "cgroup.subtree_control").read_text():
        (own / "benchmark").mkdir(exist_ok=True)
        (own / "benchmark/cgroup.procs").write_text(str(os.getpid()))
        (own / "cgroup.subtree_control").write_text("+memory")
    return own


@contextmanager
def memory_limit(limit: int | None) -> Iterator[Cgroup]:
    """A new cgroup beneath this process's. The limit covers the page cache too."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    try:
        if "memory" in groups:
            parent = Path("/sys/fs/cgroup/memory" + groups["memory"])
            settings, peak = (
                {"memory.limit_in_bytes": limit, "memory.swappiness": 0},
                "memory.max_usage_in_bytes",
            )
        else:
            parent = _delegate_memory(Path("/sys/fs/cgroup" + groups[""]))
            settings, peak = {"memory.max": limit, "memory.swap.max": 0}, "memory.peak"
        cgroup = Cgroup(parent / f"expertd-bench-{os.getpid()}", peak)
        cgroup.path.mkdir()
    except OSError as error:
        remedy = "run this under: systemd-run --user --scope -p Delegate=yes"
        raise SystemExit(f"cannot make a memory cgroup ({error}); {remedy}") from error
    try:
        for name, value in settings.items():
            if value is not None and (cgroup.path / name).exists():
                (cgroup.path / name).write_text(str(value))
        yield cgroup
    finally:
        cgroup.path.rmdir()


def shards(model: Path) -> list[Path]:
    pattern = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-?????\1", model.name)
    return [model] if pattern == model.name else sorted(model.parent.glob(pattern))


def drop_from_page_cache(model: Path) -> None:
    for path in shards(model):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bandwidth(model: Path, seconds: float = 1.5, depth: int = 8, size: int = MIB) -> float:
    """Bytes a second, of random direct reads of up to 1 MiB. They go into huge pages, as the daemon's do:
    with small ones a virtual disk can be half as fast."""
    path = max(shards(model), key=lambda shard: shard.stat().st_size)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    n_places = path.stat().st_size // size
    memory = mmap.mmap(-1, (depth + 4) * MIB, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(bytes(len(memory)))
    start = time.monotonic()

    def read(lane: int) -> int:
        # The first and last 2 MiB may not be aligned to a huge page.
        buffer, total = memoryview(memory)[(lane + 2) * MIB :][:size], 0
        while time.monotonic() < start + seconds:
            total += os.preadv(descriptor, [buffer], random.randrange(n_places) * size)
        return total

    with ThreadPoolExecutor(depth) as pool:
        total = sum(pool.map(read, range(depth)))
    os.close(descriptor)
    return total / (time.monotonic() - start)


def describe() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else os.uname().machine}, {os.cpu_count()} cores, Linux {os.uname().release}"
