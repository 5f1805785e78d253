"""The processor time of a real daemon for each miss, with 1,000 and with 100,000 slices resident.

The model is the same for both, and routing is uniform. Its file is one hole, so the figure is the daemon's
own work and its system calls, without a drive's."""

import subprocess
from collections import defaultdict
from pathlib import Path

from bench.support import comparison
from bench.support.builds import BUILD, running_daemon
from bench.support.comparison import paired, spread
from bench.support.replay import PARTS, Replay
from tests.fixtures import traces

SIZES = (1_000, 100_000)
LAYERS, EXPERTS, TOP_K = 520, 256, 8
# Enough to fill the larger arena and turn it over.
WARMING_TOKENS, TIMED_TOKENS = 20, 16


def microseconds_per_miss(build: Path, trace: traces.Trace, n_resident: int) -> float:
    with comparison.workspace() as folder:
        replay = Replay(folder, trace)
        with (
            running_daemon(build, n_resident * replay.read_per_expert // PARTS) as daemon,
            daemon.client(*replay.common) as client,
        ):

            def perform(tokens: slice) -> tuple[int, int]:
                """Returns while the client is still at work, a pipe's length behind."""
                assert client.stdin
                client.stdin.write(replay.script(trace.part(tokens)))
                client.stdin.flush()
                stats = daemon.stats()
                assert stats["evictions"] > 0
                return daemon.processor_time().total(), stats["misses"]

            start, end = perform(slice(WARMING_TOKENS)), perform(slice(WARMING_TOKENS, None))
    return (end[0] - start[0]) / 1000 / (end[1] - start[1])


def main() -> None:
    arguments = comparison.parser("misses", __doc__, repeats=3).parse_args()
    builds, costs = comparison.builds(arguments), defaultdict(list)
    trace = traces.synthetic(WARMING_TOKENS + TIMED_TOKENS, LAYERS, EXPERTS, TOP_K, skew=0)
    for size, name in comparison.in_turns(
        ((size, name) for size in SIZES for name in builds), arguments.repeats
    ):
        costs[size, name].append(microseconds_per_miss(builds[name], trace, size))
    comparison.print_table(
        ["Slices", "Build", "us a miss", "This, times that"],
        (
            [f"{n:,}", name, spread(each, ".1f"), paired(costs[n, "this"], each)]
            for (n, name), each in costs.items()
        ),
    )
    print("\nOf that, in the cache alone:", flush=True)
    subprocess.run([BUILD / "tests/miss_cost"], check=True)
