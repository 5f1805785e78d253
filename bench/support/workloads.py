"""The two kinds of work: a generated model that replays a routing, and prose for a trained one."""

import bisect
import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.support.builds import LLAMA
from bench.support.runs import Workload
from tests.fixtures import traces
from tests.fixtures.generate import Spec, generate, replay_prompt

# The replayed routing is skewed, like that of generation. A second one follows it, which uses every expert
# alike, as a long prompt does.
SKEWED_TOKENS, EVEN_TOKENS = 512, 1024
LONGEST_SKEWED_PROMPT = 64
# This has room for a prompt of 8,000 tokens and an answer.
REPLAY_CONTEXT = 8448
PROSE = Path("/usr/share/common-licenses/GPL-3")
MOST_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class ReplayModel:
    path: Path
    n_skewed: int

    def long_prompt(self, n_tokens: int) -> str:
        """It uses every expert, and its last token leads into the skewed routing."""
        even = "".join(replay_prompt(self.n_skewed + i % EVEN_TOKENS, 1) for i in range(n_tokens - 1))
        return even + replay_prompt(0, 1)

    def workload(self, prompt_tokens: int, n_tokens: int, n_clients: int = 1) -> Workload:
        """With a short prompt, each client has its own part of the routing."""
        is_long, each = prompt_tokens > LONGEST_SKEWED_PROMPT, prompt_tokens + n_tokens
        if (n_tokens if is_long else each * n_clients) > self.n_skewed:
            sys.exit(f"bench: the trace has only {self.n_skewed} tokens")
        prompts = tuple(
            self.long_prompt(prompt_tokens)
            if is_long
            else replay_prompt(i * self.n_skewed // n_clients, prompt_tokens)
            for i in range(n_clients)
        )
        return Workload(self.path, prompts, n_tokens, -(-each // 256) * 256, is_replay=True)


def replay_model(path: Path, trace: traces.Trace | None = None, width: int = 512) -> ReplayModel:
    """Generates it, unless the file is there. By default it has 11.3 GiB, in the shape of Qwen3-30B-A3B."""
    trace = trace or traces.synthetic(SKEWED_TOKENS, 48, 128, 6)
    skewed = trace.choices[:SKEWED_TOKENS]
    _, layers, top_k = skewed.shape
    if not path.exists():
        even = traces.spread(EVEN_TOKENS, layers, trace.n_experts, top_k).choices
        spec = Spec("qwen3moe", layers, trace.n_experts, top_k, 2048, width, context=REPLAY_CONTEXT)
        generate(path, spec, replace(trace, choices=np.concatenate([skewed, even])))
    return ReplayModel(path, len(skewed))


def prose_workload(model: Path, prompt_tokens: int, n_tokens: int) -> Workload:
    """The prompt is the start of the GPL, repeated if that is too short."""
    text = PROSE.read_text()
    text *= MOST_CHARACTERS_PER_TOKEN * prompt_tokens // len(text) + 1
    command = [str(LLAMA / "llama-tokenize"), "-m", str(model), "--stdin", "--ids"]

    def count(length: int) -> int:
        ids = subprocess.run(command, input=text[:length], capture_output=True, text=True, check=True).stdout
        return len(json.loads(ids))

    lengths = range(MOST_CHARACTERS_PER_TOKEN * prompt_tokens)
    prompt = text[: bisect.bisect_left(lengths, prompt_tokens, lo=1, key=count)]
    return Workload(model, (prompt,), n_tokens, prompt_tokens + n_tokens + 256)
