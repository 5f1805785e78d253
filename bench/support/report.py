"""The benchmark's results as a table, JSON and a plot."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from bench.support.runs import Figures

GIB = 1 << 30


@dataclass
class Row:
    limit: int | None
    name: str
    runs: list[Figures] = field(default_factory=list)
    same_text: bool = True  # as the first run of all
    error: str = ""

    def values(self, key: str) -> list[float]:
        return [run[key] for run in self.runs if math.isfinite(run.get(key, math.inf))]

    def median(self, key: str) -> float | None:
        return statistics.median(self.values(key)) if self.values(key) else None


def limit_label(limit: int | None) -> str:
    return f"{limit / GIB:.3g} GiB" if limit else "none"


def _speed(row: Row, stock: Row, key: str) -> str:
    median, base = row.median(key), stock.median(key)
    if median is None:
        return "-"
    ratio = f" **{median / base:.2f}x**" if base and row is not stock else ""
    form = ".3g" if max(row.values(key)) < 999 else ".0f"
    return f"{median:{form}} ({min(row.values(key)):{form}}-{max(row.values(key)):{form}}){ratio}"


def _figure(row: Row, key: str, scale: float, form: str) -> str:
    median = row.median(key)
    return "-" if median is None else form.format(median * scale)


def _floor(row: Row, rows: list[Row]) -> str:
    """No run is quicker than it is with everything resident, or than the disk is at its reads."""
    seconds, n_bytes, bandwidth = map(row.median, ("seconds", "daemon_bytes_read", "disk_bandwidth"))
    if not (row.limit and seconds and n_bytes and bandwidth):
        return "-"
    name = row.name.partition(", arena")[0]
    resident = next((each.median("seconds") for each in rows if not each.limit and each.name == name), None)
    floor, cause = max((resident or 0, "cores"), (n_bytes / bandwidth, "disk" if resident else "disk alone"))
    return f"{floor:.1f} s ({cause}) **{seconds / floor:.2f}x**"


def table(rows: list[Row]) -> str:
    lines = [
        "| Limit | Run | Prompt tok/s | Generation tok/s | First token | Peak GiB | Arena GiB | Hits"
        " | Read GiB | Times simulated | Stalled | Disk GB/s | Time | Floor | Whole run |",
        "|---" * 15 + "|",
    ]
    for row in rows:
        stocks = [other for other in rows if other.name == "stock"]
        stock = next((other for other in stocks if other.limit == row.limit), stocks[-1] if stocks else row)
        cells = [
            limit_label(row.limit),
            row.name + (" (failed)" if row.error else "" if row.same_text else " (other text)"),
            _speed(row, stock, "prompt_speed"),
            _speed(row, stock, "generation_speed"),
            _figure(row, "first_token_seconds", 1, "{:.1f} s"),
            _figure(row, "peak_bytes", 1 / GIB, "{:.2f}"),
            _figure(row, "arena_bytes", 1 / GIB, "{:.2f}"),
            _figure(row, "hit_rate", 100, "{:.0f}%"),
            _figure(row, "bytes_read", 1 / GIB, "{:.1f}"),
            _figure(row, "reads_to_simulation", 1, "{:.2f}"),
            _figure(row, "stall_seconds", 1, "{:.1f} s"),
            _figure(row, "disk_bandwidth", 1e-9, "{:.1f}"),
            _figure(row, "seconds", 1, "{:.1f} s"),
            _floor(row, rows),
            _figure(row, "whole_seconds", 1, "{:.1f} s"),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(rows: list[Row], title: str, path: Path) -> None:
    limits, names = (
        list(dict.fromkeys(row.limit for row in rows)),
        list(dict.fromkeys(row.name for row in rows)),
    )
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    width = 0.8 / len(names)
    for place, (key, heading) in enumerate([("generation_speed", "Generation"), ("prompt_speed", "Prompt")]):
        axes = figure.add_subplot(1, 2, place + 1, title=heading, xlabel="memory limit", ylabel="tokens/s")
        for i, name in enumerate(names):
            own = [row for row in rows if row.name == name and row.values(key)]
            places = [limits.index(row.limit) + (i + 0.5) * width - 0.4 for row in own]
            bars = axes.bar(places, [row.median(key) or 0 for row in own], width, label=name)
            axes.bar_label(bars, fmt="%.1f", fontsize=7)
        axes.set_xticks(range(len(limits)), [limit_label(limit) for limit in limits])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False
    )
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)


def write(rows: list[Row], setup: dict[str, str], stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    plain = [asdict(row) for row in rows]
    for row in plain:
        row["runs"] = [
            {key: round(x, 3) for key, x in run.items() if math.isfinite(x)} for run in row["runs"]
        ]
    Path(f"{stem}.json").write_text(json.dumps({"version": 1, **setup, "rows": plain}) + "\n")
    Path(f"{stem}.md").write_text("; ".join(setup.values()) + ".\n\n" + table(rows))
    plot(rows, f"{setup['model']}; {setup['workload']}", Path(f"{stem}.png"))
