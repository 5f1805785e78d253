"""The live policy beside pins from a profile. The first half of a trace makes the profile; the figures are
the slices that a new daemon misses in the second half, after it has had time to warm."""

import argparse
import tempfile
from pathlib import Path

from bench.support.builds import BUILD, Daemon, running_daemon
from bench.support.replay import Replay
from tests.fixtures import traces


def misses(trace: traces.Trace, share: float, profiled: bool, pinned_share: float) -> int:
    half = len(trace.choices) // 2
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        replay = Replay(Path(folder), trace)
        model = replay.as_gguf()

        def perform(daemon: Daemon, tokens: slice) -> int:
            return int(daemon.perform(replay.script(trace.part(tokens)), model, "--unchecked")["misses"])

        with running_daemon(BUILD, replay.arena(share)) as daemon:
            perform(daemon, slice(half))
            daemon.ctl("profile", "save", model, f"{folder}/profile")
        with running_daemon(BUILD, replay.arena(share)) as daemon:
            if profiled:
                daemon.ctl("profile", "load", model, f"{folder}/profile")
            if pinned_share:
                # These slices fill half of their blocks.
                daemon.ctl("pin", model, "--size", f"{50 * pinned_share}%")
            return perform(daemon, slice(half, None))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench pinning", description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    print("| Trace | Arena | Cold | Warmed | 25% pinned | 85% pinned |\n" + "|---" * 6 + "|")
    for path in parser.parse_args().traces:
        trace = traces.read(path)
        for share in 0.05, 0.1, 0.25, 0.5:
            live = misses(trace, share, False, 0)
            others = (f"{misses(trace, share, True, pinned) / live:.2f}x" for pinned in (0, 0.25, 0.85))
            print(
                f"| {path.name.split('.trace')[0]} | {share:.0%} | {live} | {' | '.join(others)} |",
                flush=True,
            )
