"""llama-server beside busy loops and under a quota: expertd's choice of threads, against each fixed one."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.support import comparison, machine
from bench.support.builds import BUILD, expert_bytes, running_daemon
from bench.support.comparison import paired, spread
from bench.support.servers import PROMPT, REQUEST, Server, serve
from tests.fixtures.cgroups import processor_limit

CONDITIONS = {"Idle": 0, "One busy loop": 1, "Two busy loops": 2, "A quota of one core": 0}
# The speed after the loops have ended is taken from this token on.
RECOVERY_TOKENS = 50
# A side that has stalled has shown that long before its last token.
LONGEST_MS = 6000


@dataclass(frozen=True)
class Side:
    name: str
    share: float  # of the experts, that the arena has room for; 0 for stock
    threads: int | None = None  # fixed; None for the default


@contextmanager
def start(side: Side, model: Path, wrapper: Sequence[str]) -> Iterator[Server]:
    flags = ["-t", str(side.threads)] if side.threads else []
    fixed = ["env", "EXPERTD_THREADS=fixed"] if side.threads else []
    daemon = None
    with ExitStack() as stack:
        if side.share:
            size = int(expert_bytes(model) * side.share)
            daemon = stack.enter_context(running_daemon(BUILD, size, wrapper=wrapper))
            daemon.ctl("load", model)
        yield stack.enter_context(serve(model, daemon, *flags, wrapper=[*wrapper, *fixed]))


def speeds(server: Server, prompt: str, n_tokens: int) -> tuple[float, float]:
    """Of the prompt and of generation. llama-server keeps its time limit at the end of a line, so the tokens
    come in several requests."""
    request = REQUEST | {"prompt": prompt, "n_probs": 0, "n_predict": 1}
    answer = server.ask("/completion", request)
    prompt_speed, done, ms = answer["timings"]["prompt_per_second"], 0, 0.0
    while done < n_tokens and ms < LONGEST_MS:
        request |= {"prompt": request["prompt"] + answer["content"], "cache_prompt": True}
        request["n_predict"] = min(max(2 * done, 4), n_tokens - done)
        answer = server.ask("/completion", request)
        done += answer["timings"]["predicted_n"]
        ms += 1000 * answer["timings"]["predicted_n"] / answer["timings"]["predicted_per_second"]
    return prompt_speed, 1000 * done / ms


def recovery(server: Server) -> float:
    """The speed soon after two busy loops have ended, over the speed before they began."""

    def generate() -> float:
        request = REQUEST | {"n_probs": 0, "n_predict": RECOVERY_TOKENS, "cache_prompt": True}
        return float(server.ask("/completion", request)["timings"]["predicted_per_second"])

    generate()
    before = generate()
    with machine.busy_loops(2):
        generate()
    generate()
    return generate() / before


def main() -> None:
    parser = comparison.parser("threads", __doc__, repeats=3, compares=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=160, help="to generate (default: %(default)s)")
    parser.add_argument("--prompt", default=PROMPT, help="(default: a short one)")
    arguments = parser.parse_args()
    n_cores = machine.n_cores()
    counts = sorted({1, max(n_cores // 2, 1), max(n_cores - 2, 1), max(n_cores - 1, 1), n_cores})
    half, whole = Side("Half, default", 0.5), Side("All, default", 1.1)
    fixed = [Side(f"Half, -t {n}", 0.5, n) for n in counts]
    sides = [half, *fixed, whole, Side("Stock", 0)]
    runs: dict[tuple[str, Side], list[tuple[float, float]]] = defaultdict(list)
    recoveries: dict[Side, list[float]] = defaultdict(list)

    with comparison.workspace():
        machine.read_into_page_cache(arguments.model)
        for side in comparison.in_turns(sides, arguments.repeats):
            with processor_limit() as cgroup, start(side, arguments.model, cgroup.wrap()) as server:
                server.ask("/completion", REQUEST | {"n_predict": 8})
                for condition, n_loops in CONDITIONS.items():
                    cgroup.set_cores(1 if "quota" in condition else None)
                    with machine.busy_loops(n_loops):
                        runs[condition, side].append(speeds(server, arguments.prompt, arguments.tokens))
                cgroup.set_cores(None)
                if side in (half, whole):
                    recoveries[side].append(recovery(server))

    def row(condition: str, phase: int) -> list[str]:
        got = {side: [run[phase] for run in runs[condition, side]] for side in sides}
        best = max(fixed, key=lambda side: statistics.median(got[side]))
        ratios = paired(got[half], got[best]), paired(got[whole], got[sides[-1]])
        return [("Prompt", "Generation")[phase], condition, *(spread(got[s], ".1f") for s in sides), *ratios]

    headings = ["Tok/s", "Beside", *(side.name for side in sides), "Half, times best", "All, times stock"]
    comparison.print_table(headings, (row(condition, phase) for phase in (1, 0) for condition in CONDITIONS))
    for side, ratios in recoveries.items():
        print(f"{side.name}: {spread(ratios, '.2f')} of its idle speed, {RECOVERY_TOKENS} tokens later")
