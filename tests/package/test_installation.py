"""expertd built from a clone and run outside it, and the demo."""

import os
import re
import shlex

import pytest
from harness import LLAMA, TOP, Logits, finish, prompt, run, same, start, summary

from tests.fixtures import moe
from tests.fixtures.pages import code_block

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
    check_first_runs(prefix, env, scratch)


def check_first_runs(prefix, env, scratch):
    """The pages assume the Debian package, and a generated model stands in for the download."""
    moe.Model("qwen3_moe", hidden=1024, intermediate=128).write_unquantised(scratch / "granite", "granite")
    env = env | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}

    def follow(page):
        commands = code_block(TOP / "docs" / page, "sh")
        commands = re.sub(
            r"^hf download .*", "", commands.replace(" huggingface_hub", ""), flags=re.MULTILINE
        )
        commands = commands.replace("/usr/", f"{shlex.quote(str(prefix))}/").replace(
            "$(pkg-config --cflags --libs expertd)", '"$@"'
        )
        flags = shlex.split(run("pkg-config", "--cflags", "--libs", "expertd", env=env).stdout)
        result = run("bash", "-ec", commands, "bash", *flags, cwd=scratch, env=env)
        assert "% hits" in result.stderr
        assert "without the daemon" not in result.stderr
        return result.stdout

    assert "100 tokens, checksum" in follow("library.md")
    assert "Layer 1, 1 token" in follow("mx.md")
    program = code_block(TOP / "docs/mx.md", "python")
    assert run(scratch / "venv/bin/python", "-c", program, cwd=scratch, env=env).stdout == "(5, 1024)\n"


def test_the_demo(model):
    result = finish(start(TOP / "scripts/demo", model, env={"LLAMA_BIN": str(LLAMA)}))
    assert len(re.findall(r"^expertctl: .* decode", result.stdout, re.MULTILINE)) == 2
    assert re.search(r"Hits: .* [1-9]\d* evictions", result.stdout)
