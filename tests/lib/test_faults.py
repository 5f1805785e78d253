"""Faults of the daemon, of clients, of system calls and of files. Each ends in stock's logits or an error."""

import json
import mmap
import os
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest
from harness import (
    KIB,
    LLAMA,
    MIB,
    PAGING,
    Logits,
    Server,
    descriptors,
    eventually,
    finish,
    notices,
    one_line,
    process_state,
    prompt,
    run,
    same,
    summary,
)

from tests.fixtures.generate import Spec, generate


@pytest.fixture
def job(model):
    return Logits(model, prompt(35), "-ub", 32)


@pytest.fixture
def long_job(model):
    return Logits(model, prompt(1200), "-ub", 1, "-t", 1)


@pytest.fixture
def own_model(model, scratch):
    return Path(shutil.copy(model, scratch))


def busy_client(daemon, ops=100):
    return eventually(lambda: [c for c in daemon.stats()["clients"] if c["decode_ops"] > ops])[0]


@pytest.mark.parametrize(
    ("names", "way", "logged"),
    [
        ("short", "uring_reads", None),
        ("no-uring", "pool_reads", "io_uring is unavailable"),
        ("no-uring short", "pool_reads", "io_uring is unavailable"),
        ("no-direct", "buffered_reads", "without O_DIRECT"),
        ("no-direct short", "buffered_reads", "without O_DIRECT"),
        ("einval", "buffered_reads", "refused an O_DIRECT read"),
        ("einval no-uring", "buffered_reads", "refused an O_DIRECT read"),
    ],
)
def test_reads_fall_back(daemon, job, faults, names, way, logged):
    job.check(daemon.start("2M", env=faults(names)))
    stats = daemon.stats()
    assert stats[way] == stats["reads"] > 0
    fallbacks = ["io_uring is unavailable", "without O_DIRECT", "refused an O_DIRECT read"]
    found = [text for text in fallbacks if text in daemon.log()]
    assert logged in found if logged else not found
    assert ("a read was cut short" in daemon.log()) == ("short" in names)


@pytest.mark.parametrize("names", ["eio", "eio no-uring"])
def test_a_failed_read_is_never_served(daemon, job, model, faults, names):
    result = job.paged(daemon.start("8M", env=faults(names)))
    assert same(result.logits, job.stock())
    assert summary(result).private > 0
    assert daemon.stats()["failed_reads"] > 0
    assert "cannot read" in daemon.log()
    daemon.ctl("evict", model)
    one_line(daemon.ctl("load", model, status=1), "could not be read")


def test_low_limits(daemon, job):
    daemon.start("2M", wrapper=["prlimit", "--memlock=0:0", "--nofile=24:24"])
    job.check(daemon)
    processes = [job.start(daemon) for _ in range(8)]
    expected = job.stock()
    for process in processes:
        result = job.finish(process)
        assert same(result.logits, expected)
        # The daemon has too few descriptors for all of them. Those that it cannot serve must say so.
        assert summary(result).decode + summary(result).prefill > 0
        assert summary(result).private == 0 or notices(result)
    job.check(daemon)


def test_a_full_state_directory_loses_nothing(daemon, job, model, faults):
    daemon.start("8M").ctl("pin", model, "--experts", 0)
    job.check(daemon)
    daemon.stop()
    before = {path: path.read_bytes() for path in daemon.state.iterdir()}

    job.check(daemon.start("8M", env=faults("full")))
    one_line(
        daemon.ctl("pin", model, "--experts", 1, status=1), "will not survive a restart", "No space left"
    )
    daemon.stop()
    assert {path: path.read_bytes() for path in daemon.state.iterdir()} == before


@pytest.mark.parametrize("kind", ["profile", "pins"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "newer"])
def test_a_damaged_or_newer_state_file_is_kept(daemon, job, model, kind, damage):
    daemon.start("8M").ctl("pin", model, "--experts", 0)
    daemon.verify(model, "--steps", 9)
    daemon.stop()
    [path] = daemon.state.glob(f"*.{kind}")
    good = path.read_bytes()
    bad = {
        "cut": good[:-3],
        "flipped": good[:-1] + bytes([good[-1] ^ 1]),
        "newer": good.replace(b" 1\n", b" 2\n", 1),
    }[damage]
    path.write_bytes(bad)

    job.check(daemon.start("8M"))
    daemon.stop()
    assert ("newer expertd" if damage == "newer" else "is damaged") in daemon.log()
    assert (path if damage == "newer" else Path(f"{path}.damaged")).read_bytes() == bad


@pytest.mark.plain_build
def test_a_stopped_daemon_is_done_without_and_then_used_again(daemon, long_job):
    process = long_job.start(daemon.start("2M"))
    busy_client(daemon)
    daemon.process.send_signal(signal.SIGSTOP)
    said = (line for line in process.stderr if line.startswith("expertd:") and not PAGING.match(line))
    assert "does not answer" in next(said)
    daemon.process.send_signal(signal.SIGCONT)
    reads = daemon.stats()["reads"]

    assert same(long_job.finish(process).logits, long_job.stock())
    assert daemon.stats()["reads"] > reads + 1000


def test_a_daemon_that_is_stopped_from_the_start(daemon, job):
    daemon.start("2M").process.send_signal(signal.SIGSTOP)
    result = job.paged(daemon)
    assert same(result.logits, job.stock())
    assert "does not answer" in notices(result)[0]


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_clients_go_back_to_a_restarted_daemon(daemon, long_job, end):
    process = long_job.start(daemon.start("2M"))
    for _ in range(2):
        # Held until it may try to connect again, or on a fast machine it would finish without a daemon.
        pid = busy_client(daemon)["pid"]
        os.kill(pid, signal.SIGSTOP)
        getattr(daemon, end)()
        daemon.start("2M")
        time.sleep(0.3)
        os.kill(pid, signal.SIGCONT)
    assert same(long_job.finish(process).logits, long_job.stock())
    assert daemon.stats()["reads"] > 0


def test_an_idle_client_lets_go_of_a_dead_daemons_arena(daemon, model):
    client = daemon.start("8M").start_verifier(model, "--steps", 9, "--stay", stdin=-1)
    client.stdout.readline()
    maps = Path(f"/proc/{client.pid}/maps")
    assert "expertd-arena" in maps.read_text()
    daemon.kill()
    eventually(lambda: "expertd-arena" not in maps.read_text())
    assert not any("expertd-arena" in name for name in descriptors(client.pid))
    finish(client)


def test_a_client_that_resumes_after_its_slots_were_reused(daemon, model):
    sleeper = daemon.start("256K").start_verifier(model, "--steps", 3, "--top-k", 8, "--stop-holding")
    eventually(lambda: process_state(sleeper.pid) == "T")
    daemon.verify(model, "--steps", 300, "--seed", 2)
    assert daemon.stats()["revocations"] > 0
    sleeper.send_signal(signal.SIGCONT)
    counts = json.loads(finish(sleeper).stdout)
    assert (counts["accepted"], counts["retries"]) == (3 * 8 * 3, 1)


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.plain_build
def test_llama_computes_again_with_slices_that_were_overwritten(daemon, model, models, scratch, batch):
    """The server is stopped at random points, and its slots are filled with another model's slices, until it
    has been caught holding some."""
    flags, text = ["-m", model, "-nr", "-c", 512, "-np", 1, "-t", 1, "-ub", batch], prompt(256)
    flags += ["--override-kv", "qwen3moe.expert_used_count=int:16"]
    stock = Server(scratch, None, *flags)
    expected = stock.complete(text, 1)
    stock.stop()
    server = Server(scratch, daemon.start("24M"), *flags)
    [pid] = [client["pid"] for client in daemon.stats()["clients"]]
    enough = threading.Event()

    def ask():
        while not enough.is_set():
            assert server.complete(text, 1) == expected

    def counters():
        [client] = [client for client in daemon.stats()["clients"] if client["pid"] == pid]
        return client

    def holds_no_leases():
        """Only a request with a miss gets leases, which would protect its slices."""
        before, after = counters(), counters()
        return after["hits"] > before["hits"] and after["misses"] == before["misses"]

    def overwrite():
        eventually(lambda: asking.done() or holds_no_leases())
        os.kill(pid, signal.SIGSTOP)
        try:
            daemon.ctl("evict", model)
            daemon.verify(models(seed=1), "--steps", 3, "--top-k", 64)
            daemon.ctl("evict", models(seed=1))
        finally:
            os.kill(pid, signal.SIGCONT)
        return asking.done() or counters()["retries"]

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            eventually(overwrite)
        finally:
            enough.set()
    asking.result()
    server.stop()


def test_an_arena_smaller_than_one_slice(daemon, models):
    job = Logits(models(types=(("F16",) * 3,)), prompt(12))
    result = job.paged(daemon.start("64K"))
    assert same(result.logits, job.stock())
    assert "smaller than one slice" in notices(result)[0]


def test_many_clients_in_what_pins_leave(daemon, model, job):
    daemon.start("2M").ctl("pin", model, "--experts", "0-3")
    pinned = daemon.stats()["pinned_bytes"]
    assert pinned > MIB
    floods = [daemon.start_verifier(model, "--steps", 30, "--top-k", 64, "--seed", seed) for seed in range(6)]
    job.check(daemon)
    for flood in floods:
        finish(flood)
    assert daemon.stats()["pinned_bytes"] == pinned


def test_the_last_expert_ends_at_an_unaligned_end_of_file(daemon, model):
    last = max(gguf.GGUFReader(model).tensors, key=lambda tensor: tensor.data_offset)
    assert "_exps" in last.name
    assert last.data_offset + last.n_bytes == model.stat().st_size
    assert model.stat().st_size % 4096
    Logits(model, prompt(8), "--override-kv", "qwen3moe.expert_used_count=int:64").check(daemon.start("4M"))


def test_a_missing_shard_and_an_incomplete_download(daemon, model, scratch):
    run(LLAMA / "llama-gguf-split", "--split-max-tensors", 15, model, scratch / "part")
    first, second, third = sorted(scratch.glob("part-*"))
    os.truncate(third, third.stat().st_size // 2)
    one_line(daemon.run(LLAMA / "llama-completion", "-m", first, status=1), third, "truncated")
    second.unlink()
    one_line(daemon.run(LLAMA / "llama-completion", "-m", first, status=1), second, "No such file")


@pytest.mark.parametrize("place", ["links", "tmpfs", "accents"])
def test_models_in_odd_places(daemon, model, scratch, place):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if place == "tmpfs" else scratch) as folder:
        path = Path(folder) / ("mon modèle préféré.gguf" if place == "accents" else "model.gguf")
        if place == "links":
            (scratch / "blob").symlink_to(model)
            path.symlink_to(scratch / "blob")
        else:
            shutil.copy(model, path)
        Logits(path, prompt(20)).check(daemon.start("2M"))


@pytest.fixture
def tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def edit_through_a_mapping(path):
    """On tmpfs, a write to a page that has been read through the same mapping changes no time."""
    tensors = [(t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors if "_exps" in t.name]
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        for offset, size in tensors:
            half = size // 2
            memory[offset : offset + size] = (
                memory[offset + half : offset + size] + memory[offset : offset + half]
            )


@pytest.mark.parametrize("shards", ["all", "one"])
def test_a_file_in_ram_is_never_served_from_a_copy(daemon, model, scratch, tmpfs, shards):
    run(LLAMA / "llama-gguf-split", "--split-max-tensors", 15, model, scratch / "part")
    paths = sorted(scratch.glob("part-*"))
    for path in paths if shards == "all" else paths[1:2]:
        path.symlink_to(shutil.move(path, tmpfs))
    job = Logits(paths[0], prompt(35), "-ub", 32)
    old = job.check(daemon.start("64M"))
    edit_through_a_mapping(paths[1])
    new = job.check(daemon)
    assert not same(new.logits, old.logits)
    assert notices(old) == notices(new) == []
    assert (summary(old).hit_rate == 100) == (shards == "all")


def test_a_file_in_ram_that_is_truncated_gives_an_error(daemon, model, tmpfs):
    path = shutil.copy(model, tmpfs)
    client = daemon.start("2M").start_verifier(path, "--script", "/dev/stdin", stdin=-1)
    eventually(lambda: daemon.stats()["models"])
    os.truncate(path, 8 * KIB)
    client.stdin.write("1 0 5\n")
    one_line(finish(client, status=1), "truncated")


@pytest.mark.parametrize("change", ["replaced", "rewritten"])
def test_a_changed_file_is_not_served_from_the_cache(daemon, own_model, scratch, change):
    job = Logits(own_model, prompt(20))
    old = job.check(daemon.start("64M")).logits
    other = generate(scratch / "other.gguf", Spec(seed=1))
    if change == "replaced":
        other.replace(own_model)
    else:
        times = own_model.stat()
        with own_model.open("r+b") as file:
            file.write(other.read_bytes())
        os.utime(own_model, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not same(job.check(daemon).logits, old)
