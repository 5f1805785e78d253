"""Paired runs of stock llama.cpp, expertd and any peers. Under a memory limit they start cold. Without one,
the model is in memory before the clock of tokens starts."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.support import comparison, machine, report
from bench.support.builds import BUILD, expert_bytes
from bench.support.comparison import parse_limit
from bench.support.runs import COMPLETION, Contender, RunFailed, Workload, measure
from tests.fixtures import traces
from tests.fixtures.devices import Unavailable
from tests.fixtures.generate import MIXED, Spec, generate, replay_prompt

SPREAD_TOKENS = 1024
LARGEST_EXPERTS = ("Q5_K", "Q5_K", "Q8_0")


def parse_arguments() -> argparse.Namespace:
    parser = comparison.parser("", __doc__, repeats=3)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--model", type=Path, help="any GGUF file (default: a generated model that replays a trace)")
    source(
        "--trace", type=Path, help="the trace to replay (default: a synthetic one, 48 layers x 128 experts)"
    )
    source("--full-size", action="store_true", help="a synthetic trace of 47 layers x 256 experts: 22 GiB")
    add("--layers", type=int, help="generate only this many layers")
    add("--width", type=int, default=512, help="of a generated expert (default: %(default)s)")
    add("--keep", type=Path, help="keep the generated model as this file, or use it if it is there")
    add("--limits", type=parse_limit, nargs="+", default=[2 << 30], help="like 1G 2G none (default: 2G)")
    add("--prompt", default="The history of computing began", help="for --model")
    add("--prompt-tokens", type=int, default=32, help="if over 64, they are spread over nearly every expert")
    add("--tokens", type=int, default=256, help="to generate (default: %(default)s)")
    add("--clients", type=int, default=1, help="concurrent processes, each on its own part of the trace")
    add("--threads", type=int, default=os.cpu_count(), help="of each process")
    add("--arena", action="append", default=[], help="add a row with this arena, at the first limit")
    add(
        "--peer", action="append", default=[], metavar="NAME[@LIMIT]=COMMAND", help="another llama-completion"
    )
    add("--paged", action="append", default=[], metavar="NAME=COMMAND", help="the same, under expertd")
    add("--stock-at", type=parse_limit, nargs="*", help="run stock at these limits only")
    add("--out", type=Path, default=Path("build/benchmark"), help="writes OUT.md, OUT.json and OUT.png")
    return parser.parse_args()


def replay_workload(arguments: argparse.Namespace, folder: Path) -> tuple[Workload, str, traces.Trace | None]:
    """Also returns the routing of a run, if it has one client."""
    shape = (47, 256) if arguments.full_size else (48, 128)
    trace = traces.read(arguments.trace) if arguments.trace else traces.synthetic(512, *shape, 6)
    choices = trace.choices[:SPREAD_TOKENS, : arguments.layers]
    length, layers, top_k = choices.shape
    spread = traces.spread(SPREAD_TOKENS, layers, trace.n_experts, top_k)
    types = (LARGEST_EXPERTS, *(MIXED * layers)[1:]) if arguments.full_size else MIXED
    spec = Spec(
        "qwen3moe", layers, trace.n_experts, top_k, embedding=2048, width=arguments.width, types=types
    )

    first, span = (length, SPREAD_TOKENS) if arguments.prompt_tokens > 64 else (0, length)
    each = arguments.prompt_tokens + arguments.tokens
    if each * arguments.clients > span:
        sys.exit(f"the trace has {span} tokens, too few for {arguments.clients} x {each}")
    # A replay model's next layer is far easier to guess than a trained model's.
    os.environ["EXPERTD_LOOKAHEAD"] = "0"
    path = arguments.keep or folder / "generated.gguf"
    whole = replace(trace, choices=np.concatenate([choices, spread.choices]))
    if not path.exists():
        print("Generating the model", file=sys.stderr)
        generate(path, spec, whole)
    starts = [first + i * span // arguments.clients for i in range(arguments.clients)]
    prompts = tuple(replay_prompt(start, arguments.prompt_tokens) for start in starts)
    work = Workload(path, prompts, arguments.tokens, -(-each // 256) * 256, arguments.threads)
    size = path.stat().st_size / report.GIB
    layout = f"{layers} layers x {trace.n_experts} experts, top-{top_k}"
    routing = whole.part(slice(first, first + each - 1)) if arguments.clients == 1 else None
    return work, f"generated, {size:.1f} GiB, {layout}, {trace.name} routing", routing


def simulated_bytes(work: Workload, routing: traces.Trace, arena: float, folder: Path) -> float:
    """What `expertctl simulate` reads with that arena. The prompt is one batch, as it is for llama.cpp."""
    n_tokens, layers, _ = routing.choices.shape
    each: float = expert_bytes(work.model) / layers / routing.n_experts
    trace = routing.write(folder / "run.trace", batch=n_tokens - work.n_tokens + 1)
    command = [BUILD / "client/expertctl", "simulate", trace, "--json", "--slots", int(arena / each)]
    return each * int(json.loads(subprocess.check_output([str(word) for word in command]))["misses"])


def contenders(arguments: argparse.Namespace, limit: int | None) -> list[Contender]:
    plain = (COMPLETION, "--no-repack")
    # A mapped model may be dropped from the page cache at any time, and would then be read while it is timed.
    stock = plain if limit else (*plain, "--load-mode", "none")
    found = [Contender("stock", stock)] if arguments.stock_at is None or limit in arguments.stock_at else []
    found.append(Contender("expertd", plain, paged=True, loaded=not limit))
    if arguments.against:
        found.append(Contender("other build", plain, paged=True, build=arguments.against, loaded=not limit))
    if limit == arguments.limits[0]:
        found += [Contender(f"expertd, arena {size}", plain, True, size) for size in arguments.arena]
    for peer in arguments.peer:
        label, _, command = peer.partition("=")
        name, _, only = label.partition("@")
        if not only or parse_limit(only) == limit:
            found.append(Contender(name, tuple(shlex.split(command))))
    for name, _, command in (each.partition("=") for each in arguments.paged):
        found.append(Contender(name, tuple(shlex.split(command)), paged=True, loaded=not limit))
    return found


def run_all(arguments: argparse.Namespace, work: Workload) -> list[report.Row]:
    plan = [(limit, contender) for limit in arguments.limits for contender in contenders(arguments, limit)]
    rows = [report.Row(limit, contender.name) for limit, contender in plan]
    texts: list[str] = []
    for repeat in range(arguments.repeats):
        # Every other round goes backwards, so that drift favours nobody.
        for row, (limit, contender) in list(zip(rows, plan, strict=True))[:: -1 if repeat % 2 else 1]:
            bandwidth = machine.disk_bandwidth(work.model)
            try:
                outcome = measure(contender, work, limit, cached=not limit and not contender.loaded)
            except RunFailed as error:
                row.error = str(error)
                print(f"{contender.name} failed: {error}", file=sys.stderr)
                continue
            texts.append(outcome.text)
            row.same_text &= outcome.text.strip() == texts[0].strip()
            row.runs.append(outcome.figures | {"disk_bandwidth": bandwidth})
            print(report.table([replace(row, runs=row.runs[-1:])]).splitlines()[-1], file=sys.stderr)
    return rows


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        try:
            if arguments.model:
                prompts = (arguments.prompt,) * arguments.clients
                work = Workload(arguments.model, prompts, arguments.tokens, 4096, arguments.threads)
                name, routing = arguments.model.name, None
            else:
                work, name, routing = replay_workload(arguments, Path(folder))
            rows = run_all(arguments, work)
            for run in (run for row in rows if row.limit for run in row.runs):
                if routing and "arena_bytes" in run:
                    simulated = simulated_bytes(work, routing, run["arena_bytes"], Path(folder))
                    run["reads_to_simulation"] = run["daemon_bytes_read"] / simulated
        except (OSError, ValueError, Unavailable) as error:
            sys.exit(f"bench: {error}")
    version = subprocess.run([COMPLETION, "--version"], capture_output=True, text=True)
    prompt = "a given prompt" if arguments.model else f"{arguments.prompt_tokens} prompt tokens"
    setup = {
        "model": name,
        "workload": f"{prompt}, {work.n_tokens} generated, {len(work.prompts)} x {work.threads} threads",
        "llama": "llama.cpp " + " ".join(re.findall(r"version: (.*)", version.stdout + version.stderr)),
        "machine": machine.describe(),
    }
    report.write(rows, setup, arguments.out)
    print(report.table(rows))
    if any(row.name.startswith("expertd") and (row.error or not row.same_text) for row in rows):
        sys.exit("bench: expertd failed, or its text was not the first run's")
