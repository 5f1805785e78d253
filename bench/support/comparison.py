"""What the benchmarks that compare builds share: their options, their order of runs and their tables."""

import argparse
import re
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from bench.support import machine
from bench.support.builds import BUILD
from tests.fixtures.devices import Unavailable

T = TypeVar("T")


def _build_folder(text: str) -> Path:
    for program in "daemon/expertd", "client/expertctl", "tests/verifier":
        if not Path(text, program).exists():
            raise argparse.ArgumentTypeError(f"{text} has no {program}; give a build with -Dtests=true")
    return Path(text).absolute()


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive number")
    return int(text)


def parse_limit(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+\.?\d*)([MG])(iB)?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not like 512M or 2G")
    return int(float(found[1]) * (machine.MIB if found[2] == "M" else machine.GIB))


def parser(
    name: str, description: str | None, repeats: int, compares: bool = True
) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(f"scripts/bench {name}", description=description)
    add = result.add_argument
    if compares:
        add(
            "--against", type=_build_folder, metavar="BUILD", help="another build folder, to run side by side"
        )
    add("--repeats", type=_count, default=repeats, help="(default: %(default)s)")
    return result


def builds(arguments: argparse.Namespace) -> dict[str, Path]:
    """Each build, by its name in the table. Comparing a build with itself shows the noise."""
    return {"this": BUILD} | ({"other": arguments.against} if arguments.against else {})


@contextmanager
def workspace() -> Iterator[Path]:
    """A folder on the disk. SIGTERM unwinds the stack meanwhile, so that no mount or device stays behind."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("bench: terminated"))
    try:
        with tempfile.TemporaryDirectory(prefix="expertd-bench-", dir="/var/tmp") as folder:
            yield Path(folder)
    except (OSError, Unavailable) as error:
        sys.exit(f"bench: {error}")


def in_turns(runs: Iterable[T], repeats: int) -> Iterator[T]:
    """Every other round goes backwards, so that drift favours nobody."""
    order = list(runs)
    for repeat in range(repeats):
        yield from order[:: -1 if repeat % 2 else 1]


def spread(values: Iterable[float], form: str) -> str:
    """The median, and the range if there are several values."""
    ordered = sorted(values)
    extremes = f" ({ordered[0]:{form}}-{ordered[-1]:{form}})" if len(ordered) > 1 else ""
    return f"{statistics.median(ordered):{form}}{extremes}"


def ratio(values: Iterable[float], others: Iterable[float]) -> str:
    """Of the two medians."""
    base = statistics.median(others)
    return f"{statistics.median(values) / base:.2f}" if base else "-"


def paired(values: Iterable[float], others: Iterable[float]) -> str:
    """The ratios of runs that were made side by side."""
    return spread((a / b for a, b in zip(values, others, strict=True)), ".2f")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
