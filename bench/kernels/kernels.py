"""expertd's expert kernels beside ggml's, on generated weights, with the memory's bandwidth as the limit."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

from bench.support import comparison
from bench.support.builds import BUILD, LLAMA

TOP = Path(__file__).resolve().parents[2]
FORMS = Path(os.environ.get("EXPERTD_DEPS", TOP / ".deps")) / "forms"
BUILDS = ["debian", "native", "avx2"]
SOURCES = ["client/llama/compute/rounds.c", "tests/kernels/live_ggml.c"]
MANY_ROWS = [16, 32, 64, 128]

Turns = dict[str, dict[int, list[dict[str, float]]]]


def link_with(form: str, source: str, folder: Path, *libraries_needed: str) -> Path:
    """Returns a program on one of the builds of ggml that scripts/get-forms makes."""
    subprocess.run([TOP / "scripts/get-forms", form], check=True)
    libraries = FORMS / form / "bin"
    sources = [TOP / name for name in (source, *SOURCES)]
    flags = ["-O2", "-D_GNU_SOURCE", f"-I{TOP}", f"-I{FORMS}/source/vendor/llama.cpp/ggml/include"]
    flags += ["-Wl,--start-group", *map(str, (BUILD / "client/kernels").glob("*.a")), "-Wl,--end-group"]
    flags += map(str, (BUILD / "base").glob("*.a"))
    flags += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lggml", "-lggml-base", "-lm", *libraries_needed]
    subprocess.run(["cc", *sources, *flags, "-o", folder / form], check=True)
    return folder / form


def program_on(ggml: str, name: str, folder: Path) -> list[str | Path]:
    """One of the programs in bench/, and its argument that names ggml's backend."""
    if ggml != "debian":
        return [link_with(f"ggml-{ggml}", f"bench/kernels/{name}.c", folder), "-"]
    flags = Path("/proc/cpuinfo").read_text().split()
    variant = "icelake" if "avx512vbmi" in flags else "cascadelake" if "avx512_vnni" in flags else "haswell"
    return [BUILD / "tests" / name, LLAMA / f"libggml-cpu-{variant}.so"]


def command_for(ggml: str, folder: Path) -> list[str | Path]:
    return [*program_on(ggml, "kernel_speed", folder), "avx2" if ggml == "avx2" else "best"]


def measure(command: list[str | Path], repeats: int, rows: list[int], types: list[str]) -> Turns:
    result = subprocess.run(
        [*command, str(repeats), ",".join(map(str, rows)), *types], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    turns: Turns = defaultdict(lambda: defaultdict(list))
    for turn in map(json.loads, result.stdout.splitlines()):
        turns[turn["type"]][turn["rows"]].append(turn)
    return turns


def rate(turns: list[dict[str, float]], work: str, who: str = "expertd") -> float:
    return median(turn[work] / turn[who] for turn in turns) / 1e9


def ratio(turns: list[dict[str, float]]) -> float:
    return rate(turns, "ops") / rate(turns, "ops", "ggml")


def cells(turns: list[dict[str, float]]) -> str:
    if turns[0]["rows"] > 1:
        return f"{rate(turns, 'ops'):.0f} GOPS, {ratio(turns):.2f}x"
    share = rate(turns, "bytes") * 1e9 / median(turn["bandwidth"] for turn in turns)
    return f"{rate(turns, 'bytes'):.1f} GB/s, {share:.0%}, {ratio(turns):.2f}x"


def table(turns: Turns, rows: list[int]) -> Iterator[list[str]]:
    for name, by_rows in turns.items():
        yield [name, *(cells(by_rows[n]) for n in rows), f"{by_rows[rows[0]][0]['trial'] * 1000:.0f} ms"]
    yield [
        "Geometric mean",
        *(f"{geometric_mean(ratio(each[n]) for each in turns.values()):.2f}x" for n in rows),
        "",
    ]


def main() -> None:
    parser = comparison.parser("kernels", __doc__, repeats=9, compares=False)
    parser.add_argument("--ggml", choices=BUILDS, nargs="+", default=BUILDS, help="avx2 limits both sides")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, *MANY_ROWS], help="for each expert")
    parser.add_argument("--types", nargs="+", default=[], help="(default: all)")
    arguments = parser.parse_args()
    with comparison.workspace() as folder:
        commands = {ggml: command_for(ggml, folder) for ggml in arguments.ggml}
        for ggml, command in commands.items():
            turns = measure(command, arguments.repeats, arguments.rows, arguments.types)
            headings = [f"{n} rows" if n > 1 else "1 row: share of bandwidth" for n in arguments.rows]
            comparison.print_table([f"Against {ggml}", *headings, "Trial"], table(turns, arguments.rows))
