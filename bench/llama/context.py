"""A model in memory with ever longer contexts: `expertctl run` with no flags, against stock and any peers."""

import argparse
import bisect
import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from bench.llama import serving
from bench.support import comparison, machine
from bench.support.builds import BUILD, running_daemon
from bench.support.comparison import paired, spread
from bench.support.runs import COMPLETION, Contender, Figures, RunFailed, Workload, measure

TEXT = Path(__file__).resolve().parents[2] / "docs/architecture.md"
MOST_CHARACTERS_PER_TOKEN = 8


def parse_arguments() -> argparse.Namespace:
    parser = comparison.parser("context", __doc__, repeats=3, compares=False)
    add = parser.add_argument
    add("model", type=Path)
    add("--lengths", type=int, nargs="+", default=[560, 3750], help="in tokens (default: %(default)s)")
    add("--tokens", type=int, default=96, help="to generate (default: %(default)s)")
    add("--peer", action="append", default=[], metavar="NAME=COMMAND", help="another llama-completion")
    add("--server", action="store_true", help="compare llama-server too")
    add("--busy", action="store_true", help="beside a busy loop, against each fixed -t in place of stock")
    return parser.parse_args()


def prose(model: Path, n_tokens: int) -> str:
    """The start of one of the manual's pages, repeated if it is too short."""
    text = TEXT.read_text("ascii", errors="ignore")
    text *= MOST_CHARACTERS_PER_TOKEN * n_tokens // len(text) + 1
    command = [str(Path(COMPLETION).with_name("llama-tokenize")), "-m", str(model), "--stdin", "--ids"]

    def count(length: int) -> int:
        ids = subprocess.run(command, input=text[:length], capture_output=True, text=True, check=True).stdout
        return len(json.loads(ids))

    return text[: bisect.bisect_left(range(MOST_CHARACTERS_PER_TOKEN * n_tokens), n_tokens, lo=1, key=count)]


def time_server(is_paged: bool, work: Workload, folder: Path) -> Figures:
    request = serving.REQUEST | {"prompt": work.prompts[0], "n_predict": work.n_tokens, "n_probs": 0}
    address = folder / "server.sock"
    address.unlink(missing_ok=True)
    with (
        running_daemon(BUILD, "auto") as daemon,
        serving.server(address, work.model, daemon if is_paged else None, usual=("-c", str(work.context))),
    ):
        timings = serving.ask(address, "/completion", request)["timings"]
    return {"prompt_speed": timings["prompt_per_second"], "generation_speed": timings["predicted_per_second"]}


def main() -> None:
    arguments = parse_arguments()
    cores = len(os.sched_getaffinity(0))
    ours = Contender("expertd", (COMPLETION,), paged=True)
    peers = [
        Contender(name, tuple(shlex.split(words)))
        for name, _, words in (p.partition("=") for p in arguments.peer)
    ]
    servers = [Contender("expertd, llama-server", (), paged=True), Contender("stock, llama-server", ())]
    fixed = [
        Contender(
            f"expertd, fixed -t {n}", ("env", "EXPERTD_THREADS=fixed", COMPLETION, "-t", str(n)), paged=True
        )
        for n in range(max(cores - 2, 1), cores + 1)
    ]
    others = fixed if arguments.busy else [Contender("stock", (COMPLETION,))]
    tables = [[ours, *others, *peers], servers if arguments.server else []]
    runs: dict[tuple[int, str], list[Figures]] = defaultdict(list)

    with comparison.workspace() as folder, machine.busy_loops(arguments.busy):
        for length in arguments.lengths:
            work = Workload(
                arguments.model, (prose(arguments.model, length),), arguments.tokens, length + 512
            )
            for side in comparison.in_turns([*tables[0], *tables[1]], arguments.repeats):
                try:
                    figures = (
                        time_server(side.paged, work, folder)
                        if side in servers
                        else measure(side, work, None, cached=True).figures
                    )
                except RunFailed as error:
                    sys.exit(f"bench: {side.name} failed: {error}")
                runs[length, side.name].append(figures)

    def row(length: int, side: Contender, first: Contender) -> list[object]:
        cells: list[object] = [length, side.name]
        for key in "prompt_speed", "generation_speed":
            own, expertds = ([run[key] for run in runs[length, each.name]] for each in (side, first))
            cells += [spread(own, ".1f"), "-" if side is first else paired(expertds, own)]
        return cells

    comparison.print_table(
        [
            "Context",
            "Run",
            "Prompt tok/s",
            "expertd's, times that",
            "Generation tok/s",
            "expertd's, times that",
        ],
        (row(length, side, sides[0]) for length in arguments.lengths for sides in tables for side in sides),
    )
