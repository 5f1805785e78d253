"""A client's own memory: its dense weights stay, and little is added."""

import ctypes
import os
import re
from pathlib import Path

import pytest
from harness import KIB, MIB, Server, eventually, prompt, status_kib

from bench.machine import drop_from_page_cache

PROCESS_MADVISE, MADV_PAGEOUT = 440, 21

pytestmark = pytest.mark.plain_build


@pytest.fixture(scope="module")
def wide_model(models):
    """6 MiB of dense weights, under the usual limit on locked memory."""
    return models(layers=4, embedding=1024, experts=16)


def page_out(pid, path):
    maps = Path(f"/proc/{pid}/maps").read_text()
    spans = [
        [int(end, 16) for end in span] for span in re.findall(rf"^(\w+)-(\w+) .*{path}$", maps, re.MULTILINE)
    ]
    process = os.pidfd_open(pid)
    for start, end in spans:
        vector = (ctypes.c_size_t * 2)(start, end - start)
        done = ctypes.CDLL(None).syscall(PROCESS_MADVISE, process, vector, ctypes.c_long(1), MADV_PAGEOUT, 0)
        if done < 0:
            pytest.skip("paging out another process needs CAP_SYS_NICE")
    os.close(process)
    drop_from_page_cache(path)


def test_dense_weights_are_locked_and_little_is_added(daemon, wide_model, scratch):
    flags = ["-m", wide_model, "-nr", "-c", 1024, "-np", 1]
    stock, paged = Server(scratch, None, *flags), Server(scratch, daemon.start("8M"), *flags)
    assert paged.complete(prompt(512), 2) == stock.complete(prompt(512), 2)
    pid, dense = daemon.stats()["clients"][0]["pid"], daemon.json("plan", wide_model)["dense_bytes"]
    assert 0.8 * dense < status_kib(pid, "VmLck") * KIB < 1.1 * dense
    assert (status_kib(pid, "RssAnon") - status_kib(stock.process.pid, "RssAnon")) * KIB < 64 * MIB


def test_without_the_right_to_lock_they_are_copied_under_pressure(daemon, wide_model, scratch):
    no_right = ["setpriv", "--bounding-set=-ipc_lock"] if os.getuid() == 0 else []
    wrapper = ["prlimit", "--memlock=0", *no_right]
    server = Server(scratch, daemon.start("8M"), "-m", wide_model, "-nr", "-c", 1024, wrapper=wrapper)
    expected = server.complete(prompt(8), 4)
    pid = daemon.stats()["clients"][0]["pid"]

    def pieces():
        return Path(f"/proc/{pid}/maps").read_text().count(str(wide_model))

    def is_copied_after_pressure():
        page_out(pid, wide_model)
        assert server.complete(prompt(8), 4) == expected
        return pieces() > 16

    assert (status_kib(pid, "VmLck"), pieces()) == (0, 1)
    eventually(is_copied_after_pressure)
    assert server.complete(prompt(8), 4) == expected
