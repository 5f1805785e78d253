"""Routing traces: reading expertd's format, and making up one with skew and reuse."""

import lzma
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Trace:
    name: str
    n_experts: int
    choices: NDArray[np.int64]  # by token, layer and rank

    def write(self, path: Path) -> Path:
        _, layers, top_k = self.choices.shape
        lines = [
            "# expertd-trace 1",
            f"# model={self.name} layers={layers} experts={self.n_experts} top_k={top_k}",
        ]
        for token, layer in np.ndindex(self.choices.shape[:2]):
            lines.append(" ".join(map(str, [token, layer, *self.choices[token, layer]])))
        path.write_text("\n".join(lines) + "\n")
        return path

    def part(self, tokens: slice) -> "Trace":
        return Trace(self.name, self.n_experts, self.choices[tokens])


def read(path: Path) -> Trace:
    """Keeps the tokens that passed through every layer with the usual number of experts."""
    raw = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    lines = [line.strip() for line in raw.decode("utf-8-sig", errors="replace").splitlines() if line.strip()]
    if len(lines) < 3 or lines[0].split() != ["#", "expertd-trace", "1"]:
        raise ValueError(f"{path} is not an expertd trace of version 1")
    header = dict(word.split("=", 1) for word in lines[1].split() if "=" in word)
    tokens: dict[int, list[list[int]]] = {}
    for line in lines[2:]:
        if not line.startswith("#"):
            token, _, *experts = map(int, line.split())
            tokens.setdefault(token, []).append(experts)
    lengths = [int(header["top_k"])] * int(header["layers"])
    whole = [steps for steps in tokens.values() if [len(experts) for experts in steps] == lengths]
    if not whole:
        raise ValueError(f"{path} has no complete token")
    return Trace(header["model"], int(header["experts"]), np.array(whole))


def synthetic(
    n_tokens: int, n_layers: int, n_experts: int, top_k: int, skew: float = 1.0, seed: int = 0
) -> Trace:
    """Each expert's score is a lasting popularity, a drifting topic, and noise."""
    rng = np.random.default_rng(seed)
    shape = (n_layers, n_experts)
    popularity, topic = rng.standard_normal(shape), rng.standard_normal(shape)
    persistence = 0.9
    choices = []
    for _ in range(n_tokens):
        topic = persistence * topic + np.sqrt(1 - persistence**2) * rng.standard_normal(shape)
        score = skew * (popularity + 0.8 * topic) + 0.8 * rng.standard_normal(shape)
        choices.append(np.argsort(-score, axis=1)[:, :top_k])
    return Trace("synthetic", n_experts, np.array(choices))
