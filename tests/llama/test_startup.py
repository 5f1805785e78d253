"""What loading a model reads, with each build of llama.cpp."""

import re
import resource
import time

import pytest
from harness import GIB, MIB, PRELOAD, Logits, Server, assert_paged, programs_of, prompt, run, same, summary
from page_cache import cached_share, expert_ranges

from bench.support.machine import drop_from_page_cache
from tests.fixtures.generate import Spec, generate

BUILDS = "debian", "9222", "6999"

pytestmark = pytest.mark.plain_build


@pytest.fixture(scope="module")
def large_model(disk):
    path = generate(disk / "large.gguf", Spec(layers=14, experts=128, embedding=2048, width=512))
    yield path
    path.unlink()


@pytest.mark.parametrize("build", BUILDS)
def test_start_up_reads_the_dense_weights_and_the_experts_in_use(daemon, large_model, build):
    program = programs_of(build) / ("llama-cli" if build == "6999" else "llama-completion")
    plan, ranges = daemon.json("plan", large_model, "--no-speed"), expert_ranges(large_model)
    assert plan["expert_bytes"] > 3 * GIB
    daemon.start("512M")
    run(program, "--version")
    drop_from_page_cache(large_model)

    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    result = daemon.run(program, "-m", large_model, "-p", "ab", "-n", 2, "-no-cnv")
    read_by_llama = 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before)

    assert summary(result).decode > 0
    assert cached_share(large_model, ranges) < 0.02
    assert read_by_llama < plan["dense_bytes"] + 0.02 * plan["expert_bytes"] + 100 * MIB
    # Two tokens of warm-up, two of the prompt, and one more.
    assert 0 < daemon.stats()["bytes_read"] < 5.1 * plan["token_bytes"]


def test_stock_does_fill_the_page_cache(model):
    ranges = expert_ranges(model)
    drop_from_page_cache(model)
    Logits(model, "ab").stock()
    assert cached_share(model, ranges) > 0.98


# With -ub 1 this build goes on using its warm-up's graph, which routes to every expert.
@pytest.mark.parametrize("batch", [4, 64])
def test_build_9222_gives_its_own_logits(daemon, model, batch):
    Logits(model, prompt(67), "-ub", batch, programs=programs_of("9222")).check(daemon.start("1M"))


@pytest.mark.parametrize("batch", [4, 64])
def test_build_6999_gives_its_own_logits(daemon, model, scratch, batch):
    (scratch / "text").write_text(prompt(200))
    command = [programs_of("6999") / "llama-perplexity", "-m", model, "-f", scratch / "text", "-nr", "-c", 64]
    command += ["-b", 64, "-ub", batch, "--save-all-logits"]
    run(*command, scratch / "stock")
    paged = daemon.start("1M").run(*command, scratch / "paged")
    assert same((scratch / "stock").read_bytes(), (scratch / "paged").read_bytes())
    assert (scratch / "stock").stat().st_size > 10_000
    assert summary(paged).decode > 0


def test_hits_make_no_system_call(daemon, models, scratch):
    model = models(layers=12)
    Logits(model, prompt(100), "-ub", 1).check(daemon.start("128M"))
    tracer = ["strace", "-y", "-o", scratch / "calls", "-E", f"LD_PRELOAD={PRELOAD}"]
    look = r"clock_gettime\(CLOCK_PROCESS_CPUTIME_ID.*\ngetpriority.*\n(.*(/proc/|/sys/).*\n)+"

    def count(n_tokens):
        """Returns the looks at the processors' load, which come with time, and the other calls."""
        command = [*Logits(model, prompt(n_tokens), "-ub", 1, "-t", 1).command, "-o", scratch / "out"]
        assert_paged(result := run(*tracer, *command, env=daemon.env))
        assert summary(result).hit_rate == 100
        # Before the client connects, its threads hash the weights, and this one's share of that varies.
        _, connected = (scratch / "calls").read_text().split("\nconnect(")
        calls, n_looks = re.subn(look, "", connected)
        # On a processor with AMX, ggml itself asks for permission to use it at every dense matmul.
        ignored = "futex", "brk", "mmap", "munmap", "arch_prctl"
        return n_looks, sum(not call.startswith(ignored) for call in calls.splitlines())

    short_looks, short_calls = count(20)
    start = time.monotonic()
    long_looks, long_calls = count(100)
    # Looks are at least a tenth of a second apart, on any machine.
    assert long_looks - short_looks <= 10 * (time.monotonic() - start)
    # A token has 36 paged ops, sends its usage once, and checks the file before and after.
    assert long_calls - short_calls < 80 * 3.5


def test_the_libraries_need_and_export_little():
    for library, exported in (
        (PRELOAD, "__libc_start_main|f(d?open)|f?exec|ggml_backend_dev_memory$|llama_|m|posix_"),
        (PRELOAD.with_name("libexpertd.so"), "(?i:expertd_)"),
    ):
        needed = re.findall(r"NEEDED.*\[lib([\w-]+)", run("readelf", "-d", library).stdout)
        assert set(needed) <= {"c", "m", "protobuf-c"}
        assert not re.search("ggml|llama", run("nm", "-Du", library).stdout)
        for symbol in run("nm", "-Dj", "--defined-only", library).stdout.split():
            assert re.match(exported, symbol)


def test_build_6999_gives_its_own_probabilities(daemon, model, scratch):
    """It has no program that saves logits, so this compares the log-probability of every token."""
    answers = []
    for launcher in None, daemon.start("1M"):
        server = Server(scratch, launcher, "-m", model, "-nr", "-c", 512, programs=programs_of("6999"))
        answers.append(server.complete(prompt(67), 4, n_probs=100))
        result = server.stop()
    counts = summary(result)
    assert answers[0] == answers[1]
    assert min(counts.decode, counts.prefill) > 0
    assert counts.private == 0
