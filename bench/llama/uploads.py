"""The rate at which experts stream from the disk to a GPU that computes nothing, beside the disk's own."""

import subprocess
from collections import defaultdict
from pathlib import Path

from bench.support import comparison, machine
from bench.support.builds import BUILD, running, running_daemon
from bench.support.comparison import spread
from bench.support.machine import MIB
from tests.fixtures.generate import Spec, generate
from tests.fixtures.gpu import uploader

# Each has about 3 GiB of experts, and the arena is a tenth of that.
Q8_0 = (("Q8_0",) * 3,)
SPECS = {
    "1.1 MiB": Spec(layers=8, experts=128, embedding=2048, width=512, types=Q8_0),
    "8.5 MiB": Spec(layers=4, experts=32, embedding=2048, width=4096, types=Q8_0),
}
ARENA = 320 * MIB


def disk_bandwidths(model: Path) -> list[float]:
    """Into as much memory as the arena's, and into a few buffers, which stay in the processor's cache."""
    return [
        max(machine.disk_bandwidth(model, 0.25, depth, span=span) for depth in (8, 32)) for span in (ARENA, 0)
    ]


def measure(model: Path) -> list[float]:
    """Gives the rate of reading, the bytes read for each one uploaded, and the disk's rates around then."""
    with running_daemon(BUILD, ARENA) as daemon:
        command = [daemon.expertctl, "run", "--strict", "--", *uploader(BUILD, "stream", model)]
        with running(command, env=daemon.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
            assert host.stdin
            assert host.stdout
            # The first pass commits the arena's memory and the GPU's.
            for _ in range(2):
                before, bytes_before = disk_bandwidths(model), daemon.stats()["bytes_read"]
                print(file=host.stdin, flush=True)
                _, n_bytes, seconds = host.stdout.readline().split()
            bytes_read = daemon.stats()["bytes_read"] - bytes_before
            host.communicate()
    disk = [(a + b) / 2 for a, b in zip(before, disk_bandwidths(model), strict=True)]
    return [bytes_read / float(seconds), bytes_read / int(n_bytes), *disk]


def main() -> None:
    arguments = comparison.parser("uploads", __doc__, repeats=5, compares=False).parse_args()
    runs = defaultdict(list)
    with comparison.workspace() as folder:
        models = {name: generate(folder / f"{spec.width}.gguf", spec) for name, spec in SPECS.items()}
        for model in models.values():
            machine.drop_from_page_cache(model)
        for name in comparison.in_turns(SPECS, arguments.repeats):
            runs[name].append(measure(models[name]))
    comparison.print_table(
        ["Slices", "Read / uploaded", "Streamed GB/s", "Disk GB/s", "Share", "Share, few buffers"],
        (
            [
                name,
                spread((ratio for _, ratio, _, _ in own), ".2f"),
                spread((rate / 1e9 for rate, _, _, _ in own), ".2f"),
                spread((disk / 1e9 for _, _, disk, _ in own), ".2f"),
                spread((rate / disk for rate, _, disk, _ in own), ".0%"),
                spread((rate / disk for rate, _, _, disk in own), ".0%"),
            ]
            for name, own in runs.items()
        ),
    )
