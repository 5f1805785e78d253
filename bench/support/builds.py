"""Runs the programs of a build folder, which may be of another version than this tree."""

import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("EXPERTD_BUILD", "build")).absolute()
LLAMA = Path(os.environ.get("LLAMA_BIN", ""))


@contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """The process is stopped at the end, if it has not exited by then."""
    with subprocess.Popen([str(word) for word in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@dataclass(frozen=True)
class Daemon:
    """A running daemon. Its clients come from the same build."""

    build: Path
    process: subprocess.Popen[str]
    socket: Path
    log: Path

    @property
    def env(self) -> dict[str, str]:
        return os.environ | {"EXPERTD_SOCKET": str(self.socket), "XDG_CONFIG_HOME": str(self.socket.parent)}

    @property
    def expertctl(self) -> Path:
        return self.build / "client/expertctl"

    def answers(self) -> bool:
        return subprocess.run([self.expertctl, "stats"], env=self.env, capture_output=True).returncode == 0

    def ctl(self, *arguments: object) -> str:
        command = [str(word) for word in (self.expertctl, *arguments)]
        result = subprocess.run(command, env=self.env, text=True, capture_output=True)
        if result.returncode:
            raise SystemExit(f"bench: {' '.join(command)} failed:\n{result.stderr}")
        return result.stdout

    def stats(self) -> Any:
        return json.loads(self.ctl("stats", "--json"))

    def processor_time(self) -> Counter[str]:
        """By the names of the daemon's threads, in nanoseconds."""
        used: Counter[str] = Counter()
        for thread in Path(f"/proc/{self.process.pid}/task").iterdir():
            used[(thread / "comm").read_text().strip()] += int((thread / "schedstat").read_text().split()[0])
        return used

    def client(
        self, *arguments: object, wrapper: Sequence[str] = ()
    ) -> AbstractContextManager[subprocess.Popen[str]]:
        """Starts tests/hosts/verifier, which takes the slices of a script and computes nothing."""
        command = [*wrapper, self.build / "tests/verifier", *arguments, "--script", "/dev/stdin"]
        return running(command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1)

    def perform(self, script: str, *arguments: object, timeout: float | None = None) -> Any:
        """Runs a client to the end of its script, and returns its counters."""
        with self.client(*arguments) as client:
            counters = client.communicate(script, timeout)[0]
        if client.returncode:
            raise SystemExit(f"bench: a client of {self.build} exited with status {client.returncode}")
        return json.loads(counters)


@contextmanager
def running_daemon(
    build: Path, arena: int | str, *flags: str, wrapper: Sequence[str] = ()
) -> Iterator[Daemon]:
    """A new daemon, with no pins and no profiles."""
    with tempfile.TemporaryDirectory() as folder:
        socket, log = Path(folder, "socket"), Path(folder, "log")
        command = [*wrapper, build / "daemon/expertd", "--socket", socket, "--arena", arena, *flags]
        with log.open("w") as errors, running(command, stderr=errors) as process:
            daemon = Daemon(build, process, socket, log)
            while not daemon.answers():
                if process.poll() is not None:
                    raise SystemExit(f"bench: the daemon of {build} did not start:\n{log.read_text()}")
                time.sleep(0.01)
            yield daemon


def expert_bytes(model: Path) -> int:
    plan = subprocess.run(
        [BUILD / "client/expertctl", "plan", model, "--json", "--no-speed"], stdout=subprocess.PIPE
    )
    if plan.returncode:
        raise SystemExit(plan.returncode)
    return int(json.loads(plan.stdout)["expert_bytes"])


def script_line(n_tokens: int, group: int, experts: Sequence[int]) -> str:
    return f"{n_tokens} {group} {' '.join(map(str, experts))}\n"


def every_expert_once(n_groups: int, n_experts: int, top_k: int, n_tokens: int = 1) -> list[str]:
    """A script that goes through the groups again and again, and misses every slice."""
    stride = n_experts // top_k
    return [
        script_line(n_tokens, group, range(first, n_experts, stride))
        for first in range(stride)
        for group in range(n_groups)
    ]
