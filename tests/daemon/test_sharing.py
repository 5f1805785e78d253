"""Several processes on one arena, and what happens when one of them dies."""

import os
import signal

import pytest
from harness import LLAMA, Logits, Server, descriptors, eventually, finish, notices, prompt, same, summary


@pytest.mark.plain_build
def test_four_processes_share_a_tenth_of_the_model(daemon, model, scratch):
    flags = ["-m", model, "-nr", "-np", 4, "-c", 2048, "-t", 2]
    prompts = [prompt(20 + 9 * i, seed=i) for i in range(4)]
    stock = Server(scratch, None, *flags)
    expected = stock.complete(prompts)
    assert stock.complete(prompts) == expected
    stock.stop()
    jobs = [
        Logits(model, prompt(n, seed=batch), "-ub", batch) for n, batch in ((400, 1), (600, 3), (1600, 16))
    ]

    daemon.start(model.stat().st_size // 10)
    server = Server(scratch, daemon, *flags)
    processes = [job.start(daemon) for job in jobs]
    eventually(lambda: len(daemon.stats()["clients"]) == 4)
    assert server.complete(prompts) == expected
    while any(process.poll() is None for process in processes):
        assert server.complete(prompts) == expected
    for job, process in zip(jobs, processes, strict=True):
        assert same(job.finish(process).logits, job.stock())

    assert summary(server.stop()).decode > 0
    stats = daemon.stats()
    assert len(stats["models"]) == 1
    assert stats["evictions"] > 0
    assert stats["private_reads"] == 0


def test_a_second_process_has_no_misses(daemon, model):
    logits = Logits(model, prompt(12), "-ub", 4)
    logits.check(daemon.start("20M"))
    before = daemon.stats()
    assert summary(logits.check(daemon)).hit_rate == 100
    after = daemon.stats()
    assert after["hits"] > before["hits"]
    assert (after["misses"], after["bytes_read"]) == (before["misses"], before["bytes_read"])


def test_clients_that_miss_the_same_slices_cause_one_read(daemon, model):
    daemon.start("20M").process.send_signal(signal.SIGSTOP)
    clients = [daemon.start_verifier(model, "--steps", 3, "--top-k", 32) for _ in range(4)]
    eventually(lambda: all(any("socket" in name for name in descriptors(c.pid)) for c in clients))
    daemon.process.send_signal(signal.SIGCONT)
    for client in clients:
        finish(client)
    stats = daemon.stats()
    assert stats["reads"] == 3 * 32 * 3
    assert stats["hits"] + stats["misses"] == 4 * stats["reads"]


def test_two_models_share_an_arena(daemon, model, models):
    jobs = [Logits(path, prompt(100), "-ub", 4) for path in (model, models(architecture="nemotron_h_moe"))]
    daemon.start("3M")
    processes = [job.start(daemon) for job in jobs]
    for job, process in zip(jobs, processes, strict=True):
        result = job.finish(process)
        assert same(result.logits, job.stock())
        assert summary(result).private == 0


def busy_clients(daemon, n):
    clients = [client for client in daemon.stats()["clients"] if client["decode_ops"] > 100]
    return clients if len(clients) == n else None


@pytest.fixture
def long_job(model):
    return Logits(model, prompt(800), "-ub", 1, "-t", 1)


def test_killing_the_daemon_changes_no_logit(daemon, long_job):
    daemon.start("2M")
    processes = [long_job.start(daemon) for _ in range(2)]
    eventually(lambda: busy_clients(daemon, 2))
    daemon.kill()
    expected = long_job.stock()
    for process in processes:
        result = long_job.finish(process)
        assert same(result.logits, expected)
        assert summary(result).private > 0
        [notice] = notices(result)
        assert "reading experts directly" in notice


@pytest.mark.plain_build
def test_killing_a_client_changes_no_logit_of_another(daemon, model, long_job):
    daemon.start("2M")
    victim = daemon.launch(
        LLAMA / "llama-completion", "-m", model, "-p", "x", "-n", 4000, "--ignore-eos", "-no-cnv", "-t", 1
    )
    [client] = eventually(lambda: busy_clients(daemon, 1))
    survivor = long_job.start(daemon)
    eventually(lambda: busy_clients(daemon, 2))
    os.kill(client["pid"], signal.SIGKILL)

    assert summary(finish(victim, -signal.SIGKILL)).decode > 0
    result = long_job.finish(survivor)
    assert same(result.logits, long_job.stock())
    assert notices(result) == []
    eventually(lambda: daemon.stats()["clients"] == [])
