"""The arena on a machine with two NUMA nodes, which scripts/test-vm makes."""

import os
import re
import shutil
from pathlib import Path

import pytest
from harness import KIB, MIB

from bench.support.replay import write_experts

NODES = sorted(Path("/sys/devices/system/node").glob("node[0-9]*"))

pytestmark = pytest.mark.skipif(
    len(NODES) != 2 or not shutil.which("numactl"),
    reason="only scripts/test-vm has two NUMA nodes and numactl",
)


@pytest.fixture(scope="module")
def weights(disk):
    """24 layers of 18 MiB."""
    return write_experts(disk / "numa.gguf", 24, 24, 262_112)


def on_nodes(key):
    texts = ((node / "meminfo").read_text() for node in NODES)
    return [int(re.search(rf" {key}: *(\d+)", text)[1]) * KIB for text in texts]


def load(daemon, weights, *wrapper):
    """Returns each node's share of the arena."""
    before = on_nodes("Shmem")
    daemon.start(None, wrapper=wrapper).ctl("load", weights, "--layers", "0-11")
    committed = daemon.stats()["committed_bytes"]
    assert committed > 200 * MIB
    return [(now - then) / committed for now, then in zip(on_nodes("Shmem"), before, strict=True)]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can drop the page cache")
def test_the_arena_is_spread_over_the_nodes(daemon, weights):
    """Without a policy, all of it would be on the node of the daemon's processors."""
    # The kernel takes a page from the other node sooner than it empties a node's page cache.
    Path("/proc/sys/vm/drop_caches").write_text("1")
    assert min(on_nodes("MemFree")) > 250 * MIB
    assert load(daemon, weights, "numactl", "--cpunodebind=0") == pytest.approx([0.5, 0.5], abs=0.1)
    stats = daemon.stats()
    assert (stats["limited_by"], stats["target_bytes"] > max(on_nodes("MemTotal"))) == ("the host", True)
    assert min(on_nodes("ShmemHugePages")) > 0.4 * stats["committed_bytes"]


@pytest.mark.parametrize("node", [0, 1])
def test_a_daemon_that_is_bound_to_a_node_fits_the_arena_to_that_node(daemon, weights, node):
    assert load(daemon, weights, "numactl", f"--membind={node}")[node] == pytest.approx(1, abs=0.1)
    stats = daemon.stats()
    assert stats["limited_by"] == "its NUMA nodes"
    assert stats["arena_bytes"] < stats["target_bytes"] <= on_nodes("MemTotal")[node]
