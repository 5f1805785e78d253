"""Pins are placed without disturbing leased slices, and with work in proportion to what changed."""

import os

import pytest
from harness import KIB, MIB, eventually
from protocol import Connection, request

from tests.fixtures.devices import write_random

N_SLICES, SIZE = 512, 64 * KIB


@pytest.fixture
def weights(scratch):
    return write_random(scratch / "weights", N_SLICES * SIZE)


@pytest.fixture
def peer(daemon, weights):
    with Connection(daemon.start("48M", "--preload", "no")) as peer:
        peer.model = peer.open(weights, n_experts=N_SLICES, size=SIZE).model_opened.model
        yield peer


def pin(peer, experts, **fields):
    assert peer.ask(pin={"model": peer.model, "experts": experts} | fields).HasField("done")
    return peer.settle()


def assert_resident(peer, weights, experts):
    directory, contents = peer.directory(), weights.read_bytes()
    for expert in experts:
        generation, offset = directory[expert]
        assert generation % 2
        assert os.pread(peer.descriptors[0], SIZE, offset) == contents[expert * SIZE :][:SIZE]


@pytest.mark.parametrize("leased", ["others", "the pinned"])
def test_pinning_leaves_leased_slices_where_they_are(peer, leased):
    peer.ask(load={"model": peer.model, "experts": range(16)})
    peer.settle()
    held = range(8) if leased == "others" else range(8, 16)
    peer.send(request(held))
    before = peer.directory()
    pin(peer, range(8, 32))
    # More turns of the daemon's loop, for any work that it does in steps.
    for _ in range(20):
        peer.stats()
    after = peer.directory()
    assert [after[expert] for expert in held] == [before[expert] for expert in held]


def test_pinning_evicts_nothing_while_there_is_room(peer, weights):
    peer.ask(load={"model": peer.model, "experts": range(200)})
    peer.settle()
    pin(peer, range(200, 400))

    def pins_lie_first():
        entries = peer.directory()[:400]
        offsets = [offset for _, offset in entries]
        return all(generation % 2 for generation, _ in entries[200:]) and max(offsets[200:]) < min(
            offsets[:200]
        )

    eventually(pins_lie_first)
    assert_resident(peer, weights, range(400))
    assert peer.stats().evictions == 0


def test_a_client_that_starts_while_pins_are_read_back_is_not_disturbed(daemon, model):
    daemon.start("16M").ctl("pin", model, "--experts", "0-31")
    for seed in range(8):
        daemon.stop()
        counts = daemon.start("16M").verify(
            model, "--steps", 6, "--top-k", 8, "--linger", 500, "--seed", seed
        )
        assert (counts["accepted"], counts["private_reads"], counts["retries"]) == (144, 0, 0)


def test_unpinning_one_expert_moves_few_others(peer):
    pin(peer, range(N_SLICES))
    before = peer.directory()
    pin(peer, [min(range(N_SLICES), key=lambda expert: before[expert][1])], remove=True)
    for _ in range(100):
        peer.stats()
    assert sum(old != new for old, new in zip(before, peer.directory(), strict=True)) <= 4


def test_shrinking_keeps_pins_that_lay_beyond_the_new_size(peer, weights):
    pin(peer, range(N_SLICES))
    pin(peer, range(0, N_SLICES, 2), remove=True)
    assert peer.ask(resize={"arena_bytes": 20 * MIB}).HasField("done")
    eventually(lambda: peer.stats().committed_bytes <= 20 * MIB)
    assert peer.settle().pinned_bytes == N_SLICES // 2 * SIZE
    assert_resident(peer, weights, range(1, N_SLICES, 2))
    # The pins have been packed. Other slices may stay wherever memory was kept.
    assert max(offset for _, offset in peer.directory()[1::2]) < 20 * MIB
    assert peer.stats().resident_bytes <= 20 * MIB
