"""One cold run of one contender."""

import json
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from bench.builds import BUILD
from bench.machine import drop_from_page_cache
from tests.fixtures.cgroups import Cgroup, memory_limit

EXPERTCTL = BUILD / "client/expertctl"

Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: tuple[str, ...]  # one for each concurrent process
    n_tokens: int
    context: int
    threads: int

    def flags(self, prompt: str) -> list[str]:
        sizes = ["-n", str(self.n_tokens), "-c", str(self.context), "-t", str(self.threads)]
        greedy = ["--temp", "0", "--ignore-eos", "-no-cnv", "--no-display-prompt"]
        return ["-m", str(self.model), "-p", prompt, *sizes, *greedy]


@dataclass(frozen=True)
class Contender:
    name: str
    command: tuple[str, ...]
    paged: bool = False
    arena: str | None = None  # of a paged one; None for expertctl's default


@dataclass(frozen=True)
class Outcome:
    figures: Figures
    text: str


class RunFailed(Exception):
    pass


def _timing(log: str, phase: str) -> tuple[float, float]:
    """Seconds, and tokens a second."""
    found = re.search(rf"{phase} time = *([\d.]+) ms.*?([\d.]+|inf) tokens per second", log)
    if not found:
        raise RunFailed(f"llama.cpp printed no timings:\n{log[-500:]}")
    return float(found[1]) / 1000, float(found[2])


def _generate(command: list[str], cgroup: Cgroup, env: dict[str, str]) -> Outcome:
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        start = time.monotonic()
        process = subprocess.Popen(
            cgroup.wrap(command), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=env
        )
        assert process.stdout
        first = process.stdout.read(1)
        first_token = time.monotonic() - start
        text = (first + process.stdout.read()).decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        log = errors.read()
    if process.returncode:
        raise RunFailed(f"exit status {process.returncode}:\n{log[-500:]}")
    prompt, generation = _timing(log, "prompt eval"), _timing(log, "  eval")
    figures = {
        "prompt_speed": prompt[1],
        "generation_speed": generation[1],
        "seconds": prompt[0] + generation[0],
        "first_token_seconds": first_token,
        "bytes_read": 512.0 * usage.ru_inblock,
    }
    return Outcome(figures, text)


def _stats(env: dict[str, str]) -> Figures:
    stats: Figures = json.loads(subprocess.check_output([EXPERTCTL, "stats", "--json"], env=env))
    return stats


@contextmanager
def _daemon(
    contender: Contender, work: Workload, cgroup: Cgroup, env: dict[str, str], resident: bool
) -> Iterator[None]:
    """Started by expertctl as for a user, with no profile."""
    arena = ["--arena", contender.arena] if contender.arena else []
    start = [str(EXPERTCTL), "run", *arena, "--", "true"]
    started = subprocess.run(cgroup.wrap(start), env=env, capture_output=True, text=True)
    if started.returncode:
        raise RunFailed(started.stderr)
    daemon = os.pidfd_open(int(_stats(env)["pid"]))
    try:
        if resident:
            subprocess.run([EXPERTCTL, "load", work.model], env=env, check=True, capture_output=True)
        yield
    finally:
        signal.pidfd_send_signal(daemon, signal.SIGTERM)
        select.select([daemon], [], [])
        os.close(daemon)


def _daemon_figures(before: Figures, after: Figures) -> Figures:
    hits, misses = after["hits"] - before["hits"], after["misses"] - before["misses"]
    return {
        "arena_bytes": after["arena_bytes"],
        "hit_rate": hits / (hits + misses),
        "stall_seconds": after["stall_ns"] / 1e9,
        "daemon_bytes_read": after["bytes_read"] - before["bytes_read"],
    }


def measure(contender: Contender, work: Workload, limit: int | None) -> Outcome:
    """Without a limit, the model is read into memory before the clock of tokens starts."""
    drop_from_page_cache(work.model)
    with tempfile.TemporaryDirectory() as folder, memory_limit(limit) as cgroup:
        env = os.environ | {"EXPERTD_SOCKET": f"{folder}/socket", "XDG_STATE_HOME": folder}
        prefix = [str(EXPERTCTL), "run", "--strict", "--"] if contender.paged else []
        commands = [[*prefix, *contender.command, *work.flags(prompt)] for prompt in work.prompts]
        with _daemon(contender, work, cgroup, env, limit is None) if contender.paged else nullcontext():
            before = _stats(env) if contender.paged else {}
            with ThreadPoolExecutor() as pool:
                outcomes = list(pool.map(lambda command: _generate(command, cgroup, env), commands))
            figures = _daemon_figures(before, _stats(env)) if contender.paged else {}
        figures["peak_bytes"] = cgroup.peak_bytes()

    for key in "prompt_speed", "generation_speed", "bytes_read":
        figures[key] = sum(outcome.figures[key] for outcome in outcomes)
    for key in "first_token_seconds", "seconds":
        figures[key] = max(outcome.figures[key] for outcome in outcomes)
    figures["bytes_read"] += figures.get("daemon_bytes_read", 0)
    return Outcome(figures, "".join(outcome.text for outcome in outcomes))
