"""Stock llama.cpp against expertd on a GPU: first the logits, and then the speed."""

import argparse
import filecmp
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench import comparison, machine, report
from bench.builds import BUILD, running_daemon
from bench.runs import Contender, RunFailed, Workload, measure
from bench.scaling import SPEC
from tests.fixtures import traces
from tests.fixtures.generate import generate, replay_prompt

FLAGS = ("--no-repack", "-ngl", "99", "--cpu-moe")
BATCH = 2048
TOKENS = 128
# Under a limit, stock may take a second for each.
STARVED_TOKENS = 8
SPREAD_TOKENS = 1024


def parse_arguments() -> argparse.Namespace:
    parser = comparison.parser("gpu", __doc__, repeats=3, compares=False)
    add = parser.add_argument
    add("programs", type=Path, help="the folder with a GPU build's llama-results and llama-completion")
    add("--model", type=Path, help="any MoE model in one file (default: a generated one of 4 GiB)")
    add("--prompt-tokens", type=int, default=3 * BATCH, help="about so many (default: %(default)s)")
    add("--limit-mib", type=int, help="the memory limit (default: a third of the model; 0 for no such runs)")
    return parser.parse_args()


def generate_replay(path: Path, n_tokens: int) -> tuple[Path, str]:
    """Also returns a prompt that uses nearly every expert, as a long one does. Generation is more skewed."""
    shape = SPEC.layers, SPEC.experts, SPEC.top_k
    trace, spread = traces.synthetic(TOKENS, *shape), traces.spread(SPREAD_TOKENS, *shape)
    whole = replace(trace, choices=np.concatenate([trace.choices, spread.choices]))
    prompt = "".join(replay_prompt(TOKENS + i % SPREAD_TOKENS, 1) for i in range(n_tokens - 1))
    return generate(path, replace(SPEC, head_type="F32"), whole), prompt + replay_prompt(0, 1)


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


def compare_speed(arguments: argparse.Namespace, model: Path, prompt: str) -> list[report.Row]:
    """Without mmap, stock keeps the experts in memory that the GPU reads by itself, which is its fastest."""
    work = Workload(model, (prompt,), TOKENS, arguments.prompt_tokens + BATCH)
    command = (str(arguments.programs / "llama-completion"), *FLAGS, "-ub", str(BATCH), "-b", str(BATCH))
    limit = model.stat().st_size // 3 if arguments.limit_mib is None else arguments.limit_mib << 20
    stock, paged = Contender("stock", command), Contender("expertd", command, paged=True)
    pinned = Contender("stock, --load-mode none", (*command, "--load-mode", "none"))
    plan = [(report.Row(None, each.name), each, work) for each in (stock, pinned, paged)]
    if limit:
        plan.append((report.Row(limit, stock.name), stock, replace(work, n_tokens=STARVED_TOKENS)))
        plan.append((report.Row(limit, paged.name), paged, work))
    # A driver may take half a minute to compile its shaders, and then keeps them.
    measure(pinned, work, None)
    for row, contender, own_work in comparison.in_turns(plan, arguments.repeats):
        try:
            row.runs.append(measure(contender, own_work, row.limit, cached=not row.limit).figures)
            print(report.table([replace(row, runs=row.runs[-1:])]).splitlines()[-1], file=sys.stderr)
        except RunFailed as error:
            row.error = str(error)
            print(f"{row.name} failed: {error}", file=sys.stderr)
    return [row for row, _, _ in plan]


def main() -> None:
    arguments = parse_arguments()
    with comparison.workspace() as folder:
        model, prompt = arguments.model, make_prompt(arguments.prompt_tokens)
        if not model:
            model, prompt = generate_replay(folder / "generated.gguf", arguments.prompt_tokens)
        is_identical = compare_logits(arguments.programs, model, folder)
        rows = compare_speed(arguments, model, prompt)
    print(f"\n{model.name}; {machine.describe()}\n\n{report.table(rows)}")
    if not is_identical or any(row.error for row in rows if row.name == "expertd"):
        sys.exit("bench: expertd failed, or its logits were not stock's")


if __name__ == "__main__":
    main()
