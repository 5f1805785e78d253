"""Bad peers of a daemon that the test started. Each is refused in words, and the others go on."""

import contextlib
import errno
import fcntl
import grp
import json
import mmap
import os
import resource
import struct

import pytest
from harness import KIB, MIB, descriptors, eventually, finish, status_kib
from protocol import Connection, catalog, frame, message_type

NOBODY = 65534
STEP = {"handle": 0, "group": 0, "experts": [0, 1], "parts": [0], "request": True}


@pytest.fixture
def served(daemon, model):
    """A daemon that must end the test as it began: working, and with no more descriptors."""
    daemon.start("1M").verify(model, "--steps", 3)
    daemon.ctl("evict", model)
    before = len(descriptors(daemon.process.pid))
    yield daemon
    assert daemon.verify(model, "--steps", 30)["private_reads"] == 0
    daemon.ctl("evict", model)
    eventually(lambda: len(descriptors(daemon.process.pid)) <= before + len(daemon.stats()["models"]))


GUESS = {"experts": [0], "parts": [0], "chances": [1]}
BREACHES = {
    "oversized": (struct.pack("<I", 1 << 30), "over the limit"),
    "malformed": (struct.pack("<I", 3) + b"\xff\xff\xff", "malformed"),
    "empty": (struct.pack("<I", 0), "does not know"),
    "second hello": (frame(hello={"version": 1}), "first, and once"),
    "unknown handle": (frame(step=STEP | {"handle": 7}), "handle 7"),
    "unknown group": (frame(step=STEP | {"group": 1}), "group 1"),
    "unknown expert": (frame(step=STEP | {"experts": [4]}), "distinct experts"),
    "repeated expert": (frame(step=STEP | {"experts": [1, 1]}), "distinct experts"),
    "no parts": (frame(step=STEP | {"parts": []}), "distinct experts"),
    "unknown stage": (frame(step=STEP) + frame(progress={"stage": 1}), "stage 1"),
    "unknown release": (frame(step=STEP) + frame(progress={"released": [2]}), "not in the request"),
    "prefetch of no model": (frame(prefetch=GUESS | {"handle": 9}), "handle 9"),
    "prefetch of no expert": (frame(prefetch=GUESS | {"experts": [4]}), "distinct"),
    "too many chances": (frame(prefetch=GUESS | {"chances": [0.5, 0.5]}), "distinct"),
    "no chance": (frame(prefetch=GUESS | {"chances": [0]}), "above 0"),
    "chance of NaN": (frame(prefetch=GUESS | {"chances": [float("nan")]}), "above 0"),
    "closed twice": (frame(close_model={}) * 2, "handle 0"),
    "no descriptor": (frame(catalog_piece=catalog()), "without its descriptor"),
    "too many experts": (frame(catalog_piece={"groups": [{"n_experts": 1 << 20, "n_parts": 1}]}), "65536"),
    "too many groups": (frame(catalog_piece={"groups": [{"n_experts": 1, "n_parts": 1}] * 5000}), "4096"),
    "ragged extents": (frame(catalog_piece={"files": [0]}), "differ in number"),
}


@pytest.mark.parametrize("breach", BREACHES)
def test_a_breach_is_refused(served, model, breach):
    data, cause = BREACHES[breach]
    with Connection(served) as peer:
        assert peer.open(model).HasField("model_opened")
        peer.send(data)
        assert cause in peer.receive().refusal.cause
        assert peer.socket.recv(1) == b""


def test_hello_comes_first_and_versions_are_agreed(served):
    with Connection(served, greet=False) as peer:
        assert "first" in peer.ask(get_stats={}).refusal.cause
    with Connection(served, greet=False) as peer:
        assert peer.ask(hello={"version": 99}).welcome.version == 2


def test_a_message_may_come_a_byte_at_a_time_or_never_end(served, model):
    with Connection(served) as silent, Connection(served) as slow:
        silent.send(frame(step=STEP)[:-1])
        for byte in frame(get_stats={}):
            slow.send(bytes([byte]))
        assert len(slow.receive().stats.clients) == 2
        assert served.verify(model, "--steps", 10)["private_reads"] == 0


def test_stray_descriptors_are_closed(served):
    with Connection(served) as peer:
        peer.send(frame(finish={}), [0] * 100)
        assert "no message announced" in peer.receive().refusal.cause


def test_only_readable_regular_files_are_models(served, scratch):
    (scratch / "file").write_bytes(bytes(MIB))
    pipe = os.pipe()
    others = [os.open("/dev/zero", os.O_RDONLY), os.open(scratch, os.O_RDONLY)]
    others += [os.open(scratch / "file", mode) for mode in (os.O_WRONLY, os.O_PATH)]
    with Connection(served) as peer:
        for descriptor in *pipe, *others:
            assert "a model file is not" in peer.ask([descriptor], catalog_piece=catalog()).refusal.cause
            os.close(descriptor)


@pytest.mark.parametrize(
    "changes",
    [{"offsets": [0, 0, 0, 1 << 40]}, {"offsets": [0, 0, 0, (1 << 64) - 1]}, {"files": [0, 0, 0, 1]}],
)
def test_a_catalog_cannot_point_outside_its_files(served, model, changes):
    with Connection(served) as peer:
        assert "outside file" in peer.open(model, **changes).refusal.cause
        assert peer.open(model).HasField("model_opened")


def test_a_peer_that_never_reads_is_dropped(served):
    with Connection(served) as peer, pytest.raises(ConnectionError):
        peer.send(frame(get_stats={}) * 2_000_000)
    assert "does not read" in served.log()


def test_the_limit_on_models(served, model):
    with Connection(served) as peer:
        answers = [peer.open(model) for _ in range(65)]
    assert [answer.model_opened.handle for answer in answers[:64]] == list(range(64))
    assert "at most 64 models" in answers[64].refusal.cause


def test_the_limit_on_connections(served):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Connection(served, greet=False)) for _ in range(1025)]
        assert "at most 1024 connections" in peers[-1].receive().refusal.cause
        assert peers[-2].ask(hello={"version": 1}).HasField("welcome")


def test_a_peer_that_keeps_its_leases_blocks_nobody(served, model):
    with Connection(served) as peer:
        peer.open(model, size=248 * KIB)
        peer.send(frame(step=STEP | {"experts": [0, 1, 2, 3]}))
        eventually(lambda: served.stats()["resident_bytes"] == 4 * 248 * KIB)
        assert served.verify(model, "--steps", 10)["accepted"] == 120
    assert served.stats()["revocations"] == 1


def as_user(uid, action, groups=()):
    """Runs `action` in a child of another uid, and returns what it returns."""
    if os.getuid():
        pytest.skip("only root can be another user")
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups(groups)
            os.setgid(uid)
            os.setuid(uid)
            os.write(writer, json.dumps(action()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as answer:
        result = json.load(answer)
    os.waitpid(child, 0)
    return result


@pytest.fixture
def open_to_all(daemon):
    daemon.start("8M", "--admin-group", "adm").folder.chmod(0o755)
    daemon.socket.chmod(0o666)
    return daemon


def test_another_user_cannot_change_the_arena_or_the_directory(open_to_all, model):
    attempts = [
        lambda fd: os.write(fd, b"x"),
        lambda fd: os.ftruncate(fd, 0),
        lambda fd: os.posix_fallocate(fd, 0, 64 * MIB),
        lambda fd: os.fchmod(fd, 0o666),
        lambda fd: os.open(f"/proc/self/fd/{fd}", os.O_RDWR),
        lambda fd: mmap.mmap(fd, 1),
        lambda fd: mmap.mmap(fd, 1, prot=mmap.PROT_READ).madvise(mmap.MADV_REMOVE),
        lambda fd: fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE),
    ]

    def count_refusals():
        refused = 0
        with Connection(open_to_all) as peer:
            peer.open(model)
            for descriptor in peer.descriptors:
                for attempt in attempts:
                    try:
                        attempt(descriptor)
                    except OSError:
                        refused += 1
        return refused

    assert as_user(NOBODY, count_refusals) == 2 * len(attempts)


def test_only_administrators_resize_reload_and_remove_others_pins(open_to_all, model):
    def ask(uid, groups=(), **body):
        def action():
            with Connection(open_to_all) as peer:
                identity = peer.open(model).model_opened.model
                question = {
                    kind: fields | ({"model": identity} if kind == "pin" else {})
                    for kind, fields in body.items()
                }
                return peer.ask(**question).refusal.code

        return as_user(uid, action, groups)

    admin = [grp.getgrnam("adm").gr_gid]
    assert ask(NOBODY, resize={"arena_bytes": 4 * MIB}) == ask(NOBODY, reload={}) == errno.EPERM
    assert ask(NOBODY, admin, resize={"arena_bytes": 4 * MIB}) == 0
    assert open_to_all.stats()["arena_bytes"] == 4 * MIB

    assert ask(NOBODY, pin={"experts": [0, 1]}) == ask(NOBODY - 1, pin={"experts": [1]}) == 0
    assert ask(NOBODY - 1, pin={"remove": True, "experts": [0]}) == errno.EPERM
    assert ask(NOBODY - 1, pin={"remove": True}) == 0
    # Pins are read only while someone has the model open.
    with Connection(open_to_all) as reader:
        reader.open(model)
        eventually(lambda: open_to_all.stats()["pinned_bytes"] == 2 * 4096)
    assert ask(NOBODY - 1, admin, pin={"remove": True}) == 0
    assert open_to_all.stats()["pinned_bytes"] == 0


def test_a_user_sees_only_their_own_routing(open_to_all, model):
    def first_routing():
        with Connection(open_to_all) as watcher, Connection(open_to_all) as own:
            watcher.ask(subscribe={})
            foreign.send(frame(step=STEP))
            foreign.ask(get_stats={})
            own.open(model)
            own.send(frame(step=STEP | {"experts": [3]}))
            return list(watcher.receive().routed.experts)

    with Connection(open_to_all) as foreign:
        foreign.open(model)
        assert as_user(NOBODY, first_routing) == [3]


@pytest.mark.plain_build
def test_half_a_million_slices(daemon, scratch):
    (scratch / "sparse").write_bytes(b"")
    os.truncate(scratch / "sparse", 512_000 * 512 + 1)
    daemon.start("16M")
    counts = daemon.verify(scratch / "sparse", "--layout", "500,512,2,512", "--steps", 1000)
    assert (counts["accepted"], counts["private_reads"]) == (8000, 0)
    assert daemon.stats()["models"][0]["slices"] == 512_000
    assert status_kib(daemon.process.pid, "RssAnon") * KIB < 512_000 * 300


@pytest.mark.plain_build
def test_256_clients_at_once(daemon, model):
    daemon.start("8M")
    clients = []
    for seed in range(256):
        clients.append(daemon.start_verifier(model, "--steps", 6, "--seed", seed, "--stay", stdin=-1))
    for client in clients:
        assert json.loads(client.stdout.readline())["accepted"] == 72
    assert len(daemon.stats()["clients"]) == 256
    assert status_kib(daemon.process.pid, "RssAnon") < 256 * 128
    for client in clients:
        finish(client)


def test_every_counter_is_of_the_type_that_the_daemon_adds_up():
    fields = message_type("Counters").DESCRIPTOR.fields
    assert fields[0].name == "hits"
    assert all(field.type == field.TYPE_UINT64 and not field.is_repeated for field in fields)
