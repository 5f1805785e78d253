"""Generation on llama-server with router lookahead and without. The case `slow` needs root."""

import itertools
import shutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.support import comparison
from bench.support.builds import BUILD, expert_bytes, running_daemon
from bench.support.comparison import ratio, spread
from bench.support.servers import OTHER_PROMPTS, Generation, serve, time_generation
from tests.fixtures import devices
from tests.fixtures.generate import Spec, generate

UNGUESSABLE = Spec(layers=24, experts=32, top_k=8, embedding=1024, width=512, unguessable=True)
SLOW_BANDWIDTH = 300_000_000
CASES = "20%", "50%", "resident", "slow", "unguessable"


@dataclass(frozen=True)
class Case:
    model: Path
    share: float  # of the experts, that the arena holds
    n_tokens: int
    wrapper: Sequence[str] = ()


def prepare(name: str, model: Path, n_tokens: int, folder: Path, stack: ExitStack) -> Case:
    if name == "unguessable":
        return Case(generate(folder / "unguessable.gguf", UNGUESSABLE), 0.2, n_tokens)
    if name != "slow":
        return Case(model, {"20%": 0.2, "50%": 0.5, "resident": 1.2}[name], n_tokens)
    disk = stack.enter_context(devices.loop_disk(folder, model.stat().st_size))
    throttle = stack.enter_context(devices.throttle(disk.device))
    stack.enter_context(throttle.limited(SLOW_BANDWIDTH))
    return Case(Path(shutil.copy(model, disk.folder)), 0.2, n_tokens // 4, throttle.wrapper)


def measure(case: Case, build: Path, setting: str, prompt: str) -> Generation:
    with running_daemon(build, int(expert_bytes(case.model) * case.share), wrapper=case.wrapper) as daemon:
        if case.share > 1:
            daemon.ctl("load", case.model)
        wrapper = "env", f"EXPERTD_LOOKAHEAD={setting}"
        with serve(case.model, daemon, wrapper=wrapper) as server:
            return time_generation(server, daemon, prompt, case.n_tokens)


def cells(runs: list[Generation], on: list[Generation]) -> list[str]:
    def total(which: list[Generation], key: str) -> int:
        return sum(each.counts.get(key, 0) for each in which)

    return [
        spread((each.speed for each in runs), ".1f"),
        "-" if runs is on else ratio((each.speed for each in on), (each.speed for each in runs)),
        f"{total(runs, 'bytes_read') / len(runs) / 2**30:.2f}",
        "-" if runs is on else ratio([total(on, "bytes_read")], [total(runs, "bytes_read")]),
        f"{total(runs, 'stall_ns') / len(runs) / 1e9:.2f}",
        f"{total(runs, 'guesses_used') / total(runs, 'guesses'):.0%}" if total(runs, "guesses") else "-",
    ]


def main() -> None:
    parser = comparison.parser("lookahead", __doc__, repeats=len(OTHER_PROMPTS))
    parser.add_argument("model", type=Path, help="a trained one")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=str(CASES))
    parser.add_argument("--tokens", type=int, default=96, help="to generate (default: %(default)s)")
    parser.add_argument("--prompt", help="instead of the five that lookahead is judged on")
    arguments = parser.parse_args()
    sides = {"on": (BUILD, "1"), "off": (BUILD, "0")}
    sides |= {"other": (arguments.against, "1")} if arguments.against else {}
    prompts = [arguments.prompt] if arguments.prompt else OTHER_PROMPTS
    runs: dict[tuple[str, str], list[Generation]] = defaultdict(list)

    for name in arguments.cases:
        with comparison.workspace() as folder, ExitStack() as stack:
            case = prepare(name, arguments.model, arguments.tokens, folder, stack)
            next_prompt = {side: itertools.cycle(prompts) for side in sides}
            for side in comparison.in_turns(sides, arguments.repeats):
                runs[name, side].append(measure(case, *sides[side], next(next_prompt[side])))
    headings = "Tok/s", "On, times this", "Read GiB", "On, times this", "Stalled s", "Guesses used"
    comparison.print_table(
        ["Case", "Lookahead", *headings],
        ([name, side, *cells(own, runs[name, "on"])] for (name, side), own in runs.items()),
    )
    for (name, _), own in runs.items():
        if [each.probabilities for each in own] != [each.probabilities for each in runs[name, "off"]]:
            sys.exit(f"bench: the probabilities differ in the case {name}")
