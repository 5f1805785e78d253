"""A process under `expertctl run` is paged or says why not, whatever started it."""

import os
import re
import shutil
import signal
import sys

import pytest
from harness import BUILD, EMBEDDER, LLAMA, Logits, finish, notices, one_line, prompt
from users import ALICE, BOB, User

ENV = {"LLAMA_BIN": str(LLAMA)}
# It makes the system call itself, as a static program or one in Go does.
BARE_LAUNCHER = BUILD / "tests/launcher"


def python(call):
    return [sys.executable, "-c", f"import os, subprocess, sys; words = sys.argv[1:]; {call}"]


LAUNCHERS = {
    "another preload": ["env", "LD_PRELOAD=libm.so.6"],
    "no preload": ["env", "-u", "LD_PRELOAD"],
    "no variables": ["env", "-i"],
    "a shell": ["sh", "-c", 'unset LD_PRELOAD EXPERTD_SOCKET; "$@"; exit', "sh"],
    "subprocess": python("sys.exit(subprocess.call(words, env={}))"),
    "posix_spawn": python("os.waitpid(os.posix_spawn(words[0], words, {}), 0)"),
    "fexecve": python("os.execve(os.open(words[0], os.O_RDONLY), words, {})"),
}


# The sanitizers' runtime would have to be preloaded too.
@pytest.mark.plain_build
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_that_changes_the_environment_is_paged(daemon, model, launcher):
    logits = Logits(model, prompt(10))
    logits.command[:0] = LAUNCHERS[launcher]
    assert notices(logits.check(daemon.start("2M"), flags=["--strict"])) == []
    assert daemon.stats()["misses"] > 0


@pytest.mark.plain_build
def test_the_users_own_preload_stays(daemon):
    result = daemon.start("1M").run("env", "LD_PRELOAD=libm.so.6", "printenv", "LD_PRELOAD")
    assert result.stdout.startswith("libm.so.6:")


@pytest.mark.parametrize("strict", [False, True])
def test_a_server_that_has_lost_the_library_is_named_or_ended(daemon, model, strict):
    server = [LLAMA / "llama-server", "-m", model, "-c", 256, "--host", daemon.folder / "server.sock"]
    quiet = ["sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh"]
    process = daemon.start("1M").launch(*quiet, BARE_LAUNCHER, *server, flags=["--strict"] * strict)
    line = process.stderr.readline()
    assert line.startswith(f"expertctl: {'ending' if strict else 'not paging'} llama-server, process ")
    assert "LD_PRELOAD" in line
    if not strict:
        process.terminate()
    assert finish(process, status=1 if strict else None).stderr == ""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can be another user")
def test_a_server_that_runs_as_another_user_is_named(daemon, model, loop, cleanup):
    """The launcher changes its user, as sudo does. It lies on a disk that allows that."""
    launcher = shutil.copy(BARE_LAUNCHER, loop.folder)
    os.chown(launcher, BOB, ALICE)
    os.chmod(launcher, 0o4750)
    daemon.start("1M").folder.chmod(0o777)
    daemon.socket.chmod(0o666)
    alice = User(ALICE, daemon)
    cleanup.callback(alice.close)
    server = [LLAMA / "llama-server", "-m", model, "-c", 256, "--host", daemon.folder / "server.sock"]
    process = alice.launch("sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh", launcher, *server)
    found = re.match(r"expertctl: not paging llama-server, process (\d+): (.*)", process.stderr.readline())
    os.kill(int(found[1]), signal.SIGKILL)
    finish(process, status=None)
    assert "it runs as another user" in found[2]


def test_a_dense_model_without_the_library_is_left_alone(daemon, models):
    command = [LLAMA / "llama-completion", "-m", models(architecture="qwen3"), "-p", "ab", "-no-cnv"]
    result = daemon.start("1M").run(BARE_LAUNCHER, *command, "-n", 500, "--ignore-eos")
    assert not any("not paging" in line for line in notices(result))


def test_expertctl_repeats_a_reason_that_the_host_has_silenced(daemon, model):
    """llama-cpp-python sends standard error to /dev/null while it loads a model."""
    quiet = ["sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh"]
    silenced = daemon.start("1M").run(*quiet, EMBEDDER, "copy", model, env=ENV)
    one_line(silenced, f"expertctl: not paging {model.name}", "mmap")
    [heard] = notices(daemon.run(EMBEDDER, "copy", model, env=ENV))
    assert heard.partition(": ")[2] == silenced.stderr.strip().partition(": ")[2]


@pytest.mark.parametrize("wrapper", [["env", "-C"], ["sh", "-c", 'cd "$0" && exec "$@"']], ids=["env", "sh"])
def test_a_model_is_found_in_the_folder_that_a_wrapper_enters(daemon, model, wrapper):
    logits = Logits(model.name, prompt(10))
    logits.command[:0] = [*wrapper, model.parent]
    assert notices(logits.check(daemon.start("2M"), flags=["--strict"])) == []
    daemon.ctl("doctor", "--", *logits.command)
