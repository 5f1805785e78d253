"""Nothing is repacked in a model that expertd computes. Asking for it gives stock, if the model fits."""

import re

import pytest
from harness import LLAMA, MAPPING, MIB, PAGING, Logits, Server, assert_paged, notices, prompt, same, summary

IGNORED = "expertd: --repack is ignored: it would copy the experts into private memory"


@pytest.fixture
def job(model):
    return Logits(model, prompt(67), "-ub", 64, repack=True)


def unrepacked(job):
    return job.finish(job.start(None, "-nr")).logits


def test_with_no_flags_the_logits_are_those_that_the_first_line_names(daemons, job):
    expected = unrepacked(job)
    assert not same(job.stock(), expected)
    for daemon, first_line in (daemons(), MAPPING), (daemons().start("128K"), PAGING):
        result = job.paged(daemon)
        assert same(result.logits, expected)
        assert_paged(result)
        assert first_line.search(result.stderr)[0].endswith("--no-repack")
        assert notices(result) == []
        assert summary(result).dense_types == {"F32", "Q4_K"}


def write_config(daemon):
    (daemon.folder / "config/llama.cpp").mkdir(parents=True)
    (daemon.folder / "config/llama.cpp/config.ini").write_text("[*]\r\nrepack = true ; it is faster\r\n")


@pytest.mark.parametrize("way", ["flag", "variable", "config.ini", "flag without mmap"])
def test_a_model_that_fits_is_left_to_stock_on_request(daemon, job, way):
    flags = {"flag": ["-nr", "--repack"], "flag without mmap": ["--repack", "--load-mode", "none"]}.get(
        way, []
    )
    if way == "config.ini":
        write_config(daemon)
    result = job.paged(daemon, *flags, env={"LLAMA_ARG_REPACK": "1"} if way == "variable" else {})
    assert same(result.logits, job.stock())
    [notice] = notices(result)
    assert "not paging generated.gguf: it fits in memory, and --repack was given" in notice


def test_a_later_flag_takes_the_request_back(daemon, job):
    write_config(daemon)
    result = job.paged(daemon, "--repack", "--no-repack", env={"LLAMA_ARG_REPACK": "1"})
    assert same(result.logits, unrepacked(job))
    assert_paged(result)
    assert notices(result) == []


@pytest.mark.parametrize("flags", [["--strict"], ["--arena", "2M"]])
def test_the_request_gives_way_to_one_for_paging(daemon, job, flags):
    result = job.paged(daemon, "--repack", flags=flags)
    assert same(result.logits, unrepacked(job))
    assert_paged(result)
    assert notices(result) == [IGNORED]


def test_the_request_is_dropped_for_a_model_that_does_not_fit(daemon, oversized_model, limited):
    job = Logits(oversized_model, prompt(6), "-c", 256, "-t", 2, repack=True)
    expected = unrepacked(job)
    limited(daemon, 400 * MIB)
    result = job.paged(daemon, "--repack")
    assert same(result.logits, expected)
    assert_paged(result)
    assert notices(result) == [IGNORED]


@pytest.mark.parametrize(("value", "is_paged"), [("0", True), ("1", False)])
def test_llama_benchs_flag_has_a_value(daemon, model, value, is_paged):
    result = daemon.run(LLAMA / "llama-bench", "-m", model, "-p", 8, "-n", 0, "-r", 1, "--repack", value)
    assert bool(MAPPING.search(result.stderr)) == is_paged


def test_a_dense_draft_is_not_repacked_either(daemon, model, models, scratch):
    flags = ["-m", model, "-md", models(architecture="qwen3"), "-c", 256, "-np", 1, "-v"]
    counts = []
    for each in None, daemon:
        log = Server(scratch, each, *flags).stop().stderr
        # --fit first loads each model without any memory.
        counts.append(len(re.findall(r"(?:CPU_REPACK|AMX) model buffer size = +(?!0\.00)\d", log)))
    assert counts[0] >= 2
    assert counts[1] == 0
