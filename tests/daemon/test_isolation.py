"""A slow, stopped or failing device holds up only its own clients, and they share it fairly."""

import contextlib
import errno
import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import KIB, MIB, eventually, finish, same
from protocol import Connection, catalog, frame, request

from tests.fixtures import devices

PF_EXITING = 0x4
LARGE = {"n_experts": 4, "size": 8 * MIB}


@pytest.fixture(params=["throttled", "stopped FUSE"])
def stalling(request, daemon, scratch, cleanup):
    """Starts the daemon. Gives a descriptor of a file, and a context in which its device does not answer."""
    if request.param == "throttled":
        disk, throttle = request.getfixturevalue("loop"), request.getfixturevalue("throttle")
        wrapper, stall = throttle.wrapper, throttle.limited(1000)
    else:
        disk = cleanup.enter_context(devices.fuse_disk(scratch, 32 * MIB))
        wrapper, stall = (), disk.stopped()
    daemon.start("64M", "--preload", "no", wrapper=wrapper)
    path = devices.write_random(disk.folder / "weights", 32 * MIB)
    return cleanup.enter_context(path.open("rb")).fileno(), stall


def connect(daemon, cleanup):
    return cleanup.enter_context(Connection(daemon))


def is_reading(stats):
    """A daemon that reports no devices starts all four reads at once."""
    return any(device.in_flight_bytes for device in stats.devices) or stats.counters.reads == 4


def start_reading(daemon, cleanup, descriptor, stall):
    """Returns a peer that waits for large slices, and a stack whose end lets the device go on."""
    peer = connect(daemon, cleanup)
    assert peer.ask([descriptor], catalog_piece=catalog(**LARGE)).HasField("model_opened")
    stalled = cleanup.enter_context(contextlib.ExitStack())
    stalled.enter_context(stall)
    peer.send(request(range(4)) + frame(progress={"wait": True}))
    with Connection(daemon) as watcher:
        eventually(lambda: is_reading(watcher.stats()))
    return peer, stalled


def assert_others_are_served(daemon, model):
    client = daemon.start_verifier(model, "--steps", 9)
    eventually(lambda: client.poll() is not None)
    counts = json.loads(finish(client).stdout)
    assert (counts["accepted"], counts["private_reads"]) == (108, 0)
    daemon.ctl("pin", model, "--experts", 0)
    assert daemon.stats()["pinned_bytes"] > 0


def test_a_stalled_read_holds_up_nobody_else(daemon, model, stalling, cleanup):
    peer, stalled = start_reading(daemon, cleanup, *stalling)
    assert_others_are_served(daemon, model)
    assert not any(generation % 2 for generation, _ in peer.directory())

    stalled.close()
    eventually(lambda: sum(generation % 2 for generation, _ in peer.directory()) == 4)
    # The daemon has set O_DIRECT on the descriptor that it was given, so this opens the file again.
    contents, size = Path(f"/proc/self/fd/{stalling[0]}").read_bytes(), LARGE["size"]
    for index, (_, offset) in enumerate(peer.directory()[:4]):
        assert same(os.pread(peer.descriptors[0], size, offset), contents[index * size :][:size])


def test_a_client_may_leave_while_its_read_is_stalled(daemon, model, stalling, cleanup):
    peer, _ = start_reading(daemon, cleanup, *stalling)
    peer.close()
    eventually(lambda: not daemon.stats()["clients"])
    assert_others_are_served(daemon, model)


def test_models_that_stall_as_they_are_opened_hold_up_nobody_else(daemon, model, stalling, cleanup):
    descriptor, stall = stalling
    cleanup.enter_context(stall)
    # More than the daemon has threads for.
    for _ in range(100):
        connect(daemon, cleanup).send(frame(catalog_piece=catalog(**LARGE)), [descriptor])
    assert_others_are_served(daemon, model)


def is_exiting(pid):
    """The kernel may hold a process that has called exit() until its reads end."""
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6]) & PF_EXITING


def test_a_stalled_read_does_not_keep_the_daemon_from_stopping(daemon, stalling, cleanup):
    _, stalled = start_reading(daemon, cleanup, *stalling)
    daemon.process.terminate()
    eventually(lambda: is_exiting(daemon.process.pid), 20)
    assert not daemon.socket.exists()
    assert list(daemon.state.glob("*.profile"))
    stalled.close()
    daemon.stop()


def test_a_decoding_client_gets_its_share_beside_a_prompt(daemon, loop, throttle, scratch, cleanup):
    """Neither client asks for a slice twice. The decoder waits for each layer before it asks for the next."""
    weights = [devices.write_random(loop.folder / name, 81 * MIB) for name in ("prompt", "decoder")]
    (scratch / "prompt").write_text(f"512 0 {' '.join(map(str, range(10)))}\n")
    (scratch / "decoder").write_text("".join(f"1 {layer} 0 1 2 3 4 5 6 7\n" for layer in range(10)))
    daemon.start("256M", "--preload", "no", wrapper=throttle.wrapper)
    watcher = connect(daemon, cleanup)

    def start(path, layout):
        flags = "--layout", layout, "--script", scratch / path.name, "--unchecked", "--stay"
        return cleanup.enter_context(daemon.start_verifier(path, *flags, stdin=subprocess.PIPE))

    def resident():
        found = {Path(model.name).name: model.resident_bytes for model in watcher.stats().models}
        return found.get("prompt", 0), found.get("decoder", 0)

    with throttle.limited(40_000_000):
        clients = [start(weights[0], f"1,10,1,{8 * MIB}"), start(weights[1], f"10,8,4,{256 * KIB}")]
        before = eventually(lambda: all(now := resident()) and now)
        after = eventually(lambda: max(now := resident()) >= 72 * MIB and now)
    prompt, decoder = (end - start for start, end in zip(before, after, strict=True))
    assert 0.35 < decoder / (prompt + decoder) < 0.65
    assert [json.loads(finish(client).stdout)["private_reads"] for client in clients] == [0, 0]


def test_a_client_waits_for_a_device_that_is_slow_but_working(daemon, loop, throttle):
    weights = devices.write_random(loop.folder / "weights", 35 * MIB)
    daemon.start("64M", wrapper=throttle.wrapper)
    with throttle.limited(10_000_000):
        counts = daemon.verify(weights, "--layout", f"1,1,1,{34 * MIB}", "--steps", 1, "--top-k", 1)
    assert (counts["accepted"], counts["private_reads"]) == (1, 0)


def test_the_log_names_the_shard_that_cannot_be_read(daemon, model, loop, cleanup):
    shard = devices.write_random(loop.folder / "second-shard", MIB)
    peer = connect(daemon.start("8M", "--preload", "no"), cleanup)
    with model.open("rb") as first:
        peer.send(frame(catalog_piece={"has_file": True}), [first.fileno()])
    peer.open(shard, size=64 * KIB, files=[0, 0, 1, 1])
    with loop.cut_short():
        peer.send(request([3]))
        assert peer.ask(progress={"wait": True}).ready.code == errno.EIO
    [line] = [line for line in daemon.log().splitlines() if "cannot read" in line]
    assert str(shard) in line
    assert f"offset {3 * 64 * KIB}" in line


def test_a_model_that_cannot_be_read_is_refused_and_keeps_its_pins(daemon, loop):
    weights = devices.write_random(loop.folder / "weights", MIB)
    with Connection(daemon.start("8M")) as peer:
        peer.ask(pin={"model": peer.open(weights).model_opened.model, "experts": [0, 1]})
        peer.settle()
    daemon.stop()

    with Connection(daemon.start("8M")) as peer:
        with loop.cut_short():
            refusal = peer.open(weights).refusal
        assert refusal.code == errno.EIO
        assert "Input/output error" in refusal.cause
        peer.open(weights)
        assert peer.settle().pinned_bytes == 2 * 4096


def test_a_read_that_the_kernel_puts_off_is_tried_again(daemon, model, faults):
    counts = daemon.start("2M", env=faults("eagain")).verify(model, "--steps", 30)
    assert "faults: EAGAIN" in daemon.log()
    assert (counts["accepted"], counts["private_reads"], daemon.stats()["failed_reads"]) == (360, 0, 0)
