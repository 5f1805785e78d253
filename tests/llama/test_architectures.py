"""Every architecture that llama.cpp's own generator writes. They test attachment, not eviction."""

import os
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from harness import LLAMA, Logits, assert_paged, notices, run, same, summary

SHORT = "hi"
LONG = "the quick brown fox jumps over the lazy dog, again and again and again and again"
THREADS = 1, 2, 3, 8
# Their llama.cpp cannot load this file as Debian's writes it.
REFUSED_BY_NEWER_BUILDS = {"minimax-m3-moe.gguf"}
NOT_PAGED = ["expertctl: nothing was paged: no expert was computed on the CPU"]

pytestmark = [pytest.mark.plain_build, pytest.mark.timeout(900)]


def has_experts(path):
    return any(tensor.name.endswith("exps.weight") for tensor in gguf.GGUFReader(path).tensors)


@pytest.fixture(scope="module")
def paths(disk):
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        run(LLAMA / "test-llama-archs", "-s", 1, "-o", folder, status=None)
        yield sorted(filter(has_experts, Path(folder).glob("*-moe.gguf")))


def test_every_architecture_gives_stocks_logits(daemon, paths):
    daemon.start("4M")
    paged, idle, without_routers = [], [], []
    for path in paths:
        short, long = (Logits(path, text).paged(daemon) for text in (SHORT, LONG))
        assert same(short.logits, Logits(path, SHORT).stock()), path.name
        assert same(long.logits, Logits(path, LONG).stock()), path.name
        if notices(long) == NOT_PAGED:
            idle.append(path.name)
            continue
        assert notices(short) == notices(long) == [], path.name
        assert summary(short).decode > 0, path.name
        assert summary(long).prefill > 0, path.name
        paged.append(path.name)
        if not 0 < summary(short).routers == summary(short).layers:
            without_routers.append(path.name)

    # refact's file has experts, but its graph does not use them.
    assert set(idle) <= {"refact-moe.gguf"}
    assert len(paged) >= 54
    print("Routers were not found in", without_routers)
    assert len(without_routers) <= 4
    assert daemon.stats()["private_reads"] == 0


def test_every_architecture_gives_stocks_logits_while_its_threads_change(daemon, paths, ggml_build):
    """In this mode, a graph that keeps all of its threads says so. To be quick, the architectures take turns
    at the numbers of threads on all builds but Debian's, unless $EVERY_COUNT is set."""
    has_every_count = ggml_build.name == "debian" or "EVERY_COUNT" in os.environ
    daemon.start("4M")
    n_paged = n_sensitive = 0
    with_ggmls_attention = []
    refused = set() if ggml_build.name.startswith("debian") else REFUSED_BY_NEWER_BUILDS
    for i, path in enumerate(path for path in paths if path.name not in refused):
        counts = THREADS if has_every_count else [THREADS[i % len(THREADS)]]
        stock, logits, result = ggml_build.compare("long", path, *counts, EXPERTD_THREADS="random")
        assert same(logits, stock), path.name
        if notices(result) != NOT_PAGED:
            assert notices(result) == [], path.name
            assert_paged(result)
            n_paged += 1
            by_count = np.frombuffer(stock, np.uint32).reshape(len(counts), -1)
            n_sensitive += bool((by_count != by_count[-1]).any())
            if summary(result).ggmls_attention_types or not summary(result).attention_types:
                with_ggmls_attention.append(path.name)
    print(f"Stock's logits depend on the number of threads in {n_sensitive} of {n_paged}")
    print("ggml computed some of the attention in", with_ggmls_attention)
    assert n_paged >= 54 - len(refused)
    assert n_sensitive > n_paged / 2 or not has_every_count
    assert len(with_ggmls_attention) <= 4
