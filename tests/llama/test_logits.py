"""Stock's logits, bit for bit, from generated models with enough experts to evict."""

import itertools
import random
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from harness import KIB, LLAMA, MIB, Logits, prompt, run, same, summary

WARM_UP_OPS = 9
FACTORS = {
    "kind": ["IQ3_S", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "MXFP4", "F16", "BF16"],
    "batch": [1, 7, 64, 512],
    "threads": [1, 2, 8],
    "arena": ["slices", "quarter", "whole"],
    "architecture": ["qwen3moe", "nemotron_h_moe"],
    "split": [False, True],
}


def pairwise(factors):
    """Cases in which each two values of different factors meet."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    candidates = list(itertools.product(*factors.values()))
    random.Random(1).shuffle(candidates)
    missing = set().union(*map(pairs, candidates))
    while missing:
        case = max(candidates, key=lambda case: len(pairs(case) & missing))
        missing -= pairs(case)
        yield case


def split_up(model, folder):
    run(LLAMA / "llama-gguf-split", "--split-max-tensors", 5, model, folder / "part")
    return min(folder.glob("part-*.gguf"))


@pytest.mark.parametrize(tuple(FACTORS), list(pairwise(FACTORS)))
def test_logits_are_stocks(daemon, models, scratch, kind, batch, threads, arena, architecture, split):
    model = models(architecture=architecture, types=((kind,) * 3,))
    expert_bytes = daemon.json("plan", model, "--no-speed")["expert_bytes"]
    slice_bytes = expert_bytes // (3 * 64 * (3 if architecture == "qwen3moe" else 2))
    sizes = {"slices": 3 * (slice_bytes + 8 * KIB), "quarter": expert_bytes // 4, "whole": 2 * expert_bytes}
    daemon.start(sizes[arena])

    # The last batch has 3 tokens, so a long prompt takes both paths.
    text = prompt(max(batch, 56) + 3)
    logits = Logits(
        split_up(model, scratch) if split else model, text, "-ub", batch, "-t", threads, "-c", 1024
    )
    counts = summary(logits.check(daemon))

    stats = daemon.stats()
    assert counts.decode > WARM_UP_OPS
    assert (counts.prefill > 0) == (batch > 7)
    assert (stats["evictions"] > 0) == (arena != "whole")
    assert stats["uring_reads"] == stats["reads"] > 0
    assert stats["private_reads"] == 0
    assert stats["committed_bytes"] <= stats["arena_bytes"]


OTHER_TYPES = [("Q4_0", "Q4_1", "Q5_0"), ("Q5_1", "Q2_K", "Q3_K"), ("IQ2_XXS", "IQ2_XS", "IQ2_S")]
OTHER_TYPES += [("IQ3_XXS", "IQ1_S", "IQ4_NL"), ("TQ1_0", "TQ2_0", "F32")]


@pytest.mark.parametrize(
    "fields",
    [{"types": tuple(OTHER_TYPES), "layers": 5}, {"version": 2}, {"alignment": 64}, {"alignment": 8192}],
    ids=["other types", "version 2", "alignment 64", "alignment 8192"],
)
def test_every_kind_of_gguf_file(daemon, models, fields):
    counts = summary(Logits(models(**fields), prompt(131), "-ub", 128).check(daemon.start("2M")))
    assert counts.decode > 3 * fields.get("layers", 3)
    assert counts.prefill > 0


def test_nvfp4_takes_the_direct_path(daemon, models):
    job = Logits(models(types=(("NVFP4",) * 3,)), prompt(12), "-ub", 1)
    counts = summary(job.check(daemon.start("2M")))
    assert counts.decode >= 12 * 9
    assert counts.prefill == 0


def test_a_first_shard_without_tensors(daemon, model, scratch):
    run(
        LLAMA / "llama-gguf-split",
        "--no-tensor-first-split",
        "--split-max-tensors",
        20,
        model,
        scratch / "part",
    )
    Logits(min(scratch.glob("part-*")), prompt(20)).check(daemon.start("2M"))


@pytest.mark.parametrize("setting", ["GGML_CPU_TILED_MM_FORCE=1", "GGML_CPU_TILED_MM=0"])
def test_ggmls_choice_of_kernel_is_followed(daemon, model, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    Logits(model, prompt(131), "-ub", 128).check(daemon.start("2M"))


def test_generated_logits_are_finite_and_varied(model, scratch):
    (scratch / "out").write_bytes(Logits(model, prompt(16)).stock())
    [logits] = [tensor.data for tensor in gguf.GGUFReader(scratch / "out").tensors if tensor.name == "logits"]
    assert np.isfinite(logits).all()
    assert len(np.unique(logits)) > logits.size // 2


def test_a_corrupted_slice_changes_the_logits(daemon, model):
    logits = Logits(model, prompt(8))
    logits.check(daemon.start(16 * MIB))

    maps = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    with open(f"/proc/{daemon.process.pid}/mem", "r+b", buffering=0) as memory:
        # The slice that was read last is the prompt's, not the warm-up's.
        arena = int(re.search(r"^(\w+)-.*expertd-arena", maps, re.MULTILINE)[1], 16)
        memory.seek(arena)
        memory.seek(arena + len(memory.read(16 * MIB).rstrip(b"\0")) - 12 * KIB)
        memory.write(bytes(4 * KIB))

    result = logits.paged(daemon)
    assert summary(result).hit_rate == 100
    assert not same(result.logits, logits.stock())
