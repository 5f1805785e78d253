"""The command as a user types it, with memory to spare: stock, and with `expertctl run` in front."""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from bench.support import comparison
from bench.support.comparison import paired, spread
from bench.support.machine import MIB
from bench.support.runs import COMPLETION, Contender, Figures, RunFailed, Workload, measure

PROMPT = Path("/usr/share/common-licenses/GPL-3").read_text()[:2400]
# A run on a cached file may still read this share of it, for its programs and libraries.
STRAY_READS = 0.05
MOST_TRIES = 5


def run(side: Contender, work: Workload, cached: bool) -> Figures:
    """Some machines drop page cache by themselves. A baseline that had to read again is no baseline."""
    for _ in range(MOST_TRIES):
        try:
            figures = measure(side, work, None, cached).figures
        except RunFailed as error:
            sys.exit(f"bench: {side.name} failed: {error}")
        if side.paged or not cached or figures["bytes_read"] < STRAY_READS * work.model.stat().st_size:
            return figures
    sys.exit("bench: the model does not stay in the page cache")


def main() -> None:
    parser = comparison.parser("default", __doc__, repeats=5)
    parser.add_argument("model", type=Path)
    parser.add_argument("--dense", action="store_true", help="the model has no experts to load")
    parser.add_argument("--tokens", type=int, default=256, help="to generate (default: %(default)s)")
    parser.add_argument("--context", type=int, help="(default: llama.cpp's)")
    arguments = parser.parse_args()
    work = Workload(arguments.model, (PROMPT,), arguments.tokens, arguments.context)
    paged = Contender("expertd", (COMPLETION,), paged=True, strict=not arguments.dense)
    sides = [Contender("stock", (COMPLETION,)), paged]
    if arguments.against:
        sides.append(replace(paged, name="other build", build=arguments.against))
    cases = [(cached, side) for cached in (True, False) for side in sides]
    if not arguments.dense:
        cases.insert(2, (True, replace(paged, name="expertd, arena loaded", loaded=True)))

    runs: dict[tuple[bool, str], list[Figures]] = defaultdict(list)
    for cached, side in comparison.in_turns(cases, arguments.repeats):
        runs[cached, side.name].append(run(side, work, cached))

    def row(cached: bool, name: str) -> list[str]:
        cells = ["Cached" if cached else "Cold", name]
        for key in "prompt_speed", "generation_speed", "whole_seconds":
            own, expertds = ([one[key] for one in runs[cached, each]] for each in (name, "expertd"))
            cells += [spread(own, ".1f"), "-" if name == "expertd" else paired(expertds, own)]
        sizes = ([one[key] / MIB for one in runs[cached, name]] for key in ("bytes_read", "peak_bytes"))
        return cells + [spread(each, ".0f") for each in sizes]

    figures = [cell for name in ("Prompt tok/s", "Generation tok/s", "Whole, s") for cell in (name, "Ratio")]
    comparison.print_table(["File", "Run", *figures, "Read MiB", "Peak MiB"], (row(*case) for case in runs))
    print("\nA ratio is of the row expertd to the row that it stands in.")
