"""A signal reaches the command once, however it was sent, and the command's end is expertctl's."""

import os
import signal
import sys
from pathlib import Path

import pytest
from harness import Server, eventually, finish, prompt

# It takes each signal as soon as it comes, so that two are not merged into one.
COUNTER = """
import os, signal
watched = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print(flush=True)
while (number := signal.sigwait(watched)) != signal.SIGUSR1:
    print(number.name, flush=True)
"""


def family(process):
    """expertctl, the command and the witness."""

    def children():
        return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()

    eventually(lambda: "signal-witness\n" in [Path(f"/proc/{pid}/comm").read_text() for pid in children()])
    return [process.pid, *map(int, children())]


def to_expertctl(process, number):
    process.send_signal(number)


def to_the_group(process, number):
    os.killpg(process.pid, number)


def to_each_process(process, number):
    """As systemd stops a unit."""
    for pid in family(process):
        os.kill(pid, number)


@pytest.mark.parametrize("send", [to_expertctl, to_the_group, to_each_process])
def test_a_signal_arrives_once(daemon, send):
    process = daemon.start("1M").launch(sys.executable, "-c", COUNTER, start_new_session=True)
    process.stdout.readline()
    family(process)
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        send(process, number)
        assert process.stdout.readline() == f"{number.name}\n"
    # expertctl takes SIGUSR1 before a pending SIGTERM, so it must be done with that first.
    status = Path(f"/proc/{process.pid}/status")
    eventually(lambda: "ShdPnd:\t0000000000000000" in status.read_text())
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.read() == ""
    finish(process)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGSEGV])
def test_expertctl_ends_by_the_commands_signal(daemon, number):
    """systemd takes an end by SIGTERM for a clean stop, but not a status of 143."""
    script = f"import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), {int(number)})"
    env = {"ASAN_OPTIONS": "detect_leaks=0:handle_segv=0"}
    daemon.start("1M").run("prlimit", "--core=0", sys.executable, "-c", script, env=env, status=-number)


@pytest.mark.parametrize("send", [to_the_group, to_each_process])
def test_a_server_stops_cleanly(daemon, model, scratch, send):
    server = Server(scratch, daemon.start("1M"), "-m", model, "-c", 512, start_new_session=True)
    server.complete(prompt(10), 2)
    send(server.process, signal.SIGTERM)
    assert server.process.wait() == 0
    assert "second interrupt" not in server.stop().stderr
