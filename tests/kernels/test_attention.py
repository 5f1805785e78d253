"""expertd's own attention gives llama.cpp's logits. tests/kernels/test_attention.c has the edge cases."""

import numpy as np
import pytest
from harness import CPU, EACH_TRAINED_MODEL, Logits, Server, assert_paged, notices, prompt, same, summary

THREADS = 1, 2, 3, 8

pytestmark = pytest.mark.skipif("avx2" not in CPU, reason="this processor keeps ggml's kernels")


@pytest.fixture
def grouped_model(models):
    """It has two groups of four heads."""
    return models(layers=2, embedding=1024, experts=8, top_k=2)


def check(ggml_build, scenario, model, cache="F16"):
    variables = {"EXPERTD_THREADS": "random"} | ({"HOST_Q8_0": "1"} if cache == "Q8_0" else {})
    stock, paged, result = ggml_build.compare(scenario, model, *THREADS, **variables)
    assert np.isfinite(np.frombuffer(stock, np.float32)).all()
    assert same(paged, stock)
    assert notices(result) == []
    assert_paged(result)
    assert (summary(result).attention_types, summary(result).ggmls_attention_types) == ({cache}, set())


@pytest.mark.parametrize("cache", ["F16", "Q8_0"])
@pytest.mark.parametrize("scenario", ["long", "sequences"])
def test_logits_are_stocks_at_each_number_of_threads(daemon, grouped_model, ggml_build, scenario, cache):
    daemon.start("4M")
    check(ggml_build, scenario, grouped_model, cache)


@pytest.mark.timeout(600)
@EACH_TRAINED_MODEL
def test_a_trained_models_logits_are_stocks_at_each_number_of_threads(daemon, path, ggml_build):
    daemon.start("256M")
    check(ggml_build, "long", path)


def test_a_server_with_no_flags_answers_as_stock_does(daemon, grouped_model, scratch):
    answers = []
    for each, flags in (None, ["--no-repack"]), (daemon, []):
        server = Server(scratch, each, "-m", grouped_model, *flags)
        answers.append(
            [server.complete(texts, 8) for texts in (prompt(600), [prompt(40 << i, i) for i in range(4)])]
        )
        result = server.stop()
    assert answers[0] == answers[1]
    assert_paged(result)
    assert notices(result) == []
    assert (summary(result).attention_types, summary(result).ggmls_attention_types) == ({"F16"}, set())


@pytest.mark.parametrize(
    ("flags", "env", "ggmls"),
    [
        (["-ctk", "q4_0", "-ctv", "q4_0"], {}, {"Q4_0"}),
        (["-ctk", "bf16", "-ctv", "bf16"], {}, {"BF16"}),
        ([], {"EXPERTD_KERNELS": "0"}, {"F16"}),
        (["-fa", "off"], {}, set()),
    ],
)
def test_anything_else_stays_with_ggml(daemon, model, flags, env, ggmls):
    """With fewer threads running, ggml's split must still be the user's."""
    job = Logits(model, prompt(300), "-ub", 1, "-t", 3, *flags)
    counts = summary(job.check(daemon.start("8M"), env=env | {"EXPERTD_THREADS": "random"}))
    assert (counts.attention_types, counts.ggmls_attention_types) == (set(), ggmls)
