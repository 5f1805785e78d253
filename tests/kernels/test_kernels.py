"""expertd's own kernels give the logits of each build of ggml."""

import shutil

import gguf
import numpy as np
import pytest
from harness import (
    CPU,
    EACH_TRAINED_MODEL,
    Logits,
    assert_paged,
    form,
    notices,
    prompt,
    same,
    summary,
)

from bench.kernels import kernels as kernel_bench

TYPES = (
    ("Q4_K", "Q6_K", "Q5_K"),
    ("Q8_0", "MXFP4", "Q4_0"),
    ("Q3_K", "Q2_K", "IQ4_XS"),
    ("IQ3_XXS", "IQ2_XXS", "IQ1_S"),
    ("IQ4_NL", "Q5_0", "Q5_1"),
    ("Q4_1", "IQ3_S", "IQ2_S"),
    ("IQ2_XS", "IQ1_M", "Q2_0"),
    ("F16", "BF16", "NVFP4"),
    ("BF16", "F32", "F16"),
)
ALL_TYPES = {kind for layer in TYPES for kind in layer}
FLOATS = {"F32", "F16", "BF16"}
BATCHES = [1, 7, 8, 24, 512]
BEST = "AVX-512" if "avx512_vnni" in CPU else "AVX2"

pytestmark = pytest.mark.skipif("avx2" not in CPU, reason="this processor keeps ggml's kernels")


def with_types(models, types):
    """With two super-blocks in a row, every chain differs from every other. The head has 100 outputs, which
    are no whole number of the kernels' strips."""
    dense = {"attention_types": tuple(sorted(ALL_TYPES)), "head_type": "Q6_K"}
    return models(types=types, layers=len(types), experts=8, top_k=4, embedding=512, width=512, **dense)


@pytest.fixture
def every_type(models):
    return with_types(models, TYPES)


@pytest.fixture
def logits(ggml_build):
    """Makes a function that returns stock's logits and a paged run's, and that run's summary. It computes
    that many tokens in batches of `batch`, on one build of ggml."""

    def compute(model, n_tokens, batch):
        stock, paged, result = ggml_build.compare("batches", model, n_tokens, batch)
        assert notices(result) == []
        assert_paged(result)
        assert summary(result).isa == ("AVX2" if ggml_build.name.endswith("avx2") else BEST)
        return np.frombuffer(stock, np.float32), np.frombuffer(paged, np.float32), summary(result)

    return compute


def ggmls_dense_types(ggml_build, n_rows):
    """ggml keeps a dense product of one row of F32. The newer builds have llamafile's kernels, which keep
    those of several rows of any floats."""
    return {"F32"} if n_rows == 1 else FLOATS if "ggml" in ggml_build.name else set()


def check_kernels(logits, model, types, n_tokens, batch):
    """A type that ggml's kernels never served had both of its own: a batch of 512 fills some expert's tile,
    and a batch of 1 cannot."""
    stock, paged, counts = logits(model, n_tokens, batch)
    assert np.isfinite(stock).all()
    assert len(stock) == n_tokens * 100
    assert same(stock.tobytes(), paged.tobytes())
    assert (counts.own_types, counts.ggmls_types) == (types, set())
    assert (counts.prefill > 0) == (batch > 7)
    return counts


@pytest.mark.parametrize("batch", BATCHES)
def test_each_kernel_gives_stocks_logits(daemon, every_type, logits, ggml_build, batch):
    daemon.start("4M")
    counts = check_kernels(logits, every_type, ALL_TYPES, max(batch, 48) + 3, batch)
    assert counts.dense_types == ALL_TYPES - ggmls_dense_types(ggml_build, batch)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("ggml_build", ["ggml-native", "ggml-avx2"], indirect=True)
def test_the_newer_ggmls_fp8_gives_stocks_logits(daemon, models, logits, batch):
    model = models(types=(("F8_E4M3",) * 3,), attention_types=("F8_E4M3",), experts=8)
    daemon.start("1M")
    assert "F8_E4M3" in check_kernels(logits, model, {"F8_E4M3"}, max(batch, 48) + 3, batch).dense_types


@pytest.mark.timeout(600)
@pytest.mark.parametrize("batch", BATCHES)
@EACH_TRAINED_MODEL
def test_each_kernel_gives_a_trained_models_logits(daemon, path, logits, batch):
    types = {each.tensor_type.name for each in gguf.GGUFReader(path).tensors if "_exps." in each.name}
    daemon.start("256M")
    check_kernels(logits, path, types, batch + 3, batch)


@pytest.mark.parametrize("batch", [1, 48])
@pytest.mark.parametrize(
    ("up", "down", "scale"),
    [
        ("MXFP4", "Q8_0", b"\xc8"),
        ("Q8_0", "MXFP4", b"\x00\x7c"),
        ("Q4_0", "Q4_0", b"\xff\x7f"),
        ("Q4_K", "Q5_K", b"\xff\x7f"),
        ("IQ4_NL", "Q5_1", b"\x00\x7c"),
        ("Q4_K", "Q8_0", b"\x00\xfc"),
        ("F16", "NVFP4", b"\x00\x7c"),
        ("BF16", "BF16", b"\xff\x7f"),
    ],
    ids=[
        "huge MXFP4",
        "infinite Q8_0",
        "NaN Q4_0",
        "NaN Q4_K",
        "infinite IQ4_NL",
        "infinite Q4_K",
        "infinite F16",
        "NaN BF16",
    ],
)
def test_a_wild_scale_gives_stocks_results(daemon, models, scratch, logits, up, down, scale, batch):
    """One block of an expert or two is spoilt, in the last layer, since a router aborts on NaN. Each expert
    has it in another row, as the place of a NaN in a block of inputs decides whether ggml keeps it."""
    model = models(types=((up, up, down),), layers=1, experts=16, top_k=2, head_type=down)
    path = shutil.copy(model, scratch)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if "gate_exps" in tensor.name or "up_exps" in tensor.name:
            for expert in range(8):
                tensor.data.view(np.uint8)[expert, 4 * expert + expert % 4, : len(scale)] = list(scale)
    daemon.start("1M")
    stock, paged, _ = logits(path, 48, batch)
    assert not np.array_equal(stock, logits(model, 48, batch)[0])
    assert np.array_equal(stock, paged, equal_nan=True)


@pytest.mark.parametrize("setting", ["0", "fast"])
def test_they_can_be_turned_off(daemon, every_type, setting):
    job = Logits(every_type, prompt(65), "-ub", 64)
    result = job.check(daemon.start("4M"), env={"EXPERTD_KERNELS": setting})
    counts = summary(result)
    assert (counts.own_types, counts.dense_types, counts.ggmls_types) == (set(), set(), ALL_TYPES)
    assert [" must be 0, 1 or avx2" in line for line in notices(result)] == [True] * (setting != "0")


def test_a_layer_may_mix_them_with_ggmls(daemon, models):
    model = models(types=(("Q4_K", "TQ2_0", "Q6_K"), ("TQ2_0", "Q4_K", "TQ1_0")), layers=2, experts=8)
    counts = summary(Logits(model, prompt(67), "-ub", 64).check(daemon.start("1M")))
    assert (counts.own_types, counts.ggmls_types) == ({"Q4_K", "Q6_K"}, {"TQ2_0", "TQ1_0"})


@pytest.mark.parametrize(("types", "arena"), [(TYPES[:-1], "600K"), (TYPES, "1100K")], ids=["600K", "1100K"])
def test_sixteen_threads_and_an_arena_of_few_slices(daemon, models, types, arena):
    """Only the larger arena has room for a slice of F32."""
    result = Logits(with_types(models, types), prompt(129), "-ub", 128, "-t", 16).check(daemon.start(arena))
    assert summary(result).own_types == {kind for layer in types for kind in layer}
    assert summary(result).dense_types == ALL_TYPES


@pytest.mark.plain_build
def test_the_benchmark_links_with_another_build_of_ggml(scratch):
    """Meson does not link that program, so nothing else would notice a missing source."""
    form("ggml-native")
    turns = kernel_bench.measure(kernel_bench.command_for("native", scratch), 1, [16], ["Q4_K"])
    assert {kind: list(by_rows) for kind, by_rows in turns.items()} == {"Q4_K": [16]}


def test_a_batch_of_several_planes_gives_stocks_logits(daemon, models, ggml_build):
    """A recurrent layer multiplies a plane of rows for each sequence."""
    model = models(architecture="nemotron_h_moe", embedding=512, ssm_type="Q6_K", types=(("Q8_0",) * 3,))
    daemon.start("4M")
    stock, paged, result = ggml_build.compare("sequences", model, 2)
    assert same(paged, stock)
    assert_paged(result)
    assert summary(result).dense_types == {"Q4_K", "Q6_K", "Q8_0"} | (
        {"F32"} - ggmls_dense_types(ggml_build, 2)
    )
