"""Measures every figure of docs/performance.md, in one or two hours. It needs root, and 24 GiB of memory.

It writes each table, the headline's runs and their plot to one folder."""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from bench.support import cases, comparison, machine
from bench.support.cases import EXPERTD, UNREPACKED, Case, Runs
from bench.support.machine import GIB
from bench.support.runs import Contender
from bench.support.workloads import ReplayModel, prose_workload, replay_model

PHASES = {"generation_speed": "Generation", "prompt_speed": "Prompt"}


def headline(generated: ReplayModel, trained: Path, peer: Path) -> list[Case]:
    """Each baseline runs with every set of flags that may be its best in that case."""

    def stock(flags: str = "") -> Contender:
        return Contender("stock", tuple(flags.split()))

    def ik(flags: str) -> Contender:
        return Contender("ik_llama.cpp", tuple(flags.split()), (str(peer),))

    paging = EXPERTD, UNREPACKED, ik("--defer-experts")
    fitting = EXPERTD, stock(), UNREPACKED, ik("-rtr"), ik("-ub 2048")
    fewer = f"-t {max(machine.n_cores() - 1, 1)}"
    crowded = EXPERTD, stock(), stock(fewer), ik(f"-rtr {fewer}"), ik(f"-ub 2048 {fewer}")
    # A mapped file this large may be dropped from the page cache, and then be read while it is timed.
    copied = EXPERTD, stock("--load-mode none"), ik("-rtr")
    replay, short = generated.workload(32, 256), prose_workload(trained, 512, 256)
    return [
        Case("Generated, in 2.4 GiB", replay, paging, int(2.4 * GIB)),
        Case("Generated, in 8 GiB", replay, paging, 8 * GIB),
        Case("Generated, fits", replay, copied),
        Case("Trained, fits", short, fitting),
        Case("Trained, 8,000 tokens", prose_workload(trained, 8000, 128), fitting),
        Case("Trained, busy core", replace(short, n_tokens=64), crowded, busy_loops=1),
    ]


def others(generated: Path, arguments: argparse.Namespace) -> list[list[object]]:
    trained = arguments.q4_k_m
    return [
        ["day", trained, "--limit", "8G"],
        ["batches", "--keep", generated, "--tokens", 2000],
        ["lookahead", trained, "--cases", "20%"],
        ["mirrors", "--repeats", 3],
        ["pinning", arguments.traces[0]],
        ["memory", "survival", "--keep", generated, "--case", "3 GiB", "--repeats", 6],
        ["prediction", arguments.f16, *arguments.traces[1:]],
        ["verdict", trained, "--repeats", 1],
        ["kernels", "--ggml", "debian", "native", "--rows", 1, 64, "--repeats", 3],
        ["attention", "--ggml", "debian", "native", "--positions", 4096, "--repeats", 3],
        ["mx", "--repeats", 3, "--layouts", "native"],
    ]


def best_speeds(runs: Runs, key: str) -> dict[str, float]:
    """For each program, the highest median of any of its sets of flags."""
    best: dict[str, float] = {}
    for contender, own in runs.items():
        best[contender.name] = max(best.get(contender.name, 0), statistics.median(run[key] for run in own))
    return best


def plot(results: dict[str, Runs], path: Path) -> None:
    """The speeds differ a hundredfold between the cases, so each has a scale of its own."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    for row, (key, phase) in zip(figure.subplots(len(PHASES), len(results)), PHASES.items(), strict=True):
        row[0].set_ylabel(f"{phase}, tokens/s")
        for axes, (title, runs) in zip(row, results.items(), strict=True):
            for place, (name, speed) in enumerate(best_speeds(runs, key).items()):
                axes.bar_label(axes.bar(place, speed, label=name), fmt="%.0f" if speed >= 10 else "%.1f")
            axes.set(xticks=[], yticks=[], ylim=(0, axes.get_ylim()[1] * 1.1))
            axes.set_title(title, fontsize=9)
            axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def measure_headline(all_cases: list[Case], repeats: int, folder: Path) -> None:
    results = {case.title: cases.run(case, repeats) for case in all_cases}
    plain = {title: {each.label: own for each, own in runs.items()} for title, runs in results.items()}
    (folder / "headline.json").write_text(json.dumps({"version": 2, "cases": plain}) + "\n")
    plot(results, folder / "headline.png")


def main() -> None:
    parser = comparison.parser("figures", __doc__, repeats=3, compares=False)
    add = parser.add_argument
    add("q4_k_m", type=Path, help="the trained model as Q4_K_M")
    add("f16", type=Path, help="the same as F16")
    add("ik", type=Path, help="the llama-cli of ik_llama.cpp")
    add("traces", type=Path, nargs="+", help="of real models: one for pins, and others for predictions")
    add("--out", type=Path, default=Path("docs/figures"), help="(default: %(default)s)")
    arguments = parser.parse_args()
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (
        comparison.workspace() as folder,
        (arguments.out / "tables.txt").open("w", buffering=1) as tables,
        redirect_stdout(tables),
    ):
        generated = replay_model(folder / "generated.gguf")
        disk = machine.disk_bandwidth(generated.path) / 1e9
        print(f"Commit {commit}; {machine.describe()}; a disk of {disk:.1f} GB/s")
        all_cases = headline(generated, arguments.q4_k_m, arguments.ik)
        measure_headline(all_cases, arguments.repeats, arguments.out)
        for command in others(generated.path, arguments):
            print("\nscripts/bench", *(word.name if isinstance(word, Path) else word for word in command))
            subprocess.run([sys.executable, "-m", "bench", *map(str, command)], stdout=tables, check=True)
