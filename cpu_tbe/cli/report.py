"""`cpu-tbe report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli.app import app


def _writable_page(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite data or weights
        raise typer.BadParameter("the page's name must end in .html")
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


@app.command()
def report(
    model_dir: Annotated[Path, typer.Argument(help="The converted model.")],
    original: Annotated[Path, typer.Argument(help="Its float checkpoint or ONNX model, or an fp32 snapshot.")],
    data: Annotated[str, typer.Argument(help="Rows to score, in any file that `score` reads.")],
    label: Annotated[str | None, typer.Option(help="The column of 0/1 labels. Default: label, if present.")] = None,
    output: Annotated[str | None, typer.Option(help="Compare only this output; the labels are its own.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="Use at most this many rows.")] = 1_000_000,
    html: Annotated[Path | None, typer.Option(callback=_writable_page, help="Also write a page with plots.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Compare a model with its float original: size, error, score drift, AUC and log-loss."""
    from cpu_tbe_quant.report.comparison import METRIC_COLUMNS, Pair, drift_details, drift_line, metric_rows, rows_text
    from cpu_tbe_quant.report.page import render_page
    from cpu_tbe_quant.report.summary import print_tables
    from cpu_tbe_quant.terminal import print_table, progress

    pair = Pair(model_dir, original)
    with progress("Comparing", pair.values) as advance:
        comparison = pair.compare(data, rows, label, output, advance)
    if html:
        html.write_text(render_page(comparison), encoding="utf-8")
    facts = comparison.facts
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    print_tables(facts["tables"])
    print(f"\n{facts['outputs']} drift on {rows_text(facts)}: {drift_line(facts['drift'])}")
    print("".join(f"  {line}\n" for line in drift_details(facts)))
    if metrics := metric_rows(facts):
        print_table(METRIC_COLUMNS, metrics)
    elif facts["outputs"] == "score":
        print("AUC and log-loss need 0/1 labels; name their column with --label")
    if html:
        print(f"\nwrote {html}")
