"""A client's own memory: its dense weights stay in one copy, and what it does not use is left free."""

import re
import shutil
from pathlib import Path

import gguf
import pytest
from harness import (
    GIB,
    KIB,
    LLAMA,
    MIB,
    Logits,
    Server,
    assert_paged,
    eventually,
    prompt,
    run,
    status_kib,
    stock_completion,
)
from page_cache import cached_share, ranges_of

from bench.support.machine import drop_from_page_cache

pytestmark = pytest.mark.plain_build

LAZY_TABLE = "per_layer_token_embd"


@pytest.fixture
def wide_model(models):
    """About 100 MiB of dense weights, and 400 MiB of experts."""
    path = models(layers=16, embedding=2048, experts=26, top_k=2)
    drop_from_page_cache(path)
    return path


def mapped_bytes(pid, path):
    """How much of the file is in the process's page tables."""
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return sum(map(int, re.findall(rf"{path}\n(?:.*\n)*?Rss: +(\d+)", smaps))) * KIB


def test_they_stay_in_one_copy_beside_a_full_arena(daemon, wide_model, limited, scratch):
    flags = ["-m", wide_model, "-c", 256, "-np", 1]
    stock = Server(scratch, None, *flags, "-nr")
    expected, stock_own = stock.complete(prompt(16), 2), status_kib(stock.process.pid, "RssAnon")
    stock.stop()
    attention = ranges_of(wide_model, "attn_")
    drop_from_page_cache(wide_model)

    limited(daemon, 600 * MIB)
    servers = [Server(scratch, daemon, *flags, wrapper=["prlimit", "--memlock=8388608"]) for _ in range(2)]
    for _ in range(2):
        assert [server.complete(prompt(16), 2) for server in servers] == [expected] * 2
        assert "do not fit" in daemon.ctl("load", wide_model).stdout
        assert cached_share(wide_model, attention) > 0.99
    assert daemon.stats()["private_reads"] == 0
    for client in daemon.stats()["clients"]:
        assert client["decode_ops"] > 0
        assert status_kib(client["pid"], "VmLck") == 0
        assert (status_kib(client["pid"], "RssAnon") - stock_own) * KIB < 16 * MIB


def server_with(daemon, model, scratch, *flags, **options):
    server = Server(scratch, daemon, "-m", model, "-c", 256, "-np", 1, *flags, **options)
    server.complete(prompt(8), 2)
    client = daemon.stats()["clients"][-1]
    assert client["decode_ops"] > 0
    return server, mapped_bytes(client["pid"], model)


def test_weights_on_a_gpu_leave_their_memory_to_the_arena(daemon, wide_model, limited, scratch, gpu):
    cgroup = limited(daemon, 1000 * MIB)
    daemon.start("1000M")
    _, mapped = server_with(daemon, wide_model, scratch, "-ngl", 99, "--cpu-moe", "--no-warmup", programs=gpu)
    assert mapped < 8 * MIB
    # A software GPU keeps its weights in shared memory, which makes the daemon guess at what is mapped.
    attention = ranges_of(wide_model, "attn_q.")
    eventually(lambda: drop_from_page_cache(wide_model) or cached_share(wide_model, attention) < 0.1)
    eventually(
        lambda: (
            "do not fit" not in daemon.ctl("load", wide_model).stdout or cgroup.unused_bytes() <= 192 * MIB
        )
    )


def test_a_large_table_is_not_kept_for_the_rows_that_were_read(daemon, models, scratch):
    """The embeddings take 128 MiB, and the prompts read a row from every part of them."""
    model = models(layers=1, embedding=2048, experts=8, vocabulary=16384)
    [(start, end)] = ranges_of(model, "token_embd")
    server, before = server_with(daemon.start("64M"), model, scratch, "-nr")
    for first in range(0, 64, 8):
        server.complete(list(range(200 + first, 16384, 64))[:200], 1)
    server.complete(prompt(8), 2)
    assert mapped_bytes(daemon.stats()["clients"][0]["pid"], model) - before < (end - start) / 4


def with_lazy_table(folder, n_bytes):
    """Lengthens the table of llama.cpp's generated qwen4exp. The new rows are a hole in the file."""
    run(LLAMA / "test-llama-archs", "-s", 1, "-a", "qwen4exp", "-o", folder, status=None)
    reader = gguf.GGUFReader(folder / "qwen4exp-moe.gguf")
    writer = gguf.GGUFWriter(folder / "lazy.gguf", "qwen4exp")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and field.data:
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    *others, table = sorted(reader.tensors, key=lambda tensor: tensor.name.startswith(LAZY_TABLE))
    for tensor in others:
        writer.add_tensor_info(tensor.name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes)
    shape = (n_bytes // table.data[0].nbytes, table.data.shape[1])
    writer.add_tensor_info(table.name, shape, table.data.dtype, n_bytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in others:
        writer.write_tensor_data(tensor.data)
    writer.close()
    with (folder / "lazy.gguf").open("ab") as file:
        file.write(table.data.tobytes())
        file.truncate(file.tell() - table.n_bytes + n_bytes)
    return folder / "lazy.gguf"


@pytest.mark.parametrize("mode", ["auto", "mmap+mlock", "none"])
def test_a_lazy_table_is_not_locked_read_or_counted(daemon, limited, scratch, mode):
    model = with_lazy_table(scratch, 5 * GIB)
    assert daemon.json("plan", model, "--no-speed")["dense_bytes"] < 64 * MIB
    drop_from_page_cache(model)
    cgroup = limited(daemon, 2 * GIB)
    Logits(model, prompt(40)).check(daemon, "--load-mode", mode)
    assert cgroup.peak_bytes() < 512 * MIB
    assert cached_share(model, ranges_of(model, LAZY_TABLE)) < 0.01


def test_a_tables_rows_are_read_ahead_and_their_neighbours_are_not(daemon, models, scratch):
    """A fault would read around each row. Only the rows that are asked for beforehand come alone."""
    model = Path(shutil.copy(models(layers=1, embedding=2048, experts=8, vocabulary=16384), scratch))
    [(start, end)] = table = ranges_of(model, "token_embd")
    tokens, flags = list(range(200, 16384, 64)), ["-m", model, "-nr", "-c", 512]
    server = Server(scratch, daemon.start("64M"), *flags)
    drop_from_page_cache(model)
    assert cached_share(model, table) < 0.01
    answer = server.complete(tokens, 1)
    wanted = len(tokens) * (end - start) / 16384
    assert wanted <= cached_share(model, table) * (end - start) < 2 * wanted
    assert_paged(server.stop())
    assert answer == stock_completion(scratch, flags, tokens, 1)
