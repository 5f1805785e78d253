"""However large the input, one turn of the event loop does little. `scripts/bench turns` times the turns."""

import re

import pytest
from harness import eventually
from protocol import MOST_EXPERTS, MOST_SLICES, Connection, frame, sparse_file

pytestmark = pytest.mark.plain_build

# A quarter of the fewest slices that any of these tests handles at once.
MOST_ALLOCATOR_CALLS = MOST_EXPERTS // 4
MOST_MESSAGES = 64


@pytest.fixture
def weights(scratch):
    return sparse_file(scratch / "weights", MOST_SLICES * 4096)


@pytest.fixture
def peer(daemon, faults):
    with Connection(daemon.start("520M", "--preload", "no", env=faults("turns"))) as peer:
        yield peer


def busiest_turn(daemon, peer, since):
    """The most allocator calls and the most messages in any turn that is logged past that offset."""
    peer.stats()
    turns = re.findall(r"a turn of (\d+) allocator calls and (\d+) messages", daemon.log()[since:])
    return max(int(calls) for calls, _ in turns), max(int(messages) for _, messages in turns)


def end_of_log(daemon, peer):
    """A turn is logged as the next begins, so an answer means that all earlier ones are there."""
    peer.stats()
    return len(daemon.log())


def test_opening_the_largest_catalog(daemon, peer, weights):
    assert peer.open_large(weights, MOST_SLICES, n_parts=16).HasField("model_opened")
    assert busiest_turn(daemon, peer, 0)[0] < MOST_ALLOCATOR_CALLS


def test_a_flood_of_small_steps_on_the_largest_group(daemon, peer, weights):
    peer.open_large(weights, MOST_EXPERTS)
    since = end_of_log(daemon, peer)
    peer.send(b"".join(frame(step={"experts": [expert], "parts": [0]}) for expert in range(2000)))
    assert peer.stats().counters.hits == 2000
    assert 0 < busiest_turn(daemon, peer, since)[1] <= MOST_MESSAGES


@pytest.mark.parametrize("change", ["shrink", "evict", "remove"])
def test_dropping_many_slices(daemon, peer, weights, change):
    model = peer.open_large(weights, MOST_EXPERTS, size=1).model_opened.model
    if change != "remove":
        peer.ask(load={"model": model, "experts": range(MOST_EXPERTS)})
        assert peer.settle().resident_bytes == MOST_EXPERTS
    since = end_of_log(daemon, peer)

    if change == "shrink":
        peer.ask(resize={"arena_bytes": 2 << 20})
        eventually(lambda: peer.settle().committed_bytes <= 2 << 20)
    elif change == "evict":
        assert peer.ask(evict={"model": model}).done.experts == MOST_EXPERTS
        assert peer.stats().resident_bytes == 0
    else:
        peer.send(frame(close_model={}))
        eventually(lambda: not peer.stats().models)
    # More turns, in case the daemon frees what it has dropped later.
    for _ in range(100):
        peer.stats()
    assert busiest_turn(daemon, peer, since)[0] < MOST_ALLOCATOR_CALLS
