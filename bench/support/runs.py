"""One run of llama-completion, or of a peer that takes its flags and prints its timings."""

import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.support.builds import BUILD, LLAMA
from bench.support.desktop import added_flags, desktop
from bench.support.machine import read_into_page_cache

COMPLETION = (str(LLAMA / "llama-completion"), "-no-cnv")

Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: tuple[str, ...]  # one for each concurrent process
    n_tokens: int
    context: int
    is_replay: bool = False

    def flags(self, prompt: str) -> list[str]:
        greedy = ["--temp", "0", "--ignore-eos", "--no-display-prompt"]
        sizes = ["-n", str(self.n_tokens), "-c", str(self.context)]
        return ["-m", str(self.model), "-p", prompt, *sizes, *greedy]


@dataclass(frozen=True)
class Contender:
    name: str
    flags: tuple[str, ...] = ()
    program: tuple[str, ...] = COMPLETION
    options: tuple[str, ...] | None = None  # of `expertctl run`; None if it is not in front
    build: Path = BUILD

    @property
    def label(self) -> str:
        return " ".join([self.name, *(self.options or ()), *self.flags])


@dataclass(frozen=True)
class Outcome:
    figures: Figures
    text: str
    added_flags: tuple[str, ...]


def _speed(log: str, phase: str) -> float:
    found = re.search(rf"{phase} time = .*?([\d.]+) tokens per second", log)
    if not found:
        raise OSError(f"llama.cpp printed no timings:\n{log[-500:]}")
    return float(found[1])


def _generate(command: list[str], env: dict[str, str]) -> Outcome:
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        start = time.monotonic()
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=env
        )
        assert process.stdout
        text = process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        log = errors.read()
    if process.returncode:
        raise OSError(f"exit status {process.returncode}:\n{log[-500:]}")
    speeds = {"prompt_speed": _speed(log, "prompt eval"), "generation_speed": _speed(log, "  eval")}
    return Outcome(
        speeds | {"seconds": seconds, "bytes_read": 512.0 * usage.ru_inblock}, text, added_flags(log)
    )


def measure(contender: Contender, work: Workload, limit: int | None) -> Outcome:
    """Under a limit the run is cold, and without one the model's file is cached."""
    with desktop(work.model, limit, contender.build) as machine, ThreadPoolExecutor() as pool:
        options = None if contender.options is None else ["--strict", *contender.options]
        command = [*machine.prefix(options), *contender.program, *contender.flags]
        # A replay model's next layer is far easier to guess than a trained model's.
        env = machine.env | ({"EXPERTD_LOOKAHEAD": "0"} if work.is_replay else {})
        if not limit:
            read_into_page_cache(work.model, machine.cgroup.wrap())
        outcomes = list(pool.map(lambda prompt: _generate(command + work.flags(prompt), env), work.prompts))
        figures = {key: sum(outcome.figures[key] for outcome in outcomes) for key in outcomes[0].figures}
        figures["seconds"] = max(outcome.figures["seconds"] for outcome in outcomes)
        figures["peak_bytes"] = machine.cgroup.peak_bytes()
        if machine.has_daemon():
            stats = machine.stats()
            figures["bytes_read"] += stats["bytes_read"]
            figures["hit_rate"] = stats["hits"] / max(stats["hits"] + stats["misses"], 1)
            figures["stall_seconds"] = stats["stall_ns"] / 1e9
    return Outcome(figures, "".join(outcome.text for outcome in outcomes), outcomes[0].added_flags)
