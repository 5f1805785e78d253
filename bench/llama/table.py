"""The time that a cold prompt spends on an embedding table that is larger than the memory."""

import os
import random
import statistics
from collections import defaultdict
from pathlib import Path

import gguf

from bench.support import comparison
from bench.support.comparison import paired, spread
from bench.support.desktop import desktop
from bench.support.machine import MIB, bytes_read
from bench.support.servers import Server, serve_on
from tests.fixtures.generate import Spec, generate

# The table takes 2 GiB, and everything else 200 MiB.
SPEC = Spec(layers=1, experts=8, top_k=2, embedding=2048, vocabulary=262144, head_type="Q2_K")
LIMIT = 1024 * MIB
N_TOKENS, WARM_RUNS = 512, 5
SIDES: dict[str, list[str] | None] = {"Stock": None, "expertd": []}


def time_prompt(server: Server, tokens: list[int]) -> tuple[float, object]:
    body = {"prompt": tokens, "n_predict": 1, "temperature": 0, "cache_prompt": False, "n_probs": 20}
    answer = server.ask("/completion", body)
    return answer["timings"]["prompt_ms"], answer["completion_probabilities"]


def measure(model: Path, options: list[str] | None, seed: int) -> tuple[float, float, object]:
    """A prompt that repeats one token needs one row, and otherwise the same work."""
    [table] = (each for each in gguf.GGUFReader(model).tensors if each.name == "token_embd.weight")
    with desktop(model, LIMIT) as machine, serve_on(machine, options, "--no-repack", "-c", 1024) as server:
        warm = statistics.median(time_prompt(server, [100] * N_TOKENS)[0] for _ in range(WARM_RUNS))
        with model.open("rb") as file:
            os.posix_fadvise(file.fileno(), table.data_offset, table.n_bytes, os.POSIX_FADV_DONTNEED)
        before = bytes_read()
        cold, answer = time_prompt(server, random.Random(seed).sample(range(100, SPEC.vocabulary), N_TOKENS))
        return cold - warm, (bytes_read() - before) / MIB, answer


def main() -> None:
    repeats = comparison.parser("table", __doc__, repeats=7, compares=False).parse_args().repeats
    runs: dict[str, list[tuple[float, float, object]]] = defaultdict(list)
    with comparison.workspace() as folder:
        model = generate(folder / "generated.gguf", SPEC)
        for side in comparison.in_turns(SIDES, repeats):
            runs[side].append(measure(model, SIDES[side], len(runs[side])))
    stock_times, _, stock_answers = zip(*runs["Stock"], strict=True)
    rows = []
    for side, each in runs.items():
        times, reads, answers = zip(*each, strict=True)
        same = "Yes" if answers == stock_answers else "NO"
        rows.append([side, spread(times, ".0f"), paired(times, stock_times), spread(reads, ".0f"), same])
    comparison.print_table(
        ["", "On the table, ms", "Times stock", "Read, MiB", "Stock's probabilities"], rows
    )
