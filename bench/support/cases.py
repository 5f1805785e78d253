"""A case is one piece of work in one setting, which several contenders do in turns."""

import argparse
import shlex
import sys
from collections import defaultdict
from dataclasses import dataclass, replace

from bench.support import comparison, machine
from bench.support.comparison import paired, spread
from bench.support.machine import GIB
from bench.support.runs import Contender, Figures, Workload, measure

EXPERTD = Contender("expertd", options=())
# This is the llama.cpp whose logits expertd gives. It also gets the flags that expertd adds.
UNREPACKED = Contender("stock", ("--no-repack",))

Runs = dict[Contender, list[Figures]]


@dataclass(frozen=True)
class Case:
    title: str
    work: Workload
    contenders: tuple[Contender, ...]  # expertd is the first
    limit: int | None = None
    busy_loops: int = 0


def add_contenders(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stock", action="append", default=[], metavar="FLAGS", help="also run stock with these")
    add("--run", action="append", default=[], metavar="OPTIONS", help="also `expertctl run` with these")
    add("--peer", action="append", default=[], metavar="NAME=COMMAND", help="another llama-completion")


def contenders(arguments: argparse.Namespace, *usual: Contender) -> tuple[Contender, ...]:
    """With --against, the two builds run alone, but for those that the options name."""
    peers = (peer.partition("=") for peer in arguments.peer)
    return (
        EXPERTD,
        *([replace(EXPERTD, name="other build", build=arguments.against)] if arguments.against else usual),
        *(Contender("stock", tuple(shlex.split(flags))) for flags in arguments.stock),
        *(replace(EXPERTD, options=tuple(shlex.split(options))) for options in arguments.run),
        *(Contender(name, program=tuple(shlex.split(command))) for name, _, command in peers),
    )


def run(case: Case, repeats: int) -> Runs:
    """Prints the results too. Runs that should have the same logits must print the same text."""
    runs: Runs = {contender: [] for contender in case.contenders}
    texts: dict[tuple[str, ...], set[str]] = defaultdict(set)  # by the added flags
    added: tuple[str, ...] = ()
    with machine.busy_loops(case.busy_loops):
        for contender in comparison.in_turns(runs, repeats):
            more = added if contender == UNREPACKED else ()
            try:
                outcome = measure(replace(contender, flags=contender.flags + more), case.work, case.limit)
            except OSError as error:
                sys.exit(f"bench: {contender.label} failed: {error}")
            runs[contender].append(outcome.figures)
            added = outcome.added_flags if contender == EXPERTD else added
            if contender.options is not None or contender == UNREPACKED:
                texts[more + outcome.added_flags].add(outcome.text)
    _print(case, runs)
    if any(len(each) > 1 for each in texts.values()):
        sys.exit("bench: the runs did not all print the same text")
    return runs


def _print(case: Case, runs: Runs) -> None:
    ours = runs[case.contenders[0]]

    def cells(own: list[Figures]) -> list[str]:
        def column(key: str, unit: float, form: str) -> str:
            return spread((each[key] / unit for each in own), form) if key in own[0] else "-"

        def ratio(key: str) -> str:
            return "-" if own is ours else paired((each[key] for each in ours), (each[key] for each in own))

        speeds = [[column(key, 1, ".1f"), ratio(key)] for key in ("prompt_speed", "generation_speed")]
        sizes = [column(key, GIB, ".2f") for key in ("bytes_read", "peak_bytes")]
        times = [column(key, 1, ".1f") for key in ("stall_seconds", "seconds")]
        return [*speeds[0], *speeds[1], *sizes, column("hit_rate", 1, ".0%"), *times]

    speeds = "Prompt tok/s", "expertd's, times that", "Generation tok/s", "expertd's, times that"
    comparison.print_table(
        [case.title, *speeds, "Read GiB", "Peak GiB", "Hits", "Stalled s", "Whole run s"],
        ([contender.label, *cells(own)] for contender, own in runs.items()),
    )
