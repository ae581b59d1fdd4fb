"""A comparison as one self-contained HTML page."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from cpu_tbe.errors import printable
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.report.comparison import (
    METRIC_COLUMNS,
    Comparison,
    drift_details,
    drift_line,
    metric_rows,
    rows_text,
)
from cpu_tbe_quant.report.plots import Axes, bars, extent
from cpu_tbe_quant.report.summary import TABLE_COLUMNS, relative_error, table_rows
from cpu_tbe_quant.terminal import size_text

_MOST_BARS, _MOST_DOTS, _BINS, _CURVE_POINTS = 15, 2000, 41, 200
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #566175; --rule: #dde2ea; --page: #fff; --card: #f4f6fa;
  --model: #2563c9; --original: #b9c2d2; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf2; --soft: #a3adc0; --rule: #333c4d; --page: #141922;
  --card: #1d2430; --model: #6aa5ff; --original: #596479; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 1040px;
  margin: 0 auto; padding: 24px 16px 48px; overflow-wrap: anywhere; }
h1 { font-size: 26px; margin: 0; } h2 { font-size: 19px; margin: 32px 0 4px; } p { color: var(--soft); margin: 4px 0; }
.cards, .plots { display: grid; gap: 16px; margin: 16px 0; }
.cards { grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); }
.plots { grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 1fr)); gap: 20px 32px; }
.cards div { background: var(--card); border-radius: 8px; padding: 12px 16px; color: var(--soft); }
.cards b { display: block; font-size: 24px; color: var(--ink); }
figure { margin: 0; } figcaption { font-weight: 600; margin-bottom: 6px; }
svg { width: 100%; } text { font-size: 12px; fill: var(--soft); }
.model { fill: var(--model); } .original { fill: var(--original); }
polyline.model { fill: none; stroke: var(--model); stroke-width: 1.5; }
polyline.original { fill: none; stroke: var(--original); stroke-width: 5; stroke-linejoin: round; }
.grid { stroke: var(--rule); } .dots { stroke: var(--model); stroke-width: 3; stroke-linecap: round; opacity: .6; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100%; }
th, td { padding: 4px 10px; border-bottom: 1px solid var(--rule); text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; }
"""


def _safe(text: str) -> str:
    return escape(printable(text))


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f'<th scope="col">{_safe(name)}</th>' for name in columns)
    body = "".join(f"<tr>{''.join(f'<td>{_safe(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _figures(figures: Iterator[tuple[str, str]]) -> str:
    inner = "".join(f"<figure><figcaption>{_safe(caption)}</figcaption>{svg}</figure>" for caption, svg in figures)
    return f'<div class="plots">{inner}</div>'


def _cards(facts: dict[str, Any]) -> str:
    before = sum(table["quantization"]["source_bytes"] for table in facts["tables"].values())
    after = sum(table["bytes"] for table in facts["tables"].values())
    cards = [
        ("Tables", size_text(after), f"{after / before:.0%} of {size_text(before)}"),
        (f"Mean {facts['outputs']} drift", f"{facts['drift']['mean']:.1e}", f"at most {facts['drift']['max']:.1e}"),
        *((name[0].upper() + name[1:], value, f"change {change}") for name, _, value, change in metric_rows(facts)),
    ]
    inner = "".join(f"<div>{name}<b>{value}</b>{note}</div>" for name, value, note in cards)
    return f'<div class="cards">{inner}</div>'


def _roc(labels: Array, scores: Array) -> list[Array]:
    """The share of negatives, then of positives, that score at or above falling thresholds."""
    thresholds = np.concatenate([[np.inf], np.quantile(scores, np.linspace(1, 0, _CURVE_POINTS))])
    classes = [np.sort(scores[labels == label]) for label in (0, 1)]
    return [1 - ranked.searchsorted(thresholds) / len(ranked) for ranked in classes]


def _drift_plots(comparison: Comparison) -> Iterator[tuple[str, str]]:
    what = "score" if comparison.facts["outputs"] == "score" else "embedding value"
    before, drift = comparison.original, comparison.converted - comparison.original
    reach = float(np.abs(drift).max()) or 1.0
    counts, edges = np.histogram(drift.astype(np.float64), _BINS, (-reach, reach))
    axes = Axes((-reach, reach), (0, max(5, int(counts.max()))), "model minus original", "count")
    axes.steps(edges, counts)
    yield f"How far each {what} moved", axes.svg()
    shown = np.append(np.arange(0, len(drift), -(-len(drift) // _MOST_DOTS)), np.abs(drift).argmax())
    axes = Axes(extent(before), (-reach, reach), f"original {what}", "model minus original")
    axes.dots(before[shown], drift[shown])
    yield "Where they moved" + (" (a sample, with the worst)" if len(drift) > _MOST_DOTS else ""), axes.svg()
    if comparison.labels is not None and comparison.facts["auc"]:
        axes = Axes((0, 1), (0, 1), "false positive rate", "true positive rate")
        for style, scores in (("original", before), ("model", comparison.converted)):
            false, true = _roc(comparison.labels, scores)
            axes.line(false, true, style)
        yield "ROC curve: original in grey, model in blue", axes.svg()
        shares = np.linspace(0, 1, _CURVE_POINTS)
        axes = Axes((0, reach), (0, 1), "drift", "share of rows")
        axes.line(np.quantile(np.abs(drift), shares), shares, "model")
        yield "Rows within a given drift", axes.svg()


def _table_plots(tables: dict[str, Any]) -> Iterator[tuple[str, str]]:
    named = [(printable(name), table) for name, table in tables.items()]
    sizes = [(name, t["quantization"]["source_bytes"], t["bytes"], size_text(t["bytes"])) for name, t in named]
    errors = [(name, 0.0, relative_error(t), f"{relative_error(t):.2%}") for name, t in named]
    cut = f" (top {_MOST_BARS})" if len(tables) > _MOST_BARS else ""
    for caption, rows in (("Size: original in grey, model in blue", sizes), ("RMS error over RMS weight", errors)):
        yield caption + cut, bars(caption, sorted(rows, key=lambda row: -max(row[1:3]))[:_MOST_BARS])


def render_page(comparison: Comparison) -> str:
    facts = comparison.facts
    metrics = metric_rows(facts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Quantization report: {_safe(facts["model"])}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>Quantization report</h1>
<p><b>{_safe(facts["model"])}</b> beside its original, {_safe(facts["original"])},
on {rows_text(facts)} of {_safe(facts["data"])}.</p>
{_cards(facts)}
<h2>{facts["outputs"].capitalize()} drift</h2>
<p>Absolute difference from the original: {drift_line(facts["drift"])}.</p>
{"".join(f"<p>Drift {_safe(line)}.</p>" for line in drift_details(facts))}
{_figures(_drift_plots(comparison))}
{_table(METRIC_COLUMNS, metrics) if metrics else "<p>AUC and log-loss need scores and 0/1 labels.</p>"}
<h2>Tables</h2>
<p>Errors are over every weight, whether or not these rows read it.</p>
{_figures(_table_plots(facts["tables"]))}
{_table(TABLE_COLUMNS, table_rows(facts["tables"]))}
</body>
</html>
"""
