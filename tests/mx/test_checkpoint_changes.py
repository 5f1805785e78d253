"""FP8 checkpoints whose shards change while they are open."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.fixtures import moe

# The interpreter does not have the sanitizers' runtime.
pytestmark = pytest.mark.plain_build


def with_other_experts(model):
    other = moe.Model()
    other.blocks = copy.deepcopy(model.blocks)
    for block in other.blocks:
        block.routed.reverse()
    return other


def overwrite(folder, source):
    """It writes in place and puts the times back, as `rsync --inplace -t` may."""
    for shard in folder.glob("*.safetensors"):
        before = shard.stat()
        with shard.open("r+b") as file:
            file.write((source / shard.name).read_bytes())
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model():
    return moe.Model()


@pytest.fixture
def folder(model, scratch):
    return model.write(scratch / "generated")


@pytest.fixture
def checkpoint(package, daemon, folder):
    daemon.start("64M")
    with package.Checkpoint(folder) as opened:
        yield opened
    assert daemon.stats()["reads"] > 0


def test_new_experts_replace_those_in_the_arena(daemon, checkpoint, model, folder, scratch):
    states, other = model.states(100), with_other_experts(model)
    moe.assert_agrees(checkpoint.run(1, states), model.reference(1, states))
    daemon.ctl("evict", folder, "--experts", "0-7")
    overwrite(folder, other.write(scratch / "other"))
    moe.assert_agrees(checkpoint.run(1, states), other.reference(1, states))
    assert checkpoint.counters()["private_reads"] == 0


def test_a_touch_changes_nothing(checkpoint, model, folder):
    states = model.states(10)
    expected = checkpoint.run(1, states).tobytes()
    for shard in folder.glob("*.safetensors"):
        os.utime(shard)
        assert checkpoint.run(1, states).tobytes() == expected
    assert checkpoint.counters()["private_reads"] == 0


def test_a_new_router_fails_for_good(package, checkpoint, model, folder, scratch):
    states, other = model.states(10), moe.Model()
    checkpoint.run(1, states)
    other.tensors["model.layers.1.mlp.gate.weight"] *= -1
    for source in other.write(scratch / "other"), model.write(scratch / "same"):
        overwrite(folder, source)
        with pytest.raises(package.Error, match="safetensors was written to while it was in use"):
            checkpoint.run(1, states)


def test_a_block_is_redone_when_the_experts_change_under_it(checkpoint, model, folder, scratch):
    states, other = model.states(300), with_other_experts(model)
    sources = [other.write(scratch / "other"), model.write(scratch / "same")]
    old, new = (each.reference(1, states) for each in (model, other))
    n_blocks, seen = threading.Semaphore(0), []

    def go_back_and_forth():
        for source in sources * 3:
            overwrite(folder, source)
            while n_blocks.acquire(blocking=False):
                pass
            for _ in range(2):
                assert n_blocks.acquire(timeout=60)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(go_back_and_forth)
        while not writer.done():
            seen.append(checkpoint.run(1, states))
            n_blocks.release()
    writer.result()
    is_old = [np.linalg.norm(got - old) < np.linalg.norm(got - new) for got in seen]
    for got, was_old in zip(seen, is_old, strict=True):
        moe.assert_agrees(got, old if was_old else new)
    assert set(is_old) == {True, False}
