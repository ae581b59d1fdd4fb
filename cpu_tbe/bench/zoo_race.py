"""Imported models: `Model.predict` on NumPy columns, beside onnxruntime and OpenVINO on the same export."""

import contextlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.bench import has
from cpu_tbe.bench.lab import COMMAND, Lab, output_of
from cpu_tbe.bench.memory import added_megabytes
from cpu_tbe.bench.options import Run, Zoo
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.timing import Contender, fastest, race, require_close, seconds_of, versus
from cpu_tbe.bench.zoo import Columns, ZooModel, export, quietly, with_context
from cpu_tbe.bench.zoo_modern import MODERN, hstu, split_columns, split_hstu
from cpu_tbe.bench.zoo_rechub import OTHERS, SIX
from cpu_tbe.bench.zoo_untuned import UNTUNED
from cpu_tbe.errors import unknown
from cpu_tbe.graph.onnx_runtime import import_onnxruntime
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array

_SPLIT = "split"  # HSTU, which only the peers get split by hand
_SMALL = SIX | OTHERS
_MODELS = _SMALL | MODERN | UNTUNED | {_SPLIT: hstu}
_GROUPS = {"six": [*SIX], "others": [*OTHERS], "modern": [*MODERN], "untuned": [*UNTUNED]} | {x: [x] for x in _MODELS}
_LARGE_BATCH = 65_536
_FLOAT_ERROR, _ROUNDED_ERROR = 1e-4, 0.1  # of a score, against PyTorch

Peer = tuple[Callable[[Any], Array], list[str]]  # it takes {name: array}, for these names


def models_of(zoo: Zoo, usual: str) -> list[str]:
    """A name is a model's or a group's."""
    if wrong := [name for name in zoo.zoo or () if name not in _GROUPS]:
        raise unknown("model", wrong[0], _GROUPS)
    return list(dict.fromkeys(name for group in zoo.zoo or [usual] for name in _GROUPS[group]))


class Imported:
    """One of the models: exported, converted by the command, and loaded."""

    def __init__(self, name: str, zoo: Zoo, run: Run, scratch: Path) -> None:
        self.name, self._zoo, self._rng, self.snapshot = name, zoo, run.rng(), scratch / name / "1"
        self.source = ZooModel(_MODELS[name], max(2, zoo.rows or 100_000), run.seed)
        kept, example = zoo.exports or scratch / "exports", self.source.sample(3, 3, self._rng)
        self.files = _exports(self.source.module, example, kept / ("hstu" if name == _SPLIT else name))
        options = ["--format", "int8", *(["--dense-format", zoo.layers] if zoo.layers != "default" else [])]
        self.convert_seconds = seconds_of(output_of, [*COMMAND, "convert", self.files[0], self.snapshot, *options])
        self.model = Model.load(self.snapshot, threads=run.threads, verify=True)
        if name == _SPLIT:
            example = split_columns(example | {"uhistory": np.ones((1, 9), int)})
            self.files = _exports(split_hstu(self.source.module), example, kept / name)

    def requests(self) -> dict[str, tuple[int, int]]:
        """Each one's rows and users."""
        usual = [(1, 1), (500, 1)] if self.name in _SMALL else [(1, 1), (100, 1), (64, 64)]
        asked = [*((n, 1) for n in self._zoo.batch or ()), *((n, n) for n in self._zoo.users or ())]
        return {
            f"{users} users" if users > 1 else f"{batch} candidates" if batch > 1 else "one row": (batch, users)
            for batch, users in asked or ([(100, 1), (500, 1)] if self.name == _SPLIT else usual)
        }

    def draw(self, batch: int, users: int) -> tuple[Columns]:
        return (self.source.sample(batch, users, self._rng, self._zoo.distribution),)

    def arguments(self, users: int, columns: Columns) -> tuple[Columns, ...]:
        """For `Model.predict`. An exporter drops the columns that are not used."""
        taken = {name: columns[name] for name in self.model.definition.inputs.used_columns()}
        return with_context(taken) if len(next(iter(taken.values()))) > users else (taken,)


def measure(zoo: Zoo, run: Run) -> Report:
    how = "The speedup is over the fastest peer, file and precision that gave PyTorch's scores."
    notes = ["Candidates have one user, whom we take in `context` and a peer repeats. No user is seen twice."]
    title = f"Imported models, int8 tables, {zoo.layers} layers, {zoo.distribution} ids, {run.threads} thread(s)"
    report, ratios = Report(title, [*notes, how if run.peer else "The peers were not run."]), defaultdict(list)
    for name in models_of(zoo, "six"):
        with Lab() as lab:
            report.rows += _race(Imported(name, zoo, run, lab.folder), zoo.layers, run)
    for row in filter(lambda row: "speedup" in row, report.rows):
        ratios[row["case"].split(", ", 1)[1]].append(row["speedup"])
    for request, each in ratios.items():
        for figure, of in ("geometric mean", statistics.geometric_mean), ("median", statistics.median), ("worst", min):
            report.summary[f"speedup for {request}, {figure}"] = of(each)
    return report


def _race(imported: Imported, layers: str, run: Run) -> Iterator[Row]:
    name, model, source = imported.name, imported.model, imported.source
    # Random weights give scores that lie close together, and a wrong answer must not pass for rounding.
    allowed = min(_ROUNDED_ERROR, source.scores(source.sample(16, 16, run.rng())).std(0).max() / 2)

    def theirs(names: list[str], columns: Columns) -> list[Columns]:
        return [split_columns(columns) if name == _SPLIT else {name: columns[name] for name in names}]

    loaded = _peers(imported.files, layers, run.threads) if run.peer else ()
    peers = {label: Contender(call, partial(theirs, names)) for label, (call, names) in loaded}
    for request, (batch, users) in imported.requests().items():
        us, (sample,) = Contender(model.predict, partial(imported.arguments, users)), imported.draw(batch, users)
        expected = source.scores(sample)
        require_close(f"our {name}", us.result(sample).reshape(expected.shape), expected, allowed)
        right = {label: peer for label, peer in peers.items() if _is_right(label, peer, sample, expected)}
        timings = race({"us": us} | right, partial(imported.draw, batch, users), run.seconds)
        row: Row = {"case": f"{name}, {request}{' by hand' * (name == _SPLIT)}", "engine": model.describe().engine}
        row |= versus(timings, "peer")
        row["fastest peer"] = min(right, key=lambda label: timings[label].p50, default="-").removeprefix("peer ")
        for engine in ("onnxruntime", "OpenVINO"):
            if best := fastest(timings, f"peer {engine}"):
                row[f"over {engine}"] = best.p50 / timings["us"].p50
        if name in _SMALL and batch > users and row["engine"] == "native" and sys.platform == "linux":
            large = us.convert(*imported.draw(_LARGE_BATCH, 1))
            row[f"MB for {_LARGE_BATCH:,}"] = added_megabytes(partial(model.predict, *large))
        yield row | {"convert s": imported.convert_seconds}


def _exports(module: Any, example: Columns, folder: Path) -> list[Path]:
    script, dynamo = folder / "script.onnx", folder / "dynamo.onnx"
    if not script.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(RuntimeError):  # the newer exporter fails on some models
            export(module, example, dynamo, dynamo=True)
        export(module, example, script, dynamo=False)
    return [path for path in (script, dynamo) if path.exists()]


def _is_right(label: str, peer: Contender, sample: Columns, expected: Array) -> bool:
    """Some exports fail at some batch sizes. A peer then races with the other."""
    try:
        error = np.abs(peer.result(sample).reshape(expected.shape) - expected).max()
    except Exception:  # the peers' errors share no base class
        return False
    return bool(error <= (_FLOAT_ERROR if " f32 " in label else _ROUNDED_ERROR))


def _peers(files: Sequence[Path], layers: str, threads: int) -> Iterator[tuple[str, Peer]]:
    ways: dict[str, Callable[[Path, int], Peer]] = {"onnxruntime f32": _onnxruntime}
    ways |= {"onnxruntime int8": _onnxruntime_int8} if layers == "int8" else {}
    if has("openvino"):
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it reports to an outside host
        import openvino

        default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        ways |= {f"OpenVINO {x}": partial(_openvino, x) for x in ("f32", "f32" if layers == "fp32" else default)}
    for file in files:
        for name, way in ways.items():
            with contextlib.suppress(Exception):  # likewise, some do not load
                yield f"peer {name} {file.stem}", way(file, threads)


def _onnxruntime(file: Path, threads: int) -> Peer:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda given: session.run(None, given)[0], [declared.name for declared in session.get_inputs()]


def _onnxruntime_int8(file: Path, threads: int) -> Peer:
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    if not (quantized := file.with_suffix(".int8.onnx")).exists():
        graph = onnx.load(file)
        del graph.graph.value_info[:]  # they go stale when the quantizer transposes a weight
        # A scale for each channel fails on weights of three axes. Without VNNI, 8 bits of weight saturate the sums.
        per_channel = all(len(weight.dims) < 3 for weight in graph.graph.initializer)
        with quietly():
            quantize_dynamic(graph, quantized, ["MatMul", "LSTM"], per_channel=per_channel, reduce_range=True)
    return _onnxruntime(quantized, threads)


def _openvino(precision: str, file: Path, threads: int) -> Peer:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    compiled = openvino.Core().compile_model(str(file), "CPU", settings)
    infer = partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
    return lambda given: infer([*given.values()])[0], [declared.any_name for declared in compiled.inputs]
