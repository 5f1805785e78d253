"""Speeds, and what limits them. Clients here state their times, so that no clock decides a test."""

import os
import re

import pytest
from harness import EXPERTCTL, KIB, LLAMA, SUMMARY, VERDICT, Server, prompt, run
from protocol import Connection, frame, request, sparse_file

SECOND = 10**9
EXPERTS, SIZE = 400, 252 * KIB  # Each takes 256 KiB of the arena.
UPLOADS = {"bytes_uploaded": SIZE}


def pace(stalled, missed=0.5, tokens=100, seconds=4, **fields):
    """Both figures are shares."""
    time = {"time_ns": seconds * SECOND, "stall_ns": int(stalled * seconds * SECOND)}
    return (
        {"tokens": tokens, "batches": tokens, "bytes_used": 1000, "bytes_read": int(missed * 1000)}
        | time
        | fields
    )


@pytest.fixture
def client(daemon, scratch, cleanup):
    def start(arena, n_read=EXPERTS, name="big"):
        """Its model has 100 MiB, and it has asked for so many experts."""
        connection = cleanup.enter_context(Connection(daemon.start(arena, "--config", scratch / "config")))
        connection.open(
            sparse_file(scratch / "model", EXPERTS * SIZE), n_experts=EXPERTS, size=SIZE, name=name
        )
        for expert in range(n_read):
            connection.send(request([expert]))
            connection.ask(progress={"wait": True})

        def report(**fields):
            connection.send(frame(report=fields))
            connection.stats()
            return daemon.json("clients")[0]

        return report

    (scratch / "config").write_text("Preload=no\n")
    return start


@pytest.mark.parametrize(
    ("arena", "n_read", "report", "limit", "gain", "words"),
    [
        ("5M", 400, {"generation": pace(0.8, 0.9)}, "disk", 1 / 0.6, "a copy on a second drive"),
        ("5M", 400, {"generation": pace(0.8, 0.9, missing_requests=4000)}, "disk", 4 / 3.1, "second drive"),
        ("5M", 400, {"prompt": pace(0.8, 0.9, 1024, batches=2)}, "disk", 1 / 0.6, "second drive"),
        ("5M", 400, {"prompt": pace(0.8, 0.9, 40, batches=2)}, "disk", 1 / 0.6, "prompts are limited"),
        ("200M", 20, {"generation": pace(0.8)}, "disk", 5, "a full arena (expertctl load big)"),
        ("30M", 400, {"generation": pace(0.8, 0.343)}, "memory", 2.95, "an arena of 60M"),
        ("60M", 400, {"generation": pace(0.5, 0.1)}, "memory", 2, "an arena of 110M"),
        ("5M", 400, {"generation": pace(0.1, 0.9), "threads": 4096}, "compute", 1.46, "twice the cores"),
        ("200M", 400, {"generation": pace(0, 0)}, "compute", 1 / 0.65, "twice the cores"),
        ("200M", 400, {"prompt": pace(0, 0, 8192, batches=2), **UPLOADS}, "compute", 2, "(--n-cpu-moe)"),
        ("5M", 400, {"prompt": pace(0.8, 0.9, 8192, batches=2), **UPLOADS}, "disk", 1 / 0.6, "second drive"),
        ("200M", 400, {"generation": pace(0, 0), **UPLOADS}, "compute", 1 / 0.65, "twice the cores"),
    ],
)
def test_the_change_that_saves_most_names_the_limit(
    daemon, client, arena, n_read, report, limit, gain, words
):
    verdict = client(arena, n_read)(**report)["verdict"]
    assert (verdict["limit"], verdict["gain"]) == (limit, pytest.approx(gain, rel=0.02))
    assert words in verdict["text"]
    assert f"In process {os.getpid()}, {verdict['text']}.\n" in daemon.ctl("stats").stdout
    assert "Verdict: " + verdict["text"].replace("; ", "\n   Advice: ") in daemon.ctl("top").stdout


@pytest.mark.parametrize("name", ["my model;$(id).gguf", "it's `here`.gguf", "-x.gguf"])
def test_advice_can_be_pasted_into_a_shell(daemon, client, name):
    text = client("200M", 20, name)(generation=pace(0.8))["verdict"]["text"]
    command = re.search(r"\((expertctl load .*)\) would", text)[1]
    result = run("sh", "-c", command, env=daemon.env | {"PATH": str(EXPERTCTL.parent) + ":" + os.defpath})
    assert name in result.stdout
    assert daemon.stats()["resident_bytes"] == EXPERTS * SIZE


def test_more_threads_are_advised_only_for_cores_that_are_free(daemon, client, model):
    if daemon.json("plan", model, "--disk-speed", "1G", "--memory-speed", "1G")["speed"]["cores"] < 2:
        pytest.skip("this machine has one core")
    report = client("200M")
    assert "more threads (-t 2)" in report(generation=pace(0, 0), threads=1)["verdict"]["text"]
    daemon.wrapper = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    assert "twice the cores" in daemon.json("clients")[0]["verdict"]["text"]


def test_threads_are_not_advised_for_cores_that_other_programs_hold(daemon, client):
    n_cores = len(os.sched_getaffinity(0))
    if n_cores < 2:
        pytest.skip("this machine has one core")
    crowded = pace(0, 0, held_ns=(n_cores - 1) * 4 * SECOND)
    text = client("200M", 1)(generation=crowded, threads=1)["verdict"]["text"]
    assert f"while other programs hold {n_cores - 1} of the {n_cores} cores; freeing those cores" in text


def test_threads_that_a_client_leaves_idle_are_not_advised(daemon, client):
    text = client("200M", 1)(generation=pace(0, 0), threads=1, most_threads=2)["verdict"]["text"]
    assert "twice the cores" in text


@pytest.mark.parametrize(("threads", "limit"), [(4096, "memory"), (0, "compute")])
def test_a_core_that_the_daemon_takes_is_a_cost_of_reading(daemon, client, threads, limit):
    """The batch is shorter than the daemon has worked on its reads."""
    report = client("60M")
    read = daemon.stats()["bytes_read"]
    brief = pace(0, time_ns=100_000, bytes_read=read, bytes_used=10 * read)
    verdict = report(generation=brief, threads=threads)["verdict"]
    assert (verdict["limit"], daemon.stats()["serving_ns"]) == (limit, 100_000)


def test_the_speed_is_the_recent_one_and_the_totals_keep_all(daemon, client):
    report = client("5M")
    few = report(generation=pace(0.9, tokens=15, seconds=5))
    assert (few["generation_speed"], few["prompt_speed"], few["verdict"]) == (3, 0, None)
    assert report(generation=pace(0.9, 0.9, tokens=15, seconds=5))["verdict"]["limit"] == "disk"
    assert report(generation=pace(0, tokens=100, seconds=5))["generation_speed"] == pytest.approx(
        130 / 15, 1e-5
    )
    report(generation=pace(0, tokens=100, seconds=5))
    last = report()
    assert (last["generation_speed"], last["verdict"]["limit"]) == (20, "compute")
    assert (last["generated_tokens"], last["generation_ns"], last["stall_ns"]) == (230, 20 * SECOND, 0)
    assert re.search(r"TOKENS/S +PROMPT/S .*\n.* 20\.0 +- ", daemon.ctl("clients").stdout)
    assert ", 20.0 tokens/s, " in daemon.ctl("top").stdout
    assert "\nexpertd_generated_tokens_total 230\n" in daemon.ctl("stats", "--prometheus").stdout


def test_a_client_that_lies_spoils_no_output(daemon, client):
    report, huge = client("5M"), 2**64 - 1
    for fields in {"stall_ns": huge}, {"bytes_used": 0, "batches": 0}, {"tokens": huge // 2, "time_ns": 1}:
        assert report(generation=pace(1, 1) | fields, threads=2**32 - 1)["verdict"]["gain"] >= 1
        assert not re.search(r"\b(nan|inf)", daemon.ctl("stats").stdout)


def test_llamas_tokens_are_counted_by_kind(daemon, model, scratch):
    token_bytes = daemon.json("plan", model, "--no-speed")["token_bytes"]
    server = Server(scratch, daemon.start("2M"), "-m", model, "-np", 4, "-t", 1, "--no-warmup")
    before = daemon.stats()
    server.complete([[3] * 10], 21)
    [one] = daemon.json("clients")
    counts = [one[key] - before[key] for key in ("prompt_tokens", "generated_tokens")]
    assert (counts, one["threads"]) == ([10, 20], 1)
    assert one["generation"]["bytes_used"] >= 20 * token_bytes >= one["generation"]["bytes_read"] / 2 > 0
    read = one["prompt"]["bytes_read"] + one["generation"]["bytes_read"]
    assert read == pytest.approx(one["bytes_read"] - before["bytes_read"], rel=0.2)
    assert 0 < one["generation"]["stall_ns"] < one["generation"]["time_ns"]

    server.complete([[3 + i] * 50 for i in range(4)], 11)
    [four] = daemon.json("clients")
    assert four["generated_tokens"] - one["generated_tokens"] == pytest.approx(40, abs=4)
    assert four["prompt_tokens"] - one["prompt_tokens"] == pytest.approx(200, abs=4)
    result = server.stop()
    assert float(SUMMARY.search(result.stderr)["generation"]) > 0
    assert VERDICT.match(result.stderr.splitlines()[-1])


def test_a_short_run_gets_no_verdict_and_an_automatic_daemon_gives_one(daemon, model):
    command = [LLAMA / "llama-completion", "-m", model, "-p", prompt(3), "-no-cnv", "--ignore-eos", "-n"]
    assert not VERDICT.search(daemon.run(*command, 4).stderr)
    assert VERDICT.search(daemon.run(*command, 200).stderr)
