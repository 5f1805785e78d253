"""Replays a trace through a real daemon with tiny experts, where only the counts matter."""

import os
import tempfile
from pathlib import Path

import gguf
import numpy as np

from bench.support.builds import script_line
from tests.fixtures.traces import Trace

PARTS = 3
PAGE = 4096


def write_experts(path: Path, layers: int, experts: int, size: int) -> Path:
    """A GGUF file of random slices of `size` bytes, for expertctl. llama.cpp could not run it."""
    writer, shape = gguf.GGUFWriter(path, "none"), (experts, 1, size // 4)
    for layer in range(layers):
        for part in "gate", "up", "down":
            writer.add_tensor_info(
                f"blk.{layer}.ffn_{part}_exps.weight", shape, np.dtype(np.float32), experts * size
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for _ in range(layers * PARTS):
        writer.write_tensor_data(rng.random(shape, np.float32))
    writer.close()
    return path


class Replay:
    """Arguments for tests/hosts/verifier. A slice is a page long and straddles two, as real ones do."""

    read_per_expert = PARTS * 2 * PAGE

    def __init__(self, folder: Path, trace: Trace) -> None:
        self.layers = layers = trace.choices.shape[1]
        self.folder, self.n_experts = folder, layers * trace.n_experts
        weights = folder / "weights"
        weights.touch()
        os.truncate(weights, self.n_experts * PARTS * PAGE + 1)
        self.common = [str(weights), "--layout", f"{layers},{trace.n_experts},{PARTS},{PAGE}", "--unchecked"]

    def as_gguf(self) -> Path:
        return write_experts(self.folder / "generated.gguf", self.layers, self.n_experts // self.layers, PAGE)

    def slots(self, share: float) -> int:
        return int(self.n_experts * share)

    def arena(self, share: float) -> int:
        return self.slots(share) * self.read_per_expert

    @staticmethod
    def script(trace: Trace) -> str:
        steps = (step for token in trace.choices.tolist() for step in enumerate(token))
        return "".join(script_line(1, layer, experts) for layer, experts in steps)

    def arguments(self, trace: Trace) -> list[str]:
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as script:
            script.write(self.script(trace))
        return [*self.common, "--script", script.name]
