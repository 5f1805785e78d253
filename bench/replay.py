"""Replays a trace through a real daemon with tiny experts, where only the counts matter."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np

from bench.runs import EXPERTCTL
from tests.fixtures.traces import Trace

BUILD = EXPERTCTL.parent.parent
PARTS = 3
PAGE = 4096


@contextmanager
def running_daemon(arena: int, env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    command = [str(BUILD / "daemon/expertd"), "--arena", str(arena)]
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as daemon:
        try:
            while subprocess.run([EXPERTCTL, "stats"], env=env, capture_output=True).returncode:
                if daemon.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} did not start")
                time.sleep(0.01)
            yield daemon
        finally:
            daemon.terminate()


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
        """The same shape, for expertctl. llama.cpp could not run it."""
        writer = gguf.GGUFWriter(self.folder / "generated.gguf", "none")
        for layer in range(self.layers):
            for part in "gate", "up", "down":
                experts = np.zeros((self.n_experts // self.layers, 1, PAGE // 4), np.float32)
                writer.add_tensor(f"blk.{layer}.ffn_{part}_exps.weight", experts)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return self.folder / "generated.gguf"

    def slots(self, share: float) -> int:
        return int(self.n_experts * share)

    def arena(self, share: float) -> int:
        return self.slots(share) * self.read_per_expert

    @staticmethod
    def script(trace: Trace) -> str:
        steps = (step for token in trace.choices.tolist() for step in enumerate(token))
        return "".join(f"1 {layer} {' '.join(map(str, experts))}\n" for layer, experts in steps)

    def arguments(self, trace: Trace) -> list[str]:
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as script:
            script.write(self.script(trace))
        return [*self.common, "--script", script.name]
