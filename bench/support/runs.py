"""One run of one contender."""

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
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.support.builds import BUILD
from bench.support.machine import drop_from_page_cache, read_into_page_cache
from tests.fixtures.cgroups import Cgroup, memory_limit

COMPLETION = str(Path(os.environ.get("LLAMA_BIN", "")) / "llama-completion")

Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: tuple[str, ...]  # one for each concurrent process
    n_tokens: int
    context: int | None = None  # This and the next are llama.cpp's defaults if they are None.
    threads: int | None = None

    def flags(self, prompt: str) -> list[str]:
        given = {"-n": self.n_tokens, "-c": self.context, "-t": self.threads}
        sizes = [word for flag, size in given.items() if size for word in (flag, str(size))]
        greedy = ["--temp", "0", "--ignore-eos", "-no-cnv", "--no-display-prompt"]
        return ["-m", str(self.model), "-p", prompt, *sizes, *greedy]


@dataclass(frozen=True)
class Contender:
    name: str
    command: tuple[str, ...]
    paged: bool = False
    arena: str | None = None  # of a paged one; None for expertctl's default
    build: Path = BUILD
    loaded: bool = False  # The arena is loaded before the run.
    strict: bool = True

    @property
    def expertctl(self) -> str:
        return str(self.build / "client/expertctl")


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
        whole = time.monotonic() - start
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
        "whole_seconds": whole,
        "bytes_read": 512.0 * usage.ru_inblock,
    }
    return Outcome(figures, text)


def _stats(contender: Contender, env: dict[str, str]) -> Figures:
    stats: Figures = json.loads(subprocess.check_output([contender.expertctl, "stats", "--json"], env=env))
    return stats


@contextmanager
def _stopping_daemon(contender: Contender, env: dict[str, str]) -> Iterator[None]:
    """Afterwards it ends the daemon that expertctl has started, if there is one."""
    try:
        yield
    finally:
        if Path(env["EXPERTD_SOCKET"]).exists():
            daemon = os.pidfd_open(int(_stats(contender, env)["pid"]))
            signal.pidfd_send_signal(daemon, signal.SIGTERM)
            select.select([daemon], [], [])
            os.close(daemon)


def _daemon_figures(before: Figures, after: Figures) -> Figures:
    hits, misses, read = (after[key] - before.get(key, 0) for key in ("hits", "misses", "bytes_read"))
    return {
        "arena_bytes": after["arena_bytes"],
        "hit_rate": hits / max(hits + misses, 1),
        "stall_seconds": after["stall_ns"] / 1e9,
        "daemon_bytes_read": read,
    }


def measure(contender: Contender, work: Workload, limit: int | None, cached: bool = False) -> Outcome:
    """A paged run starts its own daemon, as a user's does, so it has no profile."""
    drop_from_page_cache(work.model)
    with tempfile.TemporaryDirectory() as folder, memory_limit(limit) as cgroup:
        env = os.environ | {"EXPERTD_SOCKET": f"{folder}/socket", "XDG_STATE_HOME": folder}
        run = [contender.expertctl, "run", *(["--arena", contender.arena] if contender.arena else [])]
        prefix = [*run, *(["--strict"] if contender.strict else []), "--"] if contender.paged else []
        commands = [[*prefix, *contender.command, *work.flags(prompt)] for prompt in work.prompts]
        if cached:
            read_into_page_cache(work.model, cgroup.wrap())
        with _stopping_daemon(contender, env), ThreadPoolExecutor() as pool:
            for command in ([*run, "--", "true"], [contender.expertctl, "load", str(work.model)]):
                if contender.loaded:
                    subprocess.run(cgroup.wrap(command), env=env, check=True, capture_output=True)
            before = _stats(contender, env) if contender.loaded else {}
            outcomes = list(pool.map(lambda command: _generate(command, cgroup, env), commands))
            has_daemon = Path(env["EXPERTD_SOCKET"]).exists()
            figures = _daemon_figures(before, _stats(contender, env)) if has_daemon else {}
        figures["peak_bytes"] = cgroup.peak_bytes()

    for key in "prompt_speed", "generation_speed", "bytes_read":
        figures[key] = sum(outcome.figures[key] for outcome in outcomes)
    for key in "first_token_seconds", "seconds", "whole_seconds":
        figures[key] = max(outcome.figures[key] for outcome in outcomes)
    figures["bytes_read"] += figures.get("daemon_bytes_read", 0)
    return Outcome(figures, "".join(outcome.text for outcome in outcomes))
