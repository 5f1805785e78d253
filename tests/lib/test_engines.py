"""expertctl with engines that use libexpertd, and list their slices in ways of their own."""

import json
import os
import re

import pytest
from harness import BUILD, HOST, MIB, VERDICT, VERIFIER, eventually, finish, one_line, run

ENGINE = BUILD / "examples/engine"
LAYOUT = ["--layout", "4,8,2,40000", "--name", "mine"]
EXPERT_BYTES = 2 * 40000


@pytest.fixture
def weights(scratch):
    (scratch / "weights").write_bytes(os.urandom(12 * MIB))
    return scratch / "weights"


def start_engine(daemon, path, *flags):
    engine = daemon.start_verifier(path, *LAYOUT, "--stay", *flags, stdin=-1)
    engine.stdout.readline()
    return engine


def test_the_example_gives_one_result_with_any_arena_or_none(daemon, weights):
    alone = run(ENGINE, weights, 20, env=daemon.env)
    one_line(alone, "reading experts directly")
    result = daemon.run(ENGINE, weights, 20, flags=["--strict", "--arena", "1M"])
    assert result.stdout == alone.stdout
    closing, verdict = result.stderr.splitlines()
    assert re.fullmatch(
        r"expertctl: [\d.]+% hits, [\d.]+ MiB read, [\d.]+ s stalled; generation at [\d.]+ tokens/s", closing
    )
    assert VERDICT.match(verdict)
    stats = daemon.stats()
    assert (stats["hits"] + stats["misses"], stats["private_reads"]) == (20 * 4 * 2 * 3, 0)
    weights.write_bytes(b"short")
    one_line(run(ENGINE, weights, env=daemon.env, status=1), "empty")


def test_run_and_trace_pass_on_an_engines_own_status(daemon, weights, scratch):
    daemon.start("1M")
    for verb in ["run", "--strict"], ["trace", "-o", scratch / "trace"]:
        for status in 0, 7:
            command = ["sh", "-c", f'"$@"; sleep 0.1; exit {status}', "sh", ENGINE, weights, 20]
            result = daemon.ctl(*verb, "--", *command, env=HOST, status=status)
            assert "% hits" in result.stderr
            assert "nothing was paged" not in result.stderr
    assert "recorded 20 tokens" in result.stderr


@pytest.mark.parametrize("visits", [[0, 1, 2, 1, 2, 1, 2, 3], [0, 1, 0, 1, 1, 3]])
def test_an_engine_that_visits_layers_again(daemon, weights, scratch, visits):
    (scratch / "script").write_text("".join(f"1 {group} {t % 7} 7\n" for t in range(20) for group in visits))
    command = [VERIFIER, weights, *LAYOUT, "--script", scratch / "script"]
    assert (
        "recorded 20 tokens" in daemon.ctl("trace", "-o", scratch / "trace", "--", *command, env=HOST).stderr
    )
    assert (scratch / "trace").read_text().splitlines()[1:] == [
        "# model=mine layers=4 experts=8 top_k=2",
        *(f"{t} {group} {t % 7} 7" for t in range(20) for group in visits),
    ]


def test_an_engine_that_never_flushes(daemon, weights, scratch):
    (scratch / "script").write_text("1 0 1\n1 1 2\n1 2 3\n" * 20)
    command = [VERIFIER, weights, *LAYOUT, "--script", scratch / "script"]
    assert (
        "recorded 20 tokens" in daemon.ctl("trace", "-o", scratch / "trace", "--", *command, env=HOST).stderr
    )


def test_an_engine_that_lists_a_group_for_each_visit(daemon, weights, scratch):
    """The arena holds the model once, but not twice."""
    engine = start_engine(daemon.start("4M"), weights, "--visits", 3, "--steps", 12)
    eventually(lambda: daemon.json("models")[0]["resident_bytes"] == 32 * EXPERT_BYTES)
    [model] = daemon.json("models")
    assert (model["groups"], model["expert_bytes"]) == (4, 32 * EXPERT_BYTES)
    assert daemon.json("pin", "mine", "--all")["bytes"] == daemon.stats()["pinned_bytes"] == 32 * EXPERT_BYTES
    finish(engine)
    command = [VERIFIER, weights, *LAYOUT, "--visits", 3, "--steps", 20 * 12]
    result = daemon.ctl("trace", "-o", scratch / "trace", "--", *command, env=HOST)
    assert "recorded 20 tokens" in result.stderr
    assert json.loads(result.stdout)["misses"] == 0


@pytest.mark.parametrize("file", ["weights", "model"])
def test_a_running_engines_model_is_managed_by_name_or_id(daemon, request, scratch, file):
    """The second file is a GGUF model, which expertctl would list in another way than the engine has."""
    engine = start_engine(daemon.start("2M"), request.getfixturevalue(file), "--steps", 8, "--top-k", 1)
    [model] = daemon.json("models")
    for name in "mine", model["id"]:
        daemon.ctl("evict", name)
        assert daemon.json("load", name, "--layers", "1-2") == {
            "experts": 16,
            "bytes": 16 * EXPERT_BYTES,
            "model": "mine",
        }
        assert daemon.json("pin", name, "--size", 3 * EXPERT_BYTES)["experts"] == 3
        assert daemon.stats()["pinned_bytes"] == 3 * EXPERT_BYTES
        assert daemon.json("unpin", name)["experts"] == 3
        assert "mine" in daemon.ctl("top", "--model", name, "--json").stdout
        daemon.ctl("profile", "save", name, scratch / "profile")
        daemon.ctl("profile", "load", name, scratch / "profile")
    assert [entry["id"] for entry in daemon.json("models")] == [model["id"]]
    finish(engine)


def test_pins_wait_for_an_engine_that_has_left(daemon, weights):
    daemon.start("2M").verify(weights, *LAYOUT, "--steps", 1, "--top-k", 1)
    eventually(lambda: not daemon.stats()["clients"])
    one_line(daemon.ctl("load", "mine", status=1), "only while its engine has it open")
    one_line(daemon.ctl("pin", "mine", "--layers", 3), "when an engine next opens")
    daemon.stop()
    one_line(daemon.start("2M").ctl("restore"), "the pins of mine wait until a client opens it")
    engine = start_engine(daemon, weights)
    eventually(lambda: daemon.stats()["pinned_bytes"] == 8 * EXPERT_BYTES)
    finish(engine)
