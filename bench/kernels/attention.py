"""expertd's attention beside ggml's, on generated caches. The bits are compared at every turn."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from bench.kernels.kernels import BUILDS, program_on
from bench.support import comparison

# A head's size, the groups, and the heads in each.
SHAPES = {"Qwen3": (128, 4, 8), "granite": (64, 8, 2)}
PROMPT_TOKENS = 512


def measure(program: list[str | Path], *arguments: object) -> str:
    result = subprocess.run([*program, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    turns = [json.loads(line) for line in result.stdout.splitlines()]
    ours, theirs = ([turn[who] for turn in turns] for who in ("expertd", "ggml"))
    return f"{1000 * median(ours):.4g} ms, {comparison.paired(theirs, ours)}"


def main() -> None:
    parser = comparison.parser("attention", __doc__, repeats=5, compares=False)
    add = parser.add_argument
    add("--ggml", choices=BUILDS, nargs="+", default=BUILDS, help="avx2 limits both sides")
    add("--shape", choices=SHAPES, default="Qwen3", help="(default: %(default)s)")
    add("--cache", choices=["f16", "q8_0"], default="f16", help="(default: %(default)s)")
    add("--positions", type=int, nargs="+", default=[4096, 32768], help="(default: %(default)s)")
    arguments = parser.parse_args()
    cases = [(positions, tokens) for tokens in (1, PROMPT_TOKENS) for positions in arguments.positions]
    with comparison.workspace() as folder:
        programs = {ggml: program_on(ggml, "attention_speed", folder) for ggml in arguments.ggml}
        comparison.print_table(
            ["Positions", "Tokens", *(f"Against {ggml}" for ggml in programs)],
            (
                [
                    *case,
                    *(
                        measure(program, arguments.repeats, *SHAPES[arguments.shape], *case, arguments.cache)
                        for program in programs.values()
                    ),
                ]
                for case in cases
            ),
        )
