"""An automatic daemon on a machine with swap and a user's systemd. scripts/test-vm makes one for these tests,
which would disturb any other."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, MIB, Server, eventually, process_state, prompt, run, start

from bench.support.replay import write_experts
from tests.fixtures.devices import write_random

SWAP = os.environ.get("EXPERTD_SWAP_DEVICE")
SCOPE = ["systemd-run", "--user", "--scope", "--quiet"]

pytestmark = pytest.mark.skipif(not SWAP, reason="only scripts/test-vm has a machine to spare")


@pytest.fixture
def swap():
    run("mkswap", SWAP)
    run("swapon", SWAP)
    yield
    run("swapoff", SWAP)


@pytest.fixture
def manager(monkeypatch):
    run("systemctl", "start", f"user@{os.getuid()}.service")
    monkeypatch.setenv("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")


@pytest.fixture(scope="module")
def files(disk):
    """More experts than the machine has room for, and the file that the neighbour reads."""
    return write_experts(disk / "weights.gguf", 96, 24, 262_112), write_random(disk / "file", 600 * MIB)


def kernel_count(name):
    return int(re.search(rf"^{name} (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)[1])


def cgroup_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::")


@contextlib.contextmanager
def terminal(daemon, *properties):
    """A shell's scope, in which everything that the test starts then runs."""
    shell = start(*SCOPE, *properties, "sleep", "infinity")
    eventually(lambda: cgroup_of(shell.pid).endswith(".scope"))
    procs = f"/sys/fs/cgroup{cgroup_of(shell.pid)}/cgroup.procs"
    daemon.wrapper = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', procs]
    try:
        yield shell
    finally:
        daemon.wrapper = []


@pytest.mark.usefixtures("swap")
@pytest.mark.parametrize("where", ["no systemd", "a terminal", "a limit"])
def test_the_arena_gives_way_to_a_neighbour_that_rereads_a_file(daemon, files, cleanup, request, where):
    """An idle program is there too, since the kernel swaps that as readily as the arena."""
    if where != "no systemd":
        request.getfixturevalue("manager")
        cleanup.enter_context(terminal(daemon, *(["-pMemoryMax=1200M"] if where == "a limit" else [])))
    weights, file = files
    Path("/proc/sys/vm/drop_caches").write_text("1")
    idle = start(*daemon.wrapper, BUILD / "tests/neighbour", stdin=subprocess.PIPE)
    print(200 * MIB, file=idle.stdin, flush=True)
    idle.stdout.readline()
    daemon.launch("sleep", "infinity")
    eventually(daemon.answers)
    daemon.ctl("load", weights)
    before, swapped = daemon.stats()["committed_bytes"], kernel_count("pswpout")
    assert before > 600 * MIB

    for _ in range(12):
        read_before = kernel_count("pgpgin")
        run(*daemon.wrapper, "cat", file, stdout=subprocess.DEVNULL)
    read_again = (kernel_count("pgpgin") - read_before) * 1024
    swapped = (kernel_count("pswpout") - swapped) * os.sysconf("SC_PAGESIZE")
    after = daemon.stats()["arena_bytes"]
    print(f"{where}: {swapped // MIB} MiB swapped; the arena went from {before // MIB} to {after // MIB} MiB")
    assert after < before - 200 * MIB
    assert swapped < 600 * MIB // 8
    assert read_again < 60 * MIB


@pytest.mark.usefixtures("manager")
def test_the_kernel_kills_an_automatic_daemon_and_nothing_else_ends(daemon, model, scratch):
    with terminal(daemon, "-pOOMPolicy=stop") as shell:
        server = Server(scratch, daemon, "-m", model, "-c", 256, "-nr", "-t", 1)
        expected, pid, kills = server.complete(prompt(8), 4), daemon.stats()["pid"], kernel_count("oom_kill")
        scope = cgroup_of(pid).rpartition("/")[2]
        Path("/proc/sysrq-trigger").write_text("f")
        eventually(lambda: process_state(pid) in ("gone", "Z"))
        assert kernel_count("oom_kill") == kills + 1
        # systemd has dealt with the kill once it has stopped the scope that it happened in.
        eventually(lambda: run("systemctl", "--user", "-q", "is-active", scope, status=None).returncode)
        assert (shell.poll(), server.process.poll()) == (None, None)
        assert server.complete(prompt(8), 4) == expected
        server.stop()


@pytest.mark.usefixtures("manager")
@pytest.mark.parametrize("holder", ["scope", "slice"])
@pytest.mark.parametrize("limit", ["MemoryMax=700M", "MemoryHigh=700M", "CPUQuota=150%"])
def test_an_automatic_daemon_stays_within_the_users_limit(daemon, holder, limit):
    if holder == "slice":
        run("systemctl", "--user", "set-property", "--runtime", "limited.slice", limit)
    with terminal(daemon, f"-p{limit}" if holder == "scope" else "--slice=limited.slice") as shell:
        daemon.launch("sleep", "infinity")
        eventually(daemon.answers)
        ours, theirs = Path(cgroup_of(daemon.stats()["pid"])), Path(cgroup_of(shell.pid))
        assert ours.parent == theirs.parent
        assert (ours == theirs) == (holder == "scope")
