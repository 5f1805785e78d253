"""Every architecture that llama.cpp's own generator writes. They test attachment, not eviction."""

import gguf
import pytest
from harness import LLAMA, Logits, notices, run, same, summary

SHORT = "hi"
LONG = "the quick brown fox jumps over the lazy dog, again and again and again and again"


def has_experts(path):
    return any(tensor.name.endswith("exps.weight") for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.plain_build
@pytest.mark.timeout(900)
def test_every_architecture_gives_stocks_logits(daemon, scratch):
    run(LLAMA / "test-llama-archs", "-s", 1, "-o", scratch, status=None)
    daemon.start("4M")
    paged, idle, without_routers = [], [], []
    for path in sorted(filter(has_experts, scratch.glob("*-moe.gguf"))):
        short, long = (Logits(path, text).paged(daemon) for text in (SHORT, LONG))
        assert same(short.logits, Logits(path, SHORT).stock()), path.name
        assert same(long.logits, Logits(path, LONG).stock()), path.name
        if notices(long) == ["expertctl: nothing was paged: no expert was computed on the CPU"]:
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
