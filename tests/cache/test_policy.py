"""What the daemon keeps and reads, in counts that do not depend on the clock."""

import json
import math
import signal

import numpy as np
import pytest
from harness import (
    EXPERTCTL,
    HOST,
    KIB,
    LLAMA,
    MIB,
    Logits,
    Server,
    eventually,
    finish,
    one_line,
    prompt,
    shared_file,
    start,
    status_kib,
    summary,
)

from bench.support.replay import Replay
from tests.fixtures import traces
from tests.fixtures.generate import Spec, generate, replay_prompt

TRACES = ["gpt-oss-20b", "granite-3b", "olmoe", "qwen1.5-moe", "qwen3-30b", "qwen3-30b-k6"]


@pytest.fixture(params=["synthetic", "qwen3-30b-k6"])
def trace(request):
    if request.param == "synthetic":
        return traces.synthetic(128, 48, 128, 6)
    return traces.read(shared_file(f"traces/{request.param}.trace.xz"))


def simulate(daemon, path, slots):
    return daemon.json("simulate", path, "--slots", slots)


@pytest.mark.plain_build
def test_the_policy_beats_lru_on_real_traces(daemon):
    results = [
        result
        for name in TRACES
        for result in daemon.json("simulate", shared_file(f"traces/{name}.trace.xz"))
    ]
    ratios = [result["misses"] / result["lru_misses"] for result in results]
    assert len(ratios) == 36
    assert math.prod(ratios) ** (1 / len(ratios)) <= 0.83
    assert max(ratios) <= 1.01
    assert all(result["optimal_misses"] <= result["misses"] for result in results)


def plain_misses(steps, slots, victim):
    cache, misses = [], 0
    for now, step in enumerate(steps):
        for expert in step:
            if expert in cache:
                cache.remove(expert)
            else:
                misses += 1
                if len(cache) == slots:
                    cache.remove(victim([other for other in cache if other not in step], steps[now + 1 :]))
            cache.append(expert)
    return misses


def furthest(candidates, future):
    return max(
        candidates, key=lambda expert: next((i for i, step in enumerate(future) if expert in step), math.inf)
    )


@pytest.mark.parametrize("seed", range(4))
def test_lru_and_the_optimum_equal_plain_versions(daemon, scratch, seed):
    trace = traces.synthetic(40, 3, 12, 3, seed=seed)
    steps = [
        [(layer, e) for e in experts]
        for token in trace.choices.tolist()
        for layer, experts in enumerate(token)
    ]
    slots = 4 + 5 * seed
    result = simulate(daemon, trace.write(scratch / "trace"), slots)
    assert result["hits"] + result["misses"] == trace.choices.size
    assert result["lru_misses"] == plain_misses(steps, slots, lambda candidates, _: candidates[0])
    assert result["optimal_misses"] == pytest.approx(plain_misses(steps, slots, furthest), abs=2)
    assert simulate(daemon, scratch / "trace", 1)["misses"] == trace.choices.size


GOOD = "# expertd-trace 1\n# model=m layers=2 experts=4 top_k=2\n0 5 0 1\n0 9 2 3\n1 5 0 2\n1 9 2 3\n"


@pytest.mark.parametrize(
    "data",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", " \r\n\r\n").encode(),
        GOOD.replace(" ", "\t").encode()[:-1],
    ],
)
def test_traces_are_read_however_they_were_saved(daemon, scratch, data):
    (scratch / "trace").write_bytes(data)
    assert simulate(daemon, scratch / "trace", 8) == {
        "slots": 8,
        "hits": 3,
        "misses": 5,
        "lru_misses": 5,
        "optimal_misses": 5,
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no routing"),
        ("0 0 1\n", ":1: a trace starts with"),
        (GOOD.replace("trace 1", "trace 2"), "version 2"),
        (GOOD + "2 5 4\n", ":7: expected"),
        (GOOD + "2 5\n", ":7: expected"),
        (GOOD + "2 5 1.5\n", ":7: '1.5'"),
        (GOOD.replace("experts=4", ""), "experts= is missing"),
    ],
)
def test_a_bad_trace_gets_one_line(daemon, scratch, text, cause):
    (scratch / "trace").write_text(text)
    one_line(daemon.ctl("simulate", scratch / "trace", "--slots", 2, status=1), scratch / "trace", cause)


def test_trace_records_what_llama_routes(daemon, scratch):
    trace = traces.synthetic(40, 3, 64, 4)
    model = generate(scratch / "replay model.gguf", Spec(), trace)
    command = [
        LLAMA / "llama-completion",
        "-m",
        model,
        "-p",
        replay_prompt(0, 10),
        "-n",
        21,
        "--temp",
        0,
        "-no-cnv",
    ]
    watcher = start(EXPERTCTL, "trace", "--tokens", 5, env=daemon.start("2M").env)
    assert "recording" in watcher.stderr.readline()

    assert (
        "recorded 20 tokens" in daemon.ctl("trace", "-o", scratch / "trace", "--", *command, env=HOST).stderr
    )
    assert (traces.read(scratch / "trace").choices == np.sort(trace.choices[10:30])).all()
    assert finish(watcher).stdout.splitlines() == (scratch / "trace").read_text().splitlines()[: 2 + 5 * 3]
    assert simulate(daemon, scratch / "trace", 20)["hits"] > 0

    idle = start(EXPERTCTL, "trace", "-o", scratch / "trace", env=daemon.env)
    idle.stderr.readline()
    idle.send_signal(signal.SIGINT)
    assert "no token" in finish(idle, 1).stderr
    assert len(traces.read(scratch / "trace").choices) == 20


@pytest.mark.plain_build
@pytest.mark.parametrize("share", [0.02, 0.25])
def test_the_daemon_reads_what_the_simulation_says(daemon, scratch, trace, share):
    replay = Replay(scratch, trace)
    daemon.start(replay.arena(share)).verify(*replay.arguments(trace))
    simulated = simulate(daemon, trace.write(scratch / "trace"), replay.slots(share))["misses"]
    ratio = daemon.stats()["bytes_read"] / (simulated * replay.read_per_expert)
    print(f"live / simulated: {ratio:.3f}")
    assert ratio == pytest.approx(1, abs=0.05)


@pytest.mark.plain_build
def test_two_clients_gain_from_sharing(daemons, scratch):
    trace = traces.read(shared_file("traces/qwen3-30b-k6.trace.xz"))
    replay, halves = Replay(scratch, trace), (trace.part(slice(64)), trace.part(slice(64, None)))

    def bytes_read(first, second):
        for client in [
            on.start_verifier(*replay.arguments(half))
            for on, half in zip((first, second), halves, strict=True)
        ]:
            finish(client)
        return sum(on.stats()["bytes_read"] for on in {first, second})

    shared = daemons().start(replay.arena(0.25))
    ratio = bytes_read(shared, shared) / bytes_read(*(daemons().start(replay.arena(0.125)) for _ in halves))
    print(f"shared / apart: {ratio:.3f}")
    assert ratio <= 0.85


@pytest.mark.plain_build
def test_a_profile_cuts_the_misses_of_a_cold_start(daemons, scratch, trace):
    replay, later = Replay(scratch, trace), trace.part(slice(64, 96))
    cold = daemons().start(replay.arena(0.25)).verify(*replay.arguments(later))["misses"]
    daemon = daemons().start(replay.arena(0.25))
    daemon.verify(*replay.arguments(trace.part(slice(64))))
    daemon.stop()

    daemon.start(replay.arena(0.25)).start_verifier(
        *replay.arguments(trace.part(slice(0))), "--stay", stdin=-1
    )
    eventually(lambda: daemon.stats()["reads"] >= 3 * replay.slots(0.25))
    ratio = daemon.verify(*replay.arguments(later))["misses"] / cold
    print(f"warmed / cold: {ratio:.3f}")
    assert ratio <= (0.8 if trace.name == "synthetic" else 0.7)


@pytest.mark.parametrize("own", [True, False], ids=["its own", "another client's"])
def test_a_long_prompt_does_not_flush_what_decoding_needs(daemons, scratch, own):
    trace = traces.synthetic(80, 24, 64, 4)
    replay = Replay(scratch, trace)
    warm, after = replay.script(trace.part(slice(64))), replay.script(trace.part(slice(64, None)))
    long_prompt = "".join(f"512 {layer} {' '.join(map(str, range(64)))}\n" for layer in range(24))

    def misses_after(interruption):
        daemon = daemons().start(replay.arena(0.3))
        client = daemon.start_verifier(*replay.common, "--script", "/dev/stdin", stdin=-1)

        def perform(script):
            done = daemon.stats()
            lookups = (
                done["hits"] + done["misses"] + 3 * sum(len(line.split()) - 2 for line in script.splitlines())
            )
            client.stdin.write(script)
            client.stdin.flush()
            return (
                eventually(lambda: (now := daemon.stats())["hits"] + now["misses"] == lookups and now)[
                    "misses"
                ]
                - done["misses"]
            )

        perform(warm)
        if own:
            perform(interruption)
        else:
            (scratch / "prompt").write_text(interruption)
            daemon.verify(*replay.common, "--script", scratch / "prompt")
        return perform(after)

    ratio = misses_after(long_prompt) / misses_after("")
    print(f"after a prompt / without: {ratio:.3f}")
    assert ratio <= 1.3


def test_a_change_of_topic_takes_over_the_arena(daemon, scratch):
    first = traces.synthetic(150, 8, 16, 4)
    both = traces.Trace("two topics", 32, np.concatenate([first.choices, first.choices + 16]))
    replay = Replay(scratch, both)
    daemon.start(replay.arena(0.55))
    daemon.verify(*replay.arguments(both))
    assert daemon.verify(*replay.arguments(both.part(slice(250, None))))["misses"] == 0
    assert daemon.stats()["misses"] < 1.5 * 3 * 8 * 32


def test_a_prompt_reads_each_slice_once(daemon, model):
    Logits(model, prompt(512), "-ub", 512).check(daemon.start("3M"))
    stats = daemon.stats()
    assert stats["evictions"] > 100
    assert stats["reads"] <= stats["misses"] + 3 * 3


@pytest.mark.parametrize(
    ("arena", "flags", "whole"), [("32M", [], True), ("20M", [], False), ("32M", ["--preload", "no"], False)]
)
def test_a_model_that_fits_is_preloaded(daemon, model, scratch, arena, flags, whole):
    server = Server(scratch, daemon.start(arena, *flags), "-m", model, "-c", 512)
    if whole:
        eventually(lambda: daemon.stats()["resident_bytes"] == daemon.stats()["models"][0]["expert_bytes"])
    before = daemon.stats()
    server.complete(prompt(4), 4)
    after = daemon.stats()
    assert (after["misses"] == before["misses"]) == whole
    assert (after["reads"] > after["misses"]) == whole
    assert summary(server.stop()).private == 0


@pytest.mark.plain_build
def test_the_daemons_own_memory_for_12032_experts(daemon, scratch):
    trace = traces.synthetic(20, 47, 256, 6)
    replay = Replay(scratch, trace)
    client = daemon.start(replay.arena(0.25)).start_verifier(*replay.arguments(trace), "--stay", stdin=-1)
    assert json.loads(client.stdout.readline())["private_reads"] == 0
    own = status_kib(daemon.process.pid, "RssAnon") * KIB
    print(f"the daemon's own: {own / MIB:.1f} MiB")
    assert own < 32 * MIB
