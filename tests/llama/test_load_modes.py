"""Whatever turns mmap off. The model is larger than its cgroup, so a copy of it would be killed."""

import json

import pytest
from harness import (
    EMBEDDER,
    LLAMA,
    MIB,
    Logits,
    Server,
    form,
    notices,
    one_line,
    output_of,
    prompt,
    same,
    start,
    status_kib,
    summary,
)

LIMIT = 400 * MIB
SMALL = ["-c", 256, "-t", 2]


@pytest.fixture
def job(oversized_model):
    assert oversized_model.stat().st_size > 1.5 * LIMIT
    return Logits(oversized_model, prompt(6), *SMALL)


@pytest.fixture
def confined(daemon, limited):
    limited(daemon, LIMIT)
    return daemon


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--no-mmap"], {}),
        (["--direct-io"], {}),
        (["--load-mode", "none"], {}),
        (["-lm", "dio"], {}),
        (["--load-mode", "mlock"], {}),
        ([], {"LLAMA_ARG_LOAD_MODE": "none"}),
        ([], {"LLAMA_ARG_NO_MMAP": "1"}),
    ],
)
def test_flags_and_variables(daemon, model, flags, env):
    result = Logits(model, prompt(12)).check(daemon.start("1M"), *flags, env=env)
    [notice] = notices(result)
    assert (flags or list(env))[0] in notice


def test_a_prompt_that_looks_like_a_flag_is_kept(daemon, model):
    assert notices(Logits(model, "--no-mmap").check(daemon.start("1M"))) == []


def test_check_tensors_is_slow_but_allowed(daemon, model):
    [notice] = notices(Logits(model, prompt(12), "--check-tensors").check(daemon.start("1M")))
    assert "reads the whole model" in notice


@pytest.mark.plain_build
@pytest.mark.parametrize("flags", ["--load-mode none", "--mlock"])
def test_a_wrapper_script(confined, job, scratch, flags):
    expected = job.stock()
    (scratch / "serve").write_text(f'#!/bin/sh\n{job.command[0]} {flags} "$@"\n')
    (scratch / "serve").chmod(0o755)
    job.command[0] = scratch / "serve"
    result = job.paged(confined)
    assert same(result.logits, expected)
    assert summary(result).decode > 0
    [notice] = notices(result)
    assert flags in notice


@pytest.mark.plain_build
def test_config_ini(confined, job):
    path = confined.folder / "config/llama.cpp/config.ini"
    path.parent.mkdir(parents=True)
    path.write_text("[*]\nload-mode = none\n")
    [notice] = notices(job.check(confined))
    assert f"load-mode = none in {path}" in notice
    assert str(path) in confined.diagnose(*job.command)["flags"]["detail"]


@pytest.mark.plain_build
def test_a_routers_preset(confined, oversized_model, scratch):
    stock = Server(scratch, None, "-m", oversized_model, "-nr", *SMALL)
    expected = stock.complete(prompt(6), 2)
    stock.stop()

    (scratch / "presets.ini").write_text(f"[big]\nmodel = {oversized_model}\nload-mode = none\n")
    flags = ["--models-preset", scratch / "presets.ini", "-nr", *SMALL]
    router = Server(scratch, confined, *flags, env={"LLAMA_CACHE": str(scratch)})
    assert router.complete(prompt(6), 2, model="big") == expected
    result = router.stop()
    assert summary(result).decode > 0
    assert result.stderr.count("--load-mode none is ignored") == 1


@pytest.mark.plain_build
def test_llama_benchs_list(confined, oversized_model):
    flags = ["-lm", "none,mmap", "-p", 0, "-n", 2, "-r", 1, "-o", "json"]
    result = confined.run(LLAMA / "llama-bench", "-m", oversized_model, *flags)
    assert [row["load_mode"] for row in json.loads(result.stdout)] == ["mmap"]
    assert summary(result).decode > 0
    [notice] = notices(result)
    assert "-lm none,mmap" in notice


@pytest.mark.plain_build  # ASan turns mlock() off
def test_mlock_locks_no_expert(daemon, model, scratch):
    Server(scratch, daemon.start("1M"), "-m", model, "-c", 512, "--load-mode", "mmap+mlock")
    locked = status_kib(daemon.stats()["clients"][0]["pid"], "VmLck") * 1024
    assert 0 < locked < 3 * daemon.json("plan", model, "--no-speed")["dense_bytes"]


def test_a_host_that_copies_the_model_is_told(daemon, model, scratch):
    command, env = [EMBEDDER, "copy", model], {"LLAMA_BIN": str(LLAMA)}
    logits, result = output_of(daemon.start("1M").launch, scratch, *command, env=env)
    assert same(logits, output_of(start, scratch, *command, env=env)[0])
    one_line(result, "copied into private memory", "mmap")


@pytest.mark.plain_build
@pytest.mark.parametrize("host", ["C", "Python"])
def test_the_notice_comes_before_the_copy(confined, oversized_model, host):
    """--strict ends the load where the notice is given, and the cgroup has no room for a copy."""
    command = [EMBEDDER, "copy", oversized_model]
    if host == "Python":
        script = f"import llama_cpp; llama_cpp.Llama({str(oversized_model)!r}, use_mmap=False)"
        command = [form("python") / "bin/python", "-c", script]
    result = confined.run(*command, env={"LLAMA_BIN": str(LLAMA)}, flags=["--strict"], status=1)
    [notice] = notices(result)
    assert "copied into private memory; turn mmap on" in notice
