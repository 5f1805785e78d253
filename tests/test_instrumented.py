"""Builds of their own: libFuzzer on each parser, and ThreadSanitizer on the client and the daemon.
$FUZZ_SECONDS makes the fuzzing longer."""

import json
import os
import re
import struct

import builds
import harness
import numpy as np
import pytest
from harness import BUILD, SANITIZER_REPORT, eventually, finish, run, start
from protocol import catalog, frame
from soak import Soak

from tests.fixtures import mx, traces

SECONDS = int(os.environ.get("FUZZ_SECONDS", "5"))
UNRANDOMISED = ["setarch", "-R"]

pytestmark = [pytest.mark.plain_build, pytest.mark.timeout(SECONDS + 300)]


def seeds(target, model, daemon, scratch):
    if target == "elf":
        (scratch / "seed.c").write_text("void ggml_init(void) {} void _start(void) {}")
        run(
            "cc", "-nostdlib", "-static", "-Wl,-n,--build-id=none", scratch / "seed.c", "-o", scratch / "seed"
        )
        return [(scratch / "seed").read_bytes()]
    if target == "gguf":
        return [model.read_bytes()[:8192]]
    if target == "safetensors":
        mlp = mx.random_mlp(np.random.default_rng(0), 512, 512, "free")
        data = mx.write_safetensors(
            scratch / "seed", mx.checkpoint_tensors("layers.3.mlp.experts.0", mlp)
        ).read_bytes()
        return [data[: 8 + struct.unpack("<Q", data[:8])[0]]]
    if target == "text":
        daemon.start("1M").ctl("profile", "save", model, scratch / "profile")
        files = [scratch / "profile", traces.synthetic(4, 2, 8, 2).write(scratch / "trace")]
        texts = [
            b"[expertd]\nArena='1.5GiB' # x\nPreload=no\n",
            b"0,3,8-11",
            b"llama-cli -m a.gguf --no-mmap -lm dio",
        ]
        return [file.read_bytes() for file in files] + texts
    opening = frame(hello={"version": 1}) + frame(catalog_piece=catalog(size=20000))
    step = frame(step={"experts": [0, 3], "parts": [0], "request": True}) + frame(
        progress={"wait": True, "released": [1]}
    )
    step += frame(step={"experts": [1, 2], "parts": [0], "request": True, "watched": 2})
    profile = {"groups": [{"hits": [1] * 4, "misses": [1] * 4}]}
    orders = {
        "pin": {"experts": [1]},
        "load": {"experts": [2]},
        "evict": {},
        "get_usage": {},
        "put_profile": {"profile": profile},
    }
    others = {"resize": {"arena_bytes": 65536}, "subscribe": {}, "get_stats": {}, "close_model": {}}
    others |= {kind: fields | {"model": 1} for kind, fields in orders.items()}
    return [opening + step + frame(**{kind: fields}) + step for kind, fields in others.items()]


@pytest.mark.parametrize("target", ["elf", "gguf", "safetensors", "text", "protocol"])
def test_fuzzing(daemon, daemons, model, scratch, target):
    folder = builds.for_fuzzing()
    (scratch / "corpus").mkdir()
    for number, seed in enumerate(seeds(target, model, daemon, scratch)):
        (scratch / "corpus" / str(number)).write_bytes(seed)
    options = [
        f"-max_total_time={SECONDS}",
        "-seed=1",
        "-timeout=60",
        "-close_fd_mask=2",
        f"-artifact_prefix={BUILD}/",
    ]
    result = run(
        folder / "tests/fuzz",
        *options,
        scratch / "corpus",
        env=daemons().env | {"FUZZ_TARGET": target},
        status=0,
    )
    [coverage] = re.findall(r"DONE +cov: (\d+)", result.stderr)
    print(result.stderr.splitlines()[-1], "with", coverage, "edges")
    assert int(coverage) > (80 if target == "elf" else 150)


@pytest.fixture
def folder():
    return builds.with_thread_sanitizer()


def test_the_clients_threads_under_thread_sanitizer(daemon, model, folder):
    for name in builds.THREAD_TESTS:
        run(*UNRANDOMISED, folder / "tests" / name)

    env = daemon.start("1M").env
    client = start(*UNRANDOMISED, folder / "tests/verifier", model, "--seconds", 3, env=env)
    eventually(lambda: daemon.stats()["reads"] > 100)
    daemon.kill()
    daemon.start("1M")
    assert json.loads(finish(client).stdout)["accepted"] > 100


def test_a_soak_of_the_daemon_under_thread_sanitizer(daemon, model, models, folder, monkeypatch):
    monkeypatch.setattr(harness, "EXPERTD", folder / "daemon/expertd")
    daemon.wrapper = UNRANDOMISED
    soak = Soak(daemon, [model, models(seed=1)])
    soak.run(10)
    assert daemon.stats()["reads"] > 1000
    daemon.stop()
    assert not SANITIZER_REPORT.search(daemon.log()), daemon.log()
