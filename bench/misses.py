"""The processor time of a real daemon for each miss, with 1,000 and with 100,000 slices resident.

The model is the same for both, and routing is uniform. Its file is one hole, so the figure is the daemon's
own work and its system calls, without a drive's."""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from bench.builds import BUILD, running_daemon
from bench.replay import PARTS, Replay
from tests.fixtures import traces

SIZES = (1_000, 100_000)
LAYERS, EXPERTS, TOP_K = 520, 256, 8
# Enough to fill the larger arena and turn it over.
WARMING_TOKENS, TIMED_TOKENS = 20, 16


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def microseconds_per_miss(trace: traces.Trace, n_resident: int) -> float:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        replay = Replay(Path(folder), trace)
        with (
            running_daemon(BUILD, n_resident * replay.read_per_expert // PARTS) as daemon,
            daemon.client(*replay.common) as client,
        ):

            def perform(tokens: slice) -> tuple[float, int]:
                """Returns while the client is still at work, a pipe's length behind."""
                assert client.stdin
                client.stdin.write(replay.script(trace.part(tokens)))
                client.stdin.flush()
                stats = daemon.stats()
                assert stats["evictions"] > 0
                return processor_seconds(daemon.process.pid), stats["misses"]

            start, end = perform(slice(WARMING_TOKENS)), perform(slice(WARMING_TOKENS, None))
    return 1e6 * (end[0] - start[0]) / (end[1] - start[1])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench misses", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    trace = traces.synthetic(WARMING_TOKENS + TIMED_TOKENS, LAYERS, EXPERTS, TOP_K, skew=0)
    rounds = [[microseconds_per_miss(trace, size) for size in SIZES] for _ in range(repeats)]
    medians = [statistics.median(costs) for costs in zip(*rounds, strict=True)]
    for size, median, costs in zip(SIZES, medians, zip(*rounds, strict=True), strict=True):
        print(f"{size:,} slices: {median:.1f} us a miss ({min(costs):.1f}-{max(costs):.1f})")
    print(f"ratio {medians[1] / medians[0]:.2f}\nOf that, in the cache alone:", flush=True)
    subprocess.run([BUILD / "tests/miss_cost"], check=True)


if __name__ == "__main__":
    main()
