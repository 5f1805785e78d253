"""Machines that CI is not. Mesa's software GPU, ggml and the size of a page are disguised as theirs."""

import collections
import re
from pathlib import Path

import pytest
from harness import (
    BUILD,
    FAKE_GPU,
    LLAMA,
    MIB,
    Logits,
    Server,
    added_flags,
    assert_paged,
    notices,
    preloading,
    prompt,
    run,
    same,
    summary,
)

from tests.fixtures.devices import Unavailable

pytestmark = pytest.mark.plain_build

SMALL = ["-c", 256, "-t", 2]
ON_GPU = ["-ngl", 99, "--cpu-moe"]
INTEGRATED = preloading(FAKE_GPU) | {"GPU_INTEGRATED": "1"}
FAKE_GGML = preloading(BUILD / "tests/libfake_ggml.so")


def on_a_host_with(scratch, **mebibytes):
    """The words that run a command with these figures in /proc/meminfo."""
    text = Path("/proc/meminfo").read_text()
    for name, size in mebibytes.items():
        text = re.sub(rf"^{name}:.*", f"{name}: {size * 1024} kB", text, flags=re.MULTILINE)
    (scratch / "meminfo").write_text(text)
    words = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        'mount --bind "$0" /proc/meminfo; exec "$@"',
        scratch / "meminfo",
    ]
    if run(*words, "true", status=None).returncode:
        raise Unavailable("only root can replace /proc/meminfo")
    return words


def test_an_integrated_gpu_that_shares_too_little_memory(daemon, limited, oversized_model, gpu):
    """With no flag at all, stock turns mmap off and puts every expert in the GPU's share of the same RAM."""
    job, env = Logits(oversized_model, prompt(6), *SMALL, programs=gpu), INTEGRATED | {"VRAM_MIB": "2000"}
    expected = job.finish(job.start(None, "--cpu-moe", "--load-mode", "mmap", env=env)).logits
    limited(daemon, 400 * MIB)
    result = job.paged(daemon, env=env)
    assert same(result.logits, expected)
    assert summary(result).decode > 0
    mmap, placement = notices(result)
    assert "mmap stays on" in mmap
    assert "the experts stay on the CPU" in placement


def test_an_integrated_gpu_with_memory_of_its_own_gets_the_model(daemon, oversized_model, gpu, scratch):
    """The firmware has given the GPU most of the RAM, as on Strix Halo."""
    job = Logits(oversized_model, prompt(2), *SMALL, programs=gpu)
    env = INTEGRATED | {"VRAM_MIB": "4000"}
    expected = job.finish(job.start(env=env)).logits
    daemon.start("2M").wrapper = on_a_host_with(scratch, MemTotal=500, MemAvailable=400, MemFree=400)
    result = job.paged(daemon, env=env)
    assert same(result.logits, expected)
    assert "the experts stay on the CPU" not in result.stderr
    assert "no expert was computed on the CPU" in result.stderr


def test_a_full_arena_does_not_look_like_a_full_gpu(daemon, oversized_model, gpu, scratch):
    """On a DGX Spark, CUDA gives the host's available memory as the GPU's."""
    command = [gpu / "llama-fit-params", "-m", oversized_model, "-c", 256]
    daemon.start("640M").ctl("load", oversized_model)
    held, free = daemon.stats()["committed_bytes"] // MIB, 1200

    def fitted(launch, free):
        return launch(*command, env=INTEGRATED | {"VRAM_MIB": "4000", "VRAM_FREE_MIB": str(free)}).stdout

    assert fitted(run, free) != fitted(run, free + held)
    daemon.wrapper = on_a_host_with(scratch, MemAvailable=free)
    assert fitted(daemon.run, free) == fitted(run, free + held)
    # This GPU is full for a reason of its own.
    daemon.wrapper = on_a_host_with(scratch, MemAvailable=2 * free)
    assert fitted(daemon.run, free) == fitted(run, free)


def uses_of_gpus(scratch, act):
    (scratch / "uses").write_text("")
    act(preloading(FAKE_GPU) | {"GPU_LOG": str(scratch / "uses"), "GGML_VK_VISIBLE_DEVICES": "0,0"})
    return collections.Counter((scratch / "uses").read_text().split())


def test_a_gpu_that_llama_cpp_leaves_alone_is_not_touched(daemon, model, gpu, scratch):
    def uses(each, *flags):
        job = Logits(model, prompt(2), *SMALL, "-ngl", 0, *flags, programs=gpu)
        return uses_of_gpus(scratch, lambda env: job.finish(job.start(each, env=env)))

    daemon.start("2M")
    assert uses(daemon, "-dev", "none") == uses(None, "-dev", "none") == {}
    # Tuning asks once for the memory of the GPU that was chosen.
    assert uses(daemon, "-dev", "Vulkan1") == uses(None, "-dev", "Vulkan1") + collections.Counter(["memory"])
    assert daemon.stats()["decode_ops"] > 0


def test_a_routers_parent_touches_no_gpu(daemon, model, gpu, scratch):
    def uses(each):
        flags = ["--models-dir", model.parent]
        return uses_of_gpus(scratch, lambda env: Server(scratch, each, *flags, programs=gpu, env=env).stop())

    assert uses(daemon.start("2M")) == uses(None)


@pytest.fixture
def pinning(model, gpu):
    return Logits(model, prompt(34), "-ub", 32, *ON_GPU, "--load-mode", "none", programs=gpu)


def test_mmap_stays_off_for_a_gpu_if_the_model_fits(daemon, pinning):
    result = pinning.paged(daemon, "-v")
    assert same(result.logits, pinning.stock())
    assert "Vulkan_Host model buffer" in result.stderr
    [notice] = notices(result)
    assert "it fits in memory, and mmap was turned off for a GPU" in notice
    assert "llama.cpp will compute it alone" in daemon.diagnose(*pinning.command)["flags"]["detail"]


@pytest.mark.parametrize("flags", [["-dev", "none"], ["--no-op-offload"], []], ids=str)
def test_mmap_is_turned_on_if_no_gpu_gains_or_the_arena_has_a_size(daemon, pinning, flags):
    pinning.command += flags
    result = pinning.check(daemon if flags else daemon.start("2M"))
    assert "--load-mode none is ignored" in result.stderr


def test_an_accelerator_that_reads_experts_by_itself_is_named(daemon, model):
    job, env = Logits(model, prompt(200)), FAKE_GGML | {"ACCELERATOR": "1"}
    result = job.paged(daemon.start("2M"), env=env)
    assert same(result.logits, job.finish(job.start(None, *added_flags(result.stderr), env=env)).logits)
    assert "not paging large batches" in notices(result)[0]
    job.command += ["-ub", 128]
    assert notices(job.check(daemon, env=env)) == []


def test_no_part_of_a_graph_runs_under_the_id_of_the_whole(daemon, model, scratch):
    def sizes_by_id(each):
        log = scratch / ("paged" if each else "stock")
        job = Logits(model, prompt(67), "-ub", 64)
        result = job.finish(job.start(each, env=FAKE_GGML | {"GRAPH_LOG": str(log)}))
        if each:
            assert_paged(result)
        return {tuple(map(int, line.split())) for line in log.read_text().splitlines()}

    stock, paged = sizes_by_id(None), sizes_by_id(daemon.start("2M"))
    assert all(0 < uid < 1000 for uid, _ in stock)
    assert len(paged) > len(stock)
    assert {size for uid, size in paged if uid} <= {size for _, size in stock}


@pytest.mark.parametrize(("page", "step", "advice"), [(16, 32 * MIB, "hg"), (64, 2 * MIB, "nh")])
def test_the_arena_follows_the_size_of_a_page(daemon, faults, model, page, step, advice):
    """With pages of 64 KiB, one touch of a huge page would take 512 MiB."""
    env = faults(f"pages-{page}")
    daemon.start("128M", env=env).ctl("resize", "71M")
    Logits(model, prompt(20)).check(daemon)
    stats = daemon.stats()
    assert stats["arena_bytes"] == 71 * MIB // step * step
    assert stats["committed_bytes"] >= step
    arena = Path(f"/proc/{stats['pid']}/smaps").read_text().partition("expertd-arena")[2]
    assert advice in re.search("VmFlags:(.*)", arena)[1].split()
    finding = daemon.diagnose(LLAMA / "llama-server", env=env)["huge pages"]
    assert ("not needed" in finding["detail"]) == (page == 64)
