"""Writes synthetic samples of what users store. Run it for each new format version, with the kinds that changed:

    python -m tests.released.write tests/released/version_1 snapshots onnx live stream
    python -m tests.released.write tests/released/version_2 padded headerless imported online
    python -m tests.released.write tests/released/version_3 activation typed

Samples are never written again: they stand for files that are already on users' disks. To add a kind that a version
lacks, run this in a checkout of the release that wrote that version.
"""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np

from cpu_tbe import TBE, Client, Model, Pruning, Table
from cpu_tbe.embedding.change import Change
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.live import refreshing
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.recipe import Fill, Fold, NormSlice, Recipe, Take
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.snapshot.delta import encode_delta
from tests.batch import two_towers
from tests.live.faults import wait_until
from tests.live.models import SMALL_LOG, fill, opened, save, tower_bias, with_towers
from tests.quant import onnx_models
from tests.quant.commands import converted as cli_converted
from tests.reference import FORMATS, HEADERLESS
from tests.released import models
from tests.released.broker import broker, read_stream
from tests.released.test_replicas import LAST_UPDATE

ROWS, DIM = 6, 4
INPUTS = b"""
[dense]
columns = ["price", "clicks"]
missing = 0
log_shift = 1
scale = [0.5, 2]

[features]
row = { table = "t", weights = "weight" }
number = { table = "t", ids = "int", missing = -1 }
hex = { table = "t", ids = "hex", missing = 0 }
user = { table = "t", ids = "hash" }
genres = { table = "t", ids = "vocab", separator = "|", pooling = "mean", unknown = "skip" }
shop = { table = "t", ids = "vocab", unknown = 0 }
age = { table = "t", ids = "bucket", boundaries = [18, 35] }
"""
VOCABULARIES = {"genres": ["Comedy", "Drama"], "shop": [-1, 700, 90]}
RAW = {"price": [3.5, None], "clicks": [0, 12], "row": [[1, 5], []], "weight": [[2, 0.5], []], "number": [-7, None]}
RAW |= {"hex": ["68fd1e64", ""], "user": ["Zoë", 41], "genres": ["Drama|Comedy", "Noir|Drama"], "shop": [90, 5]}
RAW |= {"age": [17, 35]}

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(0, 0.4, shape).astype(np.float32)


def layers(name, *widths):
    tensors = {}
    for number, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        tensors |= {f"{name}.{number}.weight": normal(outputs, inputs), f"{name}.{number}.bias": normal(outputs)}
    return tensors


def command(*arguments):
    subprocess.run([sys.executable, "-m", "cpu_tbe", *map(str, arguments)], check=True)


def write_tables(folder):
    """Every format and kind of pruning, whole and sharded."""
    tables = [Table.from_float(format, normal(ROWS, 8), format) for format in FORMATS]
    tables.append(Table.from_float("searched", normal(ROWS, 8), "int4", method="search"))
    for kind in ("array", "hash"):
        tables.append(Table.from_float(kind, normal(3, 8), pruning=Pruning.from_kept([4, 0, 3], ROWS, kind)))
    model = Model.from_tbe(TBE(tables))
    model.save(folder / "tables")
    ways = ("table", "row", "column")
    for way in ways:
        command("shard", folder / "tables", folder / f"by_{way}", "--shards", 2, "--by", way)
    raw = {table.name: list(range(ROWS)) for table in tables}
    embeddings = {name: values.tolist() for name, values in model.lookup(raw).items()}
    return [{"snapshots": ["tables", *(f"by_{way}" for way in ways)], "raw": raw, "embeddings": embeddings}]


def write_heads(folder):
    """Every built-in head, over every kind of input."""
    inputs = msgspec.toml.decode(INPUTS, type=InputConfig)
    vocabularies = {name: Vocabulary.of(values) for name, values in VOCABULARIES.items()}
    vectors = 1 + len(inputs.features)
    cross = {"cross.0.down": normal(2, vectors * DIM), "cross.0.up": normal(vectors * DIM, 2)}
    cross["cross.0.bias"] = normal(vectors * DIM)
    towers = {"query": {"inputs": ["user", 0], "relu_last": True}, "item": {"inputs": ["genres"], "relu_last": False}}
    heads = [
        Head("dlrm", layers("bottom", 2, DIM) | layers("top", DIM + vectors * (vectors - 1) // 2, 3, 1)),
        Head("dcn", layers("bottom", 2, DIM) | cross | layers("top", vectors * DIM, 1)),
        Head("mlp", layers("mlp", DIM + 1, 3, 1), {"activation": "none", "inputs": ["shop", 1]}),
        Head(
            "two_tower", layers("query", DIM + 1, DIM), towers | {"activation": "none", "normalize": True, "scale": 3}
        ),
    ]
    answers = []
    for head in heads:
        model = Model([Table.from_float("t", normal(ROWS, DIM))], Definition(inputs, vocabularies, head))
        model.save(folder / head.kind)
        answers.append({"snapshots": [head.kind], "raw": RAW, "scores": model.predict(RAW).tolist()})
    return answers


def write_snapshots(folder):
    (folder / "answers.json").write_text(json.dumps(write_tables(folder) + write_heads(folder)) + "\n")


def write_onnx(folder):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(models.convert("onnx", Path(scratch)), folder / "onnx")
    raw = models.CASES["onnx"][2]
    answer = {"snapshots": ["onnx"], "raw": raw, "scores": Model.load(folder / "onnx").predict(raw).tolist()}
    (folder / "onnx_answers.json").write_text(json.dumps([answer]) + "\n")


def write_padded(folder):
    """What only a snapshot of version 2 has: a feature's padding row, and the token of a stream's entry."""
    inputs = msgspec.toml.decode(b'features.history = { table = "t", pooling = "mean", padding = 0 }', type=InputConfig)
    model, raw = (
        Model([Table.from_float("t", normal(ROWS, DIM), "fp32")], Definition(inputs)),
        {"history": [[0, 1, 5], [0]]},
    )
    model.save(folder / "padded", producers={"stream": "4:255d395d384d6fa1"})
    answer = {"snapshots": ["padded"], "raw": raw, "embeddings": {"history": model.lookup(raw)["history"].tolist()}}
    (folder / "padded_answers.json").write_text(json.dumps([answer]) + "\n")


def write_headerless(folder):
    """The formats that came with version 2."""
    model = Model.from_tbe(TBE([Table.from_float(format, normal(2, 64), format) for format in HEADERLESS]))
    model.save(folder / "headerless")
    raw = {format: [1] for format in HEADERLESS}
    embeddings = {name: values.tolist() for name, values in model.lookup(raw).items()}
    answer = {"snapshots": ["headerless"], "raw": raw, "embeddings": embeddings}
    (folder / "headerless_answers.json").write_text(json.dumps([answer]) + "\n")


def recorded_root(path):
    """A checkpoint records its root's path, which should not be this machine's."""
    base = refreshing.Base
    return mock.patch.object(refreshing, "Base", lambda **fields: base(**fields | {"root": ascii(path)}))


def write_live(folder):
    """A state folder with a checkpoint, a log and a roll-back; and a delta to its snapshot."""
    root = save(folder / "live/1", 1, format="fp16", producers={"trainer": 0}).parent
    save(root / "2", np.arange(16) % 2 + 1, format="fp16")
    command("diff", root / "1", root / "2", folder / "delta.safetensors")
    with recorded_root("/models/live"), opened(root, log_bytes=SMALL_LOG) as live:
        live.refresh(1)
        for sequence in range(1, 11):
            live.update(fill([sequence], 100 + sequence), producer="trainer", sequence=sequence)
        wait_until(lambda: live.status().compactions)
        live.update(fill([0], -1))
        live.rollback(live.status().revision - 1)
    (root / ".state/lock").unlink()


def write_stream(folder):
    """Four entries, and the state folder of a replica that has applied the first two."""
    root = shutil.copytree(folder / "live/1", folder / "replica/1").parent
    with broker() as (url, connection), Client("http://127.0.0.1", "m", stream=url) as client:
        client.push(folder / "delta.safetensors", producer="differ", sequence=1)
        client.update(fill([2], 20))
        with recorded_root("/models/replica"), opened(root, follow=url) as live:
            wait_until(lambda: live.status().stream.position == 2)
        client.update({"b": ([3], np.full((1, 3), 30, np.float16).view(np.uint8))}, producer="trainer", sequence=8)
        client.update(LAST_UPDATE, producer="trainer", sequence=9)
        (folder / "stream.json").write_text(json.dumps(read_stream(connection, "m"), indent=1) + "\n")
    (root / ".state/lock").unlink()


def write_imported(folder):
    """A whole model's graph, and the recipe of a head with a folded BatchNorm."""
    with tempfile.TemporaryDirectory() as scratch:
        graph, logit = onnx_models.ranker()
        cli_converted(graph.save(Path(scratch), score=logit)).save(folder / "imported")
    sources = {"net.weight": normal(1, DIM), "bn.running_mean": normal(1), "bn.running_var": np.float32([2])}
    steps = [Take("mlp.0.weight", "net.weight"), Fill("mlp.0.bias", 1), Fold("mlp.0", [NormSlice(1, "bn", 1e-5)], True)]
    head = Head("mlp", Recipe(steps, {"t.weight": "t"}).head_tensors(sources), {"activation": "none", "inputs": ["t"]})
    inputs = msgspec.toml.decode(b'features.t = { table = "t" }', type=InputConfig)
    Model([Table.from_float("t", normal(ROWS, DIM))], Definition(inputs, head=head)).save(folder / "recipe")
    rows = {"imported": {name: x.tolist() for name, x in onnx_models.ranker_rows(2).items()}, "recipe": {"t": [0, 5]}}
    answers = [
        {"snapshots": [name], "raw": raw, "scores": Model.load(folder / name).predict(raw).tolist()}
        for name, raw in rows.items()
    ]
    (folder / "imported_answers.json").write_text(json.dumps(answers) + "\n")


def write_online(folder):
    """Keys and head weights: in a snapshot, a checkpoint, a log, a delta and a stream's entry."""
    texts = Table.from_float("a", np.zeros((1, 3)), "fp32", keys=["first"], capacity=4, evict="oldest")
    numbers = Table.from_float("b", np.zeros((1, 3)), "fp32", keys=[-1], capacity=4, evict="oldest")
    with_towers([texts, numbers], 0).save(folder / "online/1")

    def change(n):
        tables = {"a": {"keys": [f"key {n}"], "rows": [[n] * 3]}, "b": {"keys": [n << 40], "rows": [[n] * 3]}}
        return Change.of(tables, {f"{'query' if n == 1 else 'item'}.0.bias": tower_bias(n)})

    with recorded_root("/models/online"), opened(folder / "online", log_bytes=SMALL_LOG) as live:
        for n in range(1, 11):
            live.update(change(n), producer="trainer", sequence=n)
        wait_until(lambda: live.status().compactions)
    (folder / "online/.state/lock").unlink()
    last = Change.of({"a": {"keys": ["key 11"], "rows": [[11] * 3], "delete": ["key 9"]}}, change(11).head)
    (folder / "online.safetensors").write_bytes(encode_delta(last))
    with broker() as (url, connection), Client("http://127.0.0.1", "m", stream=url) as client:
        client.push(folder / "online.safetensors")
        (folder / "online_stream.json").write_text(json.dumps(read_stream(connection, "m"), indent=1) + "\n")


def write_indexed(folder):
    """A table of item vectors, with the record of what they were made from."""
    with tempfile.TemporaryDirectory() as scratch:
        films = {name: column[:3] for name, column in two_towers.FILMS.items()}
        two_towers.indexed(Path(scratch), folder / "indexed", films)


def write_activation(folder):
    """A head with another hidden activation than ReLU."""
    layers = {"mlp.0.weight": normal(3, DIM), "mlp.0.bias": normal(3), "mlp.1.weight": normal(1, 3)}
    settings = {"activation": "none", "inputs": ["t"], "hidden_activation": "tanh"}
    head = Head("mlp", layers | {"mlp.1.bias": normal(1)}, settings)
    inputs = msgspec.toml.decode(b'features.t = { table = "t" }', type=InputConfig)
    model, raw = Model([Table.from_float("t", normal(ROWS, DIM))], Definition(inputs, head=head)), {"t": [0, 5]}
    model.save(folder / "activation")
    answer = {"snapshots": ["activation"], "raw": raw, "scores": model.predict(raw).tolist()}
    (folder / "activation_answers.json").write_text(json.dumps([answer]) + "\n")


def write_typed(folder):
    """An imported graph of version 3: a table read whole, an output of integers, and a part in onnxruntime."""
    with tempfile.TemporaryDirectory() as scratch:
        g = onnx_models.Graph()
        table = g.weight("t.weight", normal(ROWS, DIM))
        rows = g.Gather(table, g.input("x"))
        best = g.ArgMax(g.MatMul(rows, g.Transpose(table)), axis=1, keepdims=0)
        area = g.Det(g.Reshape(rows, [-1, 2, 2]))
        cli_converted(g.save(Path(scratch), area=area, best=best), "--format", "fp32").save(folder / "typed")
    raw = {"x": [0, 5]}
    outputs = {name: x.tolist() for name, x in Model.load(folder / "typed").predict_all(raw).items()}
    (folder / "typed_answers.json").write_text(
        json.dumps([{"snapshots": ["typed"], "raw": raw, "outputs": outputs}]) + "\n"
    )


KINDS = {"snapshots": write_snapshots, "onnx": write_onnx, "live": write_live, "stream": write_stream}
KINDS |= {"padded": write_padded, "headerless": write_headerless, "imported": write_imported, "online": write_online}
KINDS |= {"indexed": write_indexed, "activation": write_activation, "typed": write_typed}

if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(exist_ok=True)
    for kind in sys.argv[2:]:
        KINDS[kind](target)
