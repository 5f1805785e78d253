"""A user's machine: a memory limit, an empty home folder, and no daemon until `expertctl run` starts one."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.support.builds import BUILD
from bench.support.machine import drop_from_page_cache
from tests.fixtures.cgroups import Cgroup, memory_limit


def added_flags(log: str) -> tuple[str, ...]:
    """Those that expertd says it has added for speed."""
    found = re.search(r"^expertd: .* as with --no-repack (.*)$", log, re.M)
    return tuple(found[1].split()) if found else ()


@dataclass(frozen=True)
class Desktop:
    model: Path
    cgroup: Cgroup
    folder: Path
    expertctl: Path

    @property
    def env(self) -> dict[str, str]:
        homes = {f"XDG_{kind}_HOME": str(self.folder) for kind in ("STATE", "CACHE", "CONFIG")}
        return os.environ | homes | {"EXPERTD_SOCKET": str(self.folder / "socket")}

    def prefix(self, options: list[str] | None) -> list[str]:
        """What goes in front of a command. `options` are those of `expertctl run`, or None for stock."""
        return self.cgroup.wrap([] if options is None else [str(self.expertctl), "run", *options, "--"])

    def has_daemon(self) -> bool:
        return (self.folder / "socket").exists()

    def stats(self) -> Any:
        return json.loads(subprocess.check_output([self.expertctl, "stats", "--json"], env=self.env))


@contextmanager
def desktop(model: Path, limit: int | None, build: Path = BUILD) -> Iterator[Desktop]:
    """It begins cold. The limit covers llama.cpp, the daemon and the page cache. Its daemon ends with it."""
    drop_from_page_cache(model)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, memory_limit(limit) as cgroup:
        yield Desktop(model, cgroup, Path(folder), build / "client/expertctl")
