"""A benchmark's results, as a table, JSON or a plot, always with the machine they came from."""

import contextlib
import importlib.metadata
import json
import platform
import statistics
from dataclasses import dataclass, field
from html import escape
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cpu_tbe.codegen.target import current_target
from cpu_tbe.system.cgroups import usable_cpus
from cpu_tbe_quant.report.plots import bars

Row = dict[str, Any]  # column names to a number, text or None; the first column names the case

_PEERS = "torch", "fbgemm-gpu-cpu", "fbgemm-gpu", "torchrec", "onnxruntime", "openvino"
_WIDTH_WHEN_PIPED = 220
_STYLE = "text { font: 12px sans-serif; fill: #1c2330 } .model { fill: #2563c9 } .original { fill: #b9c2d2 }"


@dataclass
class Report:
    title: str
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    plotted: str = "speedup"  # the column that a plot shows

    def compare(self, work: str, measured: float, baseline: float | None, against: str, target: str = "-") -> None:
        """Add a row to a report whose cases each have their own baseline."""
        figures = {"measured": measured, "baseline": baseline, "ratio": baseline and measured / baseline}
        self.rows.append({"work": work, **figures, "target": target, "the baseline is": against})

    def summarize(self, *columns: str) -> "Report":
        """Add the geometric mean and the worst of these columns of ratios."""
        for column in columns:
            if ratios := [row[column] for row in self.rows if row.get(column)]:
                self.summary[f"{column}, geometric mean"] = statistics.geometric_mean(ratios)
                self.summary[f"{column}, worst"] = min(ratios)
        return self

    def show(self, as_json: bool) -> None:
        if as_json:
            content = {name: getattr(self, name) for name in ("title", "rows", "summary", "notes")}
            print(json.dumps(content | {"machine": _machine()}, indent=1))
            return
        table = Table(title=Text(self.title), box=box.MARKDOWN, title_justify="left")
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        for name in columns:
            table.add_column(Text(name), justify="left" if name == columns[0] else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(_cell(row.get(name))) for name in columns))
        Console(width=None if Console().is_terminal else _WIDTH_WHEN_PIPED).print(table)
        print(*_pairs(self.summary), *self.notes, ", ".join(_pairs(_machine())), sep="\n")

    def svg(self) -> str:
        """A bar for each case. A speed-up is drawn as our time within the peer's."""
        column = self.plotted
        if not any(row.get(column) for row in self.rows):  # no peer, so no ratios
            column = next(name for name, value in self.rows[0].items() if isinstance(value, float))
        values = [(_cell(next(iter(row.values()))), row[column]) for row in self.rows if row.get(column)]
        if column == "speedup":
            legend = "Our time in blue, the fastest peer's in grey, and the speed-up"
            rows = [(case, 1.0, 1 / value, f"{_cell(value)}\u00d7") for case, value in values]
        else:
            legend, rows = column, [(case, 0.0, value, _cell(value)) for case, value in values]
        lines = self.title, f"{legend}; on {current_target().cpu}"
        heading = "".join(f'<text x="8" y="{18 * (n + 1)}">{escape(line)}</text>' for n, line in enumerate(lines))
        longest = max(len(case) for case, _ in values)
        width, height = max(7 * longest + 354, 7 * max(map(len, lines))), 19 * len(rows) + 2
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height + 52}"><style>{_STYLE}</style>'
            f'<rect width="100%" height="100%" fill="white"/>{heading}'
            f'<svg y="46" height="{height}">{bars(legend, rows, longest)}</svg></svg>'
        )


def _machine() -> dict[str, Any]:
    target = current_target()
    facts = {"cpu": target.cpu, "isa": target.name, "cores": usable_cpus(), "python": platform.python_version()}
    for package in ("cpu-tbe", "numba", "numpy", *_PEERS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def _pairs(values: dict[str, Any]) -> list[str]:
    return [f"{name}: {_cell(value)}" for name, value in values.items()]
