"""A client's time on a healthy disk: alone, and beside a client whose device does not answer. Needs root."""

import itertools
import math
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from bench.support import comparison
from bench.support.builds import Daemon, every_expert_once, running_daemon
from bench.support.comparison import spread
from bench.support.machine import MIB
from tests.fixtures import devices
from tests.support.protocol import Connection, frame, request

ARENA = 128 * MIB
LAYERS, EXPERTS, PARTS, SIZE, TOP_K = 18, 128, 3, 300 << 10, 8
STALLED_SLICES, STALLED_SIZE = 4, 8 * MIB
TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Neighbour:
    weights: Path
    stall: Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Outcome:
    seconds: float  # infinite if the client did not finish
    private_reads: int
    stats_seconds: list[float]  # of each `expertctl stats`; infinite if it got no answer


@contextmanager
def stalled(daemon: Daemon, neighbour: Neighbour) -> Iterator[None]:
    """The neighbour speaks the protocol by hand, since the library would give up on the daemon and leave."""
    with Connection(daemon) as peer:
        peer.open(neighbour.weights, n_experts=STALLED_SLICES, size=STALLED_SIZE)
        with neighbour.stall():
            peer.send(request(range(STALLED_SLICES)) + frame(progress={"wait": True}))
            time.sleep(0.3)
            yield
            if any(generation % 2 for generation, _ in peer.directory()):
                raise SystemExit(f"bench: the reads of {neighbour.weights} did not stall")


def time_stats(daemon: Daemon, finished: threading.Event) -> list[float]:
    seconds: list[float] = []
    while not seconds or not finished.wait(0.1):
        start = time.monotonic()
        answered = daemon.answers()
        seconds.append(time.monotonic() - start if answered else math.inf)
    return seconds


def measure(build: Path, weights: Path, neighbour: Neighbour | None, wrapper: Sequence[str]) -> Outcome:
    script, finished = "".join(every_expert_once(LAYERS, EXPERTS, TOP_K)), threading.Event()
    flags = "--layout", f"{LAYERS},{EXPERTS},{PARTS},{SIZE}", "--unchecked"
    with (
        running_daemon(build, ARENA, "--preload", "no", wrapper=wrapper) as daemon,
        stalled(daemon, neighbour) if neighbour else nullcontext(),
        ThreadPoolExecutor() as pool,
    ):
        stats, start = pool.submit(time_stats, daemon, finished), time.monotonic()
        try:
            private_reads = daemon.perform(script, weights, *flags, timeout=TIMEOUT_SECONDS)["private_reads"]
            seconds = time.monotonic() - start
        except subprocess.TimeoutExpired:
            private_reads, seconds = 0, math.inf
        finally:
            finished.set()
        return Outcome(seconds, private_reads, stats.result())


def cells(outcomes: list[Outcome], alone: list[Outcome]) -> list[str]:
    n_unfinished = sum(math.isinf(outcome.seconds) for outcome in outcomes)
    stats = [seconds for outcome in outcomes for seconds in outcome.stats_seconds]
    answered = [seconds for seconds in stats if math.isfinite(seconds)]
    answers = [f"{len(answered)} of {len(stats)}", f"{max(answered) * 1000:.0f}" if answered else "-"]
    if n_unfinished:
        return [f"over {TIMEOUT_SECONDS} in {n_unfinished} of {len(outcomes)} runs", "-", "-", *answers]
    return [
        spread((outcome.seconds for outcome in outcomes), ".2f"),
        spread((a.seconds / b.seconds for a, b in zip(outcomes, alone, strict=True)), ".2f"),
        str(sum(outcome.private_reads for outcome in outcomes)),
        *answers,
    ]


def main() -> None:
    arguments = comparison.parser("isolation", __doc__, repeats=5).parse_args()
    builds, outcomes = comparison.builds(arguments), defaultdict(list)
    with comparison.workspace() as folder, ExitStack() as stack:
        size = STALLED_SLICES * STALLED_SIZE
        loop = stack.enter_context(devices.loop_disk(folder, size))
        throttle = stack.enter_context(devices.throttle(loop.device))
        fuse = stack.enter_context(devices.fuse_disk(folder, size))
        neighbours = {
            "nothing": None,
            "a device at 1 kB/s": Neighbour(
                devices.write_random(loop.folder / "weights", size), lambda: throttle.limited(1000)
            ),
            "a stopped FUSE server": Neighbour(
                devices.write_random(fuse.folder / "weights", size), fuse.stopped
            ),
        }
        weights = devices.write_random(folder / "weights", LAYERS * EXPERTS * PARTS * SIZE + 1)
        # The first reads of a new file can be slower, so this run does not count.
        measure(builds["this"], weights, None, throttle.wrapper)
        for name, beside in comparison.in_turns(itertools.product(builds, neighbours), arguments.repeats):
            outcomes[name, beside].append(
                measure(builds[name], weights, neighbours[beside], throttle.wrapper)
            )
    comparison.print_table(
        ["Build", "Beside", "Seconds", "Times alone", "Private reads", "`stats` answered", "Slowest, ms"],
        (
            [name, beside, *cells(runs, outcomes[name, "nothing"])]
            for (name, beside), runs in outcomes.items()
        ),
    )
