"""llama-server with an arena of a fifth of the experts: its speed, the cost of its misses, and whether it
answers as stock does."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.support import comparison
from bench.support.builds import Daemon, expert_bytes, running, running_daemon
from bench.support.comparison import spread

SERVER = Path(os.environ.get("LLAMA_BIN", "")) / "llama-server"
PROMPT = (
    "A mixture-of-experts model keeps most of its weights in small networks called experts, and a router "
    "chooses a few of them for each token. When the model is larger than memory, the experts must be read "
    "from a disk as they are needed. Explain, step by step, how a cache can make this fast."
)
REQUEST = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "cache_prompt": False, "n_probs": 20}


def ask(address: Path, path: str, body: object = None) -> Any:
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(address))
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"llama-server answered {response.status}: {response.read().decode()}")
        return json.load(response)


def is_ready(address: Path) -> bool:
    with suppress(OSError):
        return bool(ask(address, "/health"))
    return False


@contextmanager
def server(
    address: Path,
    model: Path,
    daemon: Daemon | None,
    *flags: str,
    wrapper: Sequence[str] = (),
    usual: Sequence[str] = ("--no-repack", "-c", "2048"),
) -> Iterator[Path]:
    prefix = [daemon.expertctl, "run", "--strict", "--"] if daemon else []
    command = [*wrapper, *prefix, SERVER, "-m", model, *usual, "--host", address, *flags]
    log = address.with_suffix(".log")
    with (
        log.open("w") as output,
        running(command, env=daemon.env if daemon else None, stdout=output, stderr=output) as process,
    ):
        while not is_ready(address):
            if process.poll() is not None:
                sys.exit(f"bench: llama-server did not start:\n{log.read_text(errors='replace')[-1000:]}")
            time.sleep(0.05)
        yield address


@dataclass(frozen=True)
class Generation:
    speed: float
    counts: dict[str, int]  # what the daemon's grew by
    probabilities: object


def time_generation(address: Path, daemon: Daemon, prompt: str, n_tokens: int) -> Generation:
    """An earlier request computes the prompt, so that none of its reads count."""
    request = REQUEST | {"prompt": prompt, "cache_prompt": True, "n_probs": 1}
    ask(address, "/completion", request | {"n_predict": 1})
    before = daemon.stats()
    answer = ask(address, "/completion", request | {"n_predict": n_tokens})
    counts = {key: n - before[key] for key, n in daemon.stats().items() if isinstance(n, int)}
    if counts["private_reads"]:
        sys.exit("bench: llama-server read experts without the daemon")
    return Generation(answer["timings"]["predicted_per_second"], counts, answer["completion_probabilities"])


@contextmanager
def counting_calls(pid: int, counts: list[int]) -> Iterator[None]:
    """Appends the number of system calls that the process makes meanwhile."""
    command = ["perf", "stat", "-x,", "-e", "raw_syscalls:sys_enter", "-p", pid]
    with running(command, stderr=subprocess.PIPE) as perf:
        time.sleep(0.5)
        yield
        perf.send_signal(signal.SIGINT)
        report = perf.communicate()[1]
    if not report.partition(",")[0].isdecimal():
        sys.exit(f"bench: perf cannot count system calls:\n{report}")
    counts.append(int(report.partition(",")[0]))


def answer_with_costs(address: Path, daemon: Daemon, request: object, counts_calls: bool) -> Any:
    """Adds what the daemon and the server spent on each slice that was read."""
    before, time_before = daemon.stats(), daemon.processor_time().total()
    calls: list[int] = []
    with (
        counting_calls(before["clients"][0]["pid"], calls) if counts_calls else nullcontext(),
        counting_calls(daemon.process.pid, calls) if counts_calls else nullcontext(),
    ):
        answer = ask(address, "/completion", request)
    spent = [(daemon.processor_time().total() - time_before) / 1000, *calls]
    return answer | {"costs": [each / (daemon.stats()["reads"] - before["reads"]) for each in spent]}


def speeds(answers: list[Any], other: list[Any] | None) -> Iterator[str]:
    """Each ratio is of two requests that ran one after the other."""
    for key in "prompt_per_second", "predicted_per_second":
        yield spread((answer["timings"][key] for answer in answers), ".1f")
        pairs = zip(answers, other or answers, strict=True)
        yield spread((a["timings"][key] / b["timings"][key] for a, b in pairs), ".2f") if other else "-"


def main() -> None:
    parser = comparison.parser("serving", __doc__, repeats=7)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=256, help="to generate (default: %(default)s)")
    parser.add_argument("--calls", action="store_true", help="count system calls too; needs root and perf")
    arguments = parser.parse_args()
    builds, answers, request = (
        comparison.builds(arguments),
        defaultdict(list),
        REQUEST | {"n_predict": arguments.tokens},
    )
    arena = expert_bytes(arguments.model) // 5
    stats: dict[str, Counter[str]] = defaultdict(Counter)

    with comparison.workspace() as folder:
        with server(folder / "stock.sock", arguments.model, None) as address:
            stock = ask(address, "/completion", request)["completion_probabilities"]
        # Two servers of one build can differ by a tenth, so each request has a new server and a new daemon.
        for turn, name in enumerate(comparison.in_turns(builds, arguments.repeats)):
            with (
                running_daemon(builds[name], arena) as daemon,
                server(folder / f"{turn}.sock", arguments.model, daemon) as address,
            ):
                ask(address, "/completion", request | {"n_predict": 2})
                answers[name].append(answer_with_costs(address, daemon, request, arguments.calls))
                stats[name].update({key: daemon.stats()[key] for key in ("bytes_read", "private_reads")})

    same = {name: all(each["completion_probabilities"] == stock for each in answers[name]) for name in builds}
    headings = "Prompt tok/s", "Times other", "Generation tok/s", "Times other"
    costs = ["Daemon's us a read", *(["Its calls", "The server's"] if arguments.calls else [])]
    comparison.print_table(
        ["Build", *headings, *costs, "Read GiB", "Private reads", "Stock's probabilities"],
        (
            [
                name,
                *speeds(runs, answers["other"] if name == "this" and arguments.against else None),
                *(spread((run["costs"][i] for run in runs), ".2f") for i in range(len(costs))),
                f"{stats[name]['bytes_read'] / 2**30:.1f}",
                stats[name]["private_reads"],
                "yes" if same[name] else "NO",
            ]
            for name, runs in answers.items()
        ),
    )
    if not all(same.values()):
        sys.exit("bench: the probabilities are not stock's")
