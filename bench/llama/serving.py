"""`expertctl bench` on an arena of a fifth of the experts, and what each read costs the daemon."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from bench.support import comparison
from bench.support.builds import expert_bytes, running_daemon
from bench.support.comparison import paired, spread
from bench.support.machine import GIB
from bench.support.servers import SERVER


def measure(build: Path, model: Path, n_tokens: int) -> dict[str, Any]:
    """Two servers of one build can differ by a tenth, so each run has a new server and a new daemon."""
    with running_daemon(build, expert_bytes(model) // 5) as daemon:
        options = "--stock", "--json", "--server", SERVER, "--tokens", n_tokens
        result = json.loads(daemon.ctl("bench", model, *options))
        if not result["same_logits"]:
            sys.exit(f"bench: the logits of {build} are not stock's")
        cost = daemon.processor_time().total() / 1000 / daemon.stats()["reads"]
    # The first request has filled the arena.
    return {"cost": cost, **result["expertd"]["requests"][-1]}


def main() -> None:
    parser = comparison.parser("serving", __doc__, repeats=7)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=256, help="to generate (default: %(default)s)")
    arguments = parser.parse_args()
    builds, runs = comparison.builds(arguments), defaultdict(list)
    for name in comparison.in_turns(builds, arguments.repeats):
        runs[name].append(measure(builds[name], arguments.model, arguments.tokens))

    def row(name: str) -> list[str]:
        cells = [name]
        for key, unit in ("prompt_speed", 1), ("generation_speed", 1), ("bytes_read", GIB), ("cost", 1):
            own, this = ([run[key] / unit for run in runs[each]] for each in (name, "this"))
            cells += [spread(own, ".1f"), "-" if name == "this" else paired(this, own)]
        return cells

    figures = "Prompt tok/s", "Generation tok/s", "Read GiB", "Daemon's us a read"
    headings = [heading for figure in figures for heading in (figure, "This, times that")]
    comparison.print_table(["Build", *headings], map(row, builds))
