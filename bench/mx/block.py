"""A whole MoE block of DeepSeek V3's size, on generated weights: from the disk, resident, and in PyTorch."""

import json
import re
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

from bench.support import comparison, machine
from bench.support.builds import BUILD, Daemon, expert_bytes, running, running_daemon
from bench.support.comparison import ratio, spread
from bench.support.machine import MIB
from tests.fixtures import moe, mx

HIDDEN, INTERMEDIATE, N_EXPERTS, TOP_K, SHARD_EXPERTS = 7168, 2048, 256, 8, 32
# Twice the bytes of the whole layer would not fit beside it. These are still far more than any cache holds.
TORCH_EXPERTS = 32
CALLS = {1: 20, 128: 1}
HEADINGS = ["Tokens", "From the disk, ms", "Disk GB/s", "Bytes / bandwidth, ms", "Times the floor"]
HEADINGS += ["The same, against a few buffers", "Resident, ms", "PyTorch BF16, ms", "Times PyTorch's speed"]
HEADINGS += ["Outside the arena, MiB"]


def shards() -> Iterator[dict[str, mx.Array]]:
    rng, name = np.random.default_rng(0), "model.layers.3.mlp"
    mlp = mx.random_mlp(rng, HIDDEN, INTERMEDIATE, "free")
    router = rng.standard_normal((N_EXPERTS, HIDDEN)) / HIDDEN**0.5
    yield mx.checkpoint_tensors(f"{name}.shared_experts", mlp) | {
        f"{name}.gate.weight": router.astype(ml_dtypes.bfloat16),
        f"{name}.gate.e_score_correction_bias": np.zeros(N_EXPERTS, np.float32),
    }
    for first in range(0, N_EXPERTS, SHARD_EXPERTS):
        tensors: dict[str, mx.Array] = {}
        for expert in range(first, first + SHARD_EXPERTS):
            own = [mx.Matrix(np.roll(matrix.elements, expert + 1), matrix.scales) for matrix in mlp]
            tensors |= mx.checkpoint_tensors(f"{name}.experts.{expert}", own)
        yield tensors


def generate(folder: Path) -> Path:
    sizes = {"n_routed_experts": N_EXPERTS, "num_experts_per_tok": TOP_K, "n_group": 8, "topk_group": 4}
    mx.write_checkpoint(folder, shards(), moe.CONFIGS["deepseek_v3"] | sizes)
    for shard in folder.glob("*.safetensors"):
        machine.drop_from_page_cache(shard)
    return folder


def bytes_outside_arena(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^(?:RssAnon|RssFile|VmPTE):\s*(\d+)", status, re.MULTILINE)))


def run_tool(daemon: Daemon, checkpoint: Path, n_tokens: int) -> tuple[float, float, int]:
    """Returns the mean milliseconds and bytes of a call after the first, and both processes' memory."""
    command = [BUILD / "client/mx/expertd-mlp", checkpoint, "--json", "--tokens", n_tokens]
    with running(
        [*command, "--repeats", 1 + CALLS[n_tokens]], env=daemon.env, stdout=subprocess.PIPE
    ) as tool:
        assert tool.stdout
        tool.stdout.readline()
        memory = bytes_outside_arena(tool.pid) + bytes_outside_arena(daemon.process.pid)
        calls = [json.loads(line) for line in tool.stdout]
    if len(calls) != CALLS[n_tokens] or daemon.stats()["private_reads"]:
        raise SystemExit("bench: expertd-mlp failed, or read without the daemon")
    milliseconds, n_bytes = (
        statistics.mean(call[key] for call in calls) for key in ("milliseconds", "bytes_read")
    )
    return milliseconds, n_bytes, memory


class TorchBlock:
    """The experts' products in BF16, each expert on its own tokens. Routing is left out of the time."""

    def __init__(self) -> None:
        shapes = (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
        first = [(torch.randn(shape) / shape[1] ** 0.5).bfloat16() for shape in shapes]
        self.experts = [[matrix.clone() for matrix in first] for _ in range(TORCH_EXPERTS + 1)]
        self.next = 0

    def apply(self, number: int, states: torch.Tensor) -> torch.Tensor:
        functional, (both, down) = torch.nn.functional, self.experts[number]
        gate, up = functional.linear(states, both).chunk(2, dim=-1)
        return functional.linear(functional.silu(gate) * up, down)

    def call(self, n_tokens: int) -> float:
        """Returns its milliseconds."""
        states, choices = (
            torch.randn(n_tokens, HIDDEN).bfloat16(),
            torch.rand(n_tokens, N_EXPERTS).topk(TOP_K).indices,
        )
        batches = [(choices == expert).nonzero()[:, 0] for expert in choices.unique()]
        start = time.perf_counter()
        total = self.apply(TORCH_EXPERTS, states)
        for tokens in batches:
            self.next = (self.next + 1) % TORCH_EXPERTS
            total.index_add_(0, tokens, self.apply(self.next, states[tokens]))
        return (time.perf_counter() - start) * 1e3


def compare(
    checkpoint: Path, paged: Daemon, resident: Daemon, block: TorchBlock, n_tokens: int, repeats: int
) -> list[object]:
    runs = defaultdict(list)
    block.call(n_tokens)
    for side in comparison.in_turns(("paged", "resident", "torch"), repeats):
        if side == "torch":
            runs[side].append(statistics.mean(block.call(n_tokens) for _ in range(CALLS[n_tokens])))
            continue
        if side == "paged":
            shard, span = checkpoint / "model-00002.safetensors", paged.stats()["arena_bytes"]
            runs["bandwidth"].append(machine.disk_bandwidth(shard, span=span) / 1e9)
            runs["cached"].append(machine.disk_bandwidth(shard) / 1e9)
        milliseconds, n_bytes, memory = run_tool(paged if side == "paged" else resident, checkpoint, n_tokens)
        runs[side].append(milliseconds)
        runs["memory"].append(memory / MIB)
        runs[f"{side} MB"].append(n_bytes / 1e6)
    if any(runs["resident MB"]):
        raise SystemExit("bench: the layer did not stay resident")
    disk, cached = (
        [size / speed for size, speed in zip(runs["paged MB"], runs[key], strict=True)]
        for key in ("bandwidth", "cached")
    )
    return [
        n_tokens,
        *(spread(runs[key], ".1f") for key in ("paged", "bandwidth")),
        spread(disk, ".1f"),
        *(
            ratio(runs["paged"], max(times, runs["resident"], key=statistics.median))
            for times in (disk, cached)
        ),
        *(spread(runs[key], ".1f") for key in ("resident", "torch")),
        ratio(runs["torch"], runs["resident"]),
        f"{max(runs['memory']):.0f}",
    ]


def main() -> None:
    parser = comparison.parser("block", __doc__, 5, compares=False)
    parser.add_argument("--arena", default="500M", help="for the runs from the disk (default: %(default)s)")
    parser.add_argument(
        "--keep", type=Path, help="keep the checkpoint as this folder, or use it if it is there"
    )
    arguments = parser.parse_args()
    with comparison.workspace() as folder:
        checkpoint = arguments.keep or folder / "generated"
        if not checkpoint.exists():
            generate(checkpoint)
        whole = expert_bytes(checkpoint) + 256 * MIB
        with running_daemon(BUILD, arguments.arena) as paged, running_daemon(BUILD, whole) as resident:
            resident.ctl("load", checkpoint)
            block = TorchBlock()
            print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
            comparison.print_table(
                HEADINGS, (compare(checkpoint, paged, resident, block, n, arguments.repeats) for n in CALLS)
            )
