"""Sixteen verifying clients on three models, under random kills, stops, resizes and restarts.
$SOAK_SECONDS makes it longer."""

import os
import statistics

import pytest
from harness import BUILD, SANITIZED, TOP, run
from soak import Soak, WrongBytes

SECONDS = float(os.environ.get("SOAK_SECONDS", "20"))


@pytest.fixture
def paths(model, models):
    return [model, models(seed=1), models(types=(("Q8_0", "F16", "MXFP4"),))]


@pytest.mark.timeout(SECONDS + 120)
def test_soak(daemon, paths):
    soak = Soak(daemon, paths)
    soak.run(SECONDS)
    third = len(soak.samples) // 3
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (soak.samples[:third], soak.samples[-third:])
    )
    print(soak.totals, "KiB and descriptors, early and late:", early, late)
    assert soak.totals["accepted"] > 1000
    assert soak.totals["retries"] > 0
    assert late[1] <= early[1] + 16
    # ASan holds freed memory back.
    assert SANITIZED or late[0] <= early[0] + 2048


@pytest.mark.plain_build
def test_the_soak_fails_without_the_generation_check(daemon, paths, scratch):
    header = (TOP / "proto/directory.h").read_text()
    assert header.count("== generation;") == 1
    (scratch / "proto").mkdir()
    (scratch / "proto/directory.h").write_text(header.replace("== generation;", "== generation || true;"))
    sources = [*(TOP / "client/lib").glob("*.c"), *(TOP / "client/files").glob("*.c")]
    sources += (TOP / "client/formats").glob("gguf*.c")
    sources.append(TOP / "client/formats/model_stores.c")
    libraries = [BUILD / "proto/libproto.a", BUILD / "base/libbase.a", "-lprotobuf-c", "-lm"]
    flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{scratch}", f"-I{TOP}", f"-I{BUILD}"]
    flags.append(f'-DEXPERTD_CONFDIR="{scratch}"')
    run("cc", *flags, *sources, *libraries, "-o", scratch / "libexpertd.so.0")

    with pytest.raises(WrongBytes):
        Soak(daemon, paths, {"LD_LIBRARY_PATH": str(scratch)}).run(60)
