"""What expertctl says is true, and there is little of it."""

import json
import os
import re
import sys

import gguf
import numpy as np
import pytest
from harness import LLAMA, MIB, PAGING, VERDICT, Server, eventually, notices, prompt, start

from bench.support.machine import busy_loops

QUIET = {"EXPERTD_VERBOSE": "0"}
FOR_DEVELOPERS = re.compile(r"\bops\b|routers|kernels|attention|Ops:|Loop:|DECODE|PREFILL|IN FLIGHT|WINDOW")
READ_FOREVER = """
import mmap, os, sys
file, buffer = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 16 << 20)
print(flush=True)
while os.preadv(file, [buffer], 0):
    pass
"""


def said(result):
    return [line for line in result.stderr.splitlines() if line.startswith("expert")]


def test_a_context_that_cannot_fit_is_named_by_doctor_as_by_plan(daemon, model, limited):
    limited(daemon, 700 * MIB)
    largest = daemon.json("plan", model, "-c", 1 << 20, "--memory", "700M")["largest_context"]
    command = [LLAMA / "llama-server", "-m", model, "-np", 1, "-c"]
    finding = daemon.diagnose(*command, 1 << 20)["memory"]
    assert (finding["status"], finding["remedy"]) == (
        "failed",
        f"the largest context that fits is -c {largest}",
    )
    assert "has 700.0 MiB" in finding["detail"]
    daemon.ctl("doctor", "--", *command, 1 << 20, status=1)
    assert daemon.diagnose(*command, largest)["memory"]["status"] == "ok"
    assert daemon.diagnose(*command, largest + 256)["memory"]["status"] == "warning"
    assert daemon.diagnose(*command, largest + 256, "-ctk", "q8_0")["memory"]["status"] == "ok"


@pytest.mark.plain_build
@pytest.mark.parametrize("flags", [[], ["--no-tune"]])
def test_run_warns_before_it_loads_and_goes_on(daemon, model, limited, flags):
    limited(daemon, 500 * MIB)
    command = [LLAMA / "llama-completion", "-m", model, "-p", "a", "-n", 1, "-no-cnv", "-c"]
    result = daemon.run(*command, 160000, flags=flags)
    [warning] = notices(result)
    assert result.stderr.startswith(warning)
    largest = re.search(
        r"160000 tokens of context leave too little .* the largest context that fits is -c (\d+)$", warning
    )[1]
    assert notices(daemon.run(*command, largest, flags=flags)) == []


def test_plan_notices_that_other_programs_disturb_it(daemon, model):
    def complaint():
        result = daemon.ctl("plan", model, "--json")
        assert json.loads(result.stdout)["speed"]["disturbed"] == bool(result.stderr)
        return result.stderr

    eventually(lambda: not complaint())
    with busy_loops(2 * os.cpu_count()):
        assert "other programs were using the cores" in complaint()
    readers = [start(sys.executable, "-c", READ_FOREVER, model) for _ in range(2)]
    for reader in readers:
        reader.stdout.readline()
    assert "the disk, so these speeds are lower" in complaint()


def write_experts(path, n_layers, n_experts, n_draft_layers=0):
    writer = gguf.GGUFWriter(path, "glm4moe")
    writer.add_block_count(n_layers)
    writer.add_expert_used_count(2)
    writer.add_nextn_predict_layers(n_draft_layers)
    for layer in range(n_layers):
        writer.add_tensor(f"blk.{layer}.attn_q.weight", np.zeros((8, 8), np.float32))
        writer.add_tensor(f"blk.{layer}.ffn_up_exps.weight", np.zeros((n_experts, 1, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("layers", "experts", "limit"),
    [
        (1, 65537, "65537 experts in a layer"),
        (4097, 2, "4097 layers with experts"),
        (33, 65536, "at most 2097152"),
    ],
)
def test_plan_names_a_limit_of_the_daemons(daemon, scratch, layers, experts, limit):
    path = write_experts(scratch / "vast.gguf", layers, experts)
    assert re.search(rf"Fits: No, it has .*{limit}", daemon.ctl("plan", path).stdout)
    plan = daemon.json("plan", path)
    assert (plan["fits"], limit in plan["past_limit"]) == (False, True)
    assert daemon.start("1M").ctl("load", path, status=1)


def test_plan_leaves_out_a_layer_that_only_drafts(daemon, scratch):
    plans = [
        daemon.json("plan", write_experts(scratch / "m.gguf", *shape), "--no-speed", "--memory", "4G")
        for shape in ((3, 16, 0), (4, 16, 1))
    ]
    assert plans[1].pop("file_bytes") > plans[0].pop("file_bytes")
    assert plans[0] == plans[1]
    assert plans[0]["fits"]


def test_plan_takes_the_flags_that_it_advises_and_names_those_that_run_adds(daemon, model):
    common = [model, "--no-speed", "--memory", "2G", "--arena", "2M"]
    plan = daemon.json("plan", *common, "-c", 4096, "-ctk", "q8_0", "-ctv", "q4_0", "-np", 2)
    ours = ["--context", 4096, "--cache-type-k", "q8_0", "--cache-type-v", "q4_0", "--parallel", 2]
    assert plan == daemon.json("plan", *common, *ours)
    assert plan["added_flags"].startswith("-b 4096 -ub 4096 --cache-ram ")
    assert "would give llama-server -b 4096 -ub 4096 --cache-ram " in daemon.ctl("plan", *common).stdout


@pytest.mark.plain_build
def test_the_first_line_gives_only_a_size_that_stays_true(daemon, oversized_model, limited):
    limited(daemon, 500 * MIB)
    command = [LLAMA / "llama-completion", "-m", oversized_model, "-p", "a", "-n", 1, "-no-cnv", "-c", 512]
    for flags, size in ([], None), (["--arena", "400M"], "400.0 MiB"):
        assert PAGING.search(daemon.run(*command, flags=flags).stderr)["arena"] == size


def test_a_warm_up_is_no_speed(daemon, model, scratch):
    server = Server(scratch, daemon.start("2M"), "-m", model)
    [client] = daemon.json("clients")
    assert client["hits"] + client["misses"] > 0
    assert (client["prompt_speed"], client["generation_speed"]) == (0, 0)
    assert "tokens/s" not in said(server.stop())[-1]


def test_a_run_says_one_line_at_the_start_and_two_at_the_end(daemon, model):
    command = [
        LLAMA / "llama-completion",
        "-m",
        model,
        "-p",
        prompt(1200),
        "-n",
        20,
        "-no-cnv",
        "--ignore-eos",
    ]
    first, summary, verdict = said(daemon.run(*command, flags=["--arena", "2M"], env=QUIET))
    assert PAGING.match(first)["added"] == " -b 4096 -ub 4096"
    assert re.fullmatch(
        r"expertctl: \S+ hits, .+ read, .+ stalled; generation at .+; prompts at \S+ tokens/s", summary
    )
    assert VERDICT.match(verdict)
    assert not FOR_DEVELOPERS.search(summary + verdict)
    verbose = said(daemon.run(*command, flags=["--verbose"], env=QUIET))[1]
    assert {"ops", "routers"} <= set(FOR_DEVELOPERS.findall(verbose))


@pytest.mark.parametrize("verb", ["stats", "models", "clients"])
def test_developers_figures_are_behind_verbose_and_in_json(daemon, model, scratch, verb):
    Server(scratch, daemon.start("2M"), "-m", model)
    plain, verbose = (daemon.ctl(verb, *flags).stdout for flags in ([], ["--verbose"]))
    assert not FOR_DEVELOPERS.search(plain)
    assert not re.search(r" $", plain, re.MULTILINE)
    assert len(set(FOR_DEVELOPERS.findall(verbose))) == (6 if verb == "stats" else 2)
    assert '"decode_ops"' in daemon.ctl(verb, "--json").stdout
