"""`expertctl mirror`, and the daemon's reading from two drives. The verifier checks every byte."""

import filecmp
import json
import os
import pty
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import KIB, LLAMA, MIB, Daemon, Logits, eventually, finish, notices, one_line, prompt, run, same
from protocol import Connection, catalog, frame

from tests.fixtures import devices

SCRIPTED = "--script", "/dev/stdin", "--echo"
NOBODY = 65534
EVERY_EXPERT = "".join(f"1 {g} {e} {e + 1} {e + 2} {e + 3}\n" for g in range(3) for e in range(0, 64, 4))


@pytest.fixture
def copy(model, loop):
    """Where the model's mirror lies."""
    return loop.folder / model.name


def flip_byte(path, offset):
    """The file keeps its size and its mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)
        os.fsync(file.fileno())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@dataclass
class Reader:
    """A client that stays, and reads the whole model through a small arena whenever it is asked to."""

    process: subprocess.Popen
    daemon: Daemon

    def read_all(self):
        self.process.stdin.write(EVERY_EXPERT)
        self.process.stdin.flush()
        counts = [json.loads(self.process.stdout.readline()) for _ in EVERY_EXPERT.splitlines()]
        assert counts[-1]["private_reads"] == 0

    def mirror(self):
        [mirror] = self.daemon.stats()["mirrors"]
        return mirror

    def read_until(self, key):
        return eventually(lambda: self.read_all() or self.mirror()[key])

    def leave(self):
        return finish(self.process)


@pytest.fixture
def reading(daemon, cleanup):
    """Starts readers, which end before their drives are unmounted."""

    def begin(model, *flags):
        reader = Reader(daemon.start_verifier(model, *SCRIPTED, *flags, stdin=subprocess.PIPE), daemon)
        cleanup.callback(reader.process.kill)
        reader.read_all()
        return reader

    return begin


def test_a_mirror_is_made_listed_and_removed_without_a_daemon(daemon, model, copy):
    assert daemon.json("mirror", "--list") == []
    assert "of which 0 B" not in daemon.ctl("mirror", model, copy.parent).stdout
    assert filecmp.cmp(model, copy, shallow=False)
    assert "of which 0 B" in daemon.ctl("mirror", model, copy.parent).stdout
    assert daemon.json("mirror", "--list") == [
        {"model": str(model), "mirror": str(copy), "list": "user", "state": "present"}
    ]
    assert str(copy) in daemon.ctl("mirror").stdout

    daemon.ctl("mirror", "--remove", model)
    assert daemon.json("mirror", "--list") == []
    assert copy.exists()
    one_line(daemon.ctl("mirror", "--remove", model, status=1), "no such mirror")


def test_copying_draws_a_bar_on_a_terminal(daemon, model, copy):
    terminal, its_end = pty.openpty()
    daemon.ctl("mirror", model, copy.parent, stderr=its_end)
    assert b"Copying [#" in os.read(terminal, 65536)
    os.close(terminal)
    os.close(its_end)


def test_a_copy_that_was_cut_short_is_mended_and_resumed(daemon, model, copy):
    partial = Path(f"{copy}.expertd-part")
    partial.write_bytes(model.read_bytes()[: 17 * MIB])
    flip_byte(partial, 5 * MIB)
    # One chunk of 4 MiB is wrong, and the four before the cut are otherwise whole.
    written = (model.stat().st_size - 12 * MIB) / MIB
    assert f"of which {written:.1f} MiB" in daemon.ctl("mirror", model, copy.parent).stdout
    assert filecmp.cmp(model, copy, shallow=False)
    assert not partial.exists()


def test_another_file_of_the_same_name_is_refused_and_kept(daemon, model, copy):
    shutil.copy(model, copy)
    flip_byte(copy, model.stat().st_size - 1)
    before = copy.read_bytes()
    one_line(daemon.ctl("mirror", model, copy.parent, status=1), copy, "is not a copy")
    assert same(copy.read_bytes(), before)
    assert daemon.json("mirror", "--list") == []


def test_bad_destinations_and_arguments_are_refused(daemon, model, loop, scratch):
    one_line(daemon.ctl("mirror", model, scratch / "new", status=1), "same drive")
    assert not (scratch / "new").exists()
    one_line(daemon.ctl("mirror", model, "/dev/shm", status=1), "in memory")
    one_line(daemon.ctl("mirror", model, scratch / "not/mounted", status=1), "No such file")
    one_line(daemon.ctl("mirror", model, loop.folder / "a\tb", status=1), "a tab")
    one_line(daemon.ctl("mirror", scratch / "absent.gguf", loop.folder, status=1), "absent.gguf")
    run("fallocate", "-l", shutil.disk_usage(loop.folder).free, loop.folder / "filler")
    one_line(daemon.ctl("mirror", model, loop.folder, status=1), "the copy needs")
    for arguments in [model], ["--remove"], ["--list", model], [model, scratch, scratch]:
        one_line(daemon.ctl("mirror", *arguments, status=2), "--help")


def test_a_damaged_list_is_kept_and_only_costs_the_mirrors(daemon, reading, model, copy):
    daemon.ctl("mirror", model, copy.parent)
    listed = daemon.folder / "config/expertd/mirrors"
    assert listed.read_text() == f"# expertd-mirrors 1\n{model}\t{copy}\n"
    listed.write_text("# expertd-mirrors 2\n")
    one_line(daemon.ctl("mirror", model, copy.parent, status=1), listed)
    assert listed.read_text() == "# expertd-mirrors 2\n"
    daemon.start("2M")
    one_line(reading(model).leave(), listed)


def test_a_model_that_has_gone_can_be_taken_off_the_list(daemon, model, loop, scratch):
    own = Path(shutil.copy(model, scratch))
    daemon.ctl("mirror", own, loop.folder)
    own.unlink()
    assert daemon.json("mirror")[0]["state"] == "model missing"
    daemon.ctl("mirror", "--remove", own, loop.folder)
    assert daemon.json("mirror") == []


def test_llama_reads_split_files_from_both_drives_with_stocks_logits(daemon, reading, model, loop, scratch):
    run(LLAMA / "llama-gguf-split", "--split-max-size", "10M", model, scratch / "split")
    first = min(scratch.glob("split-*"))
    daemon.start("4M").ctl("mirror", first, loop.folder)
    assert len(list(loop.folder.glob("split-*"))) == len(list(scratch.glob("split-*"))) > 1

    holder = reading(first, "--unchecked")
    mirrors = daemon.stats()["mirrors"]
    assert all(each["compared_bytes"] == each["bytes"] for each in mirrors)
    before = [device["bytes_read"] for device in daemon.stats()["devices"]]

    def both_have_read():
        assert notices(Logits(first, prompt(64)).check(daemon)) == []
        return all(
            new["bytes_read"] > old for new, old in zip(daemon.stats()["devices"], before, strict=True)
        )

    eventually(both_have_read)
    assert len(before) == 2
    assert "in use" in daemon.ctl("stats").stdout
    assert holder.leave().stderr == ""


def test_a_mirror_is_compared_once_for_all_clients(daemon, reading, model, copy):
    daemon.ctl("mirror", model, copy.parent)
    daemon.start("2M")
    first = reading(model)
    eventually(lambda: first.mirror()["compared_bytes"] == model.stat().st_size)
    first.leave()
    eventually(lambda: not daemon.stats()["devices"])

    second = reading(model)
    second.read_until("bytes_read")
    stats = daemon.stats()
    assert sum(device["bytes_read"] for device in stats["devices"]) == stats["clients"][0]["bytes_read"]


@pytest.mark.parametrize("share", [0.1, 0.6, 0.99])
def test_a_changed_byte_is_never_served(daemon, reading, model, copy, share):
    daemon.start("2M").ctl("mirror", model, copy.parent)
    offset = int(model.stat().st_size * share)
    flip_byte(copy, offset)
    reader = reading(model)
    assert reader.read_until("problem") == f"it differs from the model at byte {offset}"
    served = reader.mirror()["bytes_read"]
    reader.read_all()
    assert reader.mirror()["bytes_read"] == served
    one_line(reader.leave(), copy, "differs")
    assert "differs" in daemon.log()


def overwrite(copy):
    with copy.open("r+b") as file:
        file.write(bytes(copy.stat().st_size))


@pytest.mark.parametrize("change", [overwrite, lambda copy: flip_byte(copy, 9 * MIB), Path.unlink])
def test_a_mirror_that_changes_in_use_is_dropped(daemon, reading, model, copy, change):
    daemon.start("2M").ctl("mirror", model, copy.parent)
    reader = reading(model)
    reader.read_until("bytes_read")
    change(copy)
    assert reader.read_until("problem") == "it has changed"
    eventually(lambda: len(daemon.stats()["devices"]) == 1)
    one_line(reader.leave(), copy, "changed")


def test_a_rewritten_model_is_not_served_from_its_old_mirror(daemon, reading, model, loop, scratch):
    own = Path(shutil.copy(model, scratch))
    daemon.start("2M").ctl("mirror", own, loop.folder)
    flip_byte(own, 9 * MIB)
    assert "differs" in reading(own).read_until("problem")


def test_a_failing_mirror_fails_no_read(daemon, reading, model, copy, loop):
    daemon.start("2M").ctl("mirror", model, copy.parent)
    reader = reading(model)
    with loop.cut_short():
        assert "Input/output error" in reader.read_until("problem")
    assert daemon.stats()["failed_reads"] == 0
    one_line(reader.leave(), copy, "Input/output error")


@pytest.mark.parametrize("pins", [False, True])
def test_a_stalled_mirror_holds_nobody_up(daemon, reading, model, copy, throttle, pins):
    daemon.start("8M", wrapper=throttle.wrapper).ctl("mirror", model, copy.parent)
    reader = reading(model)
    with throttle.limited(100):
        if pins:
            daemon.ctl("pin", model, "--experts", "0-7")
        assert "has not answered" in reader.read_until("problem")
    # The late reads must not land in a slice that has taken their place.
    eventually(lambda: reader.read_all() or len(daemon.stats()["devices"]) == 1)
    reader.read_all()
    one_line(reader.leave(), copy, "has not answered")


def test_a_mirror_that_was_slow_for_a_moment_is_used_again(daemon, reading, model, copy, throttle):
    daemon.start("2M", wrapper=throttle.wrapper).ctl("mirror", model, copy.parent)
    reader = reading(model)
    eventually(lambda: reader.mirror()["compared_bytes"] == model.stat().st_size)

    def serves(n_bytes):
        before = reader.mirror()["bytes_read"]
        eventually(lambda: reader.read_all() or reader.mirror()["bytes_read"] >= before + n_bytes)

    def mirrors_device():
        number = copy.stat().st_dev
        name = f"{os.major(number)}:{os.minor(number)}"
        return next(device for device in daemon.stats()["devices"] if device["name"] == name)

    with throttle.limited(100):
        eventually(lambda: reader.read_all() or mirrors_device()["in_flight_bytes"])
        time.sleep(1)
    serves(256 * KIB)
    assert not reader.mirror()["problem"]


def test_a_missing_or_hung_mirror_does_not_keep_the_model_from_loading(
    daemon, reading, model, scratch, cleanup
):
    disk = cleanup.enter_context(devices.fuse_disk(scratch, 32 * MIB))
    daemon.ctl("mirror", model, disk.folder)
    daemon.start("2M")
    with disk.stopped():
        reader = reading(model)
    one_line(reader.leave(), disk.folder, "does not answer")
    (disk.folder / model.name).unlink()
    [notice] = notices(Logits(model, "hi").check(daemon))
    assert "No such file" in notice


def test_reads_are_divided_by_speed(daemon, reading, model, loop, throttle, scratch, cleanup):
    slow = cleanup.enter_context(devices.loop_disk(scratch, 32 * MIB, number=1))
    own = Path(shutil.copy(model, loop.folder))
    daemon.start("2M", wrapper=throttle.wrapper).ctl("mirror", own, slow.folder)
    with throttle.limited(40 * MIB), throttle.of(slow.device).limited(4 * MIB):
        reader = reading(own)
        reader.read_all()
        share = reader.mirror()["bytes_read"] / daemon.stats()["bytes_read"]
        reader.leave()
    assert 0 < share < 1 / 3


@pytest.mark.parametrize(
    ("owner", "mode", "trusted"), [(0, 0o644, True), (0, 0o666, False), (NOBODY, 0o644, False)]
)
def test_a_user_cannot_feed_others_from_a_file_that_they_could_write(
    daemon, model, copy, owner, mode, trusted
):
    shutil.copy(model, copy)
    os.chown(copy, owner, 0)
    copy.chmod(mode)
    daemon.start("2M").folder.chmod(0o755)
    daemon.socket.chmod(0o666)
    with Connection(daemon, uid=NOBODY) as peer, model.open("rb") as original, copy.open("rb") as mirror:
        peer.send(frame(catalog_piece={"has_file": True}), [original.fileno()])
        assert peer.ask([mirror.fileno()], catalog_piece=catalog(is_mirror=True)).HasField("model_opened")
        [state] = eventually(lambda: [m for m in peer.stats().mirrors if m.problem or m.compared_bytes])
        assert bool(state.compared_bytes) == trusted
        with Connection(daemon, uid=NOBODY - 1) as stranger:
            assert not stranger.stats().mirrors


def test_a_mirror_of_nothing_is_a_breach(daemon, model):
    with Connection(daemon.start("2M")) as peer:
        assert "before any file" in peer.open(model, is_mirror=True).refusal.cause
