"""Model files that change under a running llama-server."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import pytest
from harness import (
    EMBEDDER,
    KIB,
    LLAMA,
    MIB,
    Server,
    assert_paged,
    descriptors,
    eventually,
    notices,
    output_of,
    prompt,
    run,
    same,
    start,
    stock_completion,
)

FLAGS = ["-c", 512, "-nr", "-np", 1, "-t", 1]
TEXT = prompt(20)
# The whole model is resident or mapped, so that no miss can reveal a change.
WHOLE = ["64M", "auto"]


def append(path):
    with path.open("ab") as file:
        file.write(b"\0")


def edit_header(path):
    with path.open("r+b") as file:
        file.seek(file.read(MIB).index(b"random weights"))
        file.write(b"RANDOM")


HARMLESS = {
    "touch": os.utime,
    "touch -m": lambda path: run("touch", "-m", path),
    "append": append,
    "fallocate": lambda path: run("fallocate", "-n", "-l", path.stat().st_size + MIB, path),
    "header": edit_header,
    "copy over": lambda path: path.write_bytes(path.read_bytes()),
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
    return stock_completion(scratch, ["-m", path, *FLAGS], TEXT)


def serve(daemon, scratch, path, arena, **options):
    server = Server(scratch, daemon.start(arena), "-m", path, *FLAGS, **options)
    server.pid = daemon.stats()["clients"][0]["pid"]
    return server


def finish_paged(server):
    result = server.stop()
    assert notices(result) == []
    assert_paged(result)


def test_a_server_goes_on_after_a_change_that_leaves_the_weights(daemon, path, scratch):
    server = serve(daemon, scratch, path, "1M")
    expected = stock_answer(scratch, path)
    for change in "touch", "append", "fallocate", "header", "copy over", "chmod", "link", "touch", "replace":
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


def test_a_server_goes_on_when_its_file_is_touched_while_it_starts(daemon, models, scratch):
    """Its dense weights take many touches to read."""
    path = Path(shutil.copy(models(vocabulary=40_000), scratch))
    is_ready = threading.Event()

    def touch_until_opened():
        while not is_ready.is_set():
            run("touch", "-m", path)
            time.sleep(0.001)

    with ThreadPoolExecutor() as pool:
        pool.submit(touch_until_opened)
        try:
            server = serve(daemon, scratch, path, "1M")
        finally:
            is_ready.set()
    assert server.complete(TEXT) == stock_answer(scratch, path)
    finish_paged(server)


@pytest.mark.parametrize("arena", ["1M", "64M", "auto"])
def test_a_server_goes_on_while_its_file_is_touched_again_and_again(daemon, path, scratch, arena):
    server = serve(daemon, scratch, path, arena)
    expected = server.complete(TEXT, 64)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.complete, TEXT, 64)
        eventually(lambda: os.utime(path) or answer.done())
    assert answer.result() == expected
    finish_paged(server)


@pytest.mark.parametrize("arena", WHOLE)
@pytest.mark.parametrize("times", ["moved", "restored"])
def test_rewritten_experts_are_followed_from_the_next_token(daemon, path, models, scratch, times, arena):
    server = serve(daemon, scratch, path, arena)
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


def lose(path, models, loss):
    if loss == "truncation":
        os.truncate(path, 8 * KIB)
    elif loss == "another layout":
        shutil.copyfile(models(alignment=1024), path)
    else:
        rewrite(path, models(seed=1), experts=False)


def assert_ends(server, ask):
    with pytest.raises(ConnectionError):
        ask()
    assert server.process.wait() == 1
    [notice] = notices(server.stop())
    assert "ending this process, since" in notice
    assert "generated.gguf was" in notice


@pytest.mark.parametrize("arena", ["1M", "auto"])
@pytest.mark.parametrize("loss", ["a dense weight", "truncation", "another layout"])
def test_a_server_ends_when_its_model_is_lost(daemon, path, models, scratch, loss, arena):
    server = serve(daemon, scratch, path, arena)
    server.complete(TEXT)
    lose(path, models, loss)
    assert_ends(server, partial(server.complete, TEXT))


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


@pytest.mark.parametrize("change", ["touch -m", "append", "fallocate", "header", "copy over", "chmod"])
def test_a_harmless_change_in_the_middle_of_a_token_fails_nothing(daemon, path, scratch, change):
    """The first request meets slices that have no hash yet, and the second meets those that have."""
    expected = stock_answer(scratch, path)
    server = serve(daemon, scratch, path, "1M")
    for each in change, "touch -m":
        reads = daemon.stats()["reads"]
        assert in_the_middle_of_a_token(daemon, server, partial(HARMLESS[each], path)) == expected
        assert daemon.stats()["reads"] > reads
    server.stop()


def test_a_server_ends_when_its_model_is_lost_in_the_middle_of_a_token(daemon, path, models, scratch):
    server = serve(daemon, scratch, path, "1M")
    change = partial(lose, path, models, "a dense weight")
    assert_ends(server, partial(in_the_middle_of_a_token, daemon, server, change))


@pytest.mark.parametrize("way", ["write", "mapping"])
def test_new_experts_in_the_middle_of_a_token_give_no_mixture(daemon, path, models, scratch, way):
    """The token fails unless it happens to have used only old experts, or only new ones."""

    def through_a_mapping():
        for tensor in gguf.GGUFReader(path, "r+").tensors:
            if "_exps" in tensor.name:
                tensor.data[:] = tensor.data[::-1].copy()

    other = models(seed=1)
    server = serve(daemon, scratch, path, "1M")
    old = server.complete(TEXT)
    change = partial(rewrite, path, other) if way == "write" else through_a_mapping
    try:
        answer = in_the_middle_of_a_token(daemon, server, change)
    except AssertionError as error:
        answer = str(error)
    new = stock_answer(scratch, path)
    reads = daemon.stats()["reads"]
    assert server.complete(TEXT) == new != old
    assert daemon.stats()["reads"] > reads
    assert answer == new or "Compute error" in answer
    server.stop()


def change_between_layers(daemon, arena, path, scratch, command, status=0):
    """The command runs after the first layer of the first batch."""
    env = {"LLAMA_BIN": str(LLAMA)}
    with (scratch / "logits").open("wb") as output:
        result = daemon.start(arena).run(
            EMBEDDER, "inspect", path, command, env=env, stdout=output, status=status
        )
    assert (daemon.stats()["reads"] > 0) == (arena != "auto")
    return (scratch / "logits").read_bytes(), result


@pytest.mark.parametrize("arena", WHOLE)
def test_a_token_that_used_old_and_new_experts_fails(daemon, path, model, models, scratch, arena):
    other = Path(shutil.copy(model, scratch / "other.gguf"))
    rewrite(other, models(seed=1))
    logits, result = change_between_layers(daemon, arena, path, scratch, f"cp {other} {path}", status=1)
    assert logits == b""
    assert "in the middle of a token" in result.stderr


@pytest.mark.parametrize("arena", WHOLE)
def test_a_token_stands_if_only_the_experts_ahead_of_it_have_changed(daemon, path, model, scratch, arena):
    other = Path(shutil.copy(model, scratch / "other.gguf"))
    last = gguf.GGUFReader(other, "r+").tensors[-1]
    last.data[:] = last.data[::-1].copy()
    last.data.flush()
    logits, _ = change_between_layers(daemon, arena, path, scratch, f"cp {other} {path}")
    new, old = (
        output_of(start, scratch, EMBEDDER, "inspect", each, "true", env={"LLAMA_BIN": str(LLAMA)})[0]
        for each in (other, model)
    )
    assert (same(logits, new), same(logits, old)) == (True, False)
