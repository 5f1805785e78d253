"""Experts on their way to a GPU. Stock runs with the same flags on the same device."""

import collections
import re
import signal
import subprocess
import threading

import pytest
from harness import (
    BUILD,
    KIB,
    MIB,
    PRELOAD,
    VERDICT,
    Logits,
    Server,
    eventually,
    finish,
    notices,
    process_state,
    prompt,
    run,
    same,
    start,
    summary,
)
from page_cache import cache_only_header, cached_share, expert_ranges, ranges_of
from protocol import Connection, frame

from tests.fixtures.generate import MIXED
from tests.fixtures.gpu import uploader

TENTH = "2M"
ONE_SLICE = 64 * KIB  # It is also the smallest arena.
EXPERTS_ON_CPU = ["-ngl", 99, "--cpu-moe"]
# The header and the dense weights end in pages that they share with experts.
MOST_CACHED = 0.05
LOOK_AT_PROCESSORS = re.compile(r".*(/proc/stat|/cgroup|getpriority|CLOCK_PROCESS_CPUTIME_ID).*")
WAIT_FOR_DEVICE = re.compile(r"^poll\((?!.*socket:).*", re.MULTILINE)
TWO_DEVICES = {"GGML_VK_VISIBLE_DEVICES": "0,0"}


def prompt_job(model, gpu, *flags):
    """Two batches for the GPU, and three tokens for the CPU."""
    return Logits(model, prompt(67), "-ub", 32, *flags, programs=gpu)


def cached_job(model, gpu, *flags):
    return Logits(model, prompt(16), "-ub", 1, *EXPERTS_ON_CPU, "--moe-cache-mib", 3, *flags, programs=gpu)


JOBS = {"prompt": lambda model, gpu: prompt_job(model, gpu, *EXPERTS_ON_CPU), "cache": cached_job}


def check(daemon, model, job, paged="_exps", env=None):
    """`paged` matches the names of the tensors that stay off the GPU. Returns the daemon's counts."""
    expected = job.finish(job.start(env=env)).logits
    cache_only_header(model)
    result = job.paged(daemon, env=env)
    assert same(result.logits, expected)
    assert notices(result) == []
    stats = daemon.stats()
    assert stats["private_reads"] == summary(result).private == 0
    assert bool(summary(result).uploaded) == bool(stats["bytes_uploaded"])
    assert cached_share(model, ranges_of(model, paged)) < MOST_CACHED
    return stats


@pytest.mark.parametrize(
    ("flags", "paged"),
    [
        (EXPERTS_ON_CPU, "_exps"),
        (["-ngl", 0], "_exps"),
        (["-ngl", 99, "--n-cpu-moe", 1], r"blk\.0\..*_exps"),
        (["-ngl", 99, "-ot", "ffn_(up|down)_exps=CPU"], "(up|down)_exps"),
    ],
)
def test_a_prompt_is_computed_on_the_gpu(daemon, model, gpu, flags, paged):
    stats = check(daemon.start(TENTH), model, prompt_job(model, gpu, *flags), paged)
    assert stats["prefill_ops"] == 0
    assert min(stats["decode_ops"], stats["evictions"], stats["bytes_uploaded"]) > 0


@pytest.mark.plain_build
def test_a_prompt_on_the_gpu_is_not_said_to_need_cores(daemon, model, gpu):
    """With all experts loaded, no wait for the disk can be the limit."""
    daemon.start("64M").ctl("load", model)
    result = Logits(model, prompt(128), "-ub", 64, *EXPERTS_ON_CPU, programs=gpu).paged(daemon)
    assert summary(result).uploaded
    assert summary(result).private == 0
    assert "prompts are limited by the GPU" in VERDICT.search(result.stderr)[0]


@pytest.mark.plain_build
def test_no_op_offload_keeps_a_prompt_on_the_cpu(daemon, model, gpu):
    stats = check(daemon.start(TENTH), model, prompt_job(model, gpu, *EXPERTS_ON_CPU, "--no-op-offload"))
    assert (stats["prefill_ops"], stats["bytes_uploaded"]) == (2 * 9, 0)


def test_the_gpus_cache_is_filled_from_the_arena(daemon, model, gpu):
    stats = check(daemon.start(TENTH), model, cached_job(model, gpu))
    assert stats["bytes_uploaded"] > 3 * MIB
    assert stats["hits"] + stats["misses"] < 16 * 9 * 4, "the daemon saw the cache's hits too"


def two_gpu_job(model, gpu, kind):
    if "Vulkan1" not in run(gpu / "llama-results", "--list-devices", env=TWO_DEVICES).stdout:
        pytest.skip("this is not a Vulkan build")
    job = JOBS[kind](model, gpu)
    job.command += ["-dev", "Vulkan0,Vulkan1", "-ts", "1,1"]
    return job


@pytest.mark.plain_build
@pytest.mark.parametrize("kind", JOBS)
def test_two_gpus(daemon, model, gpu, kind):
    job = two_gpu_job(model, gpu, kind)
    assert check(daemon.start(TENTH), model, job, env=TWO_DEVICES)["bytes_uploaded"] > 3 * MIB


@pytest.mark.plain_build
def test_each_gpu_has_its_staging_memory_pinned(daemon, model, gpu):
    """ggml logs host memory under the GPU that pins it. Nothing else here is as large."""
    env = TWO_DEVICES | {"GGML_VK_MEMORY_LOGGER": "1"}
    result = two_gpu_job(model, gpu, "cache").paged(daemon.start(TENTH), env=env)
    assert sorted(re.findall(r"memory: (Vulkan\d): \+32\.00 MiB", result.stderr)) == ["Vulkan0", "Vulkan1"]


@pytest.mark.plain_build
def test_a_server_with_all_three_tiers(daemon, model, gpu, scratch):
    flags = ["-m", model, "-nr", "-c", 512, "-np", 2, *EXPERTS_ON_CPU, "--moe-cache-mib", 3]
    answers = []
    for each in None, daemon.start(TENTH):
        server = Server(scratch, each, *flags, "--no-warmup", programs=gpu)
        answers.append([server.complete(text, 4) for text in (prompt(40), [prompt(9), prompt(33, 1)], "a")])
        result = server.stop()
    assert answers[0] == answers[1]
    assert (summary(result).private, notices(result)) == (0, [])
    metrics = daemon.ctl("stats", "--prometheus").stdout
    assert re.search(r"^expertd_uploaded_bytes_total [1-9]", metrics, re.MULTILINE)
    assert "to GPUs" in daemon.ctl("stats").stdout


def size_of(model, word):
    return sum(end - start for start, end in ranges_of(model, word))


@pytest.mark.plain_build
def test_matrices_in_vram_are_neither_preloaded_nor_warmed(daemon, model, gpu, scratch):
    """The first run leaves a profile of all matrices."""
    Logits(model, prompt(64)).check(daemon.start("64M"))
    daemon.stop()
    flags = ["-m", model, "-c", 512, "-ngl", 99, "-ot", "ffn_up_exps=CPU", "--no-warmup"]
    server = Server(scratch, daemon.start("64M"), *flags, programs=gpu)
    server.complete("ab", 2)
    eventually(lambda: daemon.stats()["models"][0]["resident_bytes"] >= size_of(model, "ffn_up_exps"))
    server.complete("cd", 2)
    assert daemon.stats()["models"][0]["resident_bytes"] == size_of(model, "ffn_up_exps")
    server.stop()
    assert daemon.json("profile", "show", model)["groups"][0]["tokens"] > 64


@pytest.mark.plain_build
@pytest.mark.parametrize("kind", JOBS)
def test_an_arena_of_one_slice(daemon, model, gpu, kind):
    stats = check(daemon.start(ONE_SLICE), model, JOBS[kind](model, gpu))
    assert stats["bytes_uploaded"] > 3 * MIB


@pytest.fixture
def pausing(daemon, faults):
    """It stops itself at a read, and in these jobs only an upload can have asked for that."""
    return daemon.start("16M", "--preload", "no", env=faults("paused"))


def start_until_paused(job, daemon):
    process = job.start(daemon)
    eventually(lambda: process_state(daemon.process.pid) == "T")
    return process


@pytest.mark.parametrize("kind", JOBS)
def test_the_daemon_dies_in_an_upload(pausing, model, gpu, kind):
    job = JOBS[kind](model, gpu)
    process = start_until_paused(job, pausing)
    pausing.kill()
    result = job.finish(process)
    assert same(result.logits, job.stock())
    assert summary(result).private > 0


@pytest.mark.parametrize("kind", JOBS)
def test_the_arena_shrinks_in_an_upload(pausing, model, gpu, kind):
    job = JOBS[kind](model, gpu)
    with Connection(pausing) as admin:
        process = start_until_paused(job, pausing)
        admin.send(frame(resize={"arena_bytes": ONE_SLICE}))
        pausing.process.send_signal(signal.SIGCONT)
        assert same(job.finish(process).logits, job.stock())
    stats = pausing.stats()
    assert stats["arena_bytes"] == ONE_SLICE
    assert stats["evictions"] > 50


def next_pass(process):
    """Returns the hash and the number of bytes."""
    process.stdin.write("\n")
    process.stdin.flush()
    digest, n_bytes, _ = process.stdout.readline().split()
    return digest, int(n_bytes)


@pytest.fixture
def wide_model(models):
    """Each matrix is larger than the staging ring, and its slices straddle the ring's segments."""
    return models(layers=1, width=1280, types=(("Q8_0",) * 3,))


def start_uploaders(daemon, mode, model):
    """Returns a paged one, and what stock gives."""
    command = uploader(BUILD, mode, model)
    stock = start(*command, stdin=subprocess.PIPE)
    expected = next_pass(stock)
    finish(stock)
    cache_only_header(model)
    return daemon.launch(*command, stdin=subprocess.PIPE), expected


@pytest.mark.parametrize("mode", ["whole", "runs"])
def test_other_schedulers_read_each_slice_once(daemon, wide_model, mode):
    process, expected = start_uploaders(daemon.start("6M", "--preload", "no"), mode, wide_model)
    assert next_pass(process) == expected
    result = finish(process)
    stats, slice_size = daemon.stats(), size_of(wide_model, "ffn_up_exps") // 64
    assert (stats["bytes_uploaded"], summary(result).private, notices(result)) == (expected[1], 0, [])
    # The program finds the matrices by decoding one token.
    assert stats["bytes_read"] <= (expected[1] // slice_size + 3 * 4) * (slice_size + 8192)
    assert cached_share(wide_model, expert_ranges(wide_model)) < MOST_CACHED


def test_a_slice_that_is_lost_while_it_is_staged_is_staged_again(daemon, wide_model):
    process, expected = start_uploaders(daemon.start("96M"), "runs", wide_model)
    done = threading.Event()

    def disturb():
        while not done.is_set():
            daemon.ctl("resize", "96M")
            daemon.ctl("load", wide_model)
            daemon.ctl("resize", "1M")

    def has_retried():
        assert next_pass(process) == expected
        return daemon.stats()["retries"] >= 3

    thread = threading.Thread(target=disturb)
    thread.start()
    try:
        eventually(has_retried)
    finally:
        done.set()
        thread.join()
    finish(process)


@pytest.mark.plain_build
@pytest.mark.parametrize("flags", [["-ub", 1], ["-ub", 32], ["-ub", 1, "--moe-cache-mib", 3]])
def test_a_layer_that_only_hits_makes_no_system_call(daemon, models, gpu, scratch, flags):
    """The driver waits and allocates by itself. Compiling a shader makes other calls than loading it does,
    so both models need the same shaders, and a first run leaves those in the driver's cache."""
    daemon.start("64M")
    counts = []
    for layers in 2, 2, 6:
        model = models(layers=layers, types=MIXED[:2])
        daemon.ctl("load", model)
        # A thread would yield whenever another was kept off its core.
        job = Logits(model, prompt(32), "-t", 1, *flags, *EXPERTS_ON_CPU, programs=gpu)
        job.command = ["strace", "-y", "-o", scratch / "calls", "-E", f"LD_PRELOAD={PRELOAD}", *job.command]
        assert summary(job.finish(job.start(env=daemon.env))).hit_rate == 100
        calls = (scratch / "calls").read_text().partition("expertd: paging")[2]
        # The slower the tokens are, the more of them look at the processors, but none does so twice.
        assert calls.count('"/proc/stat"') <= 32 + 2
        calls = WAIT_FOR_DEVICE.sub("", LOOK_AT_PROCESSORS.sub("", calls))
        counts.append(collections.Counter(re.findall(r"^(\w+)\(", calls, re.MULTILINE)))
    # Until the GPU's cache has filled, a token of the smaller model may need nothing from the arena.
    _, small, large = counts
    assert small["sendmsg"] > 0
    assert {name for name, more in (large - small).items() if more > 8} <= {"futex", "brk"}
