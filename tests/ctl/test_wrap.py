"""`expertctl wrap`, on a copy of a real llama-server that finds its backends beside itself."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness import (
    BUILD,
    EXPERTCTL,
    LLAMA,
    Logits,
    Server,
    added_flags,
    assert_paged,
    copy_llama,
    eventually,
    finish,
    form,
    notices,
    one_line,
    process_state,
    prompt,
    run,
    same,
    start,
    stock_completion,
)
from users import ALICE, becoming

from tests.fixtures.devices import Unavailable

pytestmark = pytest.mark.plain_build

FLAGS = ["-c", 256, "-np", 1, "-nr"]


@pytest.fixture
def folder(scratch):
    return copy_llama(scratch / "some folder")


@pytest.fixture
def server(folder):
    return folder / "llama-server"


def contents(folder):
    return {
        path.name: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.lstat().st_ino, path.read_bytes())
        for path in folder.iterdir()
        if path.is_file() and not path.is_symlink()
    }


def wrap(*arguments, **options):
    return run(EXPERTCTL, "wrap", *arguments, **options)


def bare(daemon):
    """Only the socket is given, since the test must not meet a daemon of the user's."""
    return [
        "env",
        "-i",
        f"EXPERTD_SOCKET={daemon.socket}",
        "EXPERTD_VERBOSE=1",
        "LLAMA_ARG_LOG_PREFIX=0",
    ]


def child_of(process):
    pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return next(int(pid) for pid in pids if "llama-server" in os.readlink(f"/proc/{pid}/exe"))


def test_a_wrapped_server_is_paged_and_comes_back_byte_for_byte(daemon, model, server, scratch):
    before = contents(server.parent)
    assert "is wrapped" in wrap(server).stdout
    assert "was wrapped already" in wrap(server).stdout
    flags = ["-m", model, *FLAGS]
    paged = Server(
        scratch, None, *flags, "--no-mmap", wrapper=bare(daemon.start("2M")), programs=server.parent
    )
    assert paged.complete(prompt(40)) == stock_completion(scratch, flags, prompt(40))
    pid = child_of(paged.process)
    assert Path(f"/proc/{pid}/comm").read_text() == "llama-server\n"
    assert Path(f"/proc/{pid}/cmdline").read_text().startswith(f"{server}\0--host\0")
    result = paged.stop()
    assert result.returncode == 0
    assert_paged(result)
    assert "as it was before" in wrap("--undo", server).stdout
    assert same(contents(server.parent), before)
    assert json.loads(wrap("--undo", "--json", server).stdout) == [
        {"program": str(server), "was_wrapped": False}
    ]


def test_its_status_and_its_death_are_the_programs(daemon, model, server, scratch):
    wrap(server)
    wrapper = bare(daemon.start("2M"))
    for words in (
        ["--version"],
        ["--no-such-flag"],
        ["-m", scratch / "absent.gguf", "--host", scratch / "a.sock"],
    ):
        stock, wrapped = (
            run(LLAMA / "llama-server", *words, status=None),
            run(*wrapper, server, *words, status=None),
        )
        assert (wrapped.returncode, wrapped.stdout) == (stock.returncode, stock.stdout)
    # Ollama ends a model in this way.
    paged = Server(scratch, None, "-m", model, *FLAGS, wrapper=wrapper, programs=server.parent)
    pid = child_of(paged.process)
    paged.process.kill()
    eventually(lambda: process_state(pid) in ("gone", "Z"))
    assert paged.stop().returncode == -signal.SIGKILL


def test_the_programs_library_path_is_not_expertctls(daemon, model, folder, scratch):
    """The program needs one library from there, and expertctl could not start with the other."""
    program, libraries = folder / "llama-results", scratch / "libraries"
    libraries.mkdir()
    (libraries / "libcurl.so.4").write_text("not a library")
    run("cc", "-shared", "-x", "c", "/dev/null", "-o", libraries / "libvendor.so")
    run("patchelf", "--add-needed", "libvendor.so", program)
    assert "does not start by itself" in wrap(program).stderr
    job = Logits(model, prompt(20), programs=folder)
    result = job.finish(job.start(env=daemon.start("2M").env | {"LD_LIBRARY_PATH": str(libraries)}))
    assert same(result.logits, Logits(model, prompt(20)).stock())
    assert_paged(result)


def test_other_commands_see_through_the_wrapper(daemon, model, folder, server):
    wrap(server, folder / "llama-results")
    result = Logits(model, prompt(20), programs=folder).paged(daemon.start("2M"), flags=["--strict"])
    assert_paged(result)
    assert notices(result) == []
    assert daemon.diagnose(server, "-m", model)["llama.cpp"]["status"] == "ok"
    before = daemon.stats()["prompt_tokens"]
    daemon.ctl("bench", model, "--server", server, "--stock", "--prompt-tokens", 40, "--tokens", 2)
    assert daemon.stats()["prompt_tokens"] - before < 3 * 39, "stock's run was paged too"


def test_a_router_that_is_running_can_still_start_its_models(daemon, model, server, scratch):
    def complete(router):
        assert router.complete("abc", 2, model=model.stem)
        return router.stop().stderr

    flags = ["--models-dir", model.parent, "-c", 4096]
    options = {"env": daemon.start("2M").env, "programs": server.parent}
    running = Server(scratch, None, *flags, **options)
    wrap(server)
    complete(running)
    # Its models start by the original's path, and are tuned only if they know their own name.
    log = complete(Server(scratch, None, *flags, **options))
    assert "-ub" in added_flags(re.sub(r"^\[ *\d+\] ", "", log, flags=re.MULTILINE))
    assert daemon.stats()["decode_ops"] > 0


def test_the_program_outlives_expertd(model, folder, scratch):
    (scratch / "expertd").mkdir()
    for name in "expertctl", "wrapper", "libexpertd-llama.so":
        shutil.copy(BUILD / "client" / name, scratch / "expertd")
    run(scratch / "expertd/expertctl", "wrap", folder / "llama-results")
    shutil.rmtree(scratch / "expertd")
    job = Logits(model, prompt(20), programs=folder)
    result = job.finish(job.start())
    assert same(result.logits, Logits(model, prompt(20)).stock())
    [notice] = notices(result)
    assert "not paging" in notice
    assert "expertctl: No such file" in notice


@pytest.mark.parametrize("way", ["in place", "by a new file"])
def test_an_update_is_not_overwritten(server, way):
    names = set(contents(server.parent))
    wrap(server)
    if way != "in place":
        server.unlink()
    update = shutil.copy(LLAMA / "llama-completion", server).read_bytes()
    wrap(server)
    wrap("--undo", server)
    assert same(server.read_bytes(), update)

    wrap(server)
    update = shutil.copy(LLAMA / "llama-cli", server).read_bytes()
    assert "replaced by an update, which stays" in wrap("--undo", server).stdout
    assert same(server.read_bytes(), update)
    assert set(contents(server.parent)) == names


@pytest.mark.parametrize("undo", [[], ["--undo"]], ids=["wrap", "undo"])
def test_an_interruption_leaves_a_program_that_starts(daemon, server, undo):
    """It is killed before each system call that changes a file."""
    original, n_kills = server.read_bytes(), 0
    daemon.start("2M")
    for call in "fchown", "fchmod", "write", "fsync", "rename", "renameat2":
        for number in range(1, 9):
            wrap(*([] if undo else ["--undo"]), server)
            inject = ["strace", "-o", "/dev/null", "-e", f"inject={call}:signal=KILL:when={number}"]
            if run(*inject, EXPERTCTL, "wrap", *undo, server, status=None).returncode == 0:
                break
            n_kills += 1
            assert "version" in run(server, "--version", env=daemon.env).stderr
            wrap("--undo", server)
            assert same(server.read_bytes(), original)
    assert n_kills >= (3 if undo else 8)


def test_wraps_at_the_same_time_lose_nothing(server):
    before = contents(server.parent)
    for process in [start(EXPERTCTL, "wrap", server) for _ in range(6)]:
        finish(process)
    wrap("--undo", server)
    assert same(contents(server.parent), before)


def test_a_link_or_a_name_in_the_path_leads_to_the_file(daemon, server, scratch):
    (scratch / "llama-server").symlink_to(server)
    env = daemon.start("2M").env | {"PATH": str(scratch)}
    assert wrap("llama-server", env=env).stdout.startswith(f"{server} is wrapped")
    assert (scratch / "llama-server").readlink() == server
    assert "version" in run("llama-server", "--version", env=env).stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("script", "is a script"),
        ("llama-other", "is not llama.cpp"),
        ("llama-stripped", "linked statically"),
        ("text", "is not a program"),
        (".", "is not a program"),
        ("absent", "No such file"),
        ("llama-server.before-expertd", "is the original"),
        ("llama-orphan", "is gone"),
    ],
)
def test_what_cannot_be_wrapped_is_left_alone(folder, server, name, words):
    (folder / "text").write_text("#!/bin/sh\n")
    shutil.copy(folder / "text", folder / "script").chmod(0o755)
    shutil.copy("/bin/true", folder / "llama-other")
    if name == "llama-stripped":
        shutil.copy(form("hosts") / "host-stripped", folder / name)
    wrap(server)
    shutil.copy(server, folder / "llama-orphan")
    before = contents(folder)
    one_line(wrap(folder / name, status=1), words)
    assert same(contents(folder), before)


@pytest.mark.parametrize("undo", [[], ["--undo"]], ids=["wrap", "undo"])
def test_a_folder_that_cannot_be_written_is_left_alone(folder, server, undo):
    if os.getuid():
        raise Unavailable("only root can become another user")
    if undo:
        wrap(server)
    before = contents(folder)
    read_only = ["unshare", "--mount", "sh", "-ec", 'mount --bind -o ro "$0" "$0"; exec "$@"', folder]
    for wrapper, words in (becoming(ALICE), "with sudo"), (read_only, "Read-only file system; copy its"):
        one_line(run(*wrapper, EXPERTCTL, "wrap", *undo, server, status=1), server, words)
    assert same(contents(folder), before)
