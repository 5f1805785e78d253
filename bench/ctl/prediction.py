"""What `expertctl plan` predicts, beside what llama-server then does. It needs root, for the slow disk."""

import argparse
import json
import shutil
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.support import comparison
from bench.support.builds import BUILD, Daemon, expert_bytes, running_daemon
from bench.support.servers import OTHER_PROMPTS, PROMPT, REQUEST, serve, time_generation
from tests.fixtures import devices, traces
from tests.fixtures.generate import Spec, generate, replay_prompt

# The arena's share of the experts, and the disk's limit in MB a second.
FITTED_SET_UPS = (0.1, None), (0.3, None), (0.6, None), (1.1, None), (0.1, 400), (0.3, 400), (0.6, 400)
OTHER_SET_UPS = (0.2, None), (0.45, None), (0.8, None), (0.2, 1000), (0.45, 700)
REPLAY_LAYERS = 12
LEARNT_TOKENS, WARMING_TOKENS, TIMED_TOKENS, LONG_TOKENS = 64, 12, 16, 1000


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    learnt: str  # the prompt that makes the profile
    timed: Sequence[str]
    long: str
    wrapper: Sequence[str] = ()


def replay_subject(path: Path, folder: Path) -> Subject:
    """The profile is of the trace's first tokens, and the timed ones follow them."""
    whole = traces.read(path)
    trace = traces.Trace(whole.name, whole.n_experts, whole.choices[:128, :REPLAY_LAYERS])
    _, layers, top_k = trace.choices.shape
    spec = Spec(layers=layers, experts=trace.n_experts, top_k=top_k, embedding=2048, width=512)
    timed = [replay_prompt(LEARNT_TOKENS + i * TIMED_TOKENS, 1) for i in range(4)]
    even = traces.spread(LONG_TOKENS, layers, trace.n_experts, top_k)
    both = replace(trace, choices=np.concatenate([trace.choices, even.choices]))
    model = generate(folder / f"{trace.name}.gguf", spec, both)
    long = replay_prompt(len(trace.choices), LONG_TOKENS)
    return Subject(trace.name, model, replay_prompt(0, 1), timed, long, ("env", "EXPERTD_LOOKAHEAD=0"))


def learn_profile(subject: Subject, profile: Path) -> None:
    with running_daemon(BUILD, "256M") as daemon:
        with serve(
            subject.path,
            daemon,
            "--no-warmup",
            wrapper=subject.wrapper,
        ) as server:
            server.ask("/completion", REQUEST | {"prompt": subject.learnt, "n_predict": LEARNT_TOKENS})
        daemon.ctl("profile", "save", subject.path, profile)


def predict(daemon: Daemon, wrapper: Sequence[str], *arguments: object) -> Any:
    """It is kept from the daemon, whose profile it would use."""
    env = daemon.env | {"EXPERTD_SOCKET": "/nonexistent", "XDG_STATE_HOME": "/nonexistent"}
    command = [*wrapper, str(daemon.expertctl), "plan", "--json", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=env))["speed"]


def against(speed: float, predicted: dict[str, float]) -> str:
    text = f"{predicted['low']:.1f}-{predicted['high']:.1f}"
    return text if predicted["low"] <= speed <= predicted["high"] else f"**{text}**"


def measure(
    subject: Subject, model: Path, profile: Path, share: float, throttle: devices.Throttle, limit: int | None
) -> list[object]:
    arena, wrapper = int(expert_bytes(model) * share), throttle.wrapper if limit else []
    with (
        running_daemon(BUILD, arena, wrapper=wrapper) as daemon,
        serve(model, daemon, wrapper=subject.wrapper) as server,
    ):
        # The arena gets its memory and its contents at full speed.
        daemon.ctl("load", model)
        daemon.ctl("profile", "load", model, profile)
        tokens = server.ask("/tokenize", {"content": subject.long})["tokens"][:LONG_TOKENS]
        server.ask("/completion", REQUEST | {"prompt": tokens, "n_predict": 1})
        time_generation(server, daemon, subject.learnt, LEARNT_TOKENS)
        time_generation(server, daemon, subject.timed[0], WARMING_TOKENS)
        with throttle.limited(limit * 10**6) if limit else nullcontext():
            blind, informed = (
                predict(daemon, wrapper, model, "--arena", arena, "-c", 2048, *flags)
                for flags in ([], ["--profile", profile])
            )
            speed = statistics.median(
                time_generation(server, daemon, text, TIMED_TOKENS).speed for text in subject.timed[1:4]
            )
            answer = server.ask("/completion", REQUEST | {"prompt": tokens, "n_predict": 1})
    prompt_speed = answer["timings"]["prompt_per_second"]
    generation = (against(speed, plan["generation"]) for plan in (blind, informed))
    disk = f"{limit} MB/s" if limit else "Fast"
    return [
        subject.name,
        f"{share:.0%}",
        disk,
        f"{speed:.1f}",
        *generation,
        f"{prompt_speed:.0f}",
        against(prompt_speed, blind["prompt"]),
    ]


def rows(
    subject: Subject, folder: Path, set_ups: Sequence[tuple[float, int | None]]
) -> Iterator[list[object]]:
    with ExitStack() as stack:
        disk = stack.enter_context(devices.loop_disk(folder, subject.path.stat().st_size))
        throttle = stack.enter_context(devices.throttle(disk.device))
        copy = Path(shutil.copy(subject.path, disk.folder))
        subprocess.run(["sync"], check=True)
        learn_profile(subject, folder / "profile")
        for share, limit in set_ups:
            yield measure(
                subject, copy if limit else subject.path, folder / "profile", share, throttle, limit
            )


def all_rows(paths: list[Path], set_ups: Sequence[tuple[float, int | None]]) -> Iterator[list[object]]:
    for path in paths:
        trained = Subject(path.stem, path, PROMPT, OTHER_PROMPTS, " ".join([PROMPT, *OTHER_PROMPTS] * 20))
        with comparison.workspace() as folder:
            yield from rows(
                trained if path.suffix == ".gguf" else replay_subject(path, folder), folder, set_ups
            )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench prediction", description=__doc__)
    parser.add_argument(
        "paths", type=Path, nargs="+", help="trained models, or traces for generated ones to replay"
    )
    parser.add_argument("--fitted", action="store_true", help="use the set-ups to which plan was fitted")
    arguments = parser.parse_args()
    comparison.print_table(
        ["Model", "Arena", "Disk", "Generation", "Predicted", "With a profile", "Prompt", "Predicted"],
        all_rows(arguments.paths, FITTED_SET_UPS if arguments.fitted else OTHER_SET_UPS),
    )
