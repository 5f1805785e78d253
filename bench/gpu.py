"""Stock llama.cpp against expertd on a GPU: first the logits, and then the speed of a long prompt."""

import argparse
import filecmp
import os
import subprocess
import sys
from pathlib import Path

from bench import comparison, report
from bench.builds import BUILD, running_daemon
from bench.runs import Contender, RunFailed, Workload, measure
from tests.fixtures.generate import Spec, generate

FLAGS = ("--no-repack", "-ngl", "99", "--cpu-moe")


def parse_arguments() -> argparse.Namespace:
    parser = comparison.parser("gpu", __doc__, repeats=3, compares=False)
    add = parser.add_argument
    add("programs", type=Path, help="the folder with a GPU build's llama-results and llama-completion")
    add("--model", type=Path, help="any MoE model in one file (default: a generated one of 11 GiB)")
    add("--prompt-tokens", type=int, default=2048, help="about so many (default: %(default)s)")
    add("--limit-mib", type=int, help="the memory limit (default: a fifth of the model)")
    return parser.parse_args()


def make_prompt(n_tokens: int) -> str:
    """Letters and digits alternate, so that a trained tokenizer does not join them either."""
    return "".join(str(i * i // 3 % 10) if i % 2 else chr(97 + i * i // 7 % 26) for i in range(n_tokens))


def has_stocks_logits(command: list[object], model: Path, folder: Path) -> bool:
    """The arena is a tenth of the model."""
    stock, paged = folder / "stock.logits", folder / "paged.logits"
    words = [str(word) for word in command]
    if (result := subprocess.run([*words, "-o", stock], capture_output=True, text=True)).returncode:
        sys.exit(f"bench: stock failed:\n{result.stderr[-2000:]}")
    with running_daemon(BUILD, model.stat().st_size // 10) as daemon:
        daemon.ctl("run", "--strict", "--", *words, "-o", paged)
        if not daemon.stats()["bytes_uploaded"]:
            sys.exit("bench: nothing was uploaded; does this build have a GPU?")
    return filecmp.cmp(stock, paged, shallow=False)


def compare_logits(programs: Path, model: Path, folder: Path) -> bool:
    cache = model.stat().st_size // 8 >> 20
    cases: dict[str, list[object]] = {
        "A prompt": ["-p", make_prompt(128)],
        "Decoding with --moe-cache-mib": ["-p", make_prompt(24), "-ub", 1, "--moe-cache-mib", cache],
    }
    results = []
    for name, flags in cases.items():
        command = [programs / "llama-results", "-m", model, "-c", 512, *FLAGS, *flags]
        results.append(has_stocks_logits(command, model, folder))
        print(f"{name}: the logits {'are identical' if results[-1] else 'DIFFER'}", flush=True)
    return all(results)


def compare_speed(arguments: argparse.Namespace, model: Path) -> list[report.Row]:
    n_tokens = arguments.prompt_tokens
    work = Workload(model, (make_prompt(n_tokens),), 16, 2 * n_tokens + 256, os.cpu_count() or 1)
    command = (
        str(arguments.programs / "llama-completion"),
        *FLAGS,
        "-ub",
        str(n_tokens),
        "-b",
        str(n_tokens),
    )
    limit = arguments.limit_mib << 20 if arguments.limit_mib else model.stat().st_size // 5
    rows = [report.Row(each, name) for each in (None, limit) for name in ("stock", "expertd")]
    for row in comparison.in_turns(rows, arguments.repeats):
        try:
            row.runs.append(
                measure(
                    Contender(row.name, command, row.name != "stock"), work, row.limit, cached=not row.limit
                ).figures
            )
        except RunFailed as error:
            row.error = str(error)
            print(f"{row.name} failed: {error}", file=sys.stderr)
    return rows


def main() -> None:
    arguments = parse_arguments()
    with comparison.workspace() as folder:
        spec = Spec(layers=48, experts=128, top_k=8, embedding=2048, width=512, context=65536)
        model = arguments.model or generate(folder / "generated.gguf", spec)
        is_identical = compare_logits(arguments.programs, model, folder)
        rows = compare_speed(arguments, model)
    print(f"\n{model.name}\n\n{report.table(rows)}")
    if not is_identical or any(row.error for row in rows if row.name != "stock"):
        sys.exit("bench: expertd failed, or its logits were not stock's")


if __name__ == "__main__":
    main()
