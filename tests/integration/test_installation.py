"""expertd outside its checkout, and the two commands of the README."""

import os
import re
import shlex

import pytest
from harness import LLAMA, TOP, Logits, finish, prompt, run, same, start, summary

pytestmark = pytest.mark.plain_build


@pytest.mark.timeout(600)
def test_a_clone_installs_into_any_prefix_and_runs_a_model(daemon, model, scratch):
    clone, prefix = scratch / "clone", scratch / "some prefix"
    run("git", "clone", "-q", f"file://{TOP}", clone)
    run("meson", "setup", "--buildtype=plain", f"--prefix={prefix}", clone / "build", clone)
    (prefix / "etc/expertd").mkdir(parents=True)
    (prefix / "etc/expertd/expertd.conf").write_text("Arena=1G\n")
    run("meson", "install", "-C", clone / "build")
    assert (prefix / "etc/expertd/expertd.conf").read_text() == "Arena=1G\n"
    assert (prefix / "share/man/man1/expertctl.1").exists()
    run("rm", "-rf", clone)

    [library] = prefix.rglob("libexpertd.so.0")
    env = daemon.env | {
        "PKG_CONFIG_PATH": str(library.parent / "pkgconfig"),
        "LD_LIBRARY_PATH": str(library.parent),
    }
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "expertd-mx", env=env).stdout)
    run("cc", prefix / "share/doc/expertd/examples/checksum.c", *flags, "-o", scratch / "checksum")

    job = Logits(model, prompt(12))
    result = run(
        prefix / "bin/expertctl",
        "run",
        "--arena",
        "2M",
        "--",
        *job.command,
        "-o",
        scratch / "out",
        env=daemon.env,
    )
    assert same((scratch / "out").read_bytes(), job.stock())
    assert summary(result).private == 0
    assert os.readlink(f"/proc/{daemon.stats()['pid']}/exe") == str(prefix / "bin/expertd")
    assert len(run(scratch / "checksum", model, 1, env=env).stdout.splitlines()) == 3
    run(prefix / "bin/expertd-mlp", "--help")


def test_the_demo(model):
    result = finish(start(TOP / "scripts/demo", model, env={"LLAMA_BIN": str(LLAMA)}))
    assert len(re.findall(r"^expertctl: .* decode", result.stdout, re.MULTILINE)) == 2
    assert re.search(r"Hits: .* [1-9]\d* evictions", result.stdout)
