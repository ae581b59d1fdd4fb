"""Conversion: the range search's error beside TorchRec's recipe, and the peak memory of `cpu-tbe convert`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cpu_tbe.bench.report import Report
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput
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


def read_matrix(checkpoint: Path | None, tensor: str | None, seed: int) -> tuple[str, Floats]:
    """The largest matrix of a checkpoint, or of those that `tensor` selects."""
    if checkpoint is None:
        return "synthetic Student's t", np.random.default_rng(seed).standard_t(8, (20_000, _DIM)).astype(np.float32)
    tensors = open_checkpoint(checkpoint).select([tensor] if tensor else []).tensors.values()
    largest = max(tensors, key=lambda found: (len(found.shape) == 2, found.nbytes))
    return largest.key, largest.floats(2)


def measure_error(name: str, matrix: Floats) -> Report:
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


def measure_memory(gigabytes: float, seed: int) -> dict[str, float]:
    """Converts a synthetic safetensors checkpoint to int8 in a new process, in the temporary folder."""
    block = np.random.default_rng(seed).standard_normal((_BLOCK_ROWS, _DIM), np.float32)
    count = -(-int(gigabytes * 1e9) // (_TABLES * block.nbytes))
    tensors = [Tensor(f"table_{n}", FLOAT32, (count * _BLOCK_ROWS, _DIM), [block] * count) for n in range(_TABLES)]
    with tempfile.TemporaryDirectory(prefix="cpu-tbe-bench-") as folder:
        checkpoint = Path(folder, "model.safetensors")
        with checkpoint.open("wb") as file:
            file.writelines(file_chunks(tensors))
        command = [sys.executable, "-m", "cpu_tbe", "convert", str(checkpoint), str(Path(folder, "1"))]
        start = time.perf_counter()
        run = subprocess.run([sys.executable, "-c", _WATCHER, *command], capture_output=True, text=True)
        if run.returncode:
            raise InvalidInput(f"the conversion failed: {run.stderr.strip()}")
        return {
            "synthetic checkpoint, GB": checkpoint.stat().st_size / 1e9,
            "convert's peak resident memory, MB": int(run.stdout) / 1e6,
            "convert's seconds": time.perf_counter() - start,
        }
