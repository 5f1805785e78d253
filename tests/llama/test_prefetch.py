"""Router lookahead and streamed prompts. They change what is read and when, and never a logit."""

import pytest
from harness import KIB, LLAMA, Logits, eventually, notices, prompt, summary
from protocol import Connection, frame

from tests.fixtures import traces
from tests.fixtures.generate import Spec, generate, replay_prompt

LAYERS = 6
SEVENTH = "6M"
DECODING = "-ub", 1


@pytest.fixture(scope="module")
def replay(disk):
    """Its next layer's routing can be guessed without fail."""
    return generate(disk / "guessable.gguf", Spec(layers=LAYERS), traces.synthetic(128, LAYERS, 64, 4))


def guessing(daemon, job, **options):
    result = job.check(daemon, **options)
    return daemon.stats(), result


@pytest.mark.parametrize("flags", [DECODING, ("-ub", 4), (*DECODING, "-t", 1)])
@pytest.mark.parametrize("kernels", ["1", "0"])
def test_right_guesses_are_read_and_used(daemon, replay, flags, kernels):
    job = Logits(replay, replay_prompt(0, 96), *flags)
    stats, result = guessing(daemon.start(SEVENTH), job, env={"EXPERTD_KERNELS": kernels})
    assert stats["guesses"] == stats["guesses_used"] > 0
    assert stats["guesses_wasted"] == 0
    assert summary(result).routers == summary(result).layers == LAYERS
    assert notices(result) == []


def test_guesses_are_shown(daemon, replay):
    stats, _ = guessing(daemon.start(SEVENTH), Logits(replay, replay_prompt(0, 48), *DECODING))
    line = f"{stats['guesses']} slices read ahead, {stats['guesses_used']} used, 0 wasted"
    assert line in daemon.ctl("stats").stdout
    assert f"expertd_guesses_used_total {stats['guesses_used']}" in daemon.ctl("stats", "--prometheus").stdout


@pytest.mark.parametrize(("setting", "n_notices"), [("0", 0), ("no", 1)])
def test_lookahead_can_be_turned_off(daemon, replay, setting, n_notices):
    job = Logits(replay, replay_prompt(0, 48), *DECODING)
    stats, result = guessing(daemon.start(SEVENTH), job, env={"EXPERTD_LOOKAHEAD": setting})
    assert stats["guesses"] == 0 < stats["misses"]
    assert ["must be 0 or 1" in line for line in notices(result)] == [True] * n_notices


def test_routing_that_cannot_be_guessed_costs_no_reads(daemon, models):
    job = Logits(models(layers=LAYERS, unguessable=True), prompt(96), *DECODING)
    stats, result = guessing(daemon.start(SEVENTH), job)
    assert summary(result).routers == LAYERS
    assert stats["guesses"] == 0 < stats["misses"]


def test_a_resident_model_is_not_guessed_at(daemon, replay):
    daemon.start("64M").ctl("load", replay)
    stats, _ = guessing(daemon, Logits(replay, replay_prompt(0, 48), *DECODING))
    assert stats["guesses"] == stats["misses"] == 0


def test_a_router_on_the_gpu_is_taken_from_the_file(daemon, replay, gpu):
    job = Logits(replay, replay_prompt(0, 32), *DECODING, "-ngl", 99, "--cpu-moe", programs=gpu)
    stats, result = guessing(daemon.start(SEVENTH), job)
    assert summary(result).routers == LAYERS
    assert stats["guesses_used"] > 0 == stats["guesses_wasted"]


def counts_of_prompt(daemon, model, text, *flags, programs=LLAMA):
    """The arena is new and holds everything, and there is no warm-up, so each slice is asked for once."""
    command = programs / "llama-completion", "-m", model, "-p", text, "-n", 1, "-no-cnv", "--no-warmup"
    daemon.start("32M", "--preload", "no").run(*command, *flags)
    stats = daemon.stats()
    assert stats["evictions"] == stats["guesses"] == stats["private_reads"] == 0
    return stats["reads"], stats["hits"] + stats["misses"]


def test_a_short_prompt_reads_only_what_it_uses(daemon, replay):
    n_read, n_used = counts_of_prompt(daemon, replay, replay_prompt(0, 16))
    assert n_read == n_used > 0
    Logits(replay, replay_prompt(0, 16)).check(daemon)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_long_prompt_reads_its_next_layer_ahead(daemon, scratch, device, request):
    """No token chooses the first expert, so it is read only if its layer is read before its router runs."""
    flags, programs = (
        (["-ngl", 99, "--cpu-moe"], request.getfixturevalue("gpu")) if device == "gpu" else ([], LLAMA)
    )
    trace = traces.Trace("all but one", 16, traces.synthetic(32, LAYERS, 15, 4, skew=0).choices + 1)
    model = generate(scratch / "all-but-one.gguf", Spec(layers=LAYERS, experts=16), trace)
    # Mesa takes minutes to compile the shaders of a larger batch.
    text = replay_prompt(0, 32)
    n_read, n_used = counts_of_prompt(daemon, model, text, *flags, programs=programs)
    assert n_used < n_read <= LAYERS * 16 * 3
    daemon.stop()
    Logits(model, text, *flags, programs=programs).check(daemon.start("2M"))


def test_a_prefetch_is_read_without_a_request(daemon, model):
    with Connection(daemon.start("2M", "--preload", "no")) as peer:
        peer.open(model, size=64 * KIB)
        peer.send(frame(prefetch={"experts": [1, 3], "parts": [0]}))
        eventually(lambda: peer.stats().resident_bytes == 128 * KIB)
        assert peer.stats().counters.guesses == 0
