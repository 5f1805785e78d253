"""The daemon's socket and state directory, and which file a set of pins belongs to."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import EXPERTD, eventually, finish, one_line, run
from protocol import Connection


def copy(source, path):
    shutil.copy(source, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path


@pytest.fixture
def base(model, scratch):
    return copy(model, scratch / "base.gguf")


@pytest.fixture
def fine_tune(model, scratch):
    """It differs only where the fingerprint does not look."""
    path = copy(model, scratch / "tuned.gguf")
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(b"\x11" * 16)
    return path


def pin(daemon, path, experts):
    return daemon.json("pin", path, "--experts", experts)["bytes"]


def pinned(daemon):
    """The pinned bytes of each model that has some, once the daemon has read them."""
    with Connection(daemon) as peer:
        return {model.name: model.pinned_bytes for model in peer.settle().models if model.pinned_bytes}


def pinned_when_opened(daemon, path):
    client = daemon.start_verifier(path, "--steps", 3, "--stay", stdin=subprocess.PIPE)
    assert client.stdout.readline()
    result = pinned(daemon)
    finish(client)
    return result


def restart(daemon):
    daemon.stop()
    return daemon.start("64M")


def assert_refused(second, state):
    result = run(EXPERTD, "--socket", second.socket, "--state-dir", state, "--exit-idle", 1, status=1)
    one_line(result, "another daemon", state)


def test_two_daemons_cannot_share_a_state_directory(daemons, base):
    first, second = daemons().start("64M"), daemons()
    size = pin(first, base, "0-7")
    second.state.symlink_to(first.state)
    assert_refused(second, first.state)
    assert_refused(second, second.state)
    first.kill()
    assert pinned_when_opened(second.start("64M"), base) == {"base.gguf": size}


@pytest.mark.parametrize("change", ["chmod", "link", "move"])
def test_a_model_whose_inode_changes_in_use_is_held_once(daemon, base, change):
    size = pin(daemon.start("64M"), base, "0-7")
    first = daemon.start_verifier(base, "--steps", 9, "--stay", stdin=subprocess.PIPE)
    first.stdout.readline()
    other = base.with_name("other.gguf")
    if change == "chmod":
        base.chmod(0o600)
    else:
        (os.link if change == "link" else os.rename)(base, other)

    assert list(pinned_when_opened(daemon, base if change == "chmod" else other).values()) == [size]
    stats = daemon.stats()
    assert (len(stats["models"]), stats["pinned_bytes"]) == (1, size)
    finish(first)


def test_a_save_that_was_killed_leaves_nothing_behind(daemon, base, faults):
    size = pin(daemon.start("64M"), base, "0-7")
    daemon.stop()
    (daemon.state / "notes.txt").touch()
    before = set(daemon.state.iterdir())

    daemon.start("64M", env=faults("killed")).ctl("pin", base, "--experts", 8, status=1)
    daemon.kill()
    assert list(daemon.state.glob("*.tmp"))
    assert set(daemon.start("64M").state.iterdir()) == before
    assert pinned_when_opened(daemon, base) == {"base.gguf": size}


@pytest.mark.parametrize("restarted", [False, True])
def test_a_fine_tune_does_not_take_the_pins_of_its_base(daemon, base, fine_tune, restarted):
    size = pin(daemon.start("64M"), base, "0-7")
    if restarted:
        restart(daemon)
    assert "tuned.gguf" not in pinned_when_opened(daemon, fine_tune)
    assert pinned_when_opened(daemon, base) == {"base.gguf": size}


def test_a_fine_tune_and_its_base_each_keep_their_own_pins(daemon, base, fine_tune):
    daemon.start("64M")
    sizes = {"base.gguf": pin(daemon, base, "0-7"), "tuned.gguf": pin(daemon, fine_tune, "8-9")}
    assert pinned(daemon) == sizes
    restart(daemon).ctl("restore")
    assert pinned(daemon) == sizes
    daemon.ctl("unpin", fine_tune)
    restart(daemon).ctl("restore")
    assert pinned(daemon) == {"base.gguf": sizes["base.gguf"]}


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("way", ["renamed", "copied"])
def test_pins_follow_a_model_that_has_moved(daemon, base, way, restarted):
    size = pin(daemon.start("64M"), base, "0-7")
    moved = base.with_name("moved.gguf")
    if way == "copied":
        copy(base, moved)
        base.unlink()
    else:
        base.rename(moved)
    if restarted:
        restart(daemon)
    assert list(pinned_when_opened(daemon, moved).values()) == [size]


def test_a_deleted_socket_is_made_again(daemon, model):
    daemon.start("8M")
    for deleted in ["socket"], ["socket.lock", "socket"]:
        for name in deleted:
            (daemon.folder / name).unlink()
        eventually(daemon.answers, 20)
        assert daemon.socket.stat().st_mode & 0o777 == 0o600
    assert daemon.verify(model, "--steps", 3)["private_reads"] == 0
    daemon.stop()
    assert not daemon.socket.exists()


def test_a_deleted_state_directory_is_made_again(daemons, base):
    daemon = daemons().start("64M")
    size = pin(daemon, base, "0-7")
    shutil.rmtree(daemon.state.rename(daemon.folder / "deleted"))
    eventually(lambda: list(daemon.state.glob("*.pins")), 20)
    assert_refused(daemons(), daemon.state)
    size += pin(daemon, base, "8")
    assert pinned_when_opened(restart(daemon), base) == {"base.gguf": size}


def test_a_daemon_removes_only_its_own_socket(daemons):
    first, second = daemons().start("8M"), daemons()
    first.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, first.process.pid, os.WSTOPPED)
    first.socket.unlink()
    Path(f"{first.socket}.lock").unlink()
    second.socket, second.env = first.socket, first.env
    second.start("8M")
    # The second daemon would make a deleted socket again, but not as the inode that this link keeps.
    os.link(second.socket, second.folder / "link")

    first.stop()
    assert second.socket.samefile(second.folder / "link")
    assert second.stats()["pid"] == second.process.pid
    second.stop()


def test_a_lack_of_descriptors_is_logged_and_passes(daemon, model):
    daemon.start("8M", wrapper=["prlimit", "--nofile=32:32"])
    with contextlib.ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(Connection(daemon, greet=False))
        eventually(lambda: re.search("too many open files|descriptors", daemon.log(), re.IGNORECASE), 20)
    assert re.search(r"\b32\b", daemon.log())
    assert len(daemon.log().splitlines()) < 5
    eventually(daemon.answers)
    assert daemon.verify(model, "--steps", 3)["private_reads"] == 0
