"""A benchmark's results, as a table, JSON or a plot, always with the machine they came from."""

import contextlib
import importlib.metadata
import json
import platform
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cpu_tbe.errors import InvalidInput

_PACKAGES = (
    "cpu-tbe",
    "numba",
    "numpy",
    "torch",
    "fbgemm-gpu-cpu",
    "fbgemm-gpu",
    "torchrec",
    "onnxruntime",
    "openvino",
)
_WIDTH_WHEN_PIPED = 220


@dataclass
class Report:
    """Each row maps column names to a number, text or None; its first column names the case."""

    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    plotted: str = "speedup"  # the column that a plot shows

    def summarize(self, column: str) -> None:
        """Add the geometric mean and the worst of a column of ratios."""
        if ratios := [row[column] for row in self.rows if row.get(column)]:
            self.summary[f"{column}, geometric mean"] = statistics.geometric_mean(ratios)
            self.summary[f"{column}, worst"] = min(ratios)


def against_baseline(work: str, measured: float, baseline: float, against: str, target: str) -> dict[str, Any]:
    """A row of a report whose cases each have their own target."""
    figures = {"measured": measured, "baseline": baseline, "ratio": measured / baseline}
    return {"work": work, **figures, "target": target, "the baseline is": against}


def machine() -> dict[str, Any]:
    from cpu_tbe.codegen.target import current_target
    from cpu_tbe.system.cgroups import usable_cpus

    target = current_target()
    facts = {"cpu": target.cpu, "isa": target.name, "cores": usable_cpus(), "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def _pairs(pairs: Iterable[tuple[str, Any]], separator: str) -> Text:
    return Text(separator.join(f"{name}: {_cell(value)}" for name, value in pairs))


def print_report(report: Report, as_json: bool = False, plot: Path | None = None) -> None:
    if as_json:
        content = {key: value for key, value in asdict(report).items() if key != "plotted"}
        print(json.dumps(content | {"machine": machine()}, indent=1))
    else:
        console = Console(width=None if Console().is_terminal else _WIDTH_WHEN_PIPED)
        table = Table(title=Text(report.title), box=box.MARKDOWN, title_justify="left")
        columns = list(dict.fromkeys(name for row in report.rows for name in row))
        for name in columns:
            table.add_column(Text(name), justify="left" if name == columns[0] else "right", overflow="fold")
        for row in report.rows:
            table.add_row(*(Text(_cell(row.get(name))) for name in columns))
        console.print(table)
        for text in (_pairs(report.summary.items(), "\n"), *map(Text, report.notes), _pairs(machine().items(), ", ")):
            console.print(text, soft_wrap=True)
    if plot:
        _plot(report, plot)


def _plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    column = report.plotted
    if not any(row.get(column) for row in report.rows):  # no peer, so no ratios
        column = next(name for name, value in report.rows[0].items() if isinstance(value, float))
    rows = [row for row in report.rows if row.get(column) is not None]
    figure = Figure(figsize=(9, 1.4 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), [row[column] for row in rows], color="#3b6ea5")
    axes.bar_label(bars, [_cell(row[column]) for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), [str(next(iter(row.values()))) for row in rows])
    axes.set(xlabel=column, title=report.title, ylim=(len(rows) - 0.4, -0.6), xmargin=0.08)
    if column == "speedup":
        axes.axvline(1, color="black", linewidth=0.8)
    try:
        figure.savefig(path, dpi=130)
    except ValueError as error:
        raise InvalidInput(f"cannot write the plot {path}: {error}") from None
