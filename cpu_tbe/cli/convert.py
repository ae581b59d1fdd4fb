"""`cpu-tbe convert`."""

import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.errors import InvalidInput, printable, unknown

if TYPE_CHECKING:
    from cpu_tbe.embedding.codec import RowCodec
    from cpu_tbe_quant.checkpoint import Checkpoint
    from cpu_tbe_quant.original import Original

_DEFAULT_TOLERANCE = 1e-3


def _size(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Size")


def _proof(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Proof")


@app.command()
def convert(
    checkpoint: Annotated[Path, typer.Argument(help="Safetensors, .npy, .npz, .pt, or a folder of shards.")],
    model_dir: Annotated[Path | None, typer.Argument(help="The snapshot folder to create, such as ctr/1.")] = None,
    config: Annotated[Path | None, typer.Option(help="A model.toml: features, transforms, tables, head.")] = None,
    write_config: Annotated[Path | None, typer.Option(help="Write a config to start from, and stop.")] = None,
    tensor: Annotated[list[str] | None, typer.Option(help="Use only this key or glob; repeatable.")] = None,
    includes: Annotated[
        list[str] | None,
        typer.Option(metavar="PRODUCER=N", help="The last update that the checkpoint includes; stream=N for replicas."),
    ] = None,
    format: Annotated[str | None, _size("int8 (the default), int4, int2, fp8, fp16, bf16 or fp32.")] = None,
    method: Annotated[str, _size("minmax gives TorchRec's bytes; search is slower and has less error.")] = "minmax",
    budget: Annotated[str | None, _size("Choose a format for each table to fit, say, 2GB.", "SIZE")] = None,
    sample: Annotated[str | None, _size("Rows whose score drift --budget keeps least.", "ROWS")] = None,
    verify: Annotated[str | None, _proof("Score these rows, and fail unless they match --expect.", "ROWS")] = None,
    expect: Annotated[str | None, _proof("The trainer's scores for those rows.", "SCORES")] = None,
    expect_column: Annotated[str | None, _proof("Their column. Default: score.")] = None,
    tolerance: Annotated[float | None, _proof(f"Largest difference allowed. Default: {_DEFAULT_TOLERANCE}.")] = None,
) -> None:
    """Quantize a checkpoint into a model that can be served."""
    needs = [("--sample", sample, "--budget", budget), ("--verify", verify, "--expect", expect)]
    needs += [("--expect", expect, "--verify", verify), ("--expect-column", expect_column, "--verify", verify)]
    for flag, value, other, other_value in [*needs, ("--tolerance", tolerance, "--verify", verify)]:
        if value is not None and other_value is None:
            raise typer.BadParameter(f"{flag} needs {other}")
    if (model_dir is None) == (write_config is None):
        raise typer.BadParameter("give either MODEL_DIR, to convert, or --write-config FILE")
    if tolerance is not None and not tolerance >= 0:
        raise typer.BadParameter("--tolerance must be 0 or more")

    producers = dict(map(_included, includes or ()))

    from cpu_tbe.formats import format_named
    from cpu_tbe.model.files import write_snapshot
    from cpu_tbe.snapshot.folder import require_new
    from cpu_tbe_quant import summary
    from cpu_tbe_quant.config import METHODS, read_config
    from cpu_tbe_quant.importers import open_checkpoint
    from cpu_tbe_quant.original import read_original
    from cpu_tbe_quant.terminal import progress

    if format is not None:
        format_named(format)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if model_dir is None:
        assert write_config is not None
        _write_starter(open_checkpoint(checkpoint).select(tensor or []), write_config)
        return
    settings = read_config(config)
    original = read_original(open_checkpoint(checkpoint).select(tensor or []), settings, format, verify is not None)
    require_new(model_dir)  # before the long search for a budget
    proof = None
    if verify is not None and expect is not None:
        from cpu_tbe_quant.verify import Verification, read_scores

        expected = read_scores(expect, expect_column or "score")
        proof = Verification(verify, expected, _DEFAULT_TOLERANCE if tolerance is None else tolerance, original.doubts)
        proof.check_inputs(original)
    notes: list[str] = []
    if budget is None:
        codecs = {name: table.codec(format, method) for name, table in original.tables.items()}
    else:
        codecs, notes = _fit(original, budget, format, method, sample)
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # so that the draft is removed
    with progress("Converting", sum(table.rows * table.dim for table in original.tables.values())) as advance:
        sources = [table.source(codecs[name], advance) for name, table in original.tables.items()]
        write_snapshot(model_dir, sources, original.definition, producers, proof.approve if proof else lambda _: None)
    for eps in sorted(set(original.norms.values())):
        names = ", ".join(printable(name) for name, value in original.norms.items() if value == eps)
        notes += [f"folded BatchNorm with eps {eps:g} (head.batch_norm_eps): {names}"]
    if proof:
        notes += [f"verified {len(proof.expected):,} scores: the largest difference is {proof.largest:.1e}"]
    description = summary.describe(model_dir)
    summary.print_tables(description["tables"])
    summary.print_left_out(original.left_out)
    print(*notes, f"wrote {model_dir}: {summary.headline(description)}", sep="\n")


def _included(flag: str) -> tuple[str, int | str]:
    if found := re.fullmatch(r"(stream)=([0-9]{1,18}:[0-9a-f]{16})", flag):
        return found[1], found[2]
    if not (found := re.fullmatch(r"(.+)=([0-9]{1,18})", flag)):
        raise typer.BadParameter("--includes takes a producer's name and a sequence, such as trainer=41")
    return found[1], int(found[2])


def _write_starter(checkpoint: "Checkpoint", path: Path) -> None:
    from cpu_tbe_quant.starter import starter_config

    text = starter_config(checkpoint)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InvalidInput(f"{path} already exists; choose another name, so that your edits are not lost") from None
    print(f"wrote {path}; edit it, then convert with --config {path}")


def _fit(
    original: "Original", budget: str, format: str | None, method: str, rows: str | None
) -> "tuple[dict[str, RowCodec], list[str]]":
    from cpu_tbe.system.sizes import parse_size
    from cpu_tbe_quant.budget import SAMPLE_ROWS, fit_budget, values_to_read
    from cpu_tbe_quant.sample import read_sample
    from cpu_tbe_quant.terminal import progress, size_text

    if format and not any(table.packed for table in original.tables.values()):
        raise InvalidInput("--budget chooses the formats, so leave out --format; the config can fix a table's own")
    limit = parse_size(budget, "--budget")
    sample = None if rows is None else read_sample(rows, original.encoder(), SAMPLE_ROWS)
    with progress("Choosing formats", values_to_read(original, sample is not None)) as advance:
        choice = fit_budget(original, limit, method, sample, advance)
    note = f"the tables take {size_text(choice.nbytes)} of {size_text(limit)}; RMS {choice.measure} {choice.error:.2e}"
    note += f" on {sample.size:,} rows" if sample else ""
    if choice.single:
        note += f", against {choice.single[1]:.2e} for the best single format that fits, {choice.single[0]}"
    return choice.codecs, [note]
