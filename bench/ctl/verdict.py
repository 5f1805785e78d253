"""Builds a set-up for each limit, follows the advice of `stats`, and measures the gain. It needs root."""

import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.support import comparison
from bench.support.builds import BUILD, expert_bytes, running_daemon
from bench.support.comparison import spread
from bench.support.machine import MIB
from bench.support.servers import OTHER_PROMPTS, serve, time_generation
from tests.fixtures import devices

BANDWIDTH = 400_000_000
WARMING_TOKENS, TIMED_TOKENS = 16, 40


@dataclass(frozen=True)
class Drives:
    model: Path  # on the first of them
    throttle: devices.Throttle
    second: devices.LoopDisk


@dataclass(frozen=True)
class SetUp:
    arena: int
    threads: int
    is_slow: bool = False
    has_mirror: bool = False


def measure(drives: Drives, set_up: SetUp) -> tuple[float, Any]:
    """Returns the speed by llama.cpp's clock, and what `clients` says."""
    with ExitStack() as stack:
        daemon = stack.enter_context(running_daemon(BUILD, set_up.arena, wrapper=drives.throttle.wrapper))
        if set_up.has_mirror:
            daemon.ctl("mirror", drives.model, drives.second.folder)
        server = stack.enter_context(serve(drives.model, daemon, "-t", str(set_up.threads)))
        daemon.ctl("load", drives.model)
        if set_up.is_slow:
            for throttle in drives.throttle, drives.throttle.of(drives.second.device):
                stack.enter_context(throttle.limited(BANDWIDTH))
        time_generation(server, daemon, OTHER_PROMPTS[0], WARMING_TOKENS)
        speed = time_generation(server, daemon, OTHER_PROMPTS[1], TIMED_TOKENS).speed
        return speed, daemon.stats()["clients"][0]


def follow(set_up: SetUp, advice: str) -> SetUp:
    if found := re.search(r"an arena of (\d+)M", advice):
        return replace(set_up, arena=int(found[1]) * MIB)
    if found := re.search(r"-t (\d+)", advice):
        return replace(set_up, threads=int(found[1]))
    if "a second drive" in advice:
        return replace(set_up, has_mirror=True)
    sys.exit(f"bench: cannot follow this: {advice}")


def rows(drives: Drives, repeats: int) -> Iterator[list[object]]:
    size = expert_bytes(drives.model)
    for limit, set_up in {
        "disk": SetUp(size // 20, 2, is_slow=True),
        "memory": SetUp(size * 2 // 5, 2, is_slow=True),
        "compute": SetUp(size * 2, 1),
    }.items():
        speeds, errors, verdicts, gains = [], [], [], []
        for _ in range(repeats):
            speed, client = measure(drives, set_up)
            speeds.append(speed)
            errors.append(client["generation_speed"] / speed)
            verdicts.append(client["verdict"])
            gains.append(measure(drives, follow(set_up, client["verdict"]["text"]))[0] / speed)
        promised = [verdict["gain"] for verdict in verdicts]
        yield [
            limit,
            spread(speeds, ".1f"),
            spread(errors, ".2f"),
            f"{sum(verdict['limit'] == limit for verdict in verdicts)} of {repeats}",
            re.split("; | would", verdicts[0]["text"])[1],
            spread(promised, ".2f"),
            spread(gains, ".2f"),
            f"{(statistics.median(gains) - 1) / (statistics.median(promised) - 1):.0%}",
        ]


def main() -> None:
    parser = comparison.parser("verdict", __doc__, repeats=3, compares=False)
    parser.add_argument("model", type=Path, help="a trained one")
    arguments = parser.parse_args()
    with comparison.workspace() as folder, ExitStack() as stack:
        size = arguments.model.stat().st_size
        first, second = (stack.enter_context(devices.loop_disk(folder, size, number)) for number in (0, 1))
        model = Path(shutil.copy(arguments.model, first.folder))
        subprocess.run(["sync"], check=True)
        drives = Drives(model, stack.enter_context(devices.throttle(first.device)), second)
        headings = (
            "Built for",
            "Tok/s",
            "`stats`, times that",
            "Right",
            "Advice",
            "Promised",
            "Measured",
            "Share",
        )
        comparison.print_table(headings, rows(drives, arguments.repeats))
