"""llama-server as a user starts it: under a memory limit, with `expertctl run` in front or without."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.llama.serving import SERVER
from bench.support.builds import BUILD, running
from bench.support.machine import drop_from_page_cache
from tests.fixtures.cgroups import Cgroup, memory_limit

EXPERTCTL = BUILD / "client/expertctl"
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def bytes_read() -> int:
    """By the whole machine, so that the daemon, page faults and kept prompts all count."""
    return 1024 * int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))["pgpgin"])


@dataclass(frozen=True)
class Server:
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
        found = re.search(
            r"^expertd: .* as with --no-repack (.*)$", self.log.read_text(errors="replace"), re.M
        )
        return found[1] if found else "None"


@dataclass(frozen=True)
class Desktop:
    model: Path
    cgroup: Cgroup
    folder: Path

    @property
    def env(self) -> dict[str, str]:
        homes = {f"XDG_{kind}_HOME": str(self.folder) for kind in ("STATE", "CACHE", "CONFIG")}
        return os.environ | homes | {"EXPERTD_SOCKET": str(self.folder / "socket")}

    def stats(self) -> Any:
        return json.loads(subprocess.check_output([EXPERTCTL, "stats", "--json"], env=self.env))

    @contextmanager
    def server(self, options: list[str] | None, *flags: object) -> Iterator[Server]:
        """`options` are those of `expertctl run`, or None for stock. It raises OSError if the server dies."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        prefix = [] if options is None else [EXPERTCTL, "run", *options, "--"]
        command = [*self.cgroup.wrap(), *prefix, SERVER, "-m", self.model, "--port", port, *flags]
        server = Server(f"http://127.0.0.1:{port}", self.folder / "server.log")
        with (
            server.log.open("w") as log,
            running(command, env=self.env, stdout=log, stderr=log) as process,
        ):
            while not server.is_ready():
                if process.poll() is not None:
                    raise OSError(f"llama-server ended:\n{server.log.read_text(errors='replace')[-1000:]}")
                time.sleep(0.05)
            yield server


@contextmanager
def desktop(model: Path, limit: int | None) -> Iterator[Desktop]:
    """It begins cold, with no daemon, profile or kept prompt."""
    drop_from_page_cache(model)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, memory_limit(limit) as cgroup:
        yield Desktop(model, cgroup, Path(folder))
