"""Long prompts on a generated model of 11 GiB in 4 GiB, with the batches that expertd chooses and without."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.support import comparison
from bench.support.comparison import paired, spread
from bench.support.desktop import bytes_read, desktop
from tests.fixtures import traces
from tests.fixtures.generate import Spec, generate, replay_prompt

LIMIT = 4 << 30
SKEWED, EVEN, GENERATED = 512, 1024, 256
SPEC = Spec(layers=48, experts=128, top_k=6, embedding=2048, width=512, context=8448)
SIDES = {"expertd": [], "--no-tune": ["--no-tune"]}


def make_model(path: Path) -> None:
    shape = SPEC.layers, SPEC.experts, SPEC.top_k
    skewed, even = traces.synthetic(SKEWED, *shape), traces.spread(EVEN, *shape)
    generate(path, SPEC, replace(skewed, choices=np.concatenate([skewed.choices, even.choices])))


def measure(model: Path, options: list[str], n_tokens: int) -> tuple[str, dict[str, float]]:
    """The prompt uses every expert, and its last token leads into the skewed part of the trace."""
    prompt = "".join(f"[{SKEWED + i % EVEN}]" for i in range(n_tokens - 1)) + replay_prompt(0, 1)
    with desktop(model, LIMIT) as machine, machine.server(options) as server:
        before = bytes_read()
        speed = server.complete(prompt, 1)["prompt_per_second"]
        passes = (bytes_read() - before) / model.stat().st_size
        generation = server.complete(prompt, GENERATED)["predicted_per_second"]
        return server.added_flags(), {"passes": passes, "prompt": speed, "generation": generation}


def rows(model: Path, lengths: list[int], repeats: int) -> Iterator[list[object]]:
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
        model = arguments.keep or folder / "generated.gguf"
        if not model.exists():
            make_model(model)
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
