"""The arena's size under real memory cgroups. A neighbour here grows only once there is room, so nothing
is a race; `scripts/bench memory` has the races."""

import collections
import itertools
import json
import mmap
import os
import random
import signal
from pathlib import Path

import pytest
from harness import BUILD, GIB, MIB, eventually, finish, one_line, run
from protocol import Connection

from bench.support.machine import busy_loops, drop_from_page_cache
from bench.support.replay import write_experts
from tests.fixtures.cgroups import memory_limit, neighbour
from tests.fixtures.devices import write_random

HEADROOM = 192 * MIB
LIMIT = 600 * MIB

pytestmark = pytest.mark.plain_build


@pytest.fixture(scope="module")
def weights(disk):
    """Two files of 24 layers with 18 MiB each, and a third with slices of 24 MiB."""
    shapes = {"a": (24, 24, 262_112), "b": (24, 24, 262_112), "large": (1, 2, 24 * MIB)}
    paths = [write_experts(disk / f"memory-{name}.gguf", *shape) for name, shape in shapes.items()]
    for path in paths:
        drop_from_page_cache(path)
    return paths


def resident(daemon):
    """The daemon forgets a model that has no client and no bytes."""
    return collections.Counter({model["name"]: model["resident_bytes"] for model in daemon.stats()["models"]})


def creep_gently(greedy, size):
    """The daemon keeps six eighths of its headroom free. Below five it expects worse, and gives up far more
    than was taken. No step of this neighbour gets that far, however late the daemon looks."""
    greedy.creep_to(size, room=HEADROOM * 11 // 16, step=2 * MIB)


def settled(daemon):
    """The statistics, once the memfd's real memory is within the arena's size."""
    return eventually(lambda: (stats := daemon.stats())["committed_bytes"] <= stats["arena_bytes"] and stats)


def test_the_arena_takes_what_is_free_gives_way_and_grows_back(daemon, weights, limited):
    cgroup = limited(daemon, LIMIT)
    daemon.start(None).ctl("load", weights[0])
    daemon.ctl("load", weights[1])
    full = daemon.stats()
    assert HEADROOM / 2 < cgroup.unused_bytes() <= HEADROOM
    assert (full["target_bytes"], full["auto_size"]) == (LIMIT, True)
    assert full["limited_by"].endswith(cgroup.path.name)
    assert full["ceiling_bytes"] > LIMIT

    with neighbour(BUILD, cgroup) as greedy:
        greedy.creep_to(480 * MIB)
        assert settled(daemon)["arena_bytes"] < 100 * MIB
        assert daemon.verify(weights[1], "--steps", 100)["private_reads"] == 0
    eventually(lambda: daemon.stats()["arena_bytes"] > 0.85 * full["arena_bytes"])
    assert daemon.json("load", weights[0])["bytes"] > 0.75 * full["arena_bytes"]


def test_page_cache_that_nobody_has_mapped_counts_as_free(daemon, weights, limited):
    cgroup = limited(daemon, LIMIT)
    for path in weights[:2]:
        drop_from_page_cache(path)
    run(*cgroup.wrap(), "cksum", *weights[:2])
    assert daemon.start(None).json("load", weights[0])["bytes"] > LIMIT - HEADROOM - 64 * MIB


def test_a_limit_higher_up_is_followed_when_it_is_set_later(daemon, weights):
    with memory_limit(None) as outer, memory_limit(4 * GIB, outer) as inner:
        daemon.start(None, wrapper=inner.wrap()).ctl("load", weights[0])
        outer.set_limit(500 * MIB)
        eventually(lambda: daemon.stats()["limited_by"].endswith(outer.path.name))
        eventually(lambda: daemon.stats()["committed_bytes"] < 500 * MIB - HEADROOM * 3 / 4)
        daemon.stop()


def test_memory_high_is_a_limit(daemon, weights, limited):
    cgroup = limited(daemon, None)
    if cgroup.version == 1:
        pytest.skip("only scripts/test-vm has cgroup v2")
    (cgroup.path / "memory.high").write_text(str(400 * MIB))
    daemon.start(None).ctl("load", weights[0])
    assert 150 * MIB < daemon.stats()["committed_bytes"] < 400 * MIB - HEADROOM / 2
    assert "high 0\n" in (cgroup.path / "memory.events").read_text()


HIDING = {
    "meminfo": "mount --bind /dev/null /proc/meminfo",
    "all but the processes": "mount -t proc -o subset=pid proc /proc",
    # A container sees its own cgroup at the mount point.
    "the cgroups above": 'mount --bind "$0" "$1"',
}


@pytest.mark.parametrize("hidden", HIDING)
def test_the_limit_is_found_where_parts_of_proc_and_sys_are_hidden(daemon, weights, limited, hidden):
    if os.getuid():
        pytest.skip("only root can hide them")
    cgroup = limited(daemon, 400 * MIB)
    top = "/sys/fs/cgroup/memory" if cgroup.version == 1 else "/sys/fs/cgroup"
    script = f'{HIDING[hidden]} && shift && exec "$@"'
    daemon.start(None, wrapper=["unshare", "-m", "sh", "-c", script, cgroup.path, top])
    daemon.ctl("load", weights[0])
    assert 150 * MIB < daemon.stats()["committed_bytes"] < 400 * MIB - HEADROOM / 2
    assert "cannot see" not in daemon.log()


def test_a_daemon_that_cannot_see_its_cgroup_says_so(daemon):
    if os.getuid():
        pytest.skip("only root can hide it")
    daemon.start(
        None, wrapper=["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /sys/fs && exec "$@"', "sh"]
    )
    eventually(lambda: "cannot see any cgroup's limit" in daemon.log())
    assert daemon.stats()["limited_by"] == "the host"


def test_an_explicit_size_gives_way_down_to_the_minimum(daemon, weights, limited):
    cgroup = limited(daemon, LIMIT)
    daemon.start("300M", "--arena-min", "160M").ctl("load", weights[0])
    stats = daemon.stats()
    assert [stats[key] for key in ("arena_bytes", "ceiling_bytes", "limited_by")] == [
        300 * MIB,
        300 * MIB,
        "Arena",
    ]
    with neighbour(BUILD, cgroup) as greedy:
        greedy.creep_to(352 * MIB)
        eventually(lambda: daemon.stats()["limited_by"] == "ArenaMin")
        stats = settled(daemon)
        assert (stats["committed_bytes"], stats["target_bytes"]) == (160 * MIB, 300 * MIB)
        assert "160.0 MiB of a limit of 300.0 MiB, set by ArenaMin" in daemon.ctl("stats").stdout
        assert "set by ArenaMin" in daemon.ctl("top").stdout
        metrics = daemon.ctl("stats", "--prometheus").stdout
        assert 'expertd_limited_by{limit="ArenaMin"} 1\n' in metrics
        assert f"expertd_target_bytes {300 * MIB}\n" in metrics
    eventually(lambda: daemon.stats()["arena_bytes"] == 300 * MIB)


def test_the_minimum_is_checked_and_can_be_reloaded(daemon, scratch):
    settings = scratch / "expertd.conf"
    settings.write_text("Arena=AUTO\nArenaMax=64M\nArenaMin=8M\n")
    daemon.start(None, "--config", settings)
    assert [daemon.stats()[key] for key in ("min_bytes", "limited_by")] == [8 * MIB, "ArenaMax"]
    settings.write_text("Arena=16M\nArenaMax=64M\nArenaMin=32M\n")
    one_line(daemon.ctl("reload", status=1), "minimum, 32.0 MiB", "16.0 MiB")
    settings.write_text("Arena=32M\nArenaMax=64M\nArenaMin=0\n")
    assert daemon.json("reload")["arena_bytes"] == 32 * MIB
    assert (daemon.stats()["min_bytes"], daemon.stats()["auto_size"]) == (0, False)
    assert daemon.json("resize", "auto")["target_bytes"] == 64 * MIB


def test_a_model_that_nobody_uses_goes_first(daemon, weights, limited):
    cgroup = limited(daemon, LIMIT)
    used, idle = weights[:2]
    client = daemon.start(None, "--preload", "no").start_verifier(
        used, "--steps", 48, "--unchecked", "--stay", stdin=-1
    )
    client.stdout.readline()
    daemon.ctl("load", idle, "--layers", "0-11")
    before = resident(daemon)
    with neighbour(BUILD, cgroup) as greedy:
        creep_gently(greedy, 208 * MIB)
        eventually(lambda: resident(daemon)[idle.name] < before[idle.name] - 64 * MIB)
        assert resident(daemon)[used.name] >= before[used.name] - 4 * MIB


def test_pins_go_last_with_a_notice_and_return(daemon, weights, limited):
    cgroup = limited(daemon, LIMIT)
    daemon.start(None).ctl("load", weights[0], "--layers", "0-7")
    pinned = daemon.json("pin", weights[1], "--layers", "0-7")["bytes"]
    with neighbour(BUILD, cgroup) as greedy:
        creep_gently(greedy, 208 * MIB)
        eventually(lambda: resident(daemon)[weights[0].name] < 120 * MIB)
        assert resident(daemon)[weights[0].name] > 16 * MIB
        assert daemon.stats()["pinned_bytes"] == pinned
        assert "giving way" not in daemon.log()

        greedy.creep_to(480 * MIB)
        stats = settled(daemon)
        assert stats["pins_give_way"]
        assert stats["resident_bytes"] == stats["pinned_bytes"] < pinned
        eventually(lambda: "pins are giving way" in daemon.log())
        assert "will be read when there is room" in daemon.ctl("pin", weights[1], "--layers", "0-7").stderr
        assert daemon.verify(weights[0], "--steps", 100)["private_reads"] == 0
    eventually(lambda: not daemon.stats()["pins_give_way"])
    daemon.start_verifier(weights[1], "--stay", stdin=-1)
    eventually(lambda: daemon.stats()["pinned_bytes"] == pinned)


def test_a_slice_that_the_arena_cannot_hold_is_read_privately_and_blocks_nobody(daemon, weights, limited):
    cgroup = limited(daemon, LIMIT)
    daemon.start(None)
    with neighbour(BUILD, cgroup) as greedy:
        greedy.hold(560 * MIB)
        eventually(lambda: daemon.stats()["arena_bytes"] < 24 * MIB)
        clients = [
            daemon.start_verifier(weights[i], "--steps", n, "--top-k", 2) for i, n in ((2, 4), (0, 200))
        ]
        results = [finish(client) for client in clients]
    large, small = (json.loads(result.stdout) for result in results)
    assert large["private_reads"] == large["accepted"]
    assert small["private_reads"] == 0, results[1].stderr + daemon.log()
    eventually(lambda: daemon.stats()["arena_bytes"] > 100 * MIB)
    assert daemon.verify(weights[2], "--steps", 4, "--top-k", 2)["private_reads"] == 0


def test_evict_returns_memory(daemon, weights):
    daemon.start(None).ctl("load", weights[0], "--layers", "0-9")
    client = daemon.start_verifier(weights[0], "--stay", stdin=-1)
    client.stdout.readline()
    assert daemon.stats()["committed_bytes"] >= 180 * MIB
    daemon.ctl("evict", weights[0], "--layers", "0-4")
    eventually(lambda: daemon.stats()["committed_bytes"] < 110 * MIB)
    daemon.ctl("evict", weights[0])
    eventually(lambda: daemon.stats()["committed_bytes"] == 0)


def test_an_idle_daemon_keeps_its_slices_and_no_spare_memory(daemon, weights):
    daemon.start(None, "--preload", "no").verify(weights[0], "--steps", 24)
    eventually(
        lambda: (stats := daemon.stats())["committed_bytes"] < 1.05 * stats["resident_bytes"] + 4 * MIB
    )
    assert daemon.verify(weights[0], "--steps", 24)["misses"] == 0


@pytest.mark.parametrize("arena", ["auto", "1G"])
def test_while_it_may_grow_the_arena_reads_nothing_twice(daemon, weights, arena):
    """Busy loops leave no processor idle for getting memory."""
    daemon.start(arena, "--preload", "no")
    with busy_loops(os.cpu_count()):
        for is_first in True, False:
            misses = [daemon.verify(path, "--steps", 240, "--unchecked")["misses"] for path in weights[:2]]
            assert all(misses) == any(misses) == is_first
    stats = daemon.stats()
    assert stats["evictions"] == 0
    assert 1.05 * stats["resident_bytes"] > stats["bytes_read"] > 640 * MIB


@pytest.mark.parametrize("second", ["another model", "other layers"])
def test_a_load_outranks_idle_slices_and_reports_what_stayed(daemon, weights, second):
    daemon.start("220M", "--preload", "no").verify(weights[0], "--steps", 480, "--unchecked")
    daemon.ctl("load", weights[0], "--layers", "0-11")
    path, choice = (weights[1], []) if second == "another model" else (weights[0], ["--layers", "12-23"])
    loaded = daemon.json("load", path, *choice)
    assert loaded["bytes"] > 0.95 * 216 * MIB
    evicted = daemon.json("evict", path, *choice)
    assert 0 <= evicted["bytes"] - loaded["bytes"] < 2 * MIB


def test_two_daemons_share_one_limit(daemons, weights, limited):
    first, second = daemons(), daemons()
    cgroup = limited(first, LIMIT)
    second.wrapper = first.wrapper
    for daemon, path in zip((first, second), weights, strict=False):
        assert daemon.start(None).verify(path, "--steps", 500, "--unchecked")["private_reads"] == 0
        assert daemon.stats()["resident_bytes"] > 64 * MIB
    eventually(lambda: cgroup.unused_bytes() > HEADROOM / 2)
    second.stop()


def test_the_daemon_is_killed_first(daemon, weights):
    with memory_limit(LIMIT) as cgroup, neighbour(BUILD, cgroup) as greedy:
        daemon.start("200M", "--arena-min", "200M", wrapper=cgroup.wrap()).ctl("load", weights[0])
        assert Path(f"/proc/{daemon.process.pid}/oom_score_adj").read_text() == "1000\n"
        # The kernel may kill again before the first victim's memory is back, so the neighbour's fate is open.
        greedy.hold(450 * MIB)
        assert daemon.process.wait() == -signal.SIGKILL
        daemon.process = None


def test_pages_that_a_client_faults_back_in_are_swept(daemon):
    with Connection(daemon.start("64M"), greet=False) as client:
        client.ask(hello={"version": 1})
        with mmap.mmap(client.descriptors[0], 64 * MIB, prot=mmap.PROT_READ) as arena:
            daemon.process.send_signal(signal.SIGSTOP)
            assert not any(arena[:: mmap.PAGESIZE])
            assert os.fstat(client.descriptors[0]).st_blocks * 512 == 64 * MIB
            daemon.process.send_signal(signal.SIGCONT)
            eventually(lambda: daemon.stats()["committed_bytes"] == 0)


SOAK_SLICES = int(os.environ.get("SOAK_SLICES", "100000"))


@pytest.mark.timeout(300 + SOAK_SLICES // 5000)
def test_no_slice_is_wrong_while_the_size_swings(daemon, limited, scratch):
    """The limit and a neighbour both move it. Each client compares every slice with the file."""
    cgroup = limited(daemon, 256 * MIB)
    path = write_random(scratch / "weights", 8 * 256 * 3 * 12_001 + 1)
    daemon.start(None)
    steps = SOAK_SLICES // (3 * 8 * 3) + 1
    # The last is slow, so that slices are often taken from under it.
    paces = [["--steps", steps]] * 3 + [["--steps", steps // 20, "--linger", 1000]]
    clients = [
        daemon.start_verifier(path, "--layout", "8,256,3,12001", "--top-k", 8, "--seed", seed, *pace)
        for seed, pace in enumerate(paces, 1)
    ]
    dice, sizes = random.Random(1), []
    with neighbour(BUILD, cgroup) as greedy, Connection(daemon) as admin:
        while any(client.poll() is None for client in clients):
            admin.ask(resize={"arena_bytes": dice.choice([4, 24, 48, 64, 72, 80, 96, 128]) * MIB})
            greedy.hold(dice.choice([0, 0, 0, 32, 64, 96]) * MIB)
            sizes.append(admin.stats().arena_bytes)
        counts = [json.loads(finish(client).stdout) for client in clients]
        totals = {key: sum(each[key] for each in counts) for key in counts[0]}
        print(totals, "changes of size:", sum(a != b for a, b in itertools.pairwise(sizes)))
    assert totals["accepted"] >= SOAK_SLICES
    assert totals["misses"] > SOAK_SLICES // 20
    assert len(set(sizes)) > 3
    daemon.ctl("resize", "8M")
    eventually(lambda: daemon.stats()["committed_bytes"] <= 8 * MIB)
