"""`cpu-tbe convert`."""

import re
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.errors import InvalidInput, shown


def _size(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Size")


def _proof(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Proof")


@app.command()
def convert(
    checkpoint: Annotated[
        Path, typer.Argument(help="An ONNX model; or safetensors, .npy, .npz, .pt, or a folder of shards.")
    ],
    model_dir: Annotated[Path | None, typer.Argument(help="The snapshot folder to create, such as ctr/1.")] = None,
    config: Annotated[Path | None, typer.Option(help="A model.toml: features, transforms, tables, head.")] = None,
    write_config: Annotated[Path | None, typer.Option(help="Write a config to start from, and stop.")] = None,
    tensor: Annotated[list[str] | None, typer.Option(help="Use only this key or glob; repeatable.")] = None,
    pooling: Annotated[
        str | None, typer.Option(help="sum or mean, as in training. Without it, a checkpoint's features take one id.")
    ] = None,
    includes: Annotated[
        list[str] | None,
        typer.Option(metavar="PRODUCER=N", help="The last update that the checkpoint includes, or stream=N:TOKEN."),
    ] = None,
    format: Annotated[
        str | None,
        _size(
            "int8 (the default), int4, int2, int8x, int4x, fp8, fp16, bf16 or fp32. "
            "A table that it would ruin stays wider."
        ),
    ] = None,
    method: Annotated[str, _size("minmax gives TorchRec's bytes; search is slower and has less error.")] = "minmax",
    dense_format: Annotated[
        str | None,
        _size("fp32, int16 or int8, for wide layers. Default: int16 where it adds little to the tables' error."),
    ] = None,
    budget: Annotated[str | None, _size("Choose a format for each table to fit, say, 2GB.", "SIZE")] = None,
    sample: Annotated[str | None, _size("Real rows on which to measure drift.", "ROWS")] = None,
    verify: Annotated[str | None, _proof("Score these rows, and fail unless they match --expect.", "ROWS")] = None,
    expect: Annotated[str | None, _proof("The trainer's scores for those rows.", "SCORES")] = None,
    expect_column: Annotated[str | None, _proof("The column of --expect. Default: score.")] = None,
    tolerance: Annotated[float | None, _proof("Largest difference allowed. Default: 0.001.")] = None,
) -> None:
    """Quantize an ONNX model or a checkpoint into a model that can be served."""
    needs = [("--verify", verify, "--expect", expect)]
    needs += [("--expect", expect, "--verify", verify), ("--expect-column", expect_column, "--verify", verify)]
    for flag, value, other, other_value in [*needs, ("--tolerance", tolerance, "--verify", verify)]:
        if value is not None and other_value is None:
            raise typer.BadParameter(f"{flag} needs {other}")
    if (model_dir is None) == (write_config is None):
        raise typer.BadParameter("give either MODEL_DIR, to convert, or --write-config FILE")
    if tolerance is not None and not tolerance >= 0:
        raise typer.BadParameter("--tolerance must be 0 or more")
    if pooling not in (None, "sum", "mean"):
        raise typer.BadParameter("--pooling must be sum or mean")

    producers = dict(map(_included, includes or ()))

    from cpu_tbe.snapshot.folder import require_new
    from cpu_tbe_quant.config.model_config import read_config
    from cpu_tbe_quant.conversion import Options, read_model, write_model
    from cpu_tbe_quant.report import summary
    from cpu_tbe_quant.starter.config_text import starter_for

    options = Options(format, method, dense_format, budget, sample)
    if model_dir is None:
        assert write_config is not None
        _write_starter(starter_for(checkpoint, tensor or []), write_config)
        return
    settings = replace(read_config(config), pooling=pooling)
    original = read_model(checkpoint, settings, tensor or [], format, verify is not None)
    require_new(model_dir)  # before the long search for a budget
    proof = None
    if verify is not None and expect is not None:
        from cpu_tbe_quant.report.verify import Verification

        proof = Verification.of(original, verify, expect, expect_column, tolerance)
        original = proof.original
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # so that the draft is removed
    notes, precision = write_model(original, model_dir, options, producers, proof.approve if proof else lambda _: None)
    notes += precision
    if proof:
        notes += [f"verified {proof.count:,} scores: the largest difference is {proof.largest:.1e}"]
    features = {} if original.is_imported else original.definition.inputs.features
    if single := [name for name, x in features.items() if x.length == 1 and not settings.given(name).get("length")]:
        notes += [f"these take one id in a row; for lists, give --pooling sum or mean: {shown(single, 200)}"]
    description = summary.describe(model_dir)
    summary.print_tables(description["tables"])
    summary.print_left_out(original.left_out)
    if original.is_imported:
        print()
        summary.print_interface(summary.describe_interface(model_dir), description["features"])
    print(*notes, f"wrote {model_dir}: {summary.headline(description)}", sep="\n")


def _included(flag: str) -> tuple[str, int | str]:
    if found := re.fullmatch(r"(stream)=([0-9]{1,18}:[0-9a-f]{16})", flag):
        return found[1], found[2]
    if not (found := re.fullmatch(r"(.+)=([0-9]{1,18})", flag)):
        raise typer.BadParameter("--includes takes a producer's name and a sequence, such as trainer=41")
    return found[1], int(found[2])


def _write_starter(text: str, path: Path) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InvalidInput(f"{path} already exists; choose another name, so that your edits are not lost") from None
    print(f"wrote {path}; edit it, then convert with --config {path}")
