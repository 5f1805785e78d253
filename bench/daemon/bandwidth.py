"""The daemon's rate of reading beside the disk's own, with small slices and with large ones."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.support import comparison, machine
from bench.support.builds import Daemon, every_expert_once, running_daemon
from bench.support.comparison import spread
from bench.support.machine import MIB
from bench.support.replay import PARTS, write_experts
from tests.support.protocol import Connection

ARENA = 2304 * MIB
TOP_K = 8


@dataclass(frozen=True)
class Layout:
    layers: int
    experts: int
    size: int


# Each has about 2 GiB. Slices do not begin or end with a page, and real ones do not either.
LAYOUTS = {"0.3 MiB": Layout(18, 128, 314_560), "15 MiB": Layout(3, 16, 15 * MIB + 32)}


def disk_bandwidths(model: Path, layout: Layout) -> list[float]:
    """With reads of 1 MiB, and with none larger than a slice. No one depth suits every disk."""
    sizes = (MIB, min(MIB, layout.size // 4096 * 4096))
    return [max(machine.disk_bandwidth(model, 0.25, depth, size) for depth in (8, 32)) for size in sizes]


def time_load(daemon: Daemon, model: Path, layout: Layout) -> float:
    """The clock stops at the last slice, since expertctl itself may notice a tenth of a second later."""
    n_bytes, start = layout.layers * layout.experts * PARTS * layout.size, time.monotonic()
    with Connection(daemon) as watcher, ThreadPoolExecutor() as pool:
        command = pool.submit(daemon.ctl, "load", model)
        while not command.done() and watcher.stats().resident_bytes < n_bytes:
            time.sleep(0.005)
        seconds = time.monotonic() - start
        command.result()
    return seconds


def time_demand(daemon: Daemon, model: Path, *scripts: list[str]) -> float:
    """Each script has a client of its own."""
    start = time.monotonic()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda script: daemon.perform("".join(script), model, "--unchecked"), scripts))
    return time.monotonic() - start


def measure(build: Path, model: Path, layout: Layout) -> Iterator[tuple[str, float, list[float]]]:
    """Gives each way of reading with its rate, and the mean of the disk's just before and just after."""
    prompt = every_expert_once(layout.layers, layout.experts, layout.experts, n_tokens=512)
    decoding = every_expert_once(layout.layers, layout.experts, TOP_K)
    half = len(decoding) // 2
    # The arena must keep its memory after `evict`.
    with running_daemon(build, ARENA, "--preload", "no", "--arena-min", str(ARENA)) as daemon:
        ways: dict[str, Callable[[], float]] = {
            "`load`, into a new arena": lambda: time_load(daemon, model, layout),
            "`load`": lambda: time_load(daemon, model, layout),
            "demand, a prompt": lambda: time_demand(daemon, model, prompt),
            "demand, decoding": lambda: time_demand(daemon, model, decoding),
            "demand, two decoding": lambda: time_demand(daemon, model, decoding[:half], decoding[half:]),
        }
        after = disk_bandwidths(model, layout)
        for way, time_reads in ways.items():
            bytes_before = daemon.stats()["bytes_read"]
            seconds = time_reads()
            rate = (daemon.stats()["bytes_read"] - bytes_before) / seconds
            daemon.ctl("evict", model)
            before, after = after, disk_bandwidths(model, layout)
            yield way, rate, [(a + b) / 2 for a, b in zip(before, after, strict=True)]


def main() -> None:
    arguments = comparison.parser("bandwidth", __doc__, repeats=3).parse_args()
    builds, rates = comparison.builds(arguments), defaultdict(list)
    with comparison.workspace() as folder:
        models = {
            slices: write_experts(folder / f"{each.size}.gguf", each.layers, each.experts, each.size)
            for slices, each in LAYOUTS.items()
        }
        for model in models.values():
            machine.drop_from_page_cache(model)
        for slices, name in comparison.in_turns(itertools.product(LAYOUTS, builds), arguments.repeats):
            for way, rate, disk in measure(builds[name], models[slices], LAYOUTS[slices]):
                rates[name, slices, way].append((rate, *disk))
    comparison.print_table(
        ["Build", "Slices", "Reads", "Daemon GB/s", "Disk GB/s", "Share of the disk's", "At this size"],
        (
            [
                *key,
                spread((rate / 1e9 for rate, _, _ in runs), ".2f"),
                spread((disk / 1e9 for _, disk, _ in runs), ".2f"),
                spread((rate / disk for rate, disk, _ in runs), ".0%"),
                spread((rate / disk for rate, _, disk in runs), ".0%"),
            ]
            for key, runs in rates.items()
        ),
    )
