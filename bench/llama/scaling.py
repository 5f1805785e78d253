"""llama-bench on more and more threads, with the model in memory: expertd against stock."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from bench.support import comparison, machine
from bench.support.builds import BUILD, LLAMA, expert_bytes, running_daemon
from bench.support.comparison import paired, spread
from tests.fixtures.generate import Spec, generate

# These are a quarter of Qwen3-30B-A3B's layers.
SPEC = Spec(layers=12, experts=128, top_k=8, embedding=2048, width=768, head_type="Q6_K", vocabulary=8192)
STOCKS = {"Stock": "1", "Stock, --no-repack": "0"}
PHASES = "Generation", "Prompt"

Speeds = dict[tuple[str, int], float]


def speeds(command: list[str], env: dict[str, str] | None = None) -> Speeds:
    """By phase and number of threads."""
    result = subprocess.run([*command, "-r", "1", "-o", "json"], env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"bench: llama-bench failed:\n{result.stderr[-2000:]}")
    return {(PHASES[not run["n_gen"]], run["n_threads"]): run["avg_ts"] for run in json.loads(result.stdout)}


def measure(side: str, command: list[str], model: Path) -> Speeds:
    if side in STOCKS:
        machine.read_into_page_cache(model)
        return speeds([*command, "--repack", STOCKS[side]])
    with running_daemon(BUILD, "auto" if side == "Mapped" else 2 * expert_bytes(model)) as daemon:
        if side == "Mapped":
            machine.read_into_page_cache(model)
        else:
            daemon.ctl("load", model)
        return speeds([str(daemon.expertctl), "run", "--strict", "--", *command, "--repack", "0"], daemon.env)


def main() -> None:
    n_cores = machine.n_cores()
    doubling = sorted({n_cores, *(1 << i for i in range(n_cores.bit_length()))})
    parser = comparison.parser("scaling", __doc__, repeats=3, compares=False)
    add = parser.add_argument
    add("--model", type=Path, help="any MoE model (default: a generated one of 4 GiB)")
    add("--threads", type=int, nargs="+", default=doubling, help="(default: %(default)s)")
    add("--prompt-tokens", type=int, default=256, help="(default: %(default)s)")
    add("--tokens", type=int, default=64, help="to generate (default: %(default)s)")
    arguments = parser.parse_args()
    sides = [*STOCKS, "Mapped", "Arena"]
    runs: dict[str, list[Speeds]] = defaultdict(list)

    with comparison.workspace() as folder:
        model = arguments.model or generate(folder / "generated.gguf", SPEC)
        command = [str(LLAMA / "llama-bench"), "-m", str(model), "--no-warmup"]
        command += ["-p", str(arguments.prompt_tokens), "-n", str(arguments.tokens)]
        # The first count is there twice, since its first turn touches the memory and tries the kernels out.
        counts = sorted(arguments.threads, reverse=True)
        command += ["-t", ",".join(map(str, [counts[0], *counts]))]
        for side in comparison.in_turns(sides, arguments.repeats):
            runs[side].append(measure(side, command, model))

    def row(phase: str, n_threads: int) -> list[object]:
        got = {side: [run[phase, n_threads] for run in runs[side]] for side in sides}
        best = max((got[side] for side in STOCKS), key=sum)
        ratios = (paired(got[side], best) for side in sides[len(STOCKS) :])
        return [phase, n_threads, *(spread(got[side], ".0f") for side in sides), *ratios]

    headings = ["Tok/s", "-t", *sides, "Mapped, times the faster stock", "Arena, times it"]
    comparison.print_table(headings, (row(phase, n) for phase in PHASES for n in sorted(arguments.threads)))
