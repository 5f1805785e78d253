"""The most processor time that one turn of the daemon's event loop takes, on the largest inputs.

tests/hosts/faults.c times the turns from outside, so a build need not report them itself."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from bench.support import comparison
from bench.support.builds import BUILD, running_daemon
from bench.support.comparison import spread
from bench.support.machine import MIB
from tests.support.protocol import MOST_EXPERTS, MOST_SLICES, Connection, frame, sparse_file

SIZE = 64 << 10  # so that the largest group has 4 GiB
N_STEPS = 2000

# A scenario names each of its inputs once it has given it to the daemon.
Scenario = Callable[[Connection, Path], Iterator[str]]


def accepted(answer: Any) -> Any:
    if answer.HasField("refusal"):
        raise SystemExit(f"bench: the daemon refused: {answer.refusal.cause}")
    return answer


def largest_catalog(peer: Connection, weights: Path) -> Iterator[str]:
    accepted(peer.open_large(weights, MOST_SLICES, n_parts=16))
    yield f"Open a catalog of {MOST_SLICES:,} slices"
    peer.send(frame(close_model={}))
    yield "Close it"


def small_steps(peer: Connection, weights: Path) -> Iterator[str]:
    accepted(peer.open_large(weights, MOST_EXPERTS))
    yield f"Open a group of {MOST_EXPERTS:,} experts"
    steps = [{"experts": [expert], "parts": [0]} for expert in range(N_STEPS)]
    peer.send(b"".join(frame(step=step) for step in steps))
    yield f"Send {N_STEPS:,} steps of one expert at once"
    for step in steps:
        peer.send(frame(step=step | {"request": True}))
        while accepted(peer.ask(progress={"wait": True})).ready.pending:
            pass
    yield "Request each of them, with evictions"


def many_pins(peer: Connection, weights: Path) -> Iterator[str]:
    model = accepted(peer.open_large(weights, MOST_EXPERTS, size=SIZE)).model_opened.model
    accepted(peer.ask(pin={"model": model, "experts": range(MOST_EXPERTS)}))
    yield f"Pin 4 GiB in {MOST_EXPERTS:,} slices"
    first = min(enumerate(peer.directory()), key=lambda entry: entry[1][1])[0]
    accepted(peer.ask(pin={"model": model, "experts": [first], "remove": True}))
    yield "Unpin the first in the arena"
    accepted(peer.ask(pin={"model": model, "experts": range(0, MOST_EXPERTS, 2), "remove": True}))
    yield "Unpin every other one"
    accepted(peer.ask(resize={"arena_bytes": 2560 * MIB}))
    yield "Shrink from 5 to 2.5 GiB"
    accepted(peer.ask(pin={"model": model, "remove": True}))
    yield "Unpin the rest"
    accepted(peer.ask(resize={"arena_bytes": 64 * MIB}))
    yield "Shrink to 64 MiB"


ARENAS: dict[Scenario, int] = {largest_catalog: 64 * MIB, small_steps: 8 * MIB, many_pins: 5120 * MIB}


def logged_turns(log: TextIO) -> list[float]:
    """The milliseconds of each turn since the last call."""
    return [int(found) / 1000 for found in re.findall(r"messages in (\d+) us", log.read())]


def turns_until_idle(peer: Connection, log: TextIO) -> list[float]:
    """Work may go on after the answer. A turn is logged as it ends, so two answers flush one under way."""
    peer.settle()
    turns = logged_turns(log)
    while True:
        time.sleep(0.2)
        meanwhile = logged_turns(log)
        turns += meanwhile
        if sum(meanwhile) < 2:
            break
    peer.stats()
    peer.stats()
    return turns + logged_turns(log)


def measure(build: Path, scenario: Scenario, weights: Path) -> Iterator[tuple[str, list[float]]]:
    """Gives each input with the turns that it caused."""
    wrapper = "env", f"LD_PRELOAD={BUILD}/tests/libfaults.so", "FAULTS=turns"
    with (
        running_daemon(build, ARENAS[scenario], "--preload", "no", wrapper=wrapper) as daemon,
        Connection(daemon) as peer,
        daemon.log.open() as log,
    ):
        log.read()
        for name in scenario(peer, weights):
            yield name, turns_until_idle(peer, log)


def main() -> None:
    arguments = comparison.parser("turns", __doc__, repeats=1).parse_args()
    builds = comparison.builds(arguments)
    results: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    with comparison.workspace() as folder:
        weights = sparse_file(folder / "weights", MOST_SLICES * 4096)
        for scenario, name in comparison.in_turns(itertools.product(ARENAS, builds), arguments.repeats):
            for given, turns in measure(builds[name], scenario, weights):
                results[given][name].append(turns)
    comparison.print_table(
        ["Input", "Build", "Longest turn, ms", "All turns, ms"],
        (
            [given, name, spread(map(max, runs[name]), ".1f"), spread(map(sum, runs[name]), ".0f")]
            for given, runs in results.items()
            for name in builds
        ),
    )
