"""What a decoding client gets of a device of 100 MB/s, beside another client's long prompt. Needs root."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from bench.support import comparison
from bench.support.builds import every_expert_once, running_daemon
from bench.support.comparison import spread
from bench.support.machine import MIB
from tests.fixtures import devices
from tests.support.protocol import Connection

ARENA = 128 * MIB
BANDWIDTH = 100_000_000
# Bytes a second that the decoder asks for. The first run finds what the device really gives.
DEMANDS = (0, BANDWIDTH // 5, 2 * BANDWIDTH // 5, BANDWIDTH)
WARMING_SECONDS, TIMED_SECONDS = 0.5, 4
PARTS = 3


@dataclass(frozen=True)
class Client:
    """Its file outlasts a run at the device's full speed, so it never asks for a slice twice."""

    name: str
    layers: int
    experts: int
    size: int
    top_k: int
    n_tokens: int

    def flags(self, folder: Path) -> list[object]:
        return [
            folder / self.name,
            "--layout",
            f"{self.layers},{self.experts},{PARTS},{self.size}",
            "--unchecked",
        ]

    def script(self) -> list[str]:
        return every_expert_once(self.layers, self.experts, self.top_k, self.n_tokens)


PROMPT = Client("prompt", layers=3, experts=8, size=8 * MIB, top_k=8, n_tokens=512)
DECODER = Client("decoder", layers=10, experts=64, size=300 << 10, top_k=2, n_tokens=1)


@dataclass(frozen=True)
class Sample:
    seconds: float
    prompt_bytes: int
    decoder_bytes: int


@dataclass(frozen=True)
class Outcome:
    prompt_rate: float
    decoder_rate: float
    longest_gap: float  # in which the decoder got nothing


def sample(watcher: Connection, start: float) -> Sample:
    read = {Path(model.name).name: model.counters.bytes_read for model in watcher.stats().models}
    return Sample(time.monotonic() - start, read.get(PROMPT.name, 0), read.get(DECODER.name, 0))


def summarize(samples: list[Sample]) -> Outcome:
    first, last = samples[0], samples[-1]
    gains = [new.seconds for old, new in itertools.pairwise(samples) if new.decoder_bytes > old.decoder_bytes]
    return Outcome(
        (last.prompt_bytes - first.prompt_bytes) / (last.seconds - first.seconds),
        (last.decoder_bytes - first.decoder_bytes) / (last.seconds - first.seconds),
        max(end - start for start, end in itertools.pairwise([first.seconds, *gains, last.seconds])),
    )


def measure(build: Path, folder: Path, throttle: devices.Throttle, demand: int) -> Outcome:
    """The decoder's steps fall due by the clock. It takes one at a time, and catches up if it can.

    The clients are under the limit too, or one that gave up on the daemon would escape it."""
    steps, step_bytes = DECODER.script(), DECODER.top_k * PARTS * DECODER.size
    with (
        running_daemon(build, ARENA, "--preload", "no", wrapper=throttle.wrapper) as daemon,
        Connection(daemon) as watcher,
        daemon.client(*PROMPT.flags(folder), wrapper=throttle.wrapper) as prompt,
        daemon.client(*DECODER.flags(folder), wrapper=throttle.wrapper) as decoder,
        throttle.limited(BANDWIDTH),
    ):
        assert prompt.stdin
        assert decoder.stdin
        prompt.stdin.writelines(PROMPT.script())
        start, n_sent = time.monotonic(), 0
        samples = [sample(watcher, start)]
        while samples[-1].seconds < WARMING_SECONDS + TIMED_SECONDS:
            n_due = int(samples[-1].seconds * demand / step_bytes)
            decoder.stdin.writelines(steps[n_sent:n_due])
            n_sent = n_due
            time.sleep(0.01)
            samples.append(sample(watcher, start))
    return summarize([each for each in samples if each.seconds >= WARMING_SECONDS])


def cells(outcomes: list[Outcome], alone: list[Outcome], demand: int) -> list[str]:
    prompt = spread((outcome.prompt_rate / 1e6 for outcome in outcomes), ".1f")
    if not demand:
        return ["nothing", "-", prompt, "-", "-"]
    return [
        f"{demand / 1e6:.0f}",
        spread((outcome.decoder_rate / 1e6 for outcome in outcomes), ".1f"),
        prompt,
        spread((a.decoder_rate / b.prompt_rate for a, b in zip(outcomes, alone, strict=True)), ".0%"),
        f"{max(outcome.longest_gap for outcome in outcomes):.2f}",
    ]


def main() -> None:
    arguments = comparison.parser("fairness", __doc__, repeats=2).parse_args()
    builds, outcomes = comparison.builds(arguments), defaultdict(list)
    sizes = {each.name: each.layers * each.experts * PARTS * each.size + 1 for each in (PROMPT, DECODER)}
    with (
        comparison.workspace() as folder,
        devices.loop_disk(folder, sum(sizes.values())) as disk,
        devices.throttle(disk.device) as throttle,
    ):
        for name, size in sizes.items():
            devices.write_random(disk.folder / name, size)
        for name, demand in comparison.in_turns(itertools.product(builds, DEMANDS), arguments.repeats):
            outcomes[name, demand].append(measure(builds[name], disk.folder, throttle, demand))
    comparison.print_table(
        ["Build", "Decoder asks, MB/s", "Gets", "Prompt gets", "Decoder's share", "Longest gap, s"],
        ([name, *cells(runs, outcomes[name, 0], demand)] for (name, demand), runs in outcomes.items()),
    )
