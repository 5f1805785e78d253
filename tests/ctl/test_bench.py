"""`expertctl bench`, with a real llama-server."""

import json
import os
import pty
import re
import signal
from pathlib import Path

import pytest
from harness import (
    EXPERTCTL,
    HOST,
    LLAMA,
    MIB,
    eventually,
    finish,
    one_line,
    process_state,
    programs_of,
    start,
)

SHORT = ["--prompt-tokens", 40, "--tokens", 20]


@pytest.fixture
def bench(daemon):
    env = HOST | {"PATH": f"{LLAMA}:{os.environ['PATH']}", "http_proxy": "nowhere://proxy"}
    return lambda *arguments, **options: start(
        EXPERTCTL, "bench", *arguments, env=daemon.env | env, **options
    )


def test_it_times_both_sides_on_the_same_work(daemon, bench, model):
    result = json.loads(
        finish(bench(model, *SHORT, "--stock", "--arena", "2M", "--json", "--", "-t", 1)).stdout
    )
    assert (result["same_text"], result["same_logits"], result["arena_bytes"]) == (True, True, 2 * MIB)
    assert result["flags"] == "-c 256 -np 1 --no-repack -t 1"
    assert min(result["disk_speed"], result["memory_speed"], result["cores"]) > 0
    for request in result["stock"]["requests"] + result["expertd"]["requests"]:
        assert min(request["prompt_speed"], request["generation_speed"]) > 0
    assert result["verdicts"]["generation"]["text"].startswith("generation is limited by")
    assert result["verdicts"]["prompt"]["text"].startswith("prompts are limited by")

    stats = daemon.stats()
    # The model has no start token. Neither the warm-up's tokens nor stock's are counted.
    # The comparison of logits then takes 8 more.
    assert stats["prompt_tokens"] + stats["generated_tokens"] == 2 * (39 + 19) + 8
    assert 0 < sum(request["bytes_read"] for request in result["expertd"]["requests"]) <= stats["bytes_read"]
    assert stats["private_reads"] == 0


def test_the_timed_requests_account_for_what_the_daemon_read(daemon, bench, model):
    result = json.loads(finish(bench(model, *SHORT, "--arena", "2M", "--json", "--", "-t", 1)).stdout)
    stats, requests = daemon.stats(), result["expertd"]["requests"]
    assert stats["prompt_tokens"] + stats["generated_tokens"] == 2 * (39 + 19)
    assert (
        0.9 * stats["bytes_read"] < sum(request["bytes_read"] for request in requests) <= stats["bytes_read"]
    )


def test_a_difference_in_the_text_is_seen(daemon, bench, model, scratch):
    (scratch / "server").write_text(
        f'#!/bin/sh\nexec {LLAMA}/llama-server "$@" ${{EXPERTD_TALLY:+--top-k 1}}\n'
    )
    (scratch / "server").chmod(0o755)
    assert (
        "Text: not the same" in finish(bench(model, *SHORT, "--stock", "--server", scratch / "server")).stdout
    )


def test_the_table_names_no_path_and_a_terminal_gets_a_bar(daemon, bench, model):
    controller, terminal = pty.openpty()
    text = finish(bench(model, *SHORT, stderr=terminal)).stdout
    drawn = os.read(controller, MIB).decode()
    os.close(controller)
    os.close(terminal)
    assert re.search(r"generating +\[#+-+\] 10 of 40", drawn)
    assert re.search(r"^expertd +second +- +[\d.]+ +[\d.]+ +[\d.]+% +[\d.]+ \w*B$", text, re.MULTILINE)
    assert re.search(r"Versions: expertd .*, llama.cpp b\d+.*, Linux ", text)
    assert "stock" not in text
    assert str(model.parent) not in text


@pytest.mark.plain_build
def test_an_old_llama_server(bench, model):
    server = programs_of("6999") / "llama-server"
    assert "the same as stock's" in finish(bench(model, *SHORT, "--stock", "--server", server)).stdout


def test_it_says_what_went_wrong(bench, model, models, scratch):
    (scratch / "partial.gguf").write_bytes(model.read_bytes()[:MIB])
    for arguments, status, cause in [
        ([scratch / "absent.gguf"], 1, "No such file"),
        ([scratch / "partial.gguf"], 1, "truncated"),
        ([models(architecture="qwen3")], 1, "no experts"),
        (["https://example.invalid/model.gguf"], 1, "`plan` takes a URL"),
        ([model, "--tokens", 1], 2, "--tokens"),
        ([model, "--arena", "much"], 2, "--arena"),
    ]:
        one_line(finish(bench(*arguments), status), cause)
    assert "cannot run absent: No such file" in finish(bench(model, "--server", "absent"), 1).stderr
    errors = finish(bench(model, "--", "--no-such-flag"), 1).stderr
    assert "--no-such-flag" in errors
    assert errors.endswith("llama-server ended with status 1\n")
    assert "HTTP 400" in finish(bench(model, "--", "-c", 256), 1).stderr


@pytest.mark.parametrize("victim", ["bench", "server"])
def test_an_interrupted_run_leaves_nothing_behind(daemon, bench, model, victim):
    process = bench(model, "--tokens", 4000, "--prompt-tokens", 2, "--arena", "1M")
    eventually(lambda: daemon.answers() and daemon.stats()["generated_tokens"] > 10)
    server = daemon.json("clients")[0]["pid"]
    socket = Path(Path(f"/proc/{server}/cmdline").read_text().split("\0")[-2])
    os.kill(process.pid if victim == "bench" else server, signal.SIGKILL)
    result = finish(process, -signal.SIGKILL if victim == "bench" else 1)
    assert victim == "bench" or "killed by signal 9" in result.stderr
    eventually(lambda: process_state(server) in ("gone", "Z"))
    assert (socket.name, socket.parent.exists()) == ("llama.sock", False)


def test_a_run_that_is_killed_before_its_server_listens_leaves_nothing(bench, model, scratch):
    slow, named = scratch / "llama-server", scratch / "socket"
    slow.write_text(
        f'#!/bin/bash\nif [[ ${{@: -1}} = *.sock ]]; then ln -s "${{@: -1}}" {named}; sleep 600; fi\n'
        f'exec {LLAMA}/llama-server "$@"\n'
    )
    slow.chmod(0o755)
    process = bench(model, "--server", slow, start_new_session=True)
    eventually(named.is_symlink)
    folder = named.readlink().parent
    assert folder.exists()
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert not folder.exists()


@pytest.mark.parametrize("way", ["variable", "flag"])
def test_it_works_with_an_api_key_and_does_not_show_it(bench, model, monkeypatch, way):
    if way == "variable":
        monkeypatch.setenv("LLAMA_API_KEY", "secret")
    flags = ["--", "--api-key", "secret", "--api-prefix", "/llm"] if way == "flag" else []
    table = finish(bench(model, *SHORT, *flags)).stdout
    assert "expertd  second" in table
    assert "secret" not in table


def test_both_sides_get_the_flags_that_run_adds(bench, model):
    arguments = [model, "--arena", "2M", "--prompt-tokens", 700, "--tokens", 2, "--stock", "--json"]
    tuned, untuned = (json.loads(finish(bench(*arguments, *flags)).stdout) for flags in ([], ["--no-tune"]))
    assert " -ub 1024" in tuned["flags"]
    assert "-ub" not in untuned["flags"]
    assert tuned["same_text"]
