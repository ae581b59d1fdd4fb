"""Conversion: the range search's error beside TorchRec's recipe, and the peak memory of `cpu-tbe convert`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import BadParameter, Option

from cpu_tbe.bench import SEED
from cpu_tbe.bench.lab import COMMAND, Lab, output_of
from cpu_tbe.bench.options import Seed
from cpu_tbe.bench.report import Report
from cpu_tbe.embedding.table import Table
from cpu_tbe.formats import BY_NAME, DEFAULT_METHOD
from cpu_tbe.snapshot.tensor_file import Tensor, file_chunks
from cpu_tbe.system.arrays import FLOAT32, Floats
from cpu_tbe_quant.checkpoints.readers import open_checkpoint

_DIM, _TABLES, _BLOCK_ROWS = 128, 4, 8192
# A child's peak starts at its parent's size, so a small process in between starts the command and reports on it.
_WATCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


def convert(
    checkpoint: Annotated[Path | None, Option(help="Take the matrix from here. Default: synthetic.")] = None,
    tensor: Annotated[str | None, Option(help="Its key. Default: the largest matrix.")] = None,
    gigabytes: Annotated[float, Option(min=0, max=1e4, help="Of the file to convert; 0 skips that.")] = 1.0,
    seed: Seed = SEED,
) -> Report:
    """The range search's error on a matrix, and the peak memory of converting a large checkpoint."""
    if checkpoint:
        tensors = open_checkpoint(checkpoint).select([tensor] if tensor else []).tensors.values()
        largest = max(tensors, key=lambda found: (len(found.shape) == 2, found.nbytes))
        report = _errors(largest.key, largest.floats(2))
    elif tensor:
        raise BadParameter("--tensor needs --checkpoint")
    else:
        report = _errors(
            "synthetic Student's t", np.random.default_rng(seed).standard_t(8, (20_000, _DIM)).astype("f4")
        )
    report.summary |= _memory(gigabytes, seed) if gigabytes else {}
    return report


def _errors(name: str, matrix: Floats) -> Report:
    report = Report(f"Range search beside min and max (TorchRec's bytes) on {name}, {list(matrix.shape)}")
    for format in (format.name for format in BY_NAME.values() if "search" in format.encoders):
        errors, seconds = {}, {}
        for method in (DEFAULT_METHOD, "search"):
            Table.from_float("warm", matrix[:1], format, method=method)
            start = time.perf_counter()
            table = Table.from_float("table", matrix, format, method=method)
            seconds[method] = time.perf_counter() - start
            errors[method] = np.square(np.subtract(table.to_float(), matrix, dtype=np.float64)).mean(axis=1)
        plain, searched = (float(np.sqrt(by_row.mean())) for by_row in errors.values())
        row = {
            "format": format,
            "minmax RMS error": f"{plain:.3e}",
            "search RMS error": f"{searched:.3e}",
            "% lower": 100 * (1 - searched / plain) if plain else 0.0,
            "rows worse": int((errors["search"] > errors[DEFAULT_METHOD]).sum()),
        }
        report.rows.append(row | {f"{method}, M values/s": matrix.size / seconds[method] / 1e6 for method in seconds})
    return report


def _memory(gigabytes: float, seed: int) -> dict[str, float]:
    """Converts a synthetic safetensors checkpoint to int8 in a new process, in the temporary folder."""
    block = np.random.default_rng(seed).standard_normal((_BLOCK_ROWS, _DIM), np.float32)
    count = -(-int(gigabytes * 1e9) // (_TABLES * block.nbytes))
    tensors = [Tensor(f"table_{n}", FLOAT32, (count * _BLOCK_ROWS, _DIM), [block] * count) for n in range(_TABLES)]
    with Lab() as lab:
        with (checkpoint := lab.folder / "model.safetensors").open("wb") as file:
            file.writelines(file_chunks(tensors))
        start = time.perf_counter()
        peak = output_of([sys.executable, "-c", _WATCHER, *COMMAND, "convert", checkpoint, lab.folder / "1"])
        return {
            "synthetic checkpoint, GB": checkpoint.stat().st_size / 1e9,
            "convert's peak resident memory, MB": int(peak) / 1e6,
            "convert's seconds": time.perf_counter() - start,
        }
