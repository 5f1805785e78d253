"""Runs each test of the C programs, which lie in the folders here."""

import re

import pytest
from harness import BUILD, CPU, LLAMA, TOP, form, run

from bench.kernels.kernels import link_with

pytestmark = pytest.mark.every_case

TESTS = [
    (path.stem, name)
    for path in sorted(TOP.glob("tests/*/test_*.c"))
    for name in re.findall(r"\bTEST\((\w+)\)", path.read_text())
]

EVERY_FLOAT = "test_attention", "the_vector_exponential_is_libms_for_every_float"


def run_test(program, name, backend="haswell"):
    env = {"ASAN_OPTIONS": "verify_asan_link_order=0", "GGML_CPU": f"{LLAMA}/libggml-cpu-{backend}.so"}
    report = run(BUILD / "tests" / program, name, env=env).stdout
    if "[  SKIPPED ]" in report:
        pytest.skip(f"{program} skipped {name}")
    assert re.findall(r"\[       OK \] (\w+)", report) == [name]


@pytest.mark.parametrize(("program", "name"), [test for test in TESTS if test != EVERY_FLOAT])
def test_unit(program, name):
    run_test(program, name)


@pytest.mark.plain_build
def test_every_float():
    run_test(*EVERY_FLOAT)


@pytest.mark.skipif("avx512_vnni" not in CPU, reason="this processor has no avx512")
def test_the_kernels_give_the_bits_of_ggml_for_avx512():
    run_test("test_kernels", "every_kernel_gives_ggmls_bits", "cascadelake")
    run_test("test_attention", "attention_gives_ggmls_bits", "cascadelake")


@pytest.mark.skipif("avx512_bf16" not in CPU, reason="this processor has no avx512")
def test_the_kernels_give_the_bits_of_ggml_for_avx512_bf16():
    run_test("test_kernels", "every_kernel_gives_ggmls_bits", "cooperlake")


@pytest.mark.plain_build
@pytest.mark.skipif("avx2" not in CPU, reason="this processor keeps ggml's kernels")
@pytest.mark.parametrize("name", ["ggml-native", "ggml-avx2"])
@pytest.mark.parametrize(
    ("program", "test"),
    [("kernels", "every_kernel_gives_ggmls_bits"), ("attention", "attention_gives_ggmls_bits")],
)
def test_the_kernels_give_the_bits_of_a_newer_ggml(scratch, name, program, test):
    form(name)
    linked = link_with(name, f"tests/kernels/test_{program}.c", scratch, "-lcmocka")
    assert f"[       OK ] {test}" in run(linked, test, env={"GGML_CPU": "-"}).stdout
