"""The short path of a miss: one message, and then a watch on the directory."""

import json
import re

from harness import KIB, VERIFIER, eventually, run
from protocol import Connection, catalog, frame

EXPERTS, PARTS, SIZE = 4, 3, 32 * KIB
STEP = {"experts": range(EXPERTS), "parts": range(PARTS), "request": True, "watched": EXPERTS * PARTS}


def open_model(connection, path):
    connection.open(path, **catalog(EXPERTS * PARTS, SIZE, groups=[{"n_experts": EXPERTS, "n_parts": PARTS}]))


def n_resident(connection):
    return sum(generation % 2 for generation, _ in connection.directory())


def test_every_part_of_a_watched_step_arrives_with_no_other_message(daemon, model):
    with Connection(daemon.start("4M", "--preload", "no")) as client:
        open_model(client, model)
        client.send(frame(step=STEP))
        eventually(lambda: n_resident(client) == EXPERTS * PARTS and client.news().changes)
        assert client.stats().counters.reads == EXPERTS * PARTS
        assert client.news().setbacks == 0


def test_a_watched_step_that_does_not_fit_is_set_back_and_goes_on_in_stages(daemon, model):
    with Connection(daemon.start(2 * SIZE, "--preload", "no")) as client:
        open_model(client, model)
        client.send(frame(step=STEP))
        eventually(lambda: client.news().setbacks)
        for stage in range(PARTS):
            seen = set()
            while len(seen) < EXPERTS:
                ready = client.ask(progress={"stage": stage, "released": seen, "wait": True}).ready
                entries = client.directory()[stage * EXPERTS :][:EXPERTS]
                seen |= {expert for expert, (generation, _) in enumerate(entries) if generation % 2}
                assert seen or ready.pending


def test_a_layer_with_misses_takes_one_message(daemon, models, scratch):
    """Each token adds one, for its report. A slow disk may add a few."""
    tracer = ["strace", "-o", scratch / "calls", "-e", "trace=sendmsg,sendto,recvmsg,recvfrom,poll,ppoll"]
    env = daemon.start("16M").env | {"ASAN_OPTIONS": "detect_leaks=0"}
    counts = json.loads(run(*tracer, VERIFIER, models(layers=12), "--steps", 1200, env=env).stdout)
    assert counts["misses"] > 6 * counts["steps"]
    assert counts["private_reads"] == 0
    calls = (scratch / "calls").read_text()
    assert counts["steps"] < len(re.findall(r"^send", calls, re.MULTILINE)) < 1.25 * counts["steps"]
    assert len(re.findall(r"^(recv|p?poll)", calls, re.MULTILINE)) < 1.25 * counts["steps"]
