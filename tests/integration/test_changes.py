"""Model files that change under a running llama-server."""

import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import pytest
from harness import BUILD, KIB, LLAMA, Server, descriptors, eventually, notices, prompt, run, summary

FLAGS = ["-c", 512, "-nr", "-np", 1, "-t", 1]
TEXT = prompt(20)

HARMLESS = {
    "touch": os.utime,
    "chmod": lambda path: path.chmod(0o444),
    "link": lambda path: os.link(path, path.with_name("link")),
    "rename": lambda path: path.rename(path.with_name("renamed.gguf")),
    "delete": Path.unlink,
    "replace": lambda path: Path(shutil.copy(path, path.with_name("copy"))).replace(path),
}


@pytest.fixture
def path(model, scratch):
    return Path(shutil.copy(model, scratch))


def rewrite(path, source, experts=True):
    """Copies the experts, or else one dense tensor, from another model of the same shape."""
    with path.open("r+b") as file:
        for tensor in gguf.GGUFReader(source).tensors:
            if "_exps" in tensor.name if experts else tensor.name == "blk.2.attn_q.weight":
                file.seek(tensor.data_offset)
                file.write(tensor.data.tobytes())


def stock_answer(scratch, path):
    server = Server(scratch, None, "-m", path, *FLAGS)
    answer = server.complete(TEXT)
    server.stop()
    return answer


def thread_names(pid):
    names = []
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(name.read_text())
    return names


def serve(daemon, scratch, path, arena, **options):
    """Returns once the server has hashed the model's dense weights."""
    server = Server(scratch, daemon.start(arena), "-m", path, *FLAGS, **options)
    server.pid = daemon.stats()["clients"][0]["pid"]
    eventually(lambda: "expertd-hash\n" not in thread_names(server.pid))
    return server


def finish_paged(server):
    result = server.stop()
    assert (notices(result), summary(result).private) == ([], 0)


def test_a_server_goes_on_after_a_change_that_leaves_the_bytes(daemon, path, scratch):
    server = serve(daemon, scratch, path, "1M")
    expected = server.complete(TEXT)
    for change in "touch", "chmod", "link", "touch", "replace":
        HARMLESS[change](path)
        reads = daemon.stats()["reads"]
        assert server.complete(TEXT) == expected
        assert daemon.stats()["reads"] > reads
    finish_paged(server)
    eventually(lambda: not any(str(scratch) in name for name in descriptors(daemon.process.pid)))


@pytest.mark.parametrize("change", ["rename", "delete"])
def test_a_server_goes_on_when_its_file_loses_its_name(daemon, path, scratch, change):
    server = serve(daemon, scratch, path, "1M")
    expected = server.complete(TEXT)
    HARMLESS[change](path)
    assert server.complete(TEXT) == expected
    finish_paged(server)


def test_a_server_goes_on_without_inotify(daemon, path, models, scratch):
    limit = 'echo 0 >/proc/sys/user/max_inotify_instances && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "sh", "-c", limit, "sh"]
    if run(*wrapper, "true", status=None).returncode:
        pytest.skip("this user cannot make a namespace with its own limits")
    server = serve(daemon, scratch, path, "64M", wrapper=wrapper)
    assert not any("inotify" in name for name in descriptors(server.pid))
    old = server.complete(TEXT)
    os.utime(path)
    assert server.complete(TEXT) == old
    rewrite(path, models(seed=1))
    assert server.complete(TEXT) == stock_answer(scratch, path) != old
    assert daemon.stats()["private_reads"] == 0
    server.stop()


@pytest.mark.parametrize("arena", ["1M", "64M"])
def test_a_server_goes_on_while_its_file_is_touched_again_and_again(daemon, path, scratch, arena):
    server = serve(daemon, scratch, path, arena)
    expected = server.complete(TEXT, 64)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.complete, TEXT, 64)
        eventually(lambda: os.utime(path) or answer.done())
    assert answer.result() == expected
    finish_paged(server)


@pytest.mark.parametrize("times", ["moved", "restored"])
def test_rewritten_experts_are_followed_from_the_next_token(daemon, path, models, scratch, times):
    """The arena holds the whole model, so that no miss can reveal the change."""
    server = serve(daemon, scratch, path, "64M")
    old, before = server.complete(TEXT), path.stat()
    rewrite(path, models(seed=1))
    if times == "restored":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert server.complete(TEXT) == stock_answer(scratch, path) != old
    finish_paged(server)


def test_the_experts_of_one_shard_are_followed(daemon, model, scratch):
    run(LLAMA / "llama-gguf-split", "--split-max-tensors", 15, model, scratch / "part")
    first, second, _ = sorted(scratch.glob("part-*"))
    server = serve(daemon, scratch, first, "64M")
    old = server.complete(TEXT)
    for tensor in gguf.GGUFReader(second, "r+").tensors:
        if "_exps" in tensor.name:
            tensor.data[:] = tensor.data[::-1].copy()
    assert server.complete(TEXT) == stock_answer(scratch, first) != old
    finish_paged(server)


@pytest.mark.parametrize("change", ["written to", "truncated"])
def test_other_changes_fail_until_they_are_undone(daemon, path, model, models, scratch, change):
    server = serve(daemon, scratch, path, "1M")
    expected = server.complete(TEXT)
    if change == "truncated":
        os.truncate(path, 8 * KIB)
    else:
        rewrite(path, models(seed=1), experts=False)
    for _ in range(2):
        assert server.ask("/completion", {"prompt": "abc", "n_predict": 4})[0] == 500
        os.utime(path)
    shutil.copyfile(model, path)
    assert server.complete(TEXT) == expected
    assert f"{path.name} was {change} while it was in use; load it again" in server.stop().stderr


def in_the_middle_of_a_token(daemon, server, change):
    """Makes the change while the server waits for a slice, and returns the answer to that request."""
    daemon.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.complete, TEXT)
        try:
            eventually(lambda: "poll" in Path(f"/proc/{server.pid}/wchan").read_text())
            os.kill(server.pid, signal.SIGSTOP)
            change()
        finally:
            daemon.process.send_signal(signal.SIGCONT)
            os.kill(server.pid, signal.SIGCONT)
    return answer.result()


def test_a_touch_in_the_middle_of_a_token_fails_nothing(daemon, path, scratch):
    server = serve(daemon, scratch, path, "1M")
    expected = server.complete(TEXT)
    for change in "touch", "chmod":
        assert in_the_middle_of_a_token(daemon, server, partial(HARMLESS[change], path)) == expected
    server.stop()


@pytest.mark.parametrize("way", ["write", "mapping"])
def test_a_write_in_the_middle_of_a_token_fails_that_token_alone(daemon, path, models, scratch, way):
    def through_a_mapping():
        last = gguf.GGUFReader(path, "r+").tensors[-1]
        last.data[:] = last.data[::-1].copy()

    def write_and_touch():
        rewrite(path, other)
        os.utime(path)

    other = models(seed=1)
    server = serve(daemon, scratch, path, "1M")
    old = server.complete(TEXT)
    with pytest.raises(AssertionError, match="Compute error"):
        in_the_middle_of_a_token(daemon, server, write_and_touch if way == "write" else through_a_mapping)
    assert server.complete(TEXT) == stock_answer(scratch, path) != old
    assert "in the middle of a token" in server.stop().stderr


def test_a_write_between_two_graphs_of_a_token_fails_that_token(daemon, path):
    command = [BUILD / "tests/host", "inspect", path]
    result = daemon.start("64M").run(*command, env={"LLAMA_BIN": str(LLAMA)}, status=1)
    assert "in the middle of a token" in result.stderr
