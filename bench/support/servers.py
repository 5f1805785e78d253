"""llama-server, for the benchmarks that ask more of it than `expertctl bench` does."""

import json
import os
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.support.builds import LLAMA, Daemon, running
from bench.support.desktop import Desktop, added_flags

SERVER = LLAMA / "llama-server"
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PROMPT = (
    "A mixture-of-experts model keeps most of its weights in small networks called experts, and a router "
    "chooses a few of them for each token. When the model is larger than memory, the experts must be read "
    "from a disk as they are needed. Explain, step by step, how a cache can make this fast."
)
# Lookahead is tuned with the prompt above, and never with these.
OTHER_PROMPTS = (
    "To make a good loaf of sourdough bread at home, you need",
    'def merge_intervals(intervals):\n    """Merges overlapping intervals."""\n',
    "Die Geschichte der Eisenbahn in Europa begann",
    "Dear Sir or Madam, I am writing to complain about",
    "Theorem. There are infinitely many primes. Proof.",
)
REQUEST = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "cache_prompt": False, "n_probs": 20}


@dataclass(frozen=True)
class Server:
    """Its methods raise OSError if it has died."""

    url: str
    log: Path

    def ask(self, path: str, body: object = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with LOCAL.open(request) as response:
            return json.load(response)

    def complete(self, prompt: object, n_tokens: int) -> Any:
        """Returns the server's timings."""
        body = {"prompt": prompt, "n_predict": n_tokens, "temperature": 0, "ignore_eos": True}
        return self.ask("/completion", body)["timings"]

    def is_ready(self) -> bool:
        with suppress(OSError):
            return bool(self.ask("/health"))
        return False

    def added_flags(self) -> str:
        return " ".join(added_flags(self.log.read_text(errors="replace"))) or "None"


@contextmanager
def _serving(prefix: Sequence[object], flags: Sequence[object], env: dict[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.NamedTemporaryFile("w") as log,
        running([*prefix, SERVER, "--port", port, *flags], env=env, stdout=log, stderr=log) as process,
    ):
        server = Server(f"http://127.0.0.1:{port}", Path(log.name))
        while not server.is_ready():
            if process.poll() is not None:
                raise OSError(f"llama-server ended:\n{server.log.read_text(errors='replace')[-1000:]}")
            time.sleep(0.05)
        yield server


def serve(
    model: Path, daemon: Daemon | None, *flags: object, wrapper: Sequence[str] = ()
) -> AbstractContextManager[Server]:
    """On a daemon that the benchmark has set up, or else stock with the same logits."""
    prefix = [daemon.expertctl, "run", "--strict", "--"] if daemon else []
    env = daemon.env if daemon else dict(os.environ)
    return _serving([*wrapper, *prefix], ["-m", model, "--no-repack", "-c", 2048, *flags], env)


def serve_on(desktop: Desktop, options: list[str] | None, *flags: object) -> AbstractContextManager[Server]:
    """As a user starts it. `options` are those of `expertctl run`, or None for stock."""
    return _serving(desktop.prefix(options), ["-m", desktop.model, *flags], desktop.env)


@dataclass(frozen=True)
class Generation:
    speed: float
    counts: dict[str, int]  # what the daemon's grew by
    probabilities: object


def time_generation(server: Server, daemon: Daemon, prompt: str, n_tokens: int) -> Generation:
    """An earlier request computes the prompt, so that none of its reads count."""
    request = REQUEST | {"prompt": prompt, "cache_prompt": True, "n_probs": 1}
    server.ask("/completion", request | {"n_predict": 1})
    before = daemon.stats()
    answer = server.ask("/completion", request | {"n_predict": n_tokens})
    counts = {key: n - before[key] for key, n in daemon.stats().items() if isinstance(n, int)}
    if counts["private_reads"]:
        sys.exit("bench: llama-server read experts without the daemon")
    return Generation(answer["timings"]["predicted_per_second"], counts, answer["completion_probabilities"])
