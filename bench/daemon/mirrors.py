"""Generation on llama-server from one slow drive, and with a mirror on a second. Needs root."""

import shutil
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from bench.support import comparison
from bench.support.builds import BUILD, expert_bytes, running_daemon
from bench.support.comparison import ratio, spread
from bench.support.servers import PROMPT, Generation, serve, time_generation
from tests.fixtures import devices
from tests.fixtures.generate import Spec, generate

SPEC = Spec(layers=6, experts=32, top_k=8, embedding=1024, width=512, unguessable=True)
BANDWIDTH = 150_000_000
MIRROR_BANDWIDTHS = 0, BANDWIDTH, BANDWIDTH // 3
TOKENS = 24


def measure(model: Path, throttle: devices.Throttle, second: devices.LoopDisk, bandwidth: int) -> Generation:
    """The limits hold from the start, so that the daemon never measures the drives at another speed."""
    with (
        throttle.limited(BANDWIDTH),
        throttle.of(second.device).limited(bandwidth),
        running_daemon(BUILD, expert_bytes(model) // 10, wrapper=throttle.wrapper) as daemon,
    ):
        if bandwidth:
            daemon.ctl("mirror", model, second.folder)
        with serve(model, daemon) as server:
            return time_generation(server, daemon, PROMPT[:8], TOKENS)


def main() -> None:
    arguments = comparison.parser("mirrors", __doc__, repeats=5, compares=False).parse_args()
    runs: dict[int, list[Generation]] = defaultdict(list)
    with comparison.workspace() as folder, ExitStack() as stack:
        generated = generate(folder / "generated.gguf", SPEC)
        first, second = (
            stack.enter_context(devices.loop_disk(folder, generated.stat().st_size, number))
            for number in (0, 1)
        )
        throttle = stack.enter_context(devices.throttle(first.device))
        model = Path(shutil.copy(generated, first.folder))
        for bandwidth in comparison.in_turns(MIRROR_BANDWIDTHS, arguments.repeats):
            runs[bandwidth].append(measure(model, throttle, second, bandwidth))
    comparison.print_table(
        ["Drives, MB/s", "Tok/s", "Times one drive", "Times its bandwidth"],
        (
            [
                " + ".join(f"{each / 1e6:.0f}" for each in (BANDWIDTH, bandwidth) if each),
                spread((each.speed for each in own), ".2f"),
                ratio((each.speed for each in own), (each.speed for each in runs[0])),
                f"{1 + bandwidth / BANDWIDTH:.2f}",
            ]
            for bandwidth, own in runs.items()
        ),
    )
    if any(each.probabilities != runs[0][0].probabilities for own in runs.values() for each in own):
        sys.exit("bench: a mirror changed the probabilities")
