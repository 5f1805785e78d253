"""What one user can make the daemon hold is bounded, and other users are served meanwhile."""

import contextlib
import errno
import json
import os
import select
import struct
import time

import pytest
from harness import GIB, KIB, MIB, eventually, finish, status_kib
from protocol import MOST_EXPERTS, MOST_SLICES, Connection, extent_frames, frame, request, sparse_file

GREEDY, MODEST = 65534, 65533
QUARTER = 248 * KIB  # of an arena of 1 MiB


@pytest.fixture
def connect(daemon):
    """Connects as another user."""
    if os.getuid():
        pytest.skip("only root can be another user")

    def connect(uid):
        daemon.folder.chmod(0o755)
        daemon.socket.chmod(0o666)
        return stack.enter_context(Connection(daemon, uid=uid))

    with contextlib.ExitStack() as stack:
        yield connect


def assert_over_quota(answer):
    assert answer.refusal.code == errno.EDQUOT, answer.refusal
    assert "quota" in answer.refusal.cause


def assert_served(peer, model):
    opened = peer.open(model)
    assert opened.HasField("model_opened"), opened
    peer.send(request([0]))
    assert peer.ask(progress={"wait": True}).ready.bytes_read > 0
    assert peer.directory()[0][0] % 2
    assert peer.ask(pin={"model": opened.model_opened.model, "experts": [0]}).HasField("done")


def lease_the_arena(peer, model):
    peer.open(model, size=QUARTER)
    peer.send(request(range(4)))
    eventually(lambda: peer.stats().resident_bytes == 4 * QUARTER)


CHATTER = {
    "questions": (frame(get_stats={}), True),
    "reports": (frame(report={"retries": 1}), False),
    "empty progress": (frame(progress={}), False),
    "waits": (frame(progress={"wait": True}), True),
    "the same request": (request(range(4)), False),
}


@pytest.mark.parametrize("chatter", CHATTER)
def test_talking_does_not_keep_leases_that_starve_another_client(daemon, model, chatter):
    message, answered = CHATTER[chatter]
    with Connection(daemon.start("1M")) as peer:
        lease_the_arena(peer, model)
        client = daemon.start_verifier(model, "--steps", 1, "--top-k", 2)
        while client.poll() is None:
            peer.send(message)
            if answered:
                peer.receive()
            time.sleep(0.1)
    counts = json.loads(finish(client).stdout)
    assert (counts["accepted"], counts["private_reads"]) == (6, 0)


def test_a_user_with_most_of_the_arena_gives_way_to_another(daemon, model, connect):
    """The first is never silent and the second never waits, so no other rule revokes a lease."""
    daemon.start("1M")
    greedy, modest = connect(GREEDY), connect(MODEST)
    modest.open(model, n_experts=5, size=QUARTER)
    lease_the_arena(greedy, model)
    modest.send(request([4]))
    eventually(lambda: greedy.stats() and modest.stats() and modest.directory()[4][0] % 2)


def test_the_quota_on_subscriptions(daemon, connect):
    daemon.start("1M")
    peers = [connect(GREEDY) for _ in range(33)]
    assert all(peer.ask(subscribe={}).HasField("done") for peer in peers[:32])
    assert_over_quota(peers[32].ask(subscribe={}))
    assert connect(MODEST).ask(subscribe={}).HasField("done")
    peers[0].close()
    eventually(lambda: peers[32].ask(subscribe={}).HasField("done"))


@pytest.mark.parametrize("upload", ["whole", "partial"])
def test_the_quota_on_descriptors(daemon, model, connect, upload):
    """The quota is a quarter of the daemon's limit: enough for four such peers, and not for five."""

    def hold_14(peer):
        """Returns the last answer."""
        with model.open("rb") as file, contextlib.suppress(ConnectionError):
            for _ in range(13 if upload == "whole" else 14):
                peer.send(frame(catalog_piece={"has_file": True}), [file.fileno()])
            return peer.open(model) if upload == "whole" else peer.ask(get_stats={})
        return peer.receive()

    daemon.start("8M", wrapper=["prlimit", "--nofile=256:256"])
    peers = [connect(GREEDY) for _ in range(5)]
    assert not any(hold_14(peer).HasField("refusal") for peer in peers[:4])
    assert_over_quota(hold_14(peers[4]))
    assert_served(connect(MODEST), model)
    assert not any(hold_14(connect(0)).HasField("refusal") for _ in range(5))

    peers[0].close()
    eventually(lambda: not hold_14(connect(GREEDY)).HasField("refusal"))


@pytest.mark.plain_build
def test_the_quota_on_memory_counts_catalogs(daemon, model, scratch, connect):
    def open_largest(peer, number):
        path = sparse_file(scratch / str(number), MOST_SLICES * 4096 + number)
        return peer.open_large(path, MOST_SLICES, n_parts=16)

    daemon.start("8M", "--preload", "no")
    first, second = connect(GREEDY), connect(GREEDY)
    assert open_largest(first, 1).HasField("model_opened")
    assert open_largest(second, 2).HasField("model_opened")
    assert_over_quota(open_largest(connect(GREEDY), 3))
    assert status_kib(daemon.process.pid, "VmHWM") * KIB < 1.25 * GIB
    assert_served(connect(MODEST), model)

    first.close()
    eventually(lambda: open_largest(connect(GREEDY), 3).HasField("model_opened"))


@pytest.mark.plain_build
@pytest.mark.parametrize("unfinished", ["catalogs", "messages"])
def test_the_quota_on_memory_counts_what_is_unfinished(daemon, model, connect, unfinished):
    """Each peer makes the daemon hold 32 MiB of extents, or 4 MiB of a message."""
    data, n_peers = {
        "catalogs": (extent_frames(MOST_SLICES, 1), 40),
        "messages": (struct.pack("<I", 4 * MIB) + bytes(4 * MIB - 1), 320),
    }[unfinished]
    daemon.start("8M")
    modest, peers = connect(MODEST), [connect(GREEDY) for _ in range(n_peers)]

    def answered():
        readable = select.select([peer.socket for peer in peers], [], [], 0)[0]
        return [peer for peer in peers if peer.socket in readable]

    for peer in peers:
        with contextlib.suppress(ConnectionError):
            peer.send(data)
        if answered():
            break
    assert_over_quota(eventually(answered, 20)[0].receive())
    assert status_kib(daemon.process.pid, "VmHWM") * KIB < 1.25 * GIB
    assert_served(modest, model)


@pytest.mark.plain_build
def test_the_quota_on_state_files(daemon, model, scratch, connect):
    """Each model's profile takes 3.5 MiB, so 80 of them are more than a user may store."""
    counts = [1 << 47] * MOST_EXPERTS
    groups = [{"tokens": 1 << 48, "hits": counts, "misses": counts}] * 4
    daemon.start("2M", "--preload", "no")
    greedy = connect(GREEDY)
    for number in range(80):
        path = sparse_file(scratch / str(number), MIB + number)
        identity = greedy.open_large(path, 4 * MOST_EXPERTS, size=1).model_opened.model
        [fingerprint] = [m.fingerprint for m in greedy.stats().models if m.id == identity]
        greedy.ask(put_profile={"model": identity, "profile": {"fingerprint": fingerprint, "groups": groups}})
        greedy.settle()
        greedy.ask(evict={"model": identity})
        greedy.send(frame(close_model={}))

    assert 240 * MIB < sum(path.stat().st_size for path in daemon.state.iterdir()) < 260 * MIB
    # What is left has no room for another profile, but may have some for a few small files.
    for number in range(60):
        identity = greedy.open(sparse_file(scratch / f"small-{number}", MIB + number)).model_opened.model
        answer = greedy.ask(pin={"model": identity, "experts": [0]})
        if answer.HasField("refusal"):
            break
        greedy.settle()
    assert_over_quota(answer)

    before = set(daemon.state.glob("*.pins"))
    modest = connect(MODEST)
    assert_served(modest, model)
    modest.settle()
    assert set(daemon.state.glob("*.pins")) > before
