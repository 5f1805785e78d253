"""Runs each test of the C programs in tests/unit."""

import re

import pytest
from harness import BUILD, CPU, LLAMA, TOP, run

pytestmark = pytest.mark.every_case

TESTS = [
    (path.stem, name)
    for path in sorted((TOP / "tests/unit").glob("test_*.c"))
    for name in re.findall(r"\bTEST\((\w+)\)", path.read_text())
]


def run_test(program, name, backend="haswell"):
    env = {"ASAN_OPTIONS": "verify_asan_link_order=0", "GGML_CPU": f"{LLAMA}/libggml-cpu-{backend}.so"}
    report = run(BUILD / "tests" / program, name, env=env).stdout
    if "[  SKIPPED ]" in report:
        pytest.skip(f"{program} skipped {name}")
    assert re.findall(r"\[       OK \] (\w+)", report) == [name]


@pytest.mark.parametrize(("program", "name"), TESTS)
def test_unit(program, name):
    run_test(program, name)


@pytest.mark.skipif("avx512_vnni" not in CPU, reason="this processor has no avx512")
def test_the_kernels_give_the_bits_of_ggml_for_avx512():
    run_test("test_kernels", "every_kernel_gives_ggmls_bits", "cascadelake")
