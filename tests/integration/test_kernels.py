"""expertd's own kernels give the logits of each build of ggml. $TRAINED_MODELS has a path on each line."""

import os
import shutil
from pathlib import Path

import gguf
import pytest
from harness import LLAMA, Logits, form, notices, prompt, summary

TYPES = (
    ("Q4_K", "Q6_K", "Q5_K"),
    ("Q8_0", "MXFP4", "Q4_0"),
    ("Q3_K", "Q2_K", "IQ4_XS"),
    ("IQ3_XXS", "IQ2_XXS", "IQ1_S"),
)
ALL_TYPES = {kind for layer in TYPES for kind in layer}
BATCHES = [1, 7, 8, 24, 512]
BUILDS = ["debian", "debian-avx2", "ggml-native", "ggml-avx2"]
TRAINED = [Path(line) for line in os.environ.get("TRAINED_MODELS", "").splitlines()]

CPU = Path("/proc/cpuinfo").read_text().split()
BEST = "AVX-512" if "avx512_vnni" in CPU else "AVX2"

pytestmark = pytest.mark.skipif("avx2" not in CPU, reason="this processor keeps ggml's kernels")


@pytest.fixture
def twelve_types(models):
    """With two super-blocks in a row, every chain differs from every other. The head has 100 outputs, which
    are no whole number of the kernels' strips."""
    dense = {"attention_types": tuple(sorted(ALL_TYPES)), "head_type": "Q6_K"}
    return models(types=TYPES, layers=4, experts=8, top_k=4, embedding=512, width=512, **dense)


@pytest.fixture(params=BUILDS)
def programs(request, scratch, monkeypatch):
    """The folder of a llama-results, and the instructions that its ggml may use."""
    if request.param == "debian":
        return LLAMA, BEST
    if request.param == "debian-avx2":
        for name in "llama-results", "libggml-cpu-haswell.so":
            shutil.copy(LLAMA / name, scratch)
        return scratch, "AVX2"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(form(request.param) / "bin"))
    return form("symbolic") / "bin", BEST if request.param == "ggml-native" else "AVX2"


def check_kernels(daemon, model, types, text, batch, programs):
    """A type that ggml's kernels never served had both of its own: a batch of 512 fills some expert's tile,
    and a batch of 1 cannot."""
    folder, isa = programs
    job = Logits(model, text, "-ub", batch, "-c", 1024, programs=folder)
    result = job.check(daemon, env={"EXPERTD_KERNELS": "avx2" if isa == "AVX2" else ""})
    counts = summary(result)
    assert (counts.isa, counts.own_types, counts.ggmls_types) == (isa, types, set())
    assert (counts.prefill > 0) == (batch > 7)
    assert notices(result) == []
    return counts


@pytest.mark.parametrize("batch", BATCHES)
def test_each_kernel_gives_stocks_logits(daemon, twelve_types, programs, batch):
    text = prompt(max(batch, 48) + 3)
    counts = check_kernels(daemon.start("4M"), twelve_types, ALL_TYPES, text, batch, programs)
    # llama.cpp warms up with a batch of which only one row reaches the head.
    assert counts.dense_types == (ALL_TYPES if batch == 1 else {"Q6_K"})


if TRAINED:

    @pytest.mark.timeout(600)
    @pytest.mark.parametrize("batch", BATCHES)
    @pytest.mark.parametrize("path", TRAINED, ids=lambda path: path.stem)
    def test_each_kernel_gives_a_trained_models_logits(daemon, path, programs, batch):
        types = {each.tensor_type.name for each in gguf.GGUFReader(path).tensors if "_exps." in each.name}
        # The trained tokenizer takes each digit alone. With its odd vocabulary, llama-results aborts
        # unless the tokens are a multiple of four.
        text = "".join(str(i * i // 3 % 10) for i in range(batch // 4 * 4 + 4))
        check_kernels(daemon.start("256M"), path, types, text, batch, programs)


@pytest.mark.parametrize("setting", ["0", "fast"])
def test_they_can_be_turned_off(daemon, twelve_types, setting):
    job = Logits(twelve_types, prompt(65), "-ub", 64)
    result = job.check(daemon.start("4M"), env={"EXPERTD_KERNELS": setting})
    counts = summary(result)
    assert (counts.own_types, counts.dense_types, counts.ggmls_types) == (set(), set(), ALL_TYPES)
    assert [" must be 0, 1 or avx2" in line for line in notices(result)] == [True] * (setting != "0")


def test_a_layer_may_mix_them_with_ggmls(daemon, models):
    model = models(types=(("Q4_K", "IQ3_S", "Q6_K"), ("IQ3_S", "Q4_K", "F16")), layers=2, experts=8)
    counts = summary(Logits(model, prompt(67), "-ub", 64).check(daemon.start("1M")))
    assert (counts.own_types, counts.ggmls_types) == ({"Q4_K", "Q6_K"}, {"IQ3_S", "F16"})


def test_sixteen_threads_and_an_arena_of_few_slices(daemon, twelve_types):
    job = Logits(twelve_types, prompt(129), "-ub", 128, "-t", 16)
    result = job.check(daemon.start("600K"))
    assert summary(result).own_types == summary(result).dense_types == ALL_TYPES


def test_repacked_dense_weights_are_left_to_ggml(daemon, models):
    """ggml repacks these dense weights but not these experts, so its default is the reference too."""
    model = models(types=(("Q3_K",) * 3,), attention_types=("Q4_0", "Q3_K"), layers=2, experts=8)
    counts = summary(Logits(model, prompt(9), "-ub", 1, repack=True).check(daemon.start("1M")))
    assert counts.dense_types == {"Q3_K"}
