"""expertd built from a clone and run outside it, and the demo."""

import os
import re
import shlex

import pytest
from harness import LLAMA, TOP, Logits, finish, prompt, run, same, start, summary

from tests.fixtures import moe
from tests.package.manual import example

pytestmark = pytest.mark.plain_build


@pytest.mark.timeout(600)
def test_a_clone_installs_into_any_prefix_and_runs_a_model(daemon, model, scratch):
    clone, prefix = scratch / "clone", scratch / "some home/.local"
    run("git", "clone", "-q", f"file://{TOP}", clone)
    (prefix / "etc/expertd").mkdir(parents=True)
    (prefix / "etc/expertd/expertd.conf").write_text("Arena=1G\n")
    commands = example("install.md", "From source").replace("meson setup", "meson setup --buildtype=plain")
    run("bash", "-ec", commands, cwd=clone, env={"HOME": str(prefix.parent)})
    assert (prefix / "etc/expertd/expertd.conf").read_text() == "Arena=1G\n"
    assert (prefix / "share/man/man1/expertctl.1").exists()
    hidden = clone.rename(scratch / "hidden")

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

    run("bash", "-ec", example("install.md", "Removing another installation"), cwd=hidden.rename(clone))
    assert not [*prefix.glob("bin/*"), *prefix.rglob("libexpertd*.so*")]


def check_first_runs(prefix, env, scratch):
    """The pages assume the Debian package, and a generated model stands in for the download."""
    moe.Model("qwen3_moe", hidden=1024, intermediate=128).write_unquantised(scratch / "granite", "granite")
    env = env | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}

    def follow(commands):
        commands = commands.replace("/usr/", f"{shlex.quote(str(prefix))}/").replace(
            "$(pkg-config --cflags --libs expertd)", '"$@"'
        )
        flags = shlex.split(run("pkg-config", "--cflags", "--libs", "expertd", env=env).stdout)
        result = run("bash", "-ec", commands, "bash", *flags, cwd=scratch, env=env)
        assert "% hits" in result.stderr
        assert "without the daemon" not in result.stderr
        return result.stdout

    assert "100 tokens, checksum" in follow(example("library.md", "An example"))
    assert "Layer 1, 1 token" in follow(example("mx.md", "From the command line"))
    program = example("mx.md", "From Python")
    assert run(scratch / "venv/bin/python", "-c", program, cwd=scratch, env=env).stdout == "(5, 1024)\n"


def test_the_demo(model):
    result = finish(start(TOP / "scripts/demo", model, env={"LLAMA_BIN": str(LLAMA)}))
    assert len(re.findall(r"^expertctl: .* decode", result.stdout, re.MULTILINE)) == 2
    assert re.search(r"Hits: .* [1-9]\d* evictions", result.stdout)
