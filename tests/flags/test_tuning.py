"""The flags that expertd adds: when, with what effect, and that they change nothing that the user chose."""

import os
import re
import shutil
import statistics

import pytest
from harness import (
    BUILD,
    FAKE_GPU,
    GIB,
    LLAMA,
    MIB,
    Logits,
    Server,
    added_flags,
    assert_paged,
    eventually,
    notices,
    preloading,
    programs_of,
    prompt,
    run,
    same,
    stock_completion,
)

from bench.support.machine import busy_loops

LARGE_BATCHES = ["-b", "4096", "-ub", "4096"]
NO_TUNE = ["--no-tune"]
BUILDS = pytest.mark.parametrize("build", ["debian", "9222", "6999"])


def completion(model, *flags, n_tokens=1):
    return [LLAMA / "llama-completion", "-m", model, "-p", prompt(n_tokens), "-n", 1, "-no-cnv", *flags]


def promised(daemon, *command, **options):
    """What `doctor` says that a run will add."""
    finding = daemon.diagnose(*command, **options).get("tuning")
    return finding["detail"].partition(" will add ")[2].split() if finding else []


def value_of(flag, flags):
    return int(flags[flags.index(flag) + 1])


def batch_flags(log):
    """A server's caches depend on the machine's memory."""
    return re.findall(r"-u?b \d+", " ".join(added_flags(log)))


def test_a_long_prompt_reads_the_model_once(daemon, model):
    daemon.start("2M", "--preload", "no")
    experts, passes = daemon.json("plan", model, "--no-speed")["expert_bytes"], []
    for flags in [], NO_TUNE:
        before = daemon.stats()["bytes_read"]
        result = daemon.run(*completion(model, n_tokens=4000), flags=flags)
        assert_paged(result)
        passes.append((daemon.stats()["bytes_read"] - before) / experts)
        assert (added_flags(result.stderr), notices(result)) == ([] if flags else LARGE_BATCHES, [])
    assert passes[0] < min(1.2, passes[1] / 3)


def test_the_logits_are_stocks_with_the_named_flags_whether_idle_or_busy(daemon, model):
    job = Logits(model, prompt(1500))
    idle = job.check(daemon.start("2M"))
    with busy_loops(os.cpu_count()):
        busy = job.paged(daemon)
    assert added_flags(idle.stderr) == added_flags(busy.stderr) == LARGE_BATCHES
    assert_paged(busy)
    assert same(busy.logits, idle.logits)
    assert_paged(untuned := job.paged(daemon, flags=NO_TUNE))
    assert same(untuned.logits, job.stock())


@BUILDS
def test_a_server_of_each_build_gets_only_flags_that_it_has(daemon, models, scratch, limited, build):
    programs, model = (
        programs_of(build),
        models(architecture="nemotron_h_moe" if build != "6999" else "llama"),
    )
    limited(daemon, 2 * GIB)
    flags = ["-m", model, "-c", 4096, "-nr"]
    server = Server(scratch, daemon.start("2M"), *flags, programs=programs)
    answer = server.complete(prompt(1500), 4)
    assert_paged(result := server.stop())
    added = added_flags(result.stderr)
    assert added[:5] == [*LARGE_BATCHES, "--cache-ram"]
    assert added == promised(daemon, programs / "llama-server", *flags)
    stock = Server(scratch, None, *flags, *added, programs=programs)
    assert stock.complete(prompt(1500), 4) == answer


def test_a_model_that_fits_keeps_llamas_batches(daemon, model):
    assert added_flags(daemon.run(*completion(model)).stderr) == []
    assert added_flags(daemon.run(*completion(model), flags=["--arena", "64M"]).stderr) == []
    assert added_flags(daemon.run(*completion(model), flags=["--arena", "8M"]).stderr) == LARGE_BATCHES


@pytest.mark.parametrize(
    ("flags", "env", "config", "added"),
    [
        ("-ub 256", {}, "", ""),
        ("--ubatch_size 512", {}, "", ""),
        ("-b 1024", {}, "", "-ub 1024"),
        ("-b 8192", {}, "", "-ub 4096"),
        ("-c 1000", {}, "", "-ub 1024"),
        ("-c 512", {}, "", ""),
        ("-sys -ub", {}, "", "-b 4096 -ub 4096"),
        ("", {"LLAMA_ARG_UBATCH": "128"}, "", ""),
        ("", {"LLAMA_ARG_BATCH": "2048"}, "", "-ub 2048"),
        ("", {}, "[*]\nubatch-size = 128\n", ""),
        ("", {}, "[*]\r\nb = 1024 # small\r\n", "-ub 1024"),
        ("", {}, "[another-model]\nub = 128\n", "-b 4096 -ub 4096"),
    ],
)
def test_the_users_own_setting_wins(daemon, model, flags, env, config, added):
    (daemon.folder / "config/llama.cpp").mkdir(parents=True)
    (daemon.folder / "config/llama.cpp/config.ini").write_text(config)
    command = completion(model, *flags.split())
    result = daemon.start("2M").run(*command, "-v", env=env)
    assert added_flags(result.stderr) == promised(daemon, *command, env=env) == added.split()
    if "-ub" in added:
        assert re.findall(r"n_ubatch += (\d+)", result.stderr)[-1] == str(
            min(value_of("-ub", added.split()), 1000 if "-c" in flags else 4096)
        )


@pytest.mark.plain_build  # The wrapper drops the sanitizers' runtime.
def test_through_a_wrapper_and_only_for_the_program_itself(daemon, model):
    wrapper = ["sh", "-c", 'cd "$0" && env -i "$@"', model.parent]
    result = daemon.start("2M").run(*wrapper, *completion(model.name))
    assert added_flags(result.stderr) == LARGE_BATCHES
    for command in (
        ["llama-bench", "-m", model, "-p", 8, "-n", 0, "-r", 1],
        ["llama-tokenize", "-m", model, "-p", "a"],
    ):
        assert added_flags(daemon.run(LLAMA / command[0], *command[1:]).stderr) == []


@pytest.mark.plain_build
def test_each_model_of_a_router_is_tuned_and_its_preset_wins(daemon, model, scratch):
    (scratch / "presets.ini").write_text(f"[own]\nmodel = {model}\nb = 1024\n[free]\nmodel = {model}\n")
    flags = ["--models-preset", scratch / "presets.ini", "-c", 4096, "-nr"]
    router = Server(scratch, daemon.start("2M"), *flags, env={"LLAMA_CACHE": str(scratch)})
    answers = [router.complete(prompt(1500), 2, model=name) for name in ("own", "free")]
    assert_paged(result := router.stop())
    lines = re.findall(r"expertd: paging .*", result.stderr)
    assert [batch_flags(line) for line in lines] == [["-ub 1024"], ["-b 4096", "-ub 4096"]]
    assert answers[1] == stock_completion(scratch, ["-m", model, *flags[2:], *LARGE_BATCHES], prompt(1500), 2)


def test_a_downloaded_model_is_found_and_one_to_come_gets_a_smaller_cache(
    daemon, model, models, scratch, limited
):
    snapshot = scratch / "models--owner--name/snapshots/abc"
    snapshot.mkdir(parents=True)
    for name, source in ("m-Q4_K_M", model), ("m-F16", models(architecture="qwen3")), ("mmproj-Q8_0", model):
        shutil.copy(source, snapshot / f"{name}.gguf")
    limited(daemon, 2 * GIB)
    daemon.start("2M")

    def added(name):
        return promised(
            daemon, LLAMA / "llama-server", "-c", 4096, "-hf", name, env={"LLAMA_CACHE": str(scratch)}
        )

    assert added("owner/name")[:4] == added("owner/name:q4_k_m")[:4] == LARGE_BATCHES
    assert added("owner/name:F16") == []
    assert added("owner/name:Q8_0") == added("owner/other") == ["--cache-ram", "307"]


@pytest.mark.plain_build
@pytest.mark.parametrize(("context", "has_cache"), [(8192, False), (4096, True)])
def test_many_conversations_leave_the_arena_its_size(daemon, models, scratch, limited, context, has_cache):
    """Each one takes 24 MiB of the cache, and together they would take more than there is."""
    model = models(layers=24, experts=32, embedding=512, attention_types=("Q8_0",))
    limited(daemon, 700 * MIB)
    server = Server(scratch, daemon, "-m", model, "-c", context, "-ub", 512, "-ctk", "f32", "-ctv", "f32")
    sizes = []
    for seed in range(30):
        assert server.ask("/completion", {"prompt": [3 + seed] * 1000, "n_predict": 1})[0] == 200
        sizes.append(daemon.stats()["arena_bytes"])
    cache = value_of("--cache-ram", added_flags(server.log.read_text())) * MIB
    assert (cache > 0) == has_cache
    eventually(lambda: daemon.stats()["arena_bytes"] >= 0.85 * max(sizes) - cache)
    assert_paged(result := server.stop())
    assert notices(result) == []


def test_the_caches_shrink_with_the_memory(daemon, models, limited):
    model = models(architecture="nemotron_h_moe", embedding=2048, layers=2, experts=8)
    cgroup, found = limited(daemon, 2 * GIB), []
    for limit in 2048, 512, 340:
        cgroup.set_limit(limit * MIB)
        found.append(promised(daemon, LLAMA / "llama-server", "-m", model, "-c", 32768, "-ub", 512, "-np", 8))
    roomy, tight, tightest = found
    assert roomy[::2] == ["--cache-ram"]
    assert 1024 < value_of("--cache-ram", roomy) < 2048 - 256
    assert 2 < value_of("--ctx-checkpoints", tight) < 32
    assert ("--no-cache-idle-slots" in tight) == (0 < value_of("--cache-ram", tight) < 64)
    assert tightest == ["--cache-ram", "0", "--ctx-checkpoints", "2"]
    own = ["--cache-ram", -1, "-ctxcp", 5, "-ub", 512]
    assert promised(daemon, LLAMA / "llama-server", "-m", model, "-c", 32768, "-np", 8, *own) == []


def with_vram(mebibytes):
    return preloading(FAKE_GPU) | {"VRAM_MIB": str(mebibytes)}


def fitted(log):
    """The context, and the layers and bytes on the GPU, of the last load."""
    patterns = r"n_ctx += (\d+)", r"offloaded (\d+)/", r"Vulkan0 model buffer size = +([\d.]+)"
    return [float(([0] + re.findall(pattern, log))[-1]) for pattern in patterns]


@pytest.mark.plain_build
@pytest.mark.parametrize("build", ["debian", "9222"])
def test_fit_gives_no_less_context(daemon, models, scratch, limited, build):
    model, logs = models(context=1 << 18, layers=12, experts=16), []
    limited(daemon, 1200 * MIB)
    daemon.start("2M")
    for flags in [], NO_TUNE:
        server = Server(scratch, daemon, "-m", model, "-v", flags=flags, programs=programs_of(build))
        logs.append(server.stop().stderr)
    assert {"-ub", "--fit-target"} <= set(added_flags(logs[0]))
    assert 1 << 18 > fitted(logs[0])[0] >= fitted(logs[1])[0] > 4096
    # Without its margin to borrow from, it leaves the batches alone.
    assert "-ub" not in promised(daemon, LLAMA / "llama-server", "-m", model, "--fit-target", 1024)


@pytest.mark.plain_build
def test_batches_grow_for_uploads_as_far_as_vram_allows(daemon, model, gpu):
    def added(*flags, vram=8000):
        return promised(
            daemon, gpu / "llama-completion", "-m", model, "-c", 4096, *flags, env=with_vram(vram)
        )

    assert added() == []
    assert added("--cpu-moe") == added("-ot", "exps=CPU") == added("--n-cpu-moe", 1) == LARGE_BATCHES
    assert added("--cpu-moe", "--no-op-offload") == added("--cpu-moe", "--device", "none") == []
    assert 512 < value_of("-ub", added("--cpu-moe", vram=1150)) < 4096
    assert added("--cpu-moe", vram=1000) == added("--cpu-moe", "--moe-cache-mib", 7000) == []


@pytest.mark.plain_build
def test_fit_leaves_no_less_on_the_gpu(daemon, models, gpu, scratch):
    model, logs = models(layers=12, experts=64, embedding=512), []
    for flags in [], NO_TUNE:
        arguments = ["-m", model, "-c", 4096, "-v", "--no-warmup"]
        logs.append(
            Server(scratch, daemon, *arguments, flags=flags, programs=gpu, env=with_vram(1150)).stop().stderr
        )
    assert added_flags(logs[0])[:5] == [*LARGE_BATCHES, "--fit-target"]
    (context, layers, on_gpu), untuned = map(fitted, logs)
    assert [context, layers] == untuned[:2]
    assert on_gpu >= untuned[2] > 0
    assert untuned[2] < model.stat().st_size / MIB * 0.8


def llamas_buffers(path, *flags):
    """In MiB, on the CPU. Returns None if llama.cpp cannot make such a context."""
    result = run(LLAMA / "llama-fit-params", "-m", path, "--fit-print", "on", "-b", 4096, *flags, status=None)
    return int(result.stdout.split()[3]) if result.returncode == 0 else None


@pytest.mark.plain_build
def test_the_estimate_of_the_buffers_is_never_too_low(daemon, scratch, models, limited):
    """--fit-target gives way by just that estimate."""
    run(LLAMA / "test-llama-archs", "-s", 1, "-o", scratch, status=None)
    wide = [models(embedding=2048, width=512, layers=1, experts=8, top_k=6), models(vocabulary=32768)]
    ratios = {}
    for path in [*sorted(scratch.glob("*-moe.gguf")), *wide]:
        for context, attention in (4096, "on"), (65536, "on"), (4096, "off"):
            flags = ["-c", context, "-fa", attention]
            small, large = (llamas_buffers(path, *flags, "-ub", size) for size in (512, 4096))
            estimate = run(BUILD / "tests/batch_cost", path, context, attention, status=None)
            if small is not None and large is not None and estimate.returncode == 0:
                ratios[path, context, attention] = float(estimate.stdout) * 3584 / MIB / max(large - small, 1)
    assert len(ratios) > 120
    assert {key: ratio for key, ratio in ratios.items() if ratio < 1} == {}
    assert statistics.median(ratios.values()) < 1.6


def test_plan_doctor_and_run_agree(daemon, models, scratch, limited):
    model = models(architecture="nemotron_h_moe")
    limited(daemon, 2 * GIB)
    planned = daemon.start("2M").json("plan", model, "-c", 4096, "--arena", "2M", "--no-speed")["added_flags"]
    added = added_flags(Server(scratch, daemon, "-m", model, "-c", 4096).stop().stderr)
    assert planned.split() == promised(daemon, LLAMA / "llama-server", "-m", model, "-c", 4096) == added != []
