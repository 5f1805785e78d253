"""What `expertctl plan` predicts, beside what llama-server then does. It needs root, for the slow disk."""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import comparison
from bench.builds import BUILD, Daemon, expert_bytes, running_daemon
from bench.lookahead import PROMPTS
from bench.serving import PROMPT, REQUEST, ask, server, time_generation
from tests.fixtures import devices, traces
from tests.fixtures.generate import Spec, generate, replay_prompt

SHARES = 0.1, 0.3, 0.6
SLOW_BANDWIDTH = 400_000_000
REPLAY_LAYERS = 12
LEARNT_TOKENS, WARMING_TOKENS, TIMED_TOKENS = 64, 12, 16


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    learnt: str  # the prompt that makes the profile
    timed: Sequence[str]
    wrapper: Sequence[str] = ()


def replay_subject(path: Path, folder: Path) -> Subject:
    """The profile is of the trace's first tokens, and the timed ones follow them."""
    whole = traces.read(path)
    trace = traces.Trace(whole.name, whole.n_experts, whole.choices[:128, :REPLAY_LAYERS])
    _, layers, top_k = trace.choices.shape
    spec = Spec(layers=layers, experts=trace.n_experts, top_k=top_k, embedding=2048, width=512)
    timed = [replay_prompt(LEARNT_TOKENS + i * TIMED_TOKENS, 1) for i in range(4)]
    model = generate(folder / f"{trace.name}.gguf", spec, trace)
    return Subject(trace.name, model, replay_prompt(0, 1), timed, ("env", "EXPERTD_LOOKAHEAD=0"))


def learn_profile(subject: Subject, profile: Path) -> None:
    with running_daemon(BUILD, "256M") as daemon:
        with server(
            daemon.socket.with_name("server.sock"),
            subject.path,
            daemon,
            "--no-warmup",
            wrapper=subject.wrapper,
        ) as address:
            ask(address, "/completion", REQUEST | {"prompt": subject.learnt, "n_predict": LEARNT_TOKENS})
        daemon.ctl("profile", "save", subject.path, profile)


def predict(daemon: Daemon, wrapper: Sequence[str], *arguments: object) -> Any:
    command = [*wrapper, str(daemon.expertctl), "plan", "--json", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=daemon.env))["speed"]


def measure(
    subject: Subject, model: Path, profile: Path, share: float, throttle: devices.Throttle | None
) -> list[object]:
    arena, wrapper = int(expert_bytes(model) * share), throttle.wrapper if throttle else []
    with (
        running_daemon(BUILD, arena, wrapper=wrapper) as daemon,
        server(daemon.socket.with_name("server.sock"), model, daemon, wrapper=subject.wrapper) as address,
    ):
        # The arena gets its memory and its contents at full speed.
        daemon.ctl("load", model)
        daemon.ctl("profile", "load", model, profile)
        time_generation(address, daemon, subject.timed[0], WARMING_TOKENS)
        with throttle.limited(SLOW_BANDWIDTH) if throttle else nullcontext():
            plans = [
                predict(daemon, wrapper, model, "--arena", arena, *flags)
                for flags in (["--profile", profile], [])
            ]
            speed = statistics.median(
                time_generation(address, daemon, text, TIMED_TOKENS).speed for text in subject.timed[1:4]
            )
    cells: list[object] = [subject.name, f"{share:.0%}", "Slow" if throttle else "Fast", f"{speed:.1f}"]
    for low, high in (plan["generation"].values() for plan in plans):
        cells += [f"{low:.1f}-{high:.1f}", "Yes" if low <= speed <= high else "No"]
    return cells


def rows(subject: Subject, folder: Path) -> Iterator[list[object]]:
    with ExitStack() as stack:
        disk = stack.enter_context(devices.loop_disk(folder, subject.path.stat().st_size))
        throttle = stack.enter_context(devices.throttle(disk.device))
        copy = Path(shutil.copy(subject.path, disk.folder))
        subprocess.run(["sync"], check=True)
        learn_profile(subject, folder / "profile")
        for (model, limit), share in itertools.product([(subject.path, None), (copy, throttle)], SHARES):
            yield measure(subject, model, folder / "profile", share, limit)


def all_rows(trained: Path, recordings: list[Path]) -> Iterator[list[object]]:
    for trace in None, *recordings:
        with comparison.workspace() as folder:
            yield from rows(
                replay_subject(trace, folder) if trace else Subject(trained.stem, trained, PROMPT, PROMPTS),
                folder,
            )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench prediction", description=__doc__)
    parser.add_argument("model", type=Path, help="a trained one")
    parser.add_argument("traces", type=Path, nargs="*", help="each is replayed by a generated model")
    arguments = parser.parse_args()
    headings = "Model", "Arena", "Disk", "Measured tok/s", "With a profile", "Within", "Without", "Within"
    comparison.print_table(headings, all_rows(arguments.model, arguments.traces))


if __name__ == "__main__":
    main()
