"""Checks that the C sources include each other in one direction only. Usage: check_includes.py FILE...

Run it from the top of the tree. A module is x.c with x.h. Folders are compared with their siblings, and the
files that lie directly in a folder count as one more sibling of its subfolders.
"""

import graphlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
PUBLIC_HEADERS = "client/lib/include"


@dataclass(frozen=True)
class Include:
    source: Path
    line: int
    header: Path

    def __str__(self) -> str:
        return f"{self.source}:{self.line}: includes {self.header}"


@dataclass(frozen=True)
class Rule:
    """Sources must not include `hidden` headers. Each field lists folders or modules."""

    reason: str
    hidden: tuple[str, ...]
    sources: tuple[str, ...] = (".",)
    except_headers: tuple[str, ...] = ()
    except_sources: tuple[str, ...] = ()

    def forbids(self, include: Include) -> bool:
        return (
            within(include.source, self.sources)
            and within(include.header, self.hidden)
            and not within(include.source, self.except_sources)
            and not within(include.header, self.except_headers)
        )


RULES = (
    Rule("the daemon and its clients share only proto/", hidden=("client",), sources=("daemon",)),
    Rule("the daemon and its clients share only proto/", hidden=("daemon",), sources=("client",)),
    Rule(
        "the cache is used through cache/cache.h",
        hidden=("cache",),
        except_headers=("cache/cache",),
        except_sources=("cache", "tests/cache"),
    ),
    Rule(
        "libexpertd is used through its public header, and its slices' hashes",
        hidden=("client/lib",),
        except_headers=(PUBLIC_HEADERS, "client/lib/slice_hashes"),
        except_sources=("client/lib",),
    ),
    Rule("the kernels know no ggml", hidden=("client/llama",), sources=("client/kernels",)),
    Rule(
        "daemon/io knows no model and no peer",
        hidden=("daemon/model", "daemon/peer"),
        sources=("daemon/io",),
    ),
)

Edge = tuple[str, str]


def within(path: Path, places: Iterable[str]) -> bool:
    return any(path.with_suffix("").is_relative_to(place) for place in places)


def read_includes(source: Path) -> Iterator[Include]:
    """Leaves out system headers and generated ones, which are not in the tree."""
    for number, line in enumerate(source.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            places = (Path(os.path.normpath(Path(f, match[1]))) for f in (source.parent, ".", PUBLIC_HEADERS))
            if header := next((place for place in places if place.is_file()), None):
                yield Include(source, number, header)


def between_modules(include: Include) -> Edge:
    return str(include.source.with_suffix("")), str(include.header.with_suffix(""))


def between_folders(include: Include) -> Edge:
    """The two siblings at which the paths part. A folder's own files are written as folder/*."""
    common = Path(os.path.commonpath([include.source.parent, include.header.parent]))

    def sibling(path: Path) -> str:
        return (
            f"{common / '*'}" if path.parent == common else f"{common / path.relative_to(common).parts[0]}/"
        )

    return sibling(include.source), sibling(include.header)


def find_cycles(kind: str, includes: Iterable[Include], edge_of: Callable[[Include], Edge]) -> Iterator[str]:
    edges = {edge: include for include in includes if (edge := edge_of(include))[0] != edge[1]}
    while True:
        graph: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for source, header in edges:
            graph.add(header, source)
        try:
            graph.prepare()
            return
        except graphlib.CycleError as error:
            cycle: list[str] = error.args[1]
        # The search goes on without this cycle's edges, so that one run shows every tangle.
        steps = "".join(f"\n    {edges.pop(edge)}" for edge in itertools.pairwise(cycle))
        yield f"{kind} include each other: {' -> '.join(cycle)}{steps}"


def main(names: list[str]) -> int:
    if not names:
        sys.exit("Usage: check_includes.py FILE...")
    includes = [include for name in sorted(names) for include in read_includes(Path(name))]
    faults = [
        *(f"{include}, but {rule.reason}" for include in includes for rule in RULES if rule.forbids(include)),
        *find_cycles("modules", includes, between_modules),
        *find_cycles("folders", includes, between_folders),
    ]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
