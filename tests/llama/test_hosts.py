"""The ways people run llama.cpp."""

import collections
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from harness import (
    EMBEDDER,
    GIB,
    LLAMA,
    PRELOAD,
    Logits,
    Server,
    descriptors,
    eventually,
    finish,
    notices,
    one_line,
    output_of,
    preloading,
    process_state,
    prompt,
    run,
    same,
    start,
    summary,
)
from protocol import Connection, frame

from tests.fixtures.cgroups import memory_limit
from tests.fixtures.generate import generate_adapter


@pytest.fixture
def text(scratch):
    (scratch / "text").write_text(prompt(600))
    return scratch / "text"


@pytest.mark.parametrize(
    ("scenario", "streams"), [("reload", 3), ("together", 3), ("threads", 2), ("fork", 2)]
)
def test_programs_that_embed_llama(daemon, model, models, scratch, scenario, streams):
    command = [EMBEDDER, scenario, model, models(seed=1), model]
    env = {"LLAMA_BIN": str(LLAMA)}
    expected, _ = output_of(start, scratch, *command, env=env)
    logits, result = output_of(daemon.start("1M").launch, scratch, *command, env=env)
    assert len(logits) == streams * 40 * 100 * 4
    assert same(logits, expected)
    assert notices(result) == []
    assert summary(result).decode >= streams * 39 * 9


def test_each_context_keeps_one_connection(daemon, model):
    """The two contexts route differently, and each alike in every run."""

    def streams():
        found = collections.defaultdict(list)
        with Connection(daemon) as watcher:
            watcher.ask(subscribe={})
            daemon.run(EMBEDDER, "threads", model, env={"LLAMA_BIN": str(LLAMA)})
            eventually(lambda: len(daemon.stats()["clients"]) == 1)
            watcher.send(frame(get_stats={}))
            while (message := watcher.receive()).HasField("routed"):
                found[message.routed.client].append(list(message.routed.experts))
        return sorted(found.values())

    daemon.start("64M")
    first = streams()
    assert [len(stream) for stream in first] == [40 * 3] * 2
    for _ in range(4):
        assert streams() == first


@pytest.mark.parametrize("scenario", ["close", "close-child", "close-gone"])
@pytest.mark.parametrize("arena", ["1M", "64M"])
def test_a_host_that_closes_all_descriptors(daemon, model, scratch, scenario, arena):
    """The host fails if any of its new descriptors is touched."""
    env = {"LLAMA_BIN": str(LLAMA)}
    expected, _ = output_of(start, scratch, EMBEDDER, "close", model, env=env)
    path = shutil.copy(model, scratch)
    logits, result = output_of(daemon.start(arena).launch, scratch, EMBEDDER, scenario, path, env=env)
    assert same(logits, expected)
    if scenario == "close-gone":
        [notice] = notices(result)
        assert "no longer paging" in notice
    else:
        assert notices(result) == []
        assert summary(result).decode >= 2 * 39 * 9


def preloaded(daemon, library=PRELOAD):
    return daemon.env | preloading(library)


def test_an_idle_child_holds_nothing_of_the_daemons(daemon, model):
    env = preloaded(daemon.start("1M")) | {"LLAMA_BIN": str(LLAMA)}
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w"):
        parent = start(EMBEDDER, "idle-child", model, env=env, stdin=stdin)
        child = int(parent.stdout.readline())
        assert parent.wait() == 0
        assert daemon.stats()["reads"] > 0
        assert "memfd:expertd" not in Path(f"/proc/{child}/maps").read_text()
        eventually(lambda: not daemon.stats()["clients"])
        assert process_state(child) in "RS"
    finish(parent)


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_standard_stream_stays_closed(daemon, model, closed):
    """Otherwise the program's output would go into one of our files or sockets."""
    endless = ["-no-cnv", "--ignore-eos", "--context-shift", "-c", 512, "-t", 1]
    command = [LLAMA / "llama-completion", "-m", model, "-p", "ab", *endless]
    env = preloaded(daemon.start("1M"))
    process = start("sh", "-c", f'exec "$@" {closed}', "sh", *command, env=env, stdout=subprocess.DEVNULL)
    eventually(lambda: daemon.stats()["decode_ops"] > 100 or process.poll() is not None)
    streams = [os.path.lexists(f"/proc/{process.pid}/fd/{number}") for number in range(3)]
    assert process.poll() is None
    assert streams == [word not in closed.split() for word in ("<&-", ">&-", "2>&-")]


def test_strict_fails_when_nothing_is_paged(daemon, model, models):
    one_line(daemon.start("1M").run("true", flags=["--strict"], status=1), "nothing was paged")
    one_line(
        daemon.run(LLAMA / "llama-cli", "-m", models(architecture="qwen3"), flags=["--strict"], status=1),
        "dense",
    )
    Logits(model, "abcd").check(daemon, flags=["--strict"])


def test_lora_on_experts(daemon, model, scratch):
    generate_adapter(scratch / "lora.gguf")
    result = Logits(model, prompt(35), "-ub", 32, "--lora", scratch / "lora.gguf").check(daemon.start("1M"))
    assert notices(result) == []
    assert not same(result.logits, Logits(model, prompt(35), "-ub", 32).stock())


def test_a_draft_model(daemon, model, models, scratch):
    flags = ["-m", model, "-md", models(layers=1), "--spec-type", "draft-simple", "-nr", "-c", 512, "-np", 1]
    stock = Server(scratch, None, *flags)
    expected = stock.complete(prompt(20), 32)
    stock.stop()
    server = Server(scratch, daemon.start("1M"), *flags)
    assert server.complete(prompt(20), 32) == expected
    assert [entry["decode_ops"] > 9 for entry in daemon.stats()["models"]] == [True, True]
    assert summary(server.stop()).private == 0


def test_a_server_that_sleeps_and_wakes(daemon, model, scratch):
    server = Server(scratch, daemon.start("1M"), "-m", model, "-c", 512, "--sleep-idle-seconds", 1)
    answers, held = [], []
    for _ in range(3):
        answers.append(server.complete(prompt(20)))
        [client] = daemon.stats()["clients"]
        eventually(lambda: not daemon.stats()["clients"])
        eventually(lambda pid=client["pid"]: not any(".gguf" in name for name in descriptors(pid)))
        held.append(len(descriptors(client["pid"])))
    assert answers[0] == answers[1] == answers[2]
    assert held[0] == held[2]
    assert summary(server.stop()).private == 0


def test_a_servers_router_mode(daemon, model, models, scratch):
    folder = scratch / "models"
    folder.mkdir()
    expected = {}
    for name, path in ("one", model), ("two", models(seed=1)):
        (folder / f"{name}.gguf").symlink_to(path)
        stock = Server(scratch, None, "-m", path, "-nr", "-c", 512)
        expected[name] = stock.complete(prompt(20))
        stock.stop()

    flags = ["--models-dir", folder, "--models-max", 1, "-nr", "-c", 512]
    router = Server(scratch, daemon.start("1M"), *flags, env={"LLAMA_CACHE": str(scratch)})
    assert daemon.stats()["clients"] == []
    for name in "one", "two", "one":
        assert router.complete(prompt(20), model=name) == expected[name]
        eventually(lambda: len(daemon.stats()["clients"]) == 1)
    assert summary(router.stop()).decode > 0
    eventually(lambda: not any(".gguf" in name for name in descriptors(daemon.process.pid)))


def test_imatrix_writes_the_same_file(daemon, model, text, scratch):
    command = [LLAMA / "llama-imatrix", "-m", model, "-f", text, "-c", 128, "-nr", "-o"]
    run(*command, scratch / "stock.gguf")
    assert summary(daemon.start("1M").run(*command, scratch / "paged.gguf")).prefill > 0
    assert b"ffn_down_exps" in (scratch / "paged.gguf").read_bytes()
    assert same((scratch / "paged.gguf").read_bytes(), (scratch / "stock.gguf").read_bytes())


def test_perplexity_and_divergence(daemon, model, text, scratch):
    command = [LLAMA / "llama-perplexity", "-m", model, "-f", text, "-c", 128, "-nr", "--kl-divergence-base"]

    def figures(runner, last, *arguments):
        """llama.cpp logs from a thread, and sometimes exits before its last lines are out."""
        for _ in range(10):
            result = runner(*command, *arguments)
            found = re.findall(r"(?:Final estimate|Mean +KLD|Maximum KLD):.*", result.stdout + result.stderr)
            if found and found[-1].startswith(last):
                return found
        raise AssertionError(f"there is no line '{last}'")

    paged = figures(daemon.start("1M").run, "Final", scratch / "paged")
    assert daemon.stats()["prefill_ops"] > 0
    assert paged == figures(run, "Final", scratch / "stock")
    assert same((scratch / "paged").read_bytes(), (scratch / "stock").read_bytes())

    # The base file is rounded, so even stock's divergence from itself is only nearly zero.
    divergence = figures(daemon.run, "Maximum", scratch / "stock", "--kl-divergence")
    assert divergence == figures(run, "Maximum", scratch / "stock", "--kl-divergence")
    assert re.search(r"KLD: +-?0\.0000", divergence[0])


def test_llama_bench(daemon, model):
    result = daemon.start("2M").run(
        LLAMA / "llama-bench", "-m", model, "-p", 16, "-n", 4, "-r", 1, "-o", "json"
    )
    assert len(json.loads(result.stdout)) == 2
    assert summary(result).decode > 0
    assert summary(result).prefill > 0


def test_llama_quantize_is_left_alone(daemon, models, scratch):
    command = [LLAMA / "llama-quantize", "--allow-requantize", models(types=(("F16",) * 3,))]
    run(*command, scratch / "stock.gguf", "Q8_0")
    [notice] = notices(daemon.start("1M").run(*command, scratch / "under.gguf", "Q8_0"))
    assert "nothing was paged" in notice
    assert same((scratch / "stock.gguf").read_bytes(), (scratch / "under.gguf").read_bytes())


def test_other_programs_are_left_alone(daemon, model):
    script = f"""
import hashlib, mmap
with open({str(model)!r}, "rb") as file:
    for flags in mmap.MAP_SHARED, mmap.MAP_PRIVATE, mmap.MAP_SHARED | mmap.MAP_POPULATE:
        print(hashlib.sha1(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ)).hexdigest())
"""
    for command in (
        [sys.executable, "-c", script],
        ["sh", "-c", f"ls -l {model} | sort; grep -c GGUF {model}"],
    ):
        assert daemon.run(*command, flags=["--arena", "1M"]).stdout == run(*command).stdout != ""
    assert daemon.stats()["models"] == []


def sparse_giant(model, path):
    """The model with so many more experts, all zero, that it exceeds this machine's memory."""
    reader = gguf.GGUFReader(model)
    factor = 16
    writer = gguf.GGUFWriter(path, "qwen3moe")
    width = 256 * (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // model.stat().st_size // factor + 40
    )
    changes = {
        "qwen3moe.expert_count": 64 * factor,
        "qwen3moe.expert_feed_forward_length": width,
        "qwen3moe.context_length": 16384,
    }
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, changes.get(name, field.contents()), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        shape = [int(n) for n in tensor.shape[::-1]]
        if "_exps" in tensor.name or "gate_inp" in tensor.name:
            shape[0] *= factor
        if "_exps" in tensor.name:
            shape[2 if "down" in tensor.name else 1] = width
        size = tensor.n_bytes * int(np.prod(shape)) // tensor.n_elements
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.float32), size, tensor.tensor_type)
    total = sum(info.nbytes + 32 for info in writer.tensors[0].values())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total + 32)
    return path


@pytest.mark.plain_build
def test_fit_does_not_count_experts_as_memory(daemon, model, scratch):
    command = [LLAMA / "llama-fit-params", "-m", sparse_giant(model, scratch / "giant.gguf")]
    # llama.cpp logs from a thread, and often exits before its reason is out.
    eventually(lambda: "failed to fit" in run(*command, status=1).stderr)
    assert "-c 16384" in daemon.start("64M").run(*command).stdout.replace("-c 0", "-c 16384")


@pytest.mark.plain_build
@pytest.mark.parametrize("inside", [False, True])
def test_fit_in_a_container_counts_only_the_arena_that_stays_in_it(daemon, model, scratch, inside):
    command = [LLAMA / "llama-fit-params", "-m", sparse_giant(model, scratch / "giant.gguf")]
    with memory_limit(3 * GIB) as container:
        daemon.start("2G", "--arena-min", "2G", wrapper=container.wrap() if inside else [])
        daemon.wrapper = container.wrap()
        result = daemon.run(*command, status=None)
        daemon.stop()
    daemon.wrapper = []
    assert ("-c 16384" in result.stdout.replace("-c 0", "-c 16384")) != inside


def test_a_type_newer_than_expertd_is_still_paged(daemon, model, scratch):
    """A copy of the library forgets Q4_K, Q5_K and Q6_K."""
    known = struct.pack("<" + "2H8s" * 3, 256, 144, b"Q4_K", 256, 176, b"Q5_K", 256, 210, b"Q6_K")
    assert PRELOAD.read_bytes().count(known) >= 1
    library = Path(shutil.copy(PRELOAD, scratch))
    library.write_bytes(PRELOAD.read_bytes().replace(known, bytes(len(known))))

    job = Logits(model, prompt(35), "-ub", 32)
    result = job.finish(job.start(env=preloaded(daemon.start("1M"), library)))
    assert same(result.logits, job.stock())
    assert (notices(result), summary(result).prefill) == ([], 9)
