"""The arena under a memory limit: beside a greedy neighbour, at rest, among daemons, and at the start."""

import argparse
import itertools
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bench.support import comparison, machine
from bench.support.builds import BUILD, Daemon, running_daemon
from bench.support.comparison import spread
from bench.support.machine import GIB, MIB
from bench.support.servers import REQUEST, serve
from tests.fixtures import traces
from tests.fixtures.cgroups import Cgroup, memory_limit, neighbour
from tests.fixtures.generate import Spec, generate, replay_prompt

TRACE_TOKENS = 256
SERVER_FLAGS = ("-c", "512", "-np", "1", "--cache-ram", "0")


def make_model(path: Path) -> Path:
    """It has 13 GiB of experts, more than any limit here."""
    if not path.exists():
        trace = traces.synthetic(TRACE_TOKENS, 56, 128, 6)
        generate(path, Spec(layers=56, experts=128, top_k=6, embedding=2048, width=512), trace)
    machine.drop_from_page_cache(path)
    return path


@contextmanager
def replaying(model: Path, daemon: Daemon, cgroup: Cgroup) -> Iterator[Callable[[int, int, int], object]]:
    """Gives a function that asks for a prompt from a place in the trace, and then for some tokens."""
    with serve(model, daemon, *SERVER_FLAGS, wrapper=cgroup.wrap()) as server:
        yield lambda start, n_prompt, n_tokens: server.ask(
            "/completion",
            REQUEST | {"prompt": replay_prompt(start, n_prompt), "n_predict": n_tokens},
        )["content"]


def fill(daemon: Daemon, model: Path, cgroup: Cgroup, limit: int) -> bool:
    """Returns whether the arena has come to take all but the headroom."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        daemon.ctl("load", model)
        if cgroup.unused_bytes() <= max(192 * MIB, limit // 20):
            return True
        time.sleep(1)
    return False


def survive(model: Path, limit: int, huge: bool, frozen: bool, repeats: int) -> list[object]:
    """Every other time, the server is in the middle of a prompt. After a kill, all start afresh."""
    counts: Counter[str] = Counter()
    rates: list[float] = []
    while len(rates) + counts["neighbour"] < repeats:
        with (
            memory_limit(limit) as cgroup,
            running_daemon(BUILD, "auto", wrapper=cgroup.wrap()) as daemon,
            replaying(model, daemon, cgroup) as ask,
            ThreadPoolExecutor() as pool,
        ):
            expected = ask(0, 16, 2)
            while (turn := len(rates) + counts["neighbour"]) < repeats and not cgroup.oom_kills():
                counts["full"] += fill(daemon, model, cgroup, limit)
                answer = pool.submit(ask, 0, 16, 2) if turn % 2 else None
                time.sleep(random.uniform(0.2, 1))
                if frozen:
                    daemon.process.send_signal(signal.SIGSTOP)
                with neighbour(BUILD, cgroup, huge) as greedy:
                    seconds = greedy.hold(limit * 6 // 10)
                daemon.process.send_signal(signal.SIGCONT)
                rates += [limit * 0.6 / seconds / 1e9] if seconds else []
                counts["neighbour"] += seconds is None
                counts["server"] += 1
                with suppress(OSError):
                    # That prompt may have ended before a kill, so the server is asked again in any case.
                    was_right = not answer or answer.result() == expected
                    counts["server"] -= was_right and ask(0, 16, 2) == expected
                counts["daemon"] += daemon.process.poll() is not None
    survivals = (f"{repeats - counts[each]} of {repeats}" for each in ("neighbour", "server", "daemon"))
    return [spread(rates or [0], ".1f"), *survivals, f"{counts['full']} of {repeats}"]


def survival(model: Path, arguments: argparse.Namespace) -> None:
    cases = {
        "3 GiB, ordinary pages": (3 * GIB, False, False, arguments.repeats),
        "12 GiB, huge pages": (12 * GIB, True, False, arguments.repeats),
        "3 GiB, huge pages": (3 * GIB, True, False, arguments.repeats),
        "3 GiB, ordinary pages, daemon frozen": (3 * GIB, False, True, arguments.repeats),
    }
    comparison.print_table(
        [
            "Case",
            "Neighbour GB/s",
            "Neighbour survived",
            "Server survived",
            "Daemon survived",
            "Arena full before",
        ],
        ([name, *survive(model, *case)] for name, case in cases.items() if (arguments.case or "") in name),
    )


def decode_for_long(model: Path, limit: int, size: int | None) -> tuple[int, list[int], list[int]]:
    """Returns the bytes read after warming up, with samples of the arena's size and of the unused memory."""
    flags = ["--arena-min", str(size)] if size else []
    sizes, unused, done = [], [], threading.Event()
    machine.drop_from_page_cache(model)
    with (
        memory_limit(limit) as cgroup,
        running_daemon(BUILD, size or "auto", *flags, wrapper=cgroup.wrap()) as daemon,
        replaying(model, daemon, cgroup) as ask,
        ThreadPoolExecutor() as pool,
    ):
        ask(0, 16, 48)

        def watch() -> None:
            while not done.wait(0.25):
                sizes.append(daemon.stats()["arena_bytes"])
                unused.append(cgroup.unused_bytes())

        before, watcher = daemon.stats()["bytes_read"], pool.submit(watch)
        try:
            for start in range(64, TRACE_TOKENS, 48):
                ask(start, 8, 32)
        finally:
            done.set()
        watcher.result()
        return daemon.stats()["bytes_read"] - before, sizes, unused


def steady(model: Path, arguments: argparse.Namespace) -> None:
    def row(limit: int) -> list[object]:
        read, sizes, unused = decode_for_long(model, limit, None)
        fixed, _, _ = decode_for_long(model, limit, sorted(sizes)[len(sizes) // 2])
        changes = sum(a != b for a, b in itertools.pairwise(sizes))
        cells = (spread((each / MIB for each in samples), ".0f") for samples in (sizes, unused))
        return [f"{limit // GIB} GiB", *cells, changes, f"{read / fixed:.3f}"]

    headings = ["Limit", "Size MiB", "Unused MiB", "Changes of size", "Bytes read, times a fixed arena's"]
    comparison.print_table(headings, map(row, (GIB, 4 * GIB)))


def sharing(model: Path, arguments: argparse.Namespace) -> None:
    def row(n_daemons: int, n_servers: int) -> list[object]:
        with memory_limit(3 * GIB) as cgroup, ExitStack() as stack, ThreadPoolExecutor() as pool:
            daemons = [
                stack.enter_context(running_daemon(BUILD, "auto", wrapper=cgroup.wrap()))
                for _ in range(n_daemons)
            ]
            asks = []
            for daemon in itertools.islice(itertools.cycle(daemons), n_servers):
                asks.append(stack.enter_context(replaying(model, daemon, cgroup)))
                asks[-1](0, 16, 2)
            rounds = []
            for start in 32, 96, 160:
                for answer in [pool.submit(ask, start + 8 * i, 8, 12) for i, ask in enumerate(asks)]:
                    answer.result()
                rounds.append(" + ".join(f"{each.stats()['committed_bytes'] // MIB}" for each in daemons))
            return [n_daemons, n_servers, ", then ".join(rounds), cgroup.oom_kills()]

    comparison.print_table(["Daemons", "Servers", "Arenas in MiB", "Kills"], [row(2, 2), row(1, 3)])


def first_request(model: Path, rests: bool) -> list[float]:
    """Returns the seconds of rest, the arena's GiB after it, and the speeds of prompt and generation."""
    request = REQUEST | {"prompt": replay_prompt(0, 32), "n_predict": 128, "n_probs": 0}
    machine.drop_from_page_cache(model)
    with (
        memory_limit(8 * GIB) as cgroup,
        running_daemon(BUILD, "auto", wrapper=cgroup.wrap()) as daemon,
        serve(model, daemon, *SERVER_FLAGS, wrapper=cgroup.wrap()) as server,
    ):
        began, committed = time.monotonic(), None
        while rests and committed != (committed := daemon.stats()["committed_bytes"]):
            time.sleep(1)
        rest = [time.monotonic() - began, daemon.stats()["committed_bytes"] / GIB]
        timings = server.ask("/completion", request)["timings"]
    return [*rest, timings["prompt_per_second"], timings["predicted_per_second"]]


def start(model: Path, arguments: argparse.Namespace) -> None:
    """A new server's first request comes at once, or when the arena has stopped growing."""
    runs = defaultdict(list)
    for rests in comparison.in_turns((False, True), arguments.repeats):
        time.sleep(arguments.pause)
        runs[rests].append(first_request(model, rests))
    comparison.print_table(
        ["Rest, s", "Arena then, GiB", "Prompt tok/s", "Generation tok/s"],
        ([spread(figures, ".1f") for figures in zip(*each, strict=True)] for each in runs.values()),
    )


def squeeze(model: Path, arguments: argparse.Namespace) -> None:
    """The model fits, until a neighbour leaves it half of its size."""
    size = model.stat().st_size
    limit, request = size + GIB, REQUEST | {"n_predict": 96, "n_probs": 5}
    with comparison.workspace():
        with serve(model, None, *SERVER_FLAGS) as server:
            stock = server.ask("/completion", request)["completion_probabilities"]
        machine.drop_from_page_cache(model)
        with (
            memory_limit(limit) as cgroup,
            running_daemon(BUILD, "auto", wrapper=cgroup.wrap()) as daemon,
            serve(model, daemon, *SERVER_FLAGS, wrapper=cgroup.wrap()) as server,
        ):

            def speed() -> float:
                answer = server.ask("/completion", request)
                if answer["completion_probabilities"] != stock:
                    raise SystemExit("bench: the probabilities are not stock's")
                return float(answer["timings"]["predicted_per_second"])

            first, squeezed, sizes = [speed() for _ in range(5)], [], []
            was_mapped, room = daemon.stats()["models"][0]["mapped"], daemon.stats()["arena_bytes"]
            for _ in range(10):
                with neighbour(BUILD, cgroup) as greedy:
                    if greedy.hold(room - size // 2) is None:
                        raise SystemExit("bench: the neighbour was killed")
                    squeezed.append(speed())
                    sizes.append(daemon.stats()["arena_bytes"] / MIB)
                while daemon.stats()["arena_bytes"] < size:
                    time.sleep(0.1)
                speed()
            last = [speed() for _ in range(5)]
            cells = [spread(each, ".1f") for each in (first, squeezed, last)]
            row = [
                was_mapped,
                *cells,
                spread(sizes, ".0f"),
                comparison.ratio(last, first),
                cgroup.oom_kills(),
            ]
    headings = "First tok/s", "Squeezed", "Last", "Squeezed size, MiB", "Last, times first", "Kills"
    comparison.print_table(["Mapped at first", *headings], [row])


def cost(model: Path, arguments: argparse.Namespace) -> None:
    def row(name: str, limit: int, loaded: str | None) -> list[object]:
        with memory_limit(limit) as cgroup, running_daemon(BUILD, "auto", wrapper=cgroup.wrap()) as daemon:
            if loaded:
                daemon.ctl("load", model, "--layers", loaded)
            time.sleep(6)
            before = daemon.processor_time()
            time.sleep(20)
            used = daemon.processor_time() - before
        return [name, f"{used['expertd-memory'] / 20e9:.3%}", f"{used.total() / 20e9:.3%}"]

    cases = [
        ("At a limit of 3 GiB", 3 * GIB, "0-55"),
        ("Empty, in 1 GiB", GIB, None),
        ("1 GiB of 12", 12 * GIB, "0-3"),
    ]
    comparison.print_table(
        ["Arena", "Watching, of a core", "The whole daemon"], (row(*case) for case in cases)
    )


def main() -> None:
    parts = {part.__name__: part for part in (survival, squeeze, steady, sharing, start, cost)}
    parser = argparse.ArgumentParser("scripts/bench memory", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--repeats", type=int, default=20, help="(default: %(default)s)")
    parser.add_argument("--case", help="for survival: only the cases with this in their names")
    parser.add_argument(
        "--keep", type=Path, help="keep the generated model as this file, or use it if it is there"
    )
    parser.add_argument(
        "--pause", type=float, default=0, help="for start: seconds in which a host can take freed memory back"
    )
    parser.add_argument("--model", type=Path, help="for squeeze, which needs one that is small")
    arguments = parser.parse_args()
    with comparison.workspace() as folder:
        parts[arguments.part](
            arguments.model or make_model(arguments.keep or folder / "generated.gguf"), arguments
        )
