"""llama.cpp under a memory limit, started as a user would: with no daemon beforehand, and no size."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from harness import (
    BUILD,
    LLAMA,
    MIB,
    Logits,
    Server,
    eventually,
    notices,
    one_line,
    process_state,
    prompt,
    summary,
)
from protocol import Connection

from bench.support.machine import drop_from_page_cache
from tests.fixtures.cgroups import memory_limit, neighbour

LIMIT = 600 * MIB

pytestmark = pytest.mark.plain_build


@pytest.fixture
def large(models):
    """420 MiB of experts. A token takes 24 KiB of KV cache, and the model's context is 16,384 tokens."""
    path = models(layers=48, experts=72, top_k=2, context=16384)
    drop_from_page_cache(path)
    return path


def fill(daemon, model):
    daemon.ctl("load", model)
    return daemon.stats()["committed_bytes"]


def stop_cleanly(server, is_too_long=False):
    result = server.stop()
    warnings = ["tokens of context leave too little for experts" in line for line in notices(result)]
    assert (summary(result).private, warnings) == (0, [True] * is_too_long), notices(result)


def test_the_arena_gives_way_to_a_growing_prompt_cache(daemon, large, limited, scratch):
    limited(daemon, LIMIT)
    flags = ["-c", 1024, "-np", 1, "-ctk", "f32", "-ctv", "f32", "--cache-ram", 8192]
    server = Server(scratch, daemon, "-m", large, *flags)
    first, before = server.complete(prompt(64), 2), fill(daemon, large)
    for seed in range(1, 16):
        server.complete("abcdefghijklmnop"[seed] + prompt(320, seed), 1, cache_prompt=True)
    assert daemon.stats()["committed_bytes"] < before - 150 * MIB
    assert server.complete(prompt(64), 2) == first
    stop_cleanly(server)


@pytest.mark.parametrize(
    ("n_tokens", "flags"),
    [(16, ["-c", 15000]), (16, ["-c", 0]), (2000, ["-c", 2048, "-ub", 2048, "-fa", "off"])],
)
def test_large_buffers_push_out_a_model_that_nobody_uses(daemon, large, limited, scratch, n_tokens, flags):
    """The arena may rest anywhere within a quarter of its headroom, so each case takes far more than the
    bound asks. A batch's buffer takes memory only as far as the prompt fills it."""
    limited(daemon, LIMIT)
    before = fill(daemon, large)
    server = Server(scratch, daemon, "-m", large, *flags)
    server.complete(prompt(n_tokens), 2)
    assert daemon.stats()["committed_bytes"] < before - 64 * MIB
    stop_cleanly(server, is_too_long=2048 not in flags)


def test_a_model_from_the_download_cache_needs_no_size(daemon, large, limited, scratch):
    limited(daemon, LIMIT)
    repository, revision = scratch / "models--tests--generated", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    (repository / "snapshots" / revision).mkdir(parents=True)
    os.link(large, repository / "snapshots" / revision / "generated-Q4_K_M.gguf")
    flags = ["-hf", "tests/generated", "--offline", "-c", 15000]
    server = Server(scratch, daemon, *flags, env={"LLAMA_CACHE": str(scratch)})
    server.complete(prompt(256), 2)
    assert 32 * MIB < fill(daemon, large) < 200 * MIB
    stop_cleanly(server, is_too_long=True)


def test_more_servers_and_another_program_find_room(daemon, large, limited, scratch):
    cgroup = limited(daemon, 800 * MIB)
    daemon.start("800M")
    flags = ["-m", large, "-c", 2048]
    servers = [Server(scratch, daemon, *flags)]
    expected = servers[0].complete(prompt(64), 2)
    fill(daemon, large)
    servers += [Server(scratch, daemon, *flags) for _ in range(2)]
    with neighbour(BUILD, cgroup) as greedy:
        greedy.creep_to(300 * MIB)
        assert [server.complete(prompt(64), 2) for server in servers] == [expected] * 3
    for server in servers:
        stop_cleanly(server)


def test_run_resizes_an_automatic_daemon_or_says_why_not(daemon, large, limited):
    limited(daemon, LIMIT)
    assert "started a daemon" in daemon.ctl("pin", large, "--layers", "0-5").stderr
    job = Logits(large, prompt(64))
    assert notices(job.check(daemon, flags=["--arena", "200M"])) == [
        "expertctl: resized the running daemon's arena from 600.0 MiB to 200.0 MiB"
    ]
    assert daemon.stats()["committed_bytes"] <= daemon.stats()["target_bytes"] == 200 * MIB
    [notice] = notices(job.check(daemon, flags=["--arena", "20M"]))
    assert "--arena has no effect" in notice
    assert "unpin first" in notice


def test_an_oom_kill_is_named(daemon, large):
    with memory_limit(200 * MIB) as cgroup:
        daemon.wrapper = cgroup.wrap()
        command = [LLAMA / "llama-completion", "-m", large, "-c", 16384, "-p", "a"]
        result = daemon.run(*command, status=-signal.SIGKILL)
        last = result.stderr.splitlines()[-1]
        assert "llama-completion was killed for lack of memory" in last
        assert f"{cgroup.path.name} has 200.0 MiB" in last
        assert "lack of memory" not in daemon.run("sh", "-c", "kill -KILL $$", status=-signal.SIGKILL).stderr
    daemon.wrapper = []


def daemon_pid(daemon, other_than=None):
    def answer():
        result = daemon.ctl("stats", "--json", status=None)
        return not result.returncode and (pid := json.loads(result.stdout)["pid"]) != other_than and pid

    return eventually(answer)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_an_automatic_daemon_comes_back(daemon, model, scratch, ending):
    first = Server(scratch, daemon, "-m", model, "-c", 512, flags=["--arena", "8M"])
    second = Server(scratch, daemon, "-m", model, "-c", 512)
    expected, old = second.complete(prompt(8), 4), daemon_pid(daemon)
    first.stop()
    os.kill(old, ending)
    new = daemon_pid(daemon, other_than=old)
    eventually(lambda: second.complete(prompt(8), 4) == expected and daemon.stats()["misses"])
    assert daemon.stats()["target_bytes"] == 8 * MIB
    assert "libexpertd-llama" not in Path(f"/proc/{new}/maps").read_text()
    assert "expertctl: started the daemon again" in notices(second.stop())


def test_stop_ends_an_automatic_daemon_for_good(daemon, model, scratch):
    server = Server(scratch, daemon, "-m", model, "-c", 512, flags=["--arena", "64M"])
    expected, pid = server.complete(prompt(8), 4), daemon_pid(daemon)
    daemon.ctl("pin", model, "--layers", 0)
    assert daemon.ctl("stop").stdout == "Stopped the daemon.\n"
    assert process_state(pid) in ("gone", "Z")
    # This is three times the pause before a restart.
    time.sleep(1.5)
    assert server.complete(prompt(8), 4) == expected
    assert daemon.json("stop") == {"stopped": False}
    assert summary(server.stop()).private > 0
    assert list((daemon.folder / "expertd").glob("*.pins"))


def test_another_daemon_is_neither_stopped_nor_resized_nor_restarted(daemon):
    one_line(daemon.start("8M").ctl("stop", status=1), "systemctl")
    with Connection(daemon) as client:
        assert "not started by expertctl" in client.ask(stop={}).refusal.cause
    result = daemon.run("sh", "-c", f"kill {daemon.process.pid}; sleep 1.5", flags=["--arena", "4M"])
    assert "--arena has no effect: a daemon is already running, with an arena of 8.0 MiB" in result.stderr
    assert not daemon.answers()
