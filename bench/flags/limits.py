"""A llama-server in little memory: whether it lasts many conversations, and whether tuning gets it killed."""

import itertools
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bench.support import comparison
from bench.support.desktop import desktop
from bench.support.machine import MIB, bytes_read
from bench.support.servers import Server, serve_on

LIMITS = 500, 700, 900, 1400, 2000
CONTEXTS: tuple[list[str], ...] = ["-c", "4096"], ["-c", "8192"], ["-c", "16384"], []
N_CONVERSATIONS, LENGTH = 100, 1000
SETTLING_SECONDS = 5


def converse(server: Server, seed: int, n_tokens: int) -> None:
    server.complete(random.Random(seed).choices(range(100, 10000), k=n_tokens), 16)


def last_a_day(model: Path, options: list[str]) -> list[object]:
    """The README's command, in 900 MiB."""
    reads: list[int] = []
    sizes: list[int] = []
    with (
        desktop(model, 900 * MIB) as machine,
        suppress(OSError),
        serve_on(machine, options, "-c", 8192) as server,
    ):
        flags = server.added_flags()
        # The arena is cut ahead of a program that grows, and rises again once that has stopped.
        time.sleep(SETTLING_SECONDS)
        sizes.append(machine.stats()["arena_bytes"] // MIB)
        for seed in range(N_CONVERSATIONS):
            before = bytes_read()
            converse(server, seed, LENGTH)
            reads.append(bytes_read() - before)
            sizes.append(machine.stats()["arena_bytes"] // MIB)
        assert not machine.cgroup.oom_kills(), "the daemon was killed"
    growth = f"{sum(reads[-10:]) / sum(reads[:10]):.2f}" if len(reads) >= 20 else "-"
    return [flags, len(reads), sizes[0], sizes[-1], growth]


def survives(model: Path, limit: int, context: list[str], options: list[str]) -> str:
    """Two prompts fill the largest batch and then the cache."""
    with desktop(model, limit * MIB) as machine:
        flags = ""
        with suppress(OSError), serve_on(machine, options, *context) as server:
            for seed in range(2):
                converse(server, seed, 4000)
            flags = server.added_flags()
        return "Killed" if machine.cgroup.oom_kills() else f"Runs: {flags}" if flags else "Failed"


def sweep(model: Path) -> Iterator[list[object]]:
    for limit, context in itertools.product(LIMITS, CONTEXTS):
        outcomes = (survives(model, limit, context, options) for options in ([], ["--no-tune"]))
        yield [limit, " ".join(context) or "Default", *outcomes]


def main() -> None:
    parser = comparison.parser("limits", __doc__, repeats=1, compares=False)
    parser.add_argument("model", type=Path, help="one of about 800 MiB")
    arguments = parser.parse_args()
    with comparison.workspace():
        comparison.print_table(
            [
                "Flags added",
                "Conversations served",
                "Arena's first size, MiB",
                "Last",
                "Last ten's reads over first ten's",
            ],
            (
                last_a_day(arguments.model, options)
                for options in comparison.in_turns([[], ["--no-tune"]], arguments.repeats)
            ),
        )
        comparison.print_table(["Limit, MiB", "Context", "expertd", "--no-tune"], sweep(arguments.model))
