"""The MXFP8 MLP beside OpenBLAS, which is given float32 weights and timed for its three products alone."""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits  # type: ignore[import-untyped]

from bench.mx.mx_library import LAYOUTS, PATHS, SCHEDULES, Kernel
from tests.fixtures import mx

HIDDEN = 7168
SHAPES = [(8192, 512), (512, 2048), (128, 18432), (1, 2048)]
# OpenBLAS's threads go on spinning after a call, and would slow the next contender.
SETTLE_SECONDS = 0.15


def seconds_of(action: Callable[[], object], n_calls: int) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    for _ in range(n_calls):
        action()
    return (time.perf_counter() - start) / n_calls


def compare(n_tokens: int, intermediate: int, layout: str, arguments: argparse.Namespace) -> str:
    rng = np.random.default_rng(0)
    mlp = mx.random_mlp(rng, HIDDEN, intermediate, "native" if layout == "native" else "compact")
    elements, scales = mx.quantise(rng.standard_normal((n_tokens, HIDDEN), np.float32))
    kernel = Kernel(
        mlp, layout, mx.pack_input(elements, scales), arguments.threads, arguments.path, arguments.schedule
    )
    x, (gate, up, down) = mx.dequantise(elements, scales), (matrix.values() for matrix in mlp)
    g, u, y = x @ gate.T, x @ up.T, np.empty_like(x)
    middle = mx.dequantise(*mx.quantise(mx.activate(g, "SiLU") * u))

    def blas() -> None:
        np.matmul(x, gate.T, out=g)
        np.matmul(x, up.T, out=u)
        np.matmul(middle, down.T, out=y)

    blas()
    error = np.linalg.norm(kernel() - y) / np.linalg.norm(y)
    if not error < 5e-3:
        raise SystemExit(f"the results differ by {error}")
    n_calls = 20 if n_tokens == 1 else 1
    pairs = [(seconds_of(kernel, n_calls), seconds_of(blas, n_calls)) for _ in range(arguments.repeats)]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    share = sum(array.nbytes for array in kernel.arrays) / (3 * gate.nbytes)
    times = f"{ours * 1e3:.1f} | {theirs * 1e3:.1f} | {theirs / ours:.2f}x"
    return f"| {n_tokens} | {intermediate} | {layout} | {times} | {share:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench mx", description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--path", choices=PATHS, default="auto")
    parser.add_argument("--schedule", choices=SCHEDULES, default="auto")
    parser.add_argument("--layouts", choices=LAYOUTS, nargs="+", default=["native", "row-major"])
    parser.add_argument("--tokens", type=int, nargs="+", choices=dict(SHAPES), help="only these rows")
    arguments = parser.parse_args()
    threadpool_limits(arguments.threads)
    [blas] = [pool for pool in threadpool_info() if pool["internal_api"] == "openblas"]
    print(f"{arguments.threads} threads")
    print(f"OpenBLAS {blas['version']}, {blas['architecture']} kernels\n")
    print("| T | I | Layout | expertd ms | OpenBLAS ms | Speed | Weight memory |\n" + "|---" * 7 + "|")
    for n_tokens in arguments.tokens or dict(SHAPES):
        intermediate = dict(SHAPES)[n_tokens]
        for layout in arguments.layouts:
            print(compare(n_tokens, intermediate, layout, arguments), flush=True)
