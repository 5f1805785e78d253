"""Models in as many files as published ones have, under the usual soft limit of 1,024 descriptors."""

import resource
import struct

import pytest
from harness import (
    BUILD,
    LLAMA,
    Logits,
    Server,
    assert_paged,
    descriptors,
    notices,
    one_line,
    prompt,
    run,
    same,
)

from tests.fixtures import moe, mx

HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
USUAL = ["prlimit", f"--nofile=1024:{HARD_LIMIT}"]
RAISED = ["prlimit", f"--nofile={HARD_LIMIT}"]

pytestmark = pytest.mark.skipif(HARD_LIMIT < 10_000, reason="the hard limit on open files is too low")


@pytest.fixture
def split(models, scratch):
    def make(layers):
        """Each layer gives 12 files, and there are 3 more."""
        model = models(layers=layers, experts=4, top_k=2)
        run(LLAMA / "llama-gguf-split", "--split-max-tensors", 1, model, scratch / "part")
        return min(scratch.glob("part-*"))

    return make


def stock_logits(path):
    logits = Logits(path, prompt(6), "-c", 256)
    logits.command[:0] = RAISED
    return logits.stock()


@pytest.mark.parametrize("layers", [26, 61, 95], ids=["315 files", "735 files", "1143 files"])
def test_a_model_in_many_files_is_paged(daemon, split, layers):
    first = split(layers)
    logits, daemon.wrapper = Logits(first, prompt(6), "-c", 256), USUAL
    result = logits.paged(daemon, flags=["--strict", "--arena", "8M"])
    assert (notices(result), same(result.logits, stock_logits(first))) == ([], True)
    assert (daemon.stats()["misses"] > 0, daemon.stats()["private_reads"]) == (True, 0)
    assert daemon.json("plan", first, "--no-speed")["groups"] == layers
    daemon.ctl("doctor", "--", *logits.command)
    assert daemon.json("pin", first, "--layers", 0)["experts"] == 4


def test_a_server_keeps_the_descriptors_that_select_can_take(daemon, split, scratch):
    daemon.wrapper = USUAL
    server = Server(scratch, daemon.start("8M"), "-m", split(95), "-c", 256)
    server.complete(prompt(4), 2)
    [client] = daemon.stats()["clients"]
    numbers = [int(name) for name in run("ls", f"/proc/{client['pid']}/fd").stdout.split()]
    assert len(descriptors(client["pid"])) > 1143
    assert sum(number < 1024 for number in numbers) < 128
    result = server.stop()
    assert notices(result) == []
    assert_paged(result)


def assert_all_refuse(daemon, command, path, *words):
    one_line(daemon.run(*command, flags=["--strict"], status=1), *words)
    one_line(daemon.ctl("plan", path, "--no-speed", status=1), *words)
    finding = daemon.diagnose(*command)["model"]
    assert all(word in str(finding) for word in words)
    daemon.ctl("doctor", "--", *command, status=1)


@pytest.mark.parametrize("wrapper", [[], ["env"]], ids=["alone", "wrapped"])
def test_a_hard_limit_that_is_too_low_is_named_once(daemon, split, wrapper):
    first = split(61)
    logits, daemon.wrapper = Logits(first, prompt(6), "-c", 256), ["prlimit", "--nofile=1024"]
    assert_all_refuse(daemon, logits.command, first, "735 files", "ulimit -Hn")
    logits.command[:0] = wrapper
    result = logits.paged(daemon)
    [notice] = notices(result)
    assert "ulimit -Hn" in notice
    assert same(result.logits, stock_logits(first))


def test_more_than_4096_files_are_refused_by_name(daemon, split):
    first = split(1)
    key = b"split.count" + struct.pack("<I", 2)
    renamed = first.with_name("part-00001-of-04097.gguf")
    renamed.write_bytes(
        first.read_bytes().replace(key + struct.pack("<H", 15), key + struct.pack("<H", 4097))
    )
    assert_all_refuse(daemon, [LLAMA / "llama-server", "-m", renamed], renamed, "4097 files", "at most 4096")


def test_the_most_files_are_served(daemon, split):
    """The model has 4,095 files, which llama.cpp would take long to load."""
    first, daemon.wrapper = split(341), USUAL
    assert daemon.start("8M").json("load", first, "--layers", 340)["experts"] == 4


def test_a_checkpoint_in_many_files_is_served(daemon, scratch):
    model = moe.Model()
    shards = [{name: tensor} for name, tensor in model.tensors.items()]
    shards += [{f"other.{i}": model.states(1)} for i in range(1000)]
    folder, daemon.wrapper = mx.write_checkpoint(scratch / "generated", shards, model.config), USUAL
    daemon.run(BUILD / "client/mx/expertd-mlp", folder, flags=["--strict", "--arena", "2M"])
    assert (daemon.stats()["misses"] > 0, daemon.stats()["private_reads"]) == (True, 0)
