"""How many of llama.cpp's threads run. tests/llama/test_thread_count.c has the choices by speed."""

import itertools
import os
import time

import pytest
from harness import Logits, Server, assert_paged, eventually, notices, prompt, same

from bench.support.machine import busy_loops
from tests.fixtures.cgroups import processor_limit

pytestmark = pytest.mark.plain_build


@pytest.fixture
def two_cores():
    """The test and all that it starts run on these."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("this machine has one core")
    os.sched_setaffinity(0, sorted(allowed)[:2])
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture
def serve(daemon, model, scratch, two_cores):
    def start(**options):
        """Makes a function that computes a prompt, and returns the client's statistics. No prompt is as long
        as the one before, so the server never compares their speeds."""
        server = Server(scratch, daemon.start("8M"), "-m", model, "-c", 512, "-np", 1, "-t", 2, **options)
        lengths = itertools.cycle([20, 21])

        def ask():
            time.sleep(0.1)  # Or the test itself would be a busy program.
            server.complete(prompt(next(lengths)), 1)
            return daemon.stats()["clients"][0]

        return ask

    return start


def says_cores_are_held(client):
    return client["verdict"] and "other programs hold" in client["verdict"]["text"] and client


@pytest.mark.parametrize("n_loops", [1, 2])
def test_threads_give_way_to_busy_programs_and_come_back(serve, n_loops):
    ask = serve()
    eventually(lambda: ask()["threads"] == 2)
    with busy_loops(n_loops):
        eventually(lambda: ask()["threads"] == 1)
        client = eventually(lambda: says_cores_are_held(ask()))
        assert (client["threads"], client["most_threads"]) == (1, 2)
        assert "more threads" not in client["verdict"]["text"]
    eventually(lambda: ask()["threads"] == 2)


def test_a_fixed_count_stays_beside_a_busy_program(serve):
    ask = serve(env={"EXPERTD_THREADS": "fixed"})
    with busy_loops(1):
        assert eventually(lambda: says_cores_are_held(ask()))["threads"] == 2


def test_a_quota_counts_as_cores(serve):
    with processor_limit(1) as cgroup:
        ask = serve(wrapper=cgroup.wrap())
        assert [ask()["threads"] for _ in range(8)] == [1] * 8
        cgroup.set_cores(None)
        eventually(lambda: ask()["threads"] == 2)


def test_the_random_count_of_the_tests_does_change(serve):
    ask = serve(env={"EXPERTD_THREADS": "random"})
    assert {ask()["threads"] for _ in range(16)} == {1, 2}


def test_a_wrong_setting_is_named(daemon, model):
    result = Logits(model, prompt(10)).check(daemon.start("2M"), env={"EXPERTD_THREADS": "4"})
    assert notices(result) == ["expertd: EXPERTD_THREADS must be auto or fixed, not '4'; using all threads"]


def test_logits_are_stocks_beside_a_busy_program(daemon, model, two_cores):
    """From the 257th token on, stock's logits depend on its number of threads."""
    job = Logits(model, prompt(400), "-ub", 1, "-t", 2)
    with busy_loops(1):
        result = job.paged(daemon.start("8M"))
    assert same(result.logits, job.stock())
    assert_paged(result)
