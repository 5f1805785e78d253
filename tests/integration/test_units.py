"""Runs each test of the C programs in tests/unit."""

import pytest
from harness import BUILD, TOP, run


@pytest.mark.parametrize("name", sorted(path.stem for path in (TOP / "tests/unit").glob("test_*.c")))
def test_unit(name):
    result = run(BUILD / "tests" / name, env={"ASAN_OPTIONS": "verify_asan_link_order=0"})
    assert "[       OK ]" in result.stdout
