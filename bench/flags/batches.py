"""Long prompts on a generated model of 11 GiB in 4 GiB, with the batches that expertd chooses and without."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench.support import comparison
from bench.support.comparison import paired, spread
from bench.support.desktop import desktop
from bench.support.machine import bytes_read
from bench.support.servers import serve_on
from bench.support.workloads import ReplayModel, replay_model

LIMIT = 4 << 30
GENERATED = 256
SIDES = {"expertd": [], "--no-tune": ["--no-tune"]}


def measure(model: ReplayModel, options: list[str], n_tokens: int) -> tuple[str, dict[str, float]]:
    prompt = model.long_prompt(n_tokens)
    with desktop(model.path, LIMIT) as machine, serve_on(machine, options) as server:
        before = bytes_read()
        speed = server.complete(prompt, 1)["prompt_per_second"]
        passes = (bytes_read() - before) / model.path.stat().st_size
        generation = server.complete(prompt, GENERATED)["predicted_per_second"]
        return server.added_flags(), {"passes": passes, "prompt": speed, "generation": generation}


def rows(model: ReplayModel, lengths: list[int], repeats: int) -> Iterator[list[object]]:
    for n_tokens in lengths:
        flags: dict[str, str] = {}
        runs: dict[tuple[str, str], list[float]] = defaultdict(list)
        for side in comparison.in_turns(SIDES, repeats):
            flags[side], figures = measure(model, SIDES[side], n_tokens)
            for key, value in figures.items():
                runs[side, key].append(value)
        for side in SIDES:
            speeds = (spread(runs[side, key], ".1f") for key in ("prompt", "generation"))
            ratio = paired(runs[side, "generation"], runs["--no-tune", "generation"])
            yield [n_tokens, flags[side], spread(runs[side, "passes"], ".2f"), *speeds, ratio]


def main() -> None:
    parser = comparison.parser("batches", __doc__, repeats=3, compares=False)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2000, 8000], help="of the prompts")
    parser.add_argument("--keep", type=Path, help="keep the model as this file, or use it if it is there")
    arguments = parser.parse_args()
    # A replay model's next layer is far easier to guess than a trained model's.
    os.environ["EXPERTD_LOOKAHEAD"] = "0"
    with comparison.workspace() as folder:
        model = replay_model(arguments.keep or folder / "generated.gguf")
        comparison.print_table(
            [
                "Prompt",
                "Flags added",
                "Times the model is read",
                "Prompt tok/s",
                "Generation",
                "Times --no-tune",
            ],
            rows(model, arguments.tokens, arguments.repeats),
        )
