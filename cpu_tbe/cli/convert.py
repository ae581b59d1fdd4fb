"""`cpu-tbe convert`."""

from pathlib import Path
from typing import Annotated

import typer

from cpu_tbe.cli import app


@app.command()
def convert(
    checkpoint: Annotated[Path, typer.Argument(help="Safetensors, .npy, .npz, .pt, or a folder of shards.")],
    model_dir: Annotated[Path, typer.Argument(help="The snapshot folder to create, such as ctr/1.")],
    format: Annotated[str | None, typer.Option(help="Row format. Default: int8.")] = None,
    config: Annotated[Path | None, typer.Option(help="A model.toml: features, transforms, tables, head.")] = None,
    tensor: Annotated[list[str] | None, typer.Option(help="Use only this key or glob; repeatable.")] = None,
) -> None:
    """Quantize a checkpoint into a model that can be served."""
    from cpu_tbe.formats import DEFAULT_METHOD, format_named
    from cpu_tbe.quant import summary
    from cpu_tbe.quant.config import read_config
    from cpu_tbe.quant.convert import plain_codecs, write_model
    from cpu_tbe.quant.importers import open_checkpoint
    from cpu_tbe.quant.original import read_original
    from cpu_tbe.quant.terminal import progress

    if format is not None:
        format_named(format)
    original = read_original(open_checkpoint(checkpoint).select(tensor or []), read_config(config), format)
    with progress("Converting", sum(table.rows * table.dim for table in original.tables.values())) as advance:
        write_model(original, plain_codecs(original, format, DEFAULT_METHOD), model_dir, advance)
    description = summary.describe(model_dir)
    summary.print_tables(description["tables"])
    summary.print_left_out(original.left_out)
    print(f"wrote {model_dir}: {summary.headline(description)}")
