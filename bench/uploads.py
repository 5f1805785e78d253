"""The rate at which experts stream from the disk to a GPU that computes nothing, beside the disk's own."""

import subprocess
from collections import defaultdict
from pathlib import Path

from bench import comparison, machine
from bench.bandwidth import Layout, disk_bandwidths
from bench.builds import BUILD, running, running_daemon
from bench.comparison import spread
from bench.machine import MIB
from tests.fixtures.generate import Spec, generate
from tests.fixtures.gpu import uploader

# Each has about 3 GiB of experts, and the arena is a tenth of that.
Q8_0 = (("Q8_0",) * 3,)
SPECS = {
    "1.1 MiB": Spec(layers=8, experts=128, embedding=2048, width=512, types=Q8_0),
    "8.5 MiB": Spec(layers=4, experts=32, embedding=2048, width=4096, types=Q8_0),
}
ARENA = 320 * MIB


def measure(model: Path, spec: Spec) -> tuple[float, float, float]:
    """Gives the rate of reading, the disk's around it, and the bytes read for each one uploaded."""
    layout = Layout(spec.layers, spec.experts, MIB)
    with running_daemon(BUILD, ARENA) as daemon:
        command = [daemon.expertctl, "run", "--strict", "--", *uploader(BUILD, "stream", model)]
        with running(command, env=daemon.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
            assert host.stdin
            assert host.stdout
            # The first pass commits the arena's memory and the GPU's.
            for _ in range(2):
                disk, bytes_before = disk_bandwidths(model, layout)[0], daemon.stats()["bytes_read"]
                print(file=host.stdin, flush=True)
                _, n_bytes, seconds = host.stdout.readline().split()
            bytes_read = daemon.stats()["bytes_read"] - bytes_before
            host.communicate()
    disk = (disk + disk_bandwidths(model, layout)[0]) / 2
    return bytes_read / float(seconds), disk, bytes_read / int(n_bytes)


def main() -> None:
    arguments = comparison.parser("uploads", __doc__, repeats=5, compares=False).parse_args()
    runs = defaultdict(list)
    with comparison.workspace() as folder:
        models = {name: generate(folder / f"{spec.width}.gguf", spec) for name, spec in SPECS.items()}
        for model in models.values():
            machine.drop_from_page_cache(model)
        for name in comparison.in_turns(SPECS, arguments.repeats):
            runs[name].append(measure(models[name], SPECS[name]))
    comparison.print_table(
        ["Slices", "Streamed GB/s", "Disk GB/s", "Share of the disk's", "Read for each byte uploaded"],
        (
            [
                name,
                spread((rate / 1e9 for rate, _, _ in own), ".2f"),
                spread((disk / 1e9 for _, disk, _ in own), ".2f"),
                spread((rate / disk for rate, disk, _ in own), ".0%"),
                spread((ratio for _, _, ratio in own), ".2f"),
            ]
            for name, own in runs.items()
        ),
    )


if __name__ == "__main__":
    main()
