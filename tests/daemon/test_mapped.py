"""Models that fit in memory, and so are computed from the page cache."""

import re
import resource
import shutil
from pathlib import Path

import pytest
from harness import (
    BUILD,
    GIB,
    MAPPING,
    MIB,
    PAGING,
    Logits,
    Server,
    assert_paged,
    eventually,
    notices,
    prompt,
    same,
    stock_completion,
)
from page_cache import cached_share, expert_ranges
from protocol import Connection, frame, request

from bench.support.machine import drop_from_page_cache
from tests.fixtures.cgroups import memory_limit, neighbour

FLAGS = ["-c", 512, "-nr", "-np", 1, "-t", 1, "--cache-ram", 0]
TEXT = prompt(20)
MOVED = "expertd: paging generated.gguf through the arena from now on"


def bytes_read_by_children():
    return 512 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock


def mapped(daemon):
    return [model["mapped"] for model in daemon.stats()["models"]]


def share_read(daemon, job, model):
    """Runs the job, which must be mapped, and returns the share of the file that it read."""
    before = bytes_read_by_children()
    result = job.paged(daemon)
    read = bytes_read_by_children() - before
    assert same(result.logits, job.stock())
    assert (len(MAPPING.findall(result.stderr)), notices(result)) == (1, [])
    assert_paged(result)
    stats = daemon.stats()
    assert (stats["bytes_read"], stats["committed_bytes"], stats["misses"]) == (0, 0, 0)
    return read / model.stat().st_size


@pytest.mark.plain_build
def test_a_cached_model_is_neither_read_nor_copied(daemon, oversized_model):
    job = Logits(oversized_model, TEXT)
    job.stock()
    assert share_read(daemon, job, oversized_model) < 0.05


@pytest.mark.plain_build
def test_a_cold_model_is_read_once_however_often_it_runs(daemon, oversized_model):
    job = Logits(oversized_model, TEXT)
    job.stock()
    drop_from_page_cache(oversized_model)
    assert 0.95 < share_read(daemon, job, oversized_model) < 1.1
    assert share_read(daemon, job, oversized_model) < 0.05


def test_a_mapped_model_shows_like_any_other(daemon, model, scratch):
    server = Server(scratch, daemon, "-m", model, *FLAGS)
    server.complete(TEXT, 32)
    stats = daemon.stats()
    [shown], [client] = stats["models"], stats["clients"]
    assert (shown["name"], shown["mapped"], shown["resident_bytes"]) == (model.name, True, 0)
    assert min(shown["hits"], client["generation_speed"]) > 0
    assert client["verdict"]["limit"] == "compute"
    assert " mapped " in daemon.ctl("stats").stdout
    assert " mapped\n" in daemon.ctl("top").stdout
    assert notices(server.stop()) == []


@pytest.mark.parametrize("way", ["size", "load", "pin"])
def test_a_size_a_load_or_a_pin_means_the_arena(daemon, model, way):
    daemon.start("1G" if way == "size" else None)
    if way != "size":
        daemon.ctl(way, model, "--layers", 0)
    result = Logits(model, TEXT).check(daemon)
    assert PAGING.search(result.stderr)
    assert mapped(daemon) == [False]
    assert daemon.stats()["resident_bytes"] > 0


@pytest.mark.parametrize("arena", [None, "4M"])
def test_only_a_mapped_model_asks_for_huge_pages(daemon, model, scratch, arena):
    """khugepaged would otherwise read the experts on either side of each dense weight."""
    server = Server(scratch, daemon.start(arena), "-m", model, *FLAGS)

    def asks():
        server.complete(TEXT)
        maps = Path(f"/proc/{daemon.stats()['clients'][0]['pid']}/smaps").read_text()
        return any("hg" in flags.split() for flags in re.findall(r"(?s)\.gguf\n.*?VmFlags:([^\n]*)", maps))

    assert asks() == (arena is None)
    daemon.ctl("resize", "4M")
    assert not asks()
    assert_paged(server.stop())


@pytest.mark.parametrize("way", ["size", "load", "pin", "another engine"])
def test_a_running_model_moves_to_the_arena_and_stays(daemon, model, scratch, way):
    path = Path(shutil.copy(model, scratch))
    drop_from_page_cache(path)
    server = Server(scratch, daemon.start(None), "-m", path, *FLAGS)
    expected = server.complete(TEXT)
    assert mapped(daemon) == [True]
    if way == "size":
        daemon.ctl("resize", "4M")
    elif way == "another engine":
        daemon.verify(path, "--steps", 3, "--unchecked")
    else:
        daemon.ctl(way, path, "--layers", 0)
    assert server.complete(TEXT) == expected
    assert cached_share(path, expert_ranges(path)) < 0.3

    daemon.ctl("resize", "auto")
    daemon.ctl("unpin", path, status=None)
    daemon.ctl("evict", path)
    assert server.complete(TEXT) == expected
    assert mapped(daemon) == [False]
    assert daemon.stats()["resident_bytes"] > 0
    result = server.stop()
    assert notices(result) == [MOVED]
    assert_paged(result)


def test_a_mapped_models_experts_are_uploaded_to_a_gpu(daemon, model, gpu):
    result = Logits(model, prompt(67), "-ub", 32, "-ngl", 99, "--cpu-moe", programs=gpu).check(daemon)
    assert MAPPING.search(result.stderr)
    assert daemon.stats()["bytes_uploaded"] > 0 == daemon.stats()["bytes_read"]


def test_a_mapped_model_needs_no_daemon(daemon, model, scratch):
    server = Server(scratch, daemon.start(None), "-m", model, *FLAGS)
    expected = server.complete(TEXT)
    daemon.kill()
    assert server.complete(TEXT) == expected
    daemon.start(None)
    eventually(lambda: server.complete(TEXT) == expected and daemon.stats()["hits"])
    assert (mapped(daemon), daemon.stats()["bytes_read"]) == ([True], 0)
    assert_paged(server.stop())


def test_only_as_many_models_are_mapped_as_fit_together(daemon, model, models, scratch):
    daemon.start(None, "--arena-max", "32M")
    first = Server(scratch, daemon, "-m", model, *FLAGS)
    expected = first.complete(TEXT)
    assert PAGING.search(Logits(models(seed=1), TEXT).check(daemon).stderr)
    assert first.complete(TEXT) == expected
    assert daemon.stats()["committed_bytes"] <= 32 * MIB
    assert MAPPING.search(first.stop().stderr)


def test_an_offer_of_any_size_is_safe(daemon, model):
    with Connection(daemon.start(None)) as greedy, Connection(daemon) as modest:
        greedy.open(model, mapped_bytes=2**64 - 1)
        modest.open(model, n_experts=8, mapped_bytes=MIB)
        assert (greedy.news().is_mapped, modest.news().is_mapped) == (0, 1)
        modest.send(request([0]) + frame(progress={"wait": True}))
        assert modest.receive().HasField("ready")
        assert not modest.news().is_mapped


@pytest.mark.plain_build
def test_a_client_under_a_limit_of_its_own_uses_the_arena(daemon, oversized_model):
    job = Logits(oversized_model, TEXT)
    expected = job.stock()
    drop_from_page_cache(oversized_model)
    daemon.start(None)
    with memory_limit(400 * MIB) as cgroup:
        daemon.wrapper = cgroup.wrap()
        result = job.paged(daemon)
        daemon.wrapper = []
        assert cgroup.oom_kills() == 0
    assert same(result.logits, expected)
    assert PAGING.search(result.stderr)
    assert_paged(result)


@pytest.mark.plain_build
def test_a_server_whose_model_fits_outlasts_squeezes(daemon, oversized_model, limited, scratch):
    """The arena's size is ever slower to rise again, so `scripts/bench memory squeeze` has more of them."""
    expected = stock_completion(scratch, ["-m", oversized_model, *FLAGS], TEXT, 4)
    size = oversized_model.stat().st_size
    drop_from_page_cache(oversized_model)
    cgroup = limited(daemon, GIB)
    server = Server(scratch, daemon.start(None), "-m", oversized_model, *FLAGS)
    assert server.complete(TEXT, 4) == expected
    assert mapped(daemon) == [True]
    room = daemon.stats()["arena_bytes"]
    for turn in range(3):
        with neighbour(BUILD, cgroup) as greedy:
            # At first the kernel takes the page cache by itself. Later the arena must give way.
            (greedy.creep_to if turn else greedy.hold)(room - size // 2)
            eventually(lambda: daemon.stats()["arena_bytes"] < 0.6 * size)
            assert server.complete(TEXT, 4) == expected
            assert mapped(daemon) == [False]
        eventually(lambda: daemon.stats()["arena_bytes"] > size)
        assert server.complete(TEXT, 4) == expected
    misses = daemon.stats()["misses"]
    assert server.complete(TEXT, 4) == expected
    assert daemon.stats()["misses"] == misses
    result = server.stop()
    assert notices(result) == [MOVED]
    assert_paged(result)
